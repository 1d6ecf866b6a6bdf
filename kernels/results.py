"""What measuring yields: devices, timings, trials' outcomes and decisions."""

from dataclasses import dataclass, field
from enum import Enum
from statistics import median

from moetune.kernels.candidates import Candidate
from moetune.kernels.shapes import Shape


@dataclass(frozen=True)
class Device:
    """Where a time was taken. Times are compared only between equal devices.

    `arch` is `sm_90`, `gfx950`, `cpu` and so on. `software` names whatever compiled or
    dispatched the kernels, as `name=version` words. `uuid` tells equal cards apart.
    """

    arch: str
    cu_num: int
    name: str
    software: str
    memory_bytes: int = field(default=0, compare=False)
    uuid: str = field(default="", compare=False)


@dataclass(frozen=True)
class Timing:
    """One timing of the whole layer, with each stage's share where the backend can tell."""

    us: float
    stage_us: tuple[float, ...] = ()


class TrialStatus(str, Enum):
    OK = "ok"
    WRONG = "wrong"
    INVALID = "invalid"
    CRASHED = "crashed"
    TIMEOUT = "timeout"


@dataclass(frozen=True)
class Outcome:
    """How one candidate did on one shape. `error` is its relative L2 error."""

    status: TrialStatus
    timings: tuple[Timing, ...] = ()
    error: float | None = None
    reason: str = ""

    @property
    def ok(self) -> bool:
        return self.status is TrialStatus.OK

    @property
    def us(self) -> float | None:
        return median(timing.us for timing in self.timings) if self.timings else None

    @property
    def stage_us(self) -> tuple[float, ...]:
        staged = [timing.stage_us for timing in self.timings if timing.stage_us]
        return tuple(median(stage) for stage in zip(*staged, strict=True))


@dataclass(frozen=True)
class Decision:
    """A shape's winner. `us` and `default_us` come from one interleaved re-timing.

    `default_us` is None if the default failed. A `patched` decision is the best of all
    groups, and stands beside the best that the stock engine can run.
    """

    shape: Shape
    candidate: Candidate
    us: float
    default_us: float | None
    is_default: bool
    stage_us: tuple[float, ...] = ()
    patched: bool = False
