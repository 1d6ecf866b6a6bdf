"""What measuring yields: devices, timings, trials' outcomes and decisions."""

from dataclasses import dataclass, field
from enum import Enum
from statistics import median

from moetune.kernels.candidates import Candidate
from moetune.kernels.shapes import Shape

# Timings that scatter more than this measure the machine's other load, so they prove no gain.
MOST_NOISE = 0.5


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
    """How one candidate did on one shape. `error` is its relative L2 error.

    A `transient` failure may be the machine's, such as a killed compiler or a failed build.
    """

    status: TrialStatus
    timings: tuple[Timing, ...] = ()
    error: float | None = None
    reason: str = ""
    transient: bool = False

    @property
    def ok(self) -> bool:
        return self.status is TrialStatus.OK

    @property
    def unsafe(self) -> bool:
        """Whether the candidate ran, and was wrong, crashed or hung. It must not be deployed."""
        return not (self.ok or self.transient or self.status is TrialStatus.INVALID)

    @property
    def us(self) -> float | None:
        return median(timing.us for timing in self.timings) if self.timings else None

    @property
    def stage_us(self) -> tuple[float, ...]:
        staged = [timing.stage_us for timing in self.timings if timing.stage_us]
        return tuple(median(stage) for stage in zip(*staged, strict=True))


class BaselineKind(str, Enum):
    """The source of the config that runs today, in order of precedence."""

    TABLE = "table"
    SHIPPED = "shipped"
    DEFAULT = "default"


@dataclass(frozen=True)
class Baseline:
    """What ran for a shape before a sweep, and its time beside that sweep's winner."""

    kind: BaselineKind
    candidate: Candidate
    us: float


@dataclass(frozen=True)
class Decision:
    """A shape's winner. All its times come from one interleaved re-timing.

    A time is None where that candidate failed. `noise` is the relative gap that chance could
    open between two of the times. `peer` names the serving engine's own kernels, where the
    backend times them. A `patched` decision is the best of every tier, and stands beside the
    best that the stock engine can run.
    """

    shape: Shape
    candidate: Candidate
    us: float
    default_us: float | None
    is_default: bool
    stage_us: tuple[float, ...] = ()
    patched: bool = False
    baseline: Baseline | None = None
    noise: float | None = None
    peer: str | None = None
    peer_us: float | None = None
