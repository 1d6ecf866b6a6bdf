"""The values that describe a change to a label: its subject, author, cause and effect."""

import getpass
import os
import re
from collections.abc import Sequence
from datetime import datetime
from enum import Enum
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

from moetune.db.records import Winner
from moetune.kernels.errors import InputError


class Subject(NamedTuple):
    """A sweep, an import or a run of `verify`. As text it reads `import:2`."""

    kind: str
    number: int

    @classmethod
    def parse(cls, named: int | str) -> "Subject":
        """From a sweep's id, or `sweep:ID`, `import:N` or `verify:N`."""
        if not (match := re.fullmatch(r"(?:(sweep|import|verify):)?([0-9]{1,30})", str(named))):
            raise InputError(f"must be a sweep's id or import:N, not {str(named)[:40]!r}", "ID")
        return cls(match[1] or "sweep", int(match[2]))

    @classmethod
    def of(cls, sweep_id: int | None, import_id: int | None) -> "Subject":
        return cls("sweep", sweep_id) if sweep_id else cls("import", import_id or 0)

    @property
    def name(self) -> str:
        return str(self) if self.kind == "verify" else f"{self.kind} {self.number}"

    def __str__(self) -> str:
        return f"{self.kind}:{self.number}"


def local_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid {os.getuid()}"


class Author(NamedTuple):
    """Who makes a change, and why."""

    user: str
    note: str = ""

    @classmethod
    def here(cls, note: str = "") -> "Author":
        return cls(local_user(), note)


# Only the releases that were made from an old database's labels have no author.
UNKNOWN_AUTHOR = Author("")


class Action(str, Enum):
    PROMOTE = "promote"
    SWEEP = "sweep"  # one that ran under the label ended
    ROLLBACK = "rollback"
    WITHDRAW = "withdraw"
    RESTORE = "restore"
    BAR = "bar"
    LIFT = "lift"
    BUNDLE = "bundle"
    DELETE = "delete"
    UPGRADE = "upgrade"  # of a database from before releases


class Cause(NamedTuple):
    """Why a label moves. `text` says it in a phrase."""

    action: Action
    text: str
    author: Author
    subject: Subject | None = None
    event_id: int | None = None


class RowChange(NamedTuple):
    """A row that takes another's place. A side is None where the label has no row for the key."""

    old: Winner | None
    new: Winner | None

    @property
    def kind(self) -> Literal["added", "dropped", "changed", "retimed"]:
        if self.old is None or self.new is None:
            return "dropped" if self.old else "added"
        return "retimed" if self.old.candidate == self.new.candidate else "changed"


class Move(NamedTuple):
    """A label's step from its `previous` release. `release` is None unless it was stored."""

    label: str
    previous: int
    release: int | None
    rows: Sequence[Winner]
    changes: Sequence[RowChange]
    is_same: bool

    @property
    def row_count(self) -> int:
        return sum(row.serves and not row.patched for row in self.rows)


# These two are sent as JSON unchanged, so their names and docstrings are the API's.
class HistoryEntry(BaseModel):
    """A label's release, or a withdrawal or a restoration that moved no label."""

    label: str | None
    release: int | None = Field(description="Its number. Each label counts from 1.")
    created_at: datetime
    user: str = Field(description="Who made the change. Over HTTP, as the client named them.")
    note: str
    action: Action
    cause: str = Field(examples=["promoted sweep 3"])
    sweep_id: int | None
    import_id: int | None
    rows: int = Field(description="How many it serves.")
    added: int
    changed: int = Field(description="The keys that got another config. New times do not count.")
    dropped: int


class LabelView(BaseModel):
    label: str
    release: int
    rows: int
    reviewed: bool = Field(description="If so, only `promote` puts new rows into it.")
    sources: dict[str, int] = Field(examples=[{"sweep:3": 12, "import:1": 300}])
    last_change: HistoryEntry
