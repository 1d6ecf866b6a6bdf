"""The Optuna samplers of a layer's study. Each proposes only legal, untried candidates."""

import threading
from abc import abstractmethod
from collections import Counter, deque
from functools import cached_property
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial
from threadpoolctl import ThreadpoolController

from moetune.kernels.results import Timing
from moetune.tuner.search.acquisition import BatchAcquisition
from moetune.tuner.search.budget import BatchLimits
from moetune.tuner.search.encoding import Block, Encoding, Floats, Point
from moetune.tuner.search.feasibility import probability_to_run
from moetune.tuner.search.gp import Posterior, Prior
from moetune.tuner.search.observations import Observations
from moetune.tuner.search.parameters import Distributions, distributions_of, parameters_of
from moetune.tuner.search.shortlist import Shortlist

SHORTLIST = 1200  # points whose joint posterior is worked out
REFIT_GROWTH = 1.3  # the hyperparameters are fitted again once the data has grown by this factor
JITTER = 0.05  # the seed's say among variants that look about equally good

# BLAS sums in another order with more threads, and the same seed must give the same sweep on
# any machine. The limit holds for the whole process, so layers take turns.
_BLAS = ThreadpoolController()
_BLAS_LOCK = threading.Lock()


class LayerSampler(BaseSampler):
    """A sampler over an encoding's points. `prepare` comes before each batch of `study.ask`."""

    def __init__(self, encoding: Encoding) -> None:
        self.encoding = encoding
        self.distributions = distributions_of(
            self._parameters(point) for point in encoding.covering_points()
        )
        self.last_point = Point()

    @abstractmethod
    def prepare(self, study: optuna.Study, limits: BatchLimits) -> int:
        """How many of the batch's trials the space still allows."""

    @abstractmethod
    def _sample(self, study: optuna.Study, trial: FrozenTrial) -> Point: ...

    def parameters(self, point: Point) -> dict[str, Any]:
        """A point's value in each of the `distributions`."""
        own = self._parameters(point)
        return {name: own.get(name) for name in self.distributions}

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> Distributions:
        return self.distributions

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: Distributions
    ) -> dict[str, Any]:
        self.last_point = self._sample(study, trial)
        return self.parameters(self.last_point)

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        raise ValueError(f"{param_name} is not a parameter of this layer")

    def _parameters(self, point: Point) -> dict[str, Any]:
        token = self.encoding.tasks[self.encoding.task_of(point)].shape.token
        return parameters_of(token, self.encoding.candidate(point))


class GpSampler(LayerSampler):
    """Batched expected improvement under one Gaussian process for all of a layer's shapes."""

    def __init__(self, encoding: Encoding, seed: int) -> None:
        super().__init__(encoding)
        self._prior, self._fitted_on = Prior(encoding), 0
        self._batch: deque[Point] = deque()
        draws = np.random.default_rng(seed % 2**64).standard_normal(len(encoding))
        self._jitter = np.exp(JITTER * draws)[encoding.variant]

    def prepare(self, study: optuna.Study, limits: BatchLimits) -> int:
        trials = _by_point(study)
        pending = [point for point, trial in trials.items() if not trial.state.is_finished()]
        times = {p: _time_of(t) for p, t in trials.items() if t.state.is_finished()}
        if not any(times.values()):
            # With nothing to go by, search around the warm starts as if they were all good.
            times.update(dict.fromkeys(pending, Timing(2.0, (1.0, 1.0))))
        with _BLAS_LOCK, _BLAS.limit(limits=1, user_api="blas"):
            observations = Observations(self.encoding, times)
            sure = [p for p in observations.recombined if limits.last and p not in trials]
            sure = sure[: limits.trials]
            rest = limits._replace(trials=limits.trials - len(sure))
            picked = self._pick(observations, {*trials, *sure}, pending + sure, rest)
        self._batch = deque(sure + picked)
        return len(self._batch)

    def _sample(self, study: optuna.Study, trial: FrozenTrial) -> Point:
        return self._batch.popleft()

    def _pick(
        self, observed: Observations, taken: set[Point], pending: list[Point], limits: BatchLimits
    ) -> list[Point]:
        encoding = self.encoding
        if len(observed.values) > REFIT_GROWTH * self._fitted_on and observed.values.any():
            self._prior = self._prior.fitted(observed.points, observed.values)
            self._fitted_on = len(observed.values)
        posterior = Posterior(self._prior, observed.points, observed.values)
        compiled = np.zeros(encoding.key_count, bool)
        compiled[encoding.key[[entry for point in taken for entry in point.entries]]] = True
        entries = np.flatnonzero(compiled[encoding.key] | (limits.new_keys > 0))
        size = max(SHORTLIST, 2 * limits.trials)
        weight = probability_to_run(encoding, observed.readings, entries) * self._jitter[entries]
        shortlist = Shortlist(encoding, observed, posterior, entries, weight, taken, size)
        acquisition = BatchAcquisition(
            encoding, observed, posterior, shortlist, pending, compiled, limits.new_keys
        )
        return acquisition.pick(limits.trials, last=limits.last)


