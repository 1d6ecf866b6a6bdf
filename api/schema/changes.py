"""The differences between two tables as JSON."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from moetune.api.schema.shapes import CandidateColumns, shape_in
from moetune.kernels.table import TableRow
from moetune.tuner.results.diff import Change


class RowView(CandidateColumns):
    """One side's row for a key."""

    backend: str
    us: float | None = Field(description="As recorded. The two sides were not timed together.")


class ChangeView(BaseModel):
    """A key that differs. Its kind adds the shape's other columns."""

    model_config = ConfigDict(extra="allow", protected_namespaces=())

    kind: str = Field(examples=["moe", "router"])
    token: int
    model_dim: int | None = Field(description="Null where a file does not say.")
    expert: int
    topk: int | None = Field(description="Null where a file does not say.")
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

    # A row that is read from a layer's file holds 1 for the sizes that the file does not say.
    unstated = {name: 1 for name in ("model_dim", "topk") if getattr(view, name) is None}

    def row(side: RowView | None) -> TableRow | None:
        if side is None:
            return None
        return TableRow(
            shape_in(view.model_copy(update=unstated)),
            side.candidate,
            gfx=view.device,
            cu_num=view.cu_num,
            us=side.us,
            line=int(bool(unstated)),
            cells={},
            backend=side.backend,
            device_name=view.device_name,
        )

    return Change(row(view.old), row(view.new))
