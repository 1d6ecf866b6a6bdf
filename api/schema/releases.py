"""Changes to labels as JSON: what is asked, and what came of it."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, ValidationError
from typing_extensions import Self

from moetune import db
from moetune.api.schema.changes import ChangeView, change_view
from moetune.api.schema.filters import Count
from moetune.api.schema.shapes import View
from moetune.tuner.results import diff
from moetune.tuner.sweep.options import input_error

LONGEST_NOTE = 2000
MOST_IDS = 1000
USER_HEADER = "Moetune-User"

_Asked = TypeVar("_Asked", bound=BaseModel)

Note = Annotated[str, Field(max_length=LONGEST_NOTE, description="Why, for the history.")]
DryRun = Annotated[bool, Field(description="Say what would change, and change nothing.")]
Expect = Annotated[
    Count | None,
    Field(description="Refuse unless the label is still at this release: a dry run's `previous`."),
]


class PromotionOptions(BaseModel):
    to: str = Field(description="The label, such as prod.")
    replace: bool = Field(False, description="Drop the label's rows for other keys.")
    force: bool = Field(False, description="Promote even what was slower or less accurate.")
    note: Note = ""


class Promotion(PromotionOptions):
    ids: list[int | str] = Field(
        min_length=1,
        max_length=MOST_IDS,
        description="Sweeps' ids, or `import:N`. Where two share a key, the later one wins.",
    )
    dry_run: DryRun = False
    expect: Expect = None


class Rollback(BaseModel):
    label: str
    to: Count | None = Field(None, description="A release. Without it, one promotion is undone.")
    note: Note = ""
    dry_run: DryRun = False
    expect: Expect = None


class Withdrawal(BaseModel):
    id: int | str = Field(description="A sweep's id, `import:N` or `verify:N`.")
    shape: dict[str, int | float | str] = Field(
        default={},
        description="Only rows with these columns, `kind`, `quant`, `device` or `cu_num`.",
    )
    note: Note = ""
    dry_run: DryRun = False


def checked(kind: type[_Asked], **fields: Any) -> _Asked:
    """A request from a command's or a caller's arguments. Raises InputError."""
    try:
        return kind(**fields)
    except ValidationError as error:
        raise input_error(error.errors()) from None


class Outcome(View):
    """What a change did to one label, or would do."""

    label: str
    previous: int = Field(description="The release before. It is 0 for a new label.")
    release: int | None = Field(description="Null for a dry run, or if nothing changed.")
    rows: int = Field(description="How many the label then serves.")
    added: int
    changed: int
    dropped: int
    changes: list[ChangeView]
    warnings: list[str] = Field(description="The rows that were left out.")
    refusals: list[str] = Field(description="Why a dry run's promotion would be refused.")
    can_force: bool = Field(description="Whether `force` would override all the refusals.")

    @classmethod
    def of(cls, move: db.Move) -> Self:
        changes = diff.of_move(move)
        kinds = [change.kind for change in changes]
        return cls(
            label=move.label,
            previous=move.previous,
            release=move.release,
            rows=move.row_count,
            added=kinds.count("added"),
            changed=kinds.count("changed"),
            dropped=kinds.count("removed"),
            changes=list(map(change_view, changes)),
            warnings=[],
            refusals=[],
            can_force=False,
        )


class WithdrawalView(View):
    subject: str = Field(examples=["sweep:3"])
    rows: int = Field(description="How many were withdrawn or restored.")
    labels: list[Outcome] = Field(description="One for each label that this moves.")