class NearestLegalSampler(LayerSampler):
    """One of Optuna's own samplers, each of whose samples moves to the nearest untried candidate.

    Those samplers draw from a box, where a space allows only some combinations. The shape with
    the fewest trials goes next. There is no limit on compiles.
    """

    def __init__(self, encoding: Encoding, sampler: BaseSampler, seed: int) -> None:
        super().__init__(encoding)
        self._sampler, self._random = sampler, np.random.default_rng(seed % 2**64)
        self._taken: set[Point] = set()

    def prepare(self, study: optuna.Study, limits: BatchLimits) -> int:
        self._taken = set(_by_point(study))
        size = sum(len(block.group) for block in self.encoding.blocks)
        return min(limits.trials, size - len(self._taken))

    def _sample(self, study: optuna.Study, trial: FrozenTrial) -> Point:
        encoding = self.encoding
        distance = 1e-6 * self._random.random(len(encoding))  # The seed breaks ties.
        for name, distribution in self.distributions.items():
            if name != "token":
                wanted = self._sampler.sample_independent(study, trial, name, distribution)
                gap = np.abs(self._coordinates[name] - _coordinate(distribution, wanted))
                distance += np.nan_to_num(np.minimum(gap, 1))
        by_task = Counter(map(encoding.task_of, self._taken))
        by_block = Counter(int(encoding.block[max(point)]) for point in self._taken)
        unfilled = [b for i, b in enumerate(encoding.blocks) if by_block[i] < len(b.group)]
        task = min((block.task for block in unfilled), key=by_task.__getitem__)
        points = (self._nearest(block, distance) for block in unfilled if block.task == task)
        point = min(points, key=lambda point: distance[point.entries].mean())
        self._taken.add(point)
        return point

    def _nearest(self, block: Block, distance: Floats) -> Point:
        """The untried point of a block whose entries are nearest in sum."""
        width = len(self._taken) + 1
        stages = [stage.start + distance[stage].argsort()[:width] for stage in block.stages]
        grid = np.stack(np.meshgrid(*stages), axis=-1).reshape(-1, len(stages))
        ranked = (block.point(row.tolist()) for row in grid[distance[grid].sum(1).argsort()])
        return next(point for point in ranked if point not in self._taken)

    @cached_property
    def _coordinates(self) -> dict[str, Floats]:
        """Each entry's place on each parameter's axis, or NaN where the other stage sets it."""
        columns = {name: np.full(len(self.encoding), np.nan) for name in self.distributions}
        for block in self.encoding.blocks:
            for stage, entries in enumerate(block.stages):
                points = [block.point_with(stage, entry) for entry in entries]
                rows = [self.parameters(point) for point in points]
                other = {"kernelName1", "kernelName2"} - {f"kernelName{stage + 1}"}
                for name in columns.keys() - other:
                    distribution = self.distributions[name]
                    columns[name][entries] = [_coordinate(distribution, r[name]) for r in rows]
        return columns


def sampler_named(name: str, encoding: Encoding, seed: int) -> LayerSampler:
    if name == "gp":
        return GpSampler(encoding, seed)
    optunas = {"tpe": TPESampler, "random": RandomSampler}
    return NearestLegalSampler(encoding, optunas[name](seed=seed), seed)


def _coordinate(distribution: BaseDistribution, value: Any) -> float:
    """From 0 to 1 along a range of numbers; whole steps between categories."""
    if not isinstance(distribution, IntDistribution):
        return distribution.to_internal_repr(value)
    scale = np.log if distribution.log else float
    low, high = scale(distribution.low), scale(distribution.high)
    return float((scale(value) - low) / (high - low))


def _by_point(study: optuna.Study) -> dict[Point, FrozenTrial]:
    trials = study.get_trials(deepcopy=False)
    return {Point(*trial.user_attrs["point"]): trial for trial in trials}


def _time_of(trial: FrozenTrial) -> Timing | None:
    attributes = trial.user_attrs
    return Timing(attributes["us"], attributes["stage_us"]) if "us" in attributes else None
