"""What a user asks of a sweep, whichever way they came in."""

from dataclasses import dataclass, field

from moetune.kernels.backends.protocol import Settings
from moetune.kernels.candidates import Candidate
from moetune.kernels.shapes import Shape
from moetune.tuner.search.protocol import DEFAULT_BUDGET


@dataclass(frozen=True)
class SweepRequest:
    """`shapes` are as their source gave them; planning turns them into the engine's keys.

    A `budget` of None is exhaustive. `tries` are the rows of `--try` tables.
    """

    shapes: tuple[Shape, ...]
    backend: str = "auto"
    device: str | None = None
    budget: int | None = DEFAULT_BUDGET
    time_limit_s: float | None = None
    seed: int = 0
    tries: tuple[tuple[Shape, Candidate], ...] = ()
    fresh: bool = False
    label: str | None = None
    settings: Settings = field(default_factory=dict)
