"""TorchRunner: checks and times the candidates of any backend that takes torch tensors."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, lru_cache, partial
from typing import Any, ClassVar, NamedTuple

import torch

from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import WrongResult
from moetune.kernels.harness.accuracy import poisoned_allocations
from moetune.kernels.harness.base import Runner, Settings
from moetune.kernels.harness.gpu import foreign_gpu_load
from moetune.kernels.harness.problems import (
    Routes,
    copied,
    problem_for,
    saturating_gain,
    torch_dtype,
)
from moetune.kernels.harness.timing import Clock, GraphClock, Stopwatch, WallClock
from moetune.kernels.reference import Numerics
from moetune.kernels.results import Timing
from moetune.kernels.shapes import FP8, FP8_FNUZ, MoeShape, Shape, counted

KEPT_REFERENCES = 24
KEPT_STOPWATCHES = 16
# A timing needs only SHORT_CYCLE calls if MANY_EXPERTS each get at least BUSY_TOKENS.
SHORT_CYCLE, MANY_EXPERTS, BUSY_TOKENS = 4, 64, 3
# Several layers stay loaded only while they need at most this share of the free memory.
HELD_MEMORY_SHARE = 0.5


class Launcher(NamedTuple):
    """A candidate, ready to run on `arrange`'s weights and a problem's inputs.

    `run` returns a MoE layer's output, or a router's weights and ids. `first_stage`, if
    given, runs the layer only up to its second GEMM, which yields stage times.
    """

    run: Callable[[Any, Any], Any]
    first_stage: Callable[[Any, Any], object] | None = None


class _LoadedLayer(NamedTuple):
    """A layer's weights on the device, and the caches of all that is made from them."""

    plain: Any
    copies: list[Any]
    case: Callable[[Shape, int, Routes, Numerics], tuple[Any, Callable[[Any], float]]]
    cycle: Callable[[Shape], list[tuple[Any, Any]]]
    timed_judge: Callable[[Shape, Numerics], Callable[[Any], float]]
    stopwatches: Callable[[Shape, Candidate], list[Stopwatch]]


