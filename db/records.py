"""The values that go into the database and come out of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum
from typing import Any

from pydantic import BaseModel, Field

from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError, MoetuneError
from moetune.kernels.results import Baseline, Device, Outcome, Timing
from moetune.kernels.shapes import Shape


class StorageError(MoetuneError):
    """The database could not be read or written. What it held before is intact."""


class WritesStopped(StorageError):
    """This process is stopping, so the write was not made."""


class UnknownSweep(InputError):
    """No sweep, or no import, has this id."""


class SweepBusy(MoetuneError):
    """Another process, or another thread, is running this sweep."""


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
    name and no software. With a `failure`, the candidate's latest check has failed: such a
    winner is not active, and only a selection of its own sweep finds it.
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

    @property
    def is_baseline(self) -> bool:
        return self.baseline is not None and self.baseline.candidate == self.candidate

    @property
    def origin(self) -> Origin:
        if self.import_id is not None:
            return Origin.IMPORTED
        return Origin.UNTUNED if self.sweep_id is None and self.us is None else Origin.MEASURED


# This and `EventView` are sent as JSON unchanged, so their names and docstrings are the API's.
class StoredImport(BaseModel):
    id: int
    name: str
    backend: str
    rows: int
    created_at: datetime
    withdrawn: bool  # If so, its rows are neither looked up nor exported.


class Action(str, Enum):
    PROMOTE = "promote"
    WITHDRAW = "withdraw"
    RESTORE = "restore"


class EventView(BaseModel):
    """A promotion, withdrawal or restoration, of a sweep or of an import."""

    action: Action
    sweep_id: int | None
    import_id: int | None
    label: str | None = Field(description="The label that a promotion moved.")
    created_at: datetime


@dataclass(frozen=True)
class Selection:
    """Which winners or trials are meant. None matches anything.

    `device` is an architecture or a device name, in any case. `columns` are values that
    the shape must have, and go with a `kind`. A `label` stands for the sweep that was last
    promoted to it, and for those that have finished under that label since.
    """

    backend: str | None = None
    device: str | None = None
    cu_num: int | None = None
    software: str | None = None
    sweep_id: int | None = None
    label: str | None = None
    kind: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict, hash=False)
