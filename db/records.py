"""The values that go into the database and come out of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import Enum
from typing import Any, NamedTuple

from pydantic import BaseModel

from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError, MoetuneError
from moetune.kernels.results import Baseline, Device, Outcome, Timing
from moetune.kernels.shapes import Shape
from moetune.kernels.table import TableRow


class StorageError(MoetuneError):
    """The database could not be read or written. What it held before is intact."""


class WritesStopped(StorageError):
    """This process is stopping, so the write was not made."""


class UnknownSweep(InputError):
    """No sweep, import, label or release has this id or name."""


class SweepBusy(MoetuneError):
    """Another process, or another thread, is running this sweep."""


class Refused(MoetuneError):
    """A label does not take this change, and is as it was."""


class SweepStatus(str, Enum):
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def ended(self) -> bool:
        return self not in (SweepStatus.QUEUED, SweepStatus.RUNNING)


class ShapeState(str, Enum):
    PENDING = "pending"
    DONE = "done"
    FAILED = "failed"


class Origin(str, Enum):
    MEASURED = "measured"
    IMPORTED = "imported"
    UNTUNED = "untuned"  # an exported file's entry that repeats what the engine ran before


@dataclass(frozen=True)
class Target:
    """A backend on a device with its software. Times compare only within one target."""

    backend: str
    device: Device

    def row(self, shape: Shape, candidate: Candidate) -> TableRow:
        """A table's row for this backend and card."""
        card = self.device
        return TableRow(
            shape, candidate, card.arch, card.cu_num, None, 0, {}, self.backend, card.name
        )


class Check(NamedTuple):
    """A check of a candidate's output. `failure` is None for a pass of a winner's checks."""

    target: Target
    shape: Shape
    candidate: Candidate
    failure: str | None


@dataclass(frozen=True)
class Sweep:
    """A stored sweep. `message` says why it failed, or what it is waiting for.

    `seconds` is the time by activity, summed over workers, beside the `wall` time.
    `reused_trials` are earlier sweeps' trials that this one re-timed; they are not in `trials`.
    `warnings` say what limits the results, such as a search that the time limit cut short.
    A `withdrawn` sweep's winners are not active. `bundle` names the bundle that it came in.
    """

    id: int
    status: SweepStatus
    label: str | None
    message: str
    created_at: datetime
    ended_at: datetime | None
    trials: int
    failed_trials: int
    shapes: int
    done_shapes: int
    failed_shapes: int
    seconds: Mapping[str, float] = field(hash=False)
    reused_trials: int = 0
    warnings: tuple[str, ...] = ()
    withdrawn: bool = False
    bundle: str | None = None


@dataclass(frozen=True)
class ShapeProgress:
    """One shape of a sweep. `reason` says why a failed shape has no winner."""

    shape: Shape
    target: Target
    state: ShapeState
    trials: int
    failed_trials: int
    reason: str
    reused_trials: int = 0


@dataclass(frozen=True)
class Trial:
    """A candidate's latest outcome in one sweep. A `reused` one re-times an earlier trial."""

    id: int
    sweep_id: int
    target: Target
    shape: Shape
    candidate: Candidate
    outcome: Outcome
    retimings: tuple[Timing, ...] = ()
    reused: bool = False


@dataclass(frozen=True)
class Winner:
    """A stored decision. A measured one has a `sweep_id`.

    An imported one has an `import_id`, its `line` and its `cells`, and its device has no
    software. One that is `kept_for` a sweep is that sweep's baseline row for a failed shape.
    One with a `failure` is barred. `withdrawn` holds if the row is, or all of its sweep or import.
    A row that never `serves`, such as a duplicate, is only written to exports.
    """

    id: int
    target: Target
    shape: Shape
    candidate: Candidate
    us: float | None
    default_us: float | None = None
    is_default: bool = False
    stage_us: tuple[float, ...] = ()
    error: float | None = None
    patched: bool = False
    sweep_id: int | None = None
    label: str | None = None
    import_id: int | None = None
    line: int | None = None
    cells: Mapping[str, str] = field(default_factory=dict, hash=False)
    baseline: Baseline | None = None
    noise: float | None = None
    peer: str | None = None
    peer_us: float | None = None
    failure: str | None = None
    layer_notes: str | None = field(default=None, repr=False)
    kept_for: int | None = None
    withdrawn: bool = False
    serves: bool = True

    @property
    def is_usable(self) -> bool:
        return not (self.failure or self.withdrawn)

    @property
    def source(self) -> tuple[int | None, ...]:
        """A value that is equal for the rows that came together."""
        return self.sweep_id, self.import_id, self.kept_for

    @property
    def row(self) -> TableRow:
        row = self.target.row(self.shape, self.candidate)
        return replace(row, us=self.us, line=self.line or 0, cells=self.cells)

    @property
    def is_baseline(self) -> bool:
        return self.baseline is not None and self.baseline.candidate == self.candidate

    @property
    def origin(self) -> Origin:
        if self.import_id is not None or self.kept_for is not None:
            return Origin.IMPORTED
        return Origin.UNTUNED if self.sweep_id is None and self.us is None else Origin.MEASURED


# It is sent as JSON unchanged, so its names are the API's.
class StoredImport(BaseModel):
    id: int
    name: str
    backend: str
    rows: int
    created_at: datetime
    withdrawn: bool  # If so, its rows are neither looked up nor exported.
    withdrawn_rows: int  # those that are withdrawn one by one


@dataclass(frozen=True)
class Selection:
    """Which winners or trials are meant. None matches anything.

    `device` is an architecture or a device name, in any case. `columns` are values that
    the shape must have, and go with a `kind`. A `label` stands for its release's rows, and
    for the trials of the sweeps that measured them.
    """

    backend: str | None = None
    device: str | None = None
    cu_num: int | None = None
    software: str | None = None
    sweep_id: int | None = None
    label: str | None = None
    kind: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict, hash=False)
    import_id: int | None = None

    def without_label(self) -> "Selection":
        return replace(self, label=None)
