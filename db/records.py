"""The values that go into the database and come out of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum
from typing import Any

from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError, MoetuneError
from moetune.kernels.results import Device, Outcome, Timing
from moetune.kernels.shapes import Shape


class StorageError(MoetuneError):
    """The database could not be read or written. What it held before is intact."""


class UnknownSweep(InputError):
    """No sweep has this id."""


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


@dataclass(frozen=True)
class Target:
    """A backend on a device with its software. Times compare only within one target."""

    backend: str
    device: Device


@dataclass(frozen=True)
class Sweep:
    """`message` says why the sweep failed, or what it is waiting for.

    `seconds` is the time by activity, summed over workers, beside the `wall` time.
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


@dataclass(frozen=True)
class ShapeProgress:
    """One shape of a sweep. `reason` says why a failed shape has no winner."""

    shape: Shape
    target: Target
    state: ShapeState
    trials: int
    failed_trials: int
    reason: str


@dataclass(frozen=True)
class Trial:
    id: int
    sweep_id: int
    target: Target
    shape: Shape
    candidate: Candidate
    outcome: Outcome
    retimings: tuple[Timing, ...] = ()


@dataclass(frozen=True)
class Winner:
    """A stored decision. A measured one has a `sweep_id`.

    An imported one has an `import_id`, its `line` and its `cells`, and its device has no
    name and no software.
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

    @property
    def origin(self) -> Origin:
        return Origin.MEASURED if self.import_id is None else Origin.IMPORTED


@dataclass(frozen=True)
class ImportedRow:
    """A table's row, with every cell as written.

    A row that never `serves`, such as a fallback or a duplicate, is kept for export alone.
    """

    shape: Shape
    candidate: Candidate
    arch: str
    cu_num: int
    us: float | None
    line: int
    cells: Mapping[str, str] = field(hash=False)
    serves: bool = True


@dataclass(frozen=True)
class Selection:
    """Which winners or trials are meant. None matches anything.

    `device` is an architecture or a device name, in any case. `columns` are values that
    the shape must have, and go with a `kind`.
    """

    backend: str | None = None
    device: str | None = None
    cu_num: int | None = None
    software: str | None = None
    sweep_id: int | None = None
    label: str | None = None
    kind: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict, hash=False)
