"""What has been stored and released, as JSON: imports, labels, history and differences."""

from collections.abc import Sequence
from dataclasses import fields
from datetime import datetime
from typing import Any, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field

from moetune import db
from moetune.api.schema.views import WinnerView
from moetune.kernels.candidates import Candidate, ParamValue
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import SHAPE_KINDS, Shape, shape_of
from moetune.kernels.table import TableRow
from moetune.tuner.results.diff import Change

MOST_WINNERS = 10**6


class Invalid(Protocol):
    """A validation error of pydantic's, or of FastAPI's."""

    def errors(self) -> Sequence[Any]: ...


class Problem(BaseModel):
    detail: str = Field(examples=["line 3: topk: 9 is above the 8 experts"])
    field: str | None = Field(None, description="The field at fault.", examples=["topk"])
    line: int | None = Field(None, description="The line at fault.", examples=[3])
    nearby: list[str] = Field(default=[], description="What is tuned instead, nearest first.")
    choices: list[dict[str, Any]] = Field(
        default=[], description="The filters that pick each match."
    )

    @classmethod
    def of(cls, error: InputError) -> "Problem":
        return cls(detail=str(error), field=error.field, line=error.line)


def input_error(error: Invalid) -> InputError:
    """Pydantic's first complaint, in the form of our own."""
    first = error.errors()[0]
    place = [str(part) for part in first["loc"] if part not in ("query", "path")]
    reason = {"missing": "is needed", "extra_forbidden": "is not known here"}.get(first["type"])
    return InputError(reason or first["msg"], place[0][:80] if place else None)


class ImportView(BaseModel):
    """What became of a table or a bundle."""

    summary: str
    id: int | None = Field(description="The table's id. Null for a bundle or a dry run.")
    rows: int = Field(description="A table's sound rows, which are stored.")
    sweeps: list[int] = Field(description="The ids that a bundle's new sweeps have here.")
    is_new: bool = Field(description="False if all of it was stored before.")
    devices: list[str] = Field(examples=[["gfx950/256"]])
    skipped: list[Problem] = Field(description="One for each damaged row.")
    warnings: list[str] = Field(description="Includes each other row that `check` calls an error.")


class StoredImport(BaseModel):
    id: int
    name: str
    backend: str
    rows: int
    created_at: datetime
    withdrawn: bool


class EventView(BaseModel):
    """A promotion, withdrawal or restoration, of a sweep or of an import."""

    action: db.Action
    sweep_id: int | None
    import_id: int | None
    label: str | None = Field(description="The label that a promotion moved.")
    created_at: datetime


class WinnerList(BaseModel):
    winners: list[WinnerView]
    more: bool = Field(description="Whether the limit left some out.")


class FilterChoices(BaseModel):
    """The values that each filter can take."""

    backend: list[str]
    device: list[str]
    cu_num: list[int]
    software: list[str]
    label: dict[str, list[int]] = Field(description="The sweeps that each serves, newest first.")


class RowView(BaseModel):
    """One side's row for a key."""

    backend: str
    kernelName1: str
    kernelName2: str
    block_m: int
    ksplit: int
    use_non_temporal_load: bool
    params: dict[str, ParamValue]
    us: float | None = Field(description="As recorded. The two sides were not timed together.")


class ChangeView(BaseModel):
    """A key that differs. Its kind adds the shape's other columns."""

    model_config = ConfigDict(extra="allow", protected_namespaces=())

    kind: str = Field(examples=["moe", "router"])
    token: int
    model_dim: int | None = Field(description="Null where a file does not say.")
    expert: int
    topk: int | None = Field(description="Likewise.")
    quant: str | None
    device: str = Field(description="The architecture.")
    cu_num: int
    device_name: str = Field(description="Empty unless the engine's files tell cards apart.")
    change: Literal["added", "removed", "changed"]
    old: RowView | None
    new: RowView | None


def change_view(change: Change) -> ChangeView:
    def side(row: TableRow | None) -> RowView | None:
        return RowView(backend=row.backend, us=row.us, **row.candidate.columns()) if row else None

    row = change.row
    columns: dict[str, Any] = row.shape.columns() | dict.fromkeys(change.unstated)
    return ChangeView(
        kind=row.shape.kind,
        **columns,
        quant=getattr(row.shape, "quant", None),
        device=row.gfx,
        cu_num=row.cu_num,
        device_name=row.device_name,
        change=change.kind,
        old=side(change.old),
        new=side(change.new),
    )


def change_of(view: ChangeView) -> Change:
    """The inverse of `change_view`, but for the rows' lines and cells."""

    def row(side: RowView | None) -> TableRow | None:
        if side is None:
            return None
        where = (view.device, view.cu_num)
        tuned = (shape_in(view), candidate_in(side))
        return TableRow(*tuned, *where, side.us, 0, {}, side.backend, view.device_name)

    return Change(row(view.old), row(view.new))


def shape_in(view: BaseModel) -> Shape:
    """The shape whose kind and columns a view holds."""
    given = dict(view)
    names = (field.name for field in fields(SHAPE_KINDS[given["kind"]]))
    return shape_of(given["kind"], {name: given[name] for name in names if name in given})


def candidate_in(view: BaseModel) -> Candidate:
    return Candidate.from_columns(dict(view))
