"""The part of a runner that is the same for every engine that takes torch tensors."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property, lru_cache, partial
from typing import Any, ClassVar, NamedTuple

import torch

from moetune.kernels.backends.protocol import Runner, Settings
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import WrongResult
from moetune.kernels.harness.accuracy import poisoned_allocations
from moetune.kernels.harness.gpu import foreign_gpu_load
from moetune.kernels.harness.problems import Routing, problem_for, torch_dtype
from moetune.kernels.harness.timing import Clock, GraphClock, Stopwatch, WallClock
from moetune.kernels.reference import Numerics
from moetune.kernels.results import Timing
from moetune.kernels.shapes import FP8, FP8_FNUZ, MoeShape, Shape

KEPT_REFERENCES = 24
KEPT_STOPWATCHES = 16


class Launcher(NamedTuple):
    """A candidate, ready to run on `arrange`'s weights and a problem's inputs.

    `run` returns a MoE layer's output, or a router's weights and ids. `first_stage`, if
    given, runs the layer only up to its second GEMM, which yields stage times.
    """

    run: Callable[[Any, Any], Any]
    first_stage: Callable[[Any, Any], object] | None = None


class TorchRunner(Runner):
    """Owns the data, the accuracy rules and the clock. A backend adds how to launch."""

    torch_device: ClassVar[str] = "cuda"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._layer: Shape | None = None
        self._plain: Any = None
        self._copies: list[Any] = []
        self._case = lru_cache(KEPT_REFERENCES)(self._make_case)
        self._cycle = lru_cache(KEPT_REFERENCES)(self._make_cycle)
        self._stopwatches = lru_cache(KEPT_STOPWATCHES)(self._make_stopwatches)
        self._numerics_of = lru_cache(Numerics.of)

    @abstractmethod
    def launcher(self, shape: Shape, candidate: Candidate) -> AbstractContextManager[Launcher]:
        """Makes the engine run `candidate` until the context ends."""

    def arrange(self, shape: Shape, weights: Any) -> Any:
        """A copy of the plain MoeWeights or RouterWeights in the engine's layout."""
        return weights._make(w.clone() if torch.is_tensor(w) else w for w in weights)

    def numerics(self, shape: Shape, candidate: Candidate) -> Numerics:
        """How `candidate` rounds. References are kept by this value, so keep it stable."""
        if not isinstance(shape, MoeShape) or shape.quant is None:
            return Numerics()
        fp8 = torch_dtype(FP8_FNUZ if shape.q_dtype_a == FP8_FNUZ else FP8)
        return self._numerics_of(shape.quant, self.intermediate_dtype(shape), fp8)

    def intermediate_dtype(self, shape: MoeShape) -> torch.dtype:
        return torch_dtype(shape.dtype)

    def odd_token(self, shape: Shape) -> int:
        """A token count of the shape's bucket that is no power of two, if it has one."""
        return shape.token - 1 if shape.token > 2 and shape.token.bit_count() == 1 else shape.token

    def prepare_to_compile(self) -> None:
        if self.torch_device == "cuda":
            from triton.runtime.cache import triton_key

            triton_key()  # hashes all of Triton

    def memory_needed(self, shape: Shape) -> int:
        problem = problem_for(shape, self.torch_device)
        return 2 * problem.weight_bytes() + problem.working_bytes(shape.token)

    def foreign_load(self) -> str | None:
        return foreign_gpu_load() if self.torch_device == "cuda" else None

    def check(self, shape: Shape, candidate: Candidate, *, thorough: bool = False) -> float:
        self._load(shape)
        cases = [(shape.token, Routing.EQUAL)]
        if thorough:
            cases += [(self.odd_token(shape), Routing.UNEQUAL), (shape.token, Routing.LOPSIDED)]
        errors = []
        with self.launcher(shape, candidate) as launcher:
            for token, routing in cases:
                inputs, judge = self._case(shape, token, routing, self.numerics(shape, candidate))
                with poisoned_allocations():
                    out = launcher.run(self._copies[0], inputs)
                try:
                    errors.append(judge(out))
                except WrongResult as error:
                    raise WrongResult(f"{error} ({token} tokens, {routing.value})") from None
        return max(errors)

    def time(self, shape: Shape, candidate: Candidate, count: int) -> list[Timing]:
        self._load(shape)
        if self.torch_device == "cuda":  # a graph replays whatever was selected at its capture
            return [_timing(*self._stopwatches(shape, candidate)) for _ in range(count)]
        with self.launcher(shape, candidate) as launcher:
            return [_timing(*self._stopwatches_of(shape, launcher)) for _ in range(count)]

    @cached_property
    def _clock(self) -> Clock:
        return GraphClock() if self.torch_device == "cuda" else WallClock()

    def _load(self, shape: Shape) -> None:
        if shape.layer() == self._layer:
            return
        self._layer, self._plain, self._copies = None, None, []
        for cache in (self._stopwatches, self._cycle, self._case):
            cache.cache_clear()
        if self.torch_device == "cuda":
            self.__dict__.pop("_clock", None)  # and with it the last layer's graph memory
            torch.cuda.empty_cache()
        problem = problem_for(shape, self.torch_device)
        self._plain = problem.weights()
        # Weights that fit in the cache are copied, so that a cycle's calls do not warm it.
        wanted = -(-3 * self._clock.cache_bytes // max(problem.weight_bytes(), 1))
        copies = min(max(wanted, 1), self._clock.cycle)
        self._copies = [self.arrange(shape, self._plain) for _ in range(copies)]
        self._layer = shape.layer()

    def _make_case(
        self, shape: Shape, token: int, routing: Routing, numerics: Numerics
    ) -> tuple[Any, Callable[[Any], float]]:
        problem = problem_for(shape, self.torch_device)
        inputs = problem.inputs(token, routing)
        return inputs, problem.judge(self._plain, inputs, numerics)

    def _make_cycle(self, shape: Shape) -> list[tuple[Any, Any]]:
        calls = problem_for(shape, self.torch_device).timing_inputs(shape.token, self._clock.cycle)
        return [(self._copies[i % len(self._copies)], inputs) for i, inputs in enumerate(calls)]

    def _make_stopwatches(self, shape: Shape, candidate: Candidate) -> list[Stopwatch]:
        with self.launcher(shape, candidate) as launcher:
            stopwatches = self._stopwatches_of(shape, launcher)
        # A graph holds addresses, not tensors, so its inputs must outlive it.
        return [partial(_holding, self._cycle(shape), stopwatch) for stopwatch in stopwatches]

    def _stopwatches_of(self, shape: Shape, launcher: Launcher) -> list[Stopwatch]:
        return [
            self._clock.stopwatch([partial(run, *call) for call in self._cycle(shape)])
            for run in launcher
            if run is not None
        ]


def _holding(data: object, stopwatch: Stopwatch) -> float:
    return stopwatch()


def _timing(whole: Stopwatch, first_stage: Stopwatch | None = None) -> Timing:
    us = whole()
    if first_stage is None:
        return Timing(us)
    us1 = min(first_stage(), us)
    return Timing(us, (us1, us - us1))
