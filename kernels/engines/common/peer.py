"""Times the kernels that a stock engine picks for a layer, so that a sweep can compare."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InvalidCandidate
from moetune.kernels.harness.problems import MoeProblem
from moetune.kernels.harness.timing import Clock, GraphClock, Stopwatch, WallClock
from moetune.kernels.reference import MoeInputs, MoeWeights, moe_reference
from moetune.kernels.results import Timing
from moetune.kernels.shapes import MoeShape, Shape

Call = Callable[[], Tensor]

# Other kernels round differently. This only shows that the peer computes the same layer.
ERROR_LIMIT = 0.15
# The peer loads only where this many copies of the weights fit beside the sweep's own.
SPARE_COPIES = 4


class StockPeer(ABC):
    """An engine's stock kernels as a sweep's peer. It keeps one layer's weights and one graph."""

    title: ClassVar[str]
    prefix: ClassVar[str]  # of its candidates' names
    quants: ClassVar[tuple[str, ...]]

    def __init__(self, device: str = "cuda") -> None:
        self._device = device
        self._layer: Shape | None = None
        self._copies: list[Any] = []
        self._timed: tuple[Shape, Stopwatch, object] | None = None
        self._name = cache(self._find_name)

    @abstractmethod
    def _find_name(self, shape: MoeShape) -> str | None:
        """The name of the engine's kernels for a layer, or None if it cannot build the layer."""

    @abstractmethod
    def _loaded_copy(self, shape: MoeShape, plain: MoeWeights) -> Any:
        """The engine's layer, with its own copy of the weights."""

    @abstractmethod
    def _bind(self, shape: MoeShape, copies: list[Any], cycle: Sequence[MoeInputs]) -> list[Call]:
        """The call of each copy on its inputs, as a started server would make it."""

    def owns(self, candidate: Candidate) -> bool:
        return candidate.kernel_name1.startswith(self.prefix)

    def may_run(self, shape: Shape) -> bool:
        """Whether the engine has such layers. Unlike `candidate`, this does not import it."""
        if not isinstance(shape, MoeShape) or shape.shared_experts or shape.doweight_stage1:
            return False
        return shape.quant in self.quants

    def candidate(self, shape: Shape) -> Candidate | None:
        """The kernels' name as a candidate, or None where the engine has no such layer."""
        name = self._name(shape.layer()) if self.may_run(shape) else None
        return Candidate(self.prefix + name) if name else None

    def time(self, shape: Shape, count: int) -> list[Timing]:
        """`count` timings, on the weights and routings that the sweep's own kernels get."""
        assert isinstance(shape, MoeShape)
        try:
            if self._timed is None or self._timed[0] != shape:
                # An engine may move its workspace for a new size, which spoils older graphs.
                self._timed = None
                problem = MoeProblem(shape, self._device)
                calls = self.calls(shape, problem.timing_inputs(shape.token, self._clock.cycle))
                # A graph holds addresses, not tensors, so the calls must outlive it.
                self._timed = shape, self._clock.stopwatch(calls), calls
            return [Timing(self._timed[1]()) for _ in range(count)]
        except Exception as error:  # Its kernels and compilers raise errors of every kind.
            raise InvalidCandidate(f"{self.title}'s own kernels failed: {error!r:.400}") from error

    def calls(self, shape: MoeShape, cycle: Sequence[MoeInputs]) -> list[Call]:
        """The layer's call for each of the inputs. Raises if it computes another layer."""
        plain = None if shape.layer() == self._layer else self._load(shape)
        copies = [self._copies[index % len(self._copies)] for index in range(len(cycle))]
        calls = self._bind(shape, copies, cycle)
        if plain is not None:
            out = calls[0]()[:, : shape.model_dim]
            wanted = moe_reference(plain, cycle[0], activation=shape.act, block=shape.quant_block)
            if not (out - wanted).norm() <= ERROR_LIMIT * wanted.norm():
                raise ValueError("their output is not the reference's")
            self._layer = shape.layer()
        return calls

    def _load(self, shape: MoeShape) -> MoeWeights:
        self._layer, self._copies = None, []
        problem = MoeProblem(shape, self._device)
        if self._device == "cuda":
            torch.cuda.empty_cache()
            if torch.cuda.mem_get_info()[0] < SPARE_COPIES * problem.weight_bytes():
                raise MemoryError("its weights would leave the sweep too little memory")
        plain = problem.weights()
        # Weights that fit in the cache are copied, so that a cycle's calls do not warm it.
        wanted = -(-3 * self._clock.cache_bytes // problem.weight_bytes())
        for _ in range(min(max(wanted, 1), self._clock.cycle)):
            self._copies.append(self._loaded_copy(shape, plain))
        return plain

    @cached_property
    def _clock(self) -> Clock:
        return GraphClock() if self._device == "cuda" else WallClock()