class TorchRunner(Runner):
    """Owns the data, the accuracy rules and the clock. A backend adds how to launch."""

    torch_device: ClassVar[str] = "cuda"
    # The scale of per-tensor FP8 activations, where the engine does not find it from each call.
    input_scale: ClassVar[float | None] = None

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if self.torch_device == "cpu":
            # Threads that wait for a busy core would swamp the differences between candidates.
            torch.set_num_threads(1)
        self._loaded: dict[Shape, _LoadedLayer] = {}
        self._held: set[Shape] = set()
        self._layer: _LoadedLayer
        self._numerics_of = lru_cache(Numerics.of)

    @abstractmethod
    def launcher(self, shape: Shape, candidate: Candidate) -> AbstractContextManager[Launcher]:
        """Makes the engine run `candidate` until the context ends."""

    def plain_weights(self, shape: Shape) -> Any:
        """The layer's MoeWeights or RouterWeights, as the reference takes them."""
        return problem_for(shape, self.torch_device).weights()

    def arrange(self, shape: Shape, weights: Any) -> Any:
        """A copy of the plain MoeWeights or RouterWeights in the engine's layout."""
        return copied(weights)

    def numerics(self, shape: Shape, candidate: Candidate) -> Numerics:
        """How `candidate` rounds. References are kept by this value, so keep it stable."""
        if not isinstance(shape, MoeShape) or shape.quant is None:
            return Numerics()
        fp8 = torch_dtype(FP8_FNUZ if shape.q_dtype_a == FP8_FNUZ else FP8)
        dtype = torch_dtype(shape.dtype)
        return self._numerics_of(shape.quant, dtype, fp8, shape.quant_block, self.input_scale)

    def odd_token(self, shape: Shape) -> int:
        """A token count of the shape's bucket that is no power of two, if it has one."""
        return shape.token - 1 if shape.token > 2 and shape.token.bit_count() == 1 else shape.token

    def prepare_to_compile(self) -> None:
        if self.torch_device == "cuda":
            from triton.runtime.cache import triton_key

            triton_key()  # Its first call is slow: it hashes all of Triton.

    def memory_needed(self, shape: Shape) -> int:
        problem = problem_for(shape, self.torch_device)
        return 2 * problem.weight_bytes() + problem.working_bytes(shape.token)

    def hold(self, shapes: Sequence[Shape]) -> bool:
        needs: dict[Shape, int] = {}
        for shape in shapes:
            needs[shape.layer()] = max(needs.get(shape.layer(), 0), self.memory_needed(shape))
        room = HELD_MEMORY_SHARE * self.device().memory_bytes
        self._held = set(needs) if sum(needs.values()) <= room else set()
        return bool(self._held)

    def foreign_load(self) -> str | None:
        return foreign_gpu_load() if self.torch_device == "cuda" else None

    def check(self, shape: Shape, candidate: Candidate, *, thorough: bool = False) -> float:
        self._load(shape)
        cases = [(shape.token, Routes.EQUAL)]
        if saturating_gain(shape):
            cases.append((shape.token, Routes.SATURATED))
        if thorough:
            cases += [(self.odd_token(shape), Routes.UNEQUAL), (shape.token, Routes.LOPSIDED)]
        errors = []
        with self.launcher(shape, candidate) as launcher:
            for token, routing in cases:
                numerics = self.numerics(shape, candidate)
                inputs, judge = self._layer.case(shape, token, routing, numerics)
                with poisoned_allocations():
                    out = launcher.run(self._copies[0], inputs)
                errors.append(_judged(judge, f"{counted(token, 'token')}, {routing.value}", out))
        return max(errors)

    def time(self, shape: Shape, candidate: Candidate, count: int) -> list[Timing]:
        self._load(shape)
        if self.torch_device == "cuda":  # A graph replays the kernels that it captured.
            return [_timing(*self._layer.stopwatches(shape, candidate)) for _ in range(count)]
        with self.launcher(shape, candidate) as launcher:
            stopwatches = self._stopwatches_of(shape, candidate, launcher)
            return [_timing(*stopwatches) for _ in range(count)]

    @cached_property
    def _clock(self) -> Clock:
        return GraphClock() if self.torch_device == "cuda" else WallClock()

    @property
    def _copies(self) -> list[Any]:
        return self._layer.copies

    def _load(self, shape: Shape) -> None:
        """Makes the shape's layer the current one. Loading one frees those that are not held."""
        if (layer := shape.layer()) not in self._loaded:
            self.__dict__.pop("_layer", None)
            kept = self._held if layer in self._held else ()
            self._loaded = {name: each for name, each in self._loaded.items() if name in kept}
            if self.torch_device == "cuda" and not self._loaded:
                self.__dict__.pop("_clock", None)  # This frees the last layer's graph memory.
                torch.cuda.empty_cache()
            self._loaded[layer] = self._new_layer(shape)
        self._layer = self._loaded[layer]

    def _new_layer(self, shape: Shape) -> _LoadedLayer:
        problem = problem_for(shape, self.torch_device)
        plain = self.plain_weights(shape)
        # Weights that fit in the cache are copied, so that a cycle's calls do not warm it.
        wanted = -(-3 * self._clock.cache_bytes // max(problem.weight_bytes(), 1))
        copies = min(max(wanted, 1), self._clock.cycle)
        return _LoadedLayer(
            plain,
            [self.arrange(shape, plain) for _ in range(copies)],
            lru_cache(KEPT_REFERENCES)(self._make_case),
            lru_cache(KEPT_REFERENCES)(self._make_cycle),
            lru_cache(KEPT_REFERENCES)(self._make_timed_judge),
            lru_cache(KEPT_STOPWATCHES)(self._make_stopwatches),
        )

    def _make_case(
        self, shape: Shape, token: int, routing: Routes, numerics: Numerics
    ) -> tuple[Any, Callable[[Any], float]]:
        problem = problem_for(shape, self.torch_device)
        inputs = problem.inputs(token, routing)
        return inputs, problem.judge(self._layer.plain, inputs, numerics)

    def _make_cycle(self, shape: Shape) -> list[tuple[Any, Any]]:
        count = self._clock.cycle
        if len(self._copies) == 1 and _averages_its_routing(shape):
            count = min(count, SHORT_CYCLE)
        calls = problem_for(shape, self.torch_device).timing_inputs(shape.token, count)
        return [(self._copies[i % len(self._copies)], inputs) for i, inputs in enumerate(calls)]

    def _make_timed_judge(self, shape: Shape, numerics: Numerics) -> Callable[[Any], float]:
        _, inputs = self._layer.cycle(shape)[-1]
        judge = problem_for(shape, self.torch_device).judge(self._layer.plain, inputs, numerics)
        return partial(_judged, judge, "as timed")

    def _make_stopwatches(self, shape: Shape, candidate: Candidate) -> list[Stopwatch]:
        with self.launcher(shape, candidate) as launcher:
            stopwatches = self._stopwatches_of(shape, candidate, launcher)
        # A graph holds addresses, not tensors, so its inputs must outlive it.
        return [partial(_holding, self._layer.cycle(shape), each) for each in stopwatches]

    def _stopwatches_of(
        self, shape: Shape, candidate: Candidate, launcher: Launcher
    ) -> list[Stopwatch]:
        judges = self._layer.timed_judge(shape, self.numerics(shape, candidate)), None
        cycle = self._layer.cycle(shape)
        return [
            self._clock.stopwatch([partial(run, *call) for call in cycle], judge)
            for run, judge in zip(launcher, judges, strict=True)
            if run is not None
        ]


def _averages_its_routing(shape: Shape) -> bool:
    """Whether one call keeps so many experts busy that its time hardly varies with the routing."""
    if not isinstance(shape, MoeShape) or shape.expert < MANY_EXPERTS:
        return False
    return shape.token * shape.topk >= BUSY_TOKENS * shape.global_experts


def _judged(judge: Callable[[Any], float], case: str, output: Any) -> float:
    try:
        return judge(output)
    except WrongResult as error:
        raise WrongResult(f"{error} ({case})") from None


def _holding(data: object, stopwatch: Stopwatch) -> float:
    """Calls `stopwatch`. A partial of this function keeps `data` alive."""
    return stopwatch()


def _timing(whole: Stopwatch, first_stage: Stopwatch | None = None) -> Timing:
    us = whole()
    if first_stage is None:
        return Timing(us)
    us1 = min(first_stage(), us)
    return Timing(us, (us1, us - us1))
