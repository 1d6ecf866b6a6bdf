"""The half of a backend that measures. It imports no torch, so any process can name it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from moetune.kernels.candidates import Candidate, Space
from moetune.kernels.results import Device, Timing
from moetune.kernels.shapes import Shape

# What a sweep tells its runners, as JSON values: a landscape's path, `patched`, `engine` (the
# server that will call the kernels), or `deterministic` (offer only sums in a fixed order).
Settings = Mapping[str, Any]


class Runner(ABC):
    """Checks and times candidates on the first visible device, which `__init__` must not touch.

    `compile`, `check` and `time` raise InvalidCandidate for a candidate that cannot run.
    Unless `hold` has agreed to several, shapes arrive layer by layer, so a runner keeps only
    the newest layer's weights.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def device(self) -> Device:
        """The device and its software. Raises BackendUnavailable, saying what is missing."""

    @abstractmethod
    def space(self, shape: Shape) -> Space:
        """Every candidate that is not known to fail, and the baselines."""

    @abstractmethod
    def check(self, shape: Shape, candidate: Candidate, *, thorough: bool = False) -> float | None:
        """The relative error, or None where there is no output. Raises WrongResult.

        `thorough` adds what a winner must pass: unequal weights, lopsided routing, and
        another token count of the bucket.
        """

    @abstractmethod
    def time(self, shape: Shape, candidate: Candidate, count: int) -> list[Timing]:
        """`count` timings of the whole layer."""

    def prepare_to_compile(self) -> None:
        """Do the set-up that all compiler processes share. They are forked after this call."""
        return None

    def compile(
        self, device: Device, shape: Shape, candidate: Candidate, stage: int | None = None
    ) -> None:
        """Fill the compile cache. Runs in a process of its own, and launches nothing.

        `stage` asks for the kernels of stage 1 or 2 alone. It is passed only where the dialect
        says `compiles = "by_stage"`, so any other backend can leave the parameter out.
        """
        return None

    def early_compiles(self, shapes: Sequence[Shape]) -> Sequence[tuple[Device, Shape, Candidate]]:
        """Arguments for `compile` that a sweep of these shapes is sure to need.

        It is called before `device`, so that they compile while the worker imports its engine.
        """
        return ()

    def hold(self, shapes: Sequence[Shape]) -> bool:
        """Keep the weights of all these shapes' layers at once, and say whether that is done.

        A sweep then times one of those layers while another waits for its compiles.
        """
        return False

    def memory_needed(self, shape: Shape) -> int:
        """The device bytes that measuring takes, found without allocating them."""
        return 0

    def shipped_table(self) -> str | None:
        """The engine's own tuned table, where an export would replace it."""
        return None

    def layer_notes(self, layer: Shape) -> str | None:
        """What an export must know of how the engine treats a layer. A sweep stores it."""
        return None

    def foreign_load(self) -> str | None:
        """What else is keeping the device busy, if anything is."""
        return None
