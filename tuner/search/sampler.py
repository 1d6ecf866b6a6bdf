"""The Optuna side of the search: one study a layer, and the sampler that fills it."""

import logging
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState
from threadpoolctl import ThreadpoolController

from moetune.kernels.results import Outcome
from moetune.tuner.search.batches import Batch
from moetune.tuner.search.catalog import ABSENT, Catalog, Point
from moetune.tuner.search.evidence import Evidence, Reading
from moetune.tuner.search.failures import chance_to_run
from moetune.tuner.search.pacing import Order
from moetune.tuner.search.process import Kernel, Posterior
from moetune.tuner.search.shortlist import Shortlist

SHORTLIST = 1200  # points whose joint posterior is worked out
REFIT_GROWTH = 1.3  # the kernel is fitted again once the evidence has grown by this factor
JITTER = 0.05  # the seed's say among variants that look about equally good

# BLAS sums in another order with more threads, and the same seed must give the same sweep on
# any machine. The limit holds for the whole process, so layers take turns.
_BLAS = ThreadpoolController()
_BLAS_LOCK = threading.Lock()

# Optuna announces each study on stderr. Only ours are hushed.
STUDY_NAME = "moetune-layer"
logging.getLogger(optuna.storages.InMemoryStorage.__module__).addFilter(
    lambda record: STUDY_NAME not in record.getMessage()
)


class LayerSampler(optuna.samplers.BaseSampler):
    """Samples whole batches from one Gaussian process that spans a layer's token counts.

    A trial's parameters are a `Point`. `plan` reads the study and queues a batch, which the
    following `study.ask` calls hand out. Running trials count as about to be measured.
    """

    def __init__(self, catalog: Catalog, seed: int) -> None:
        self._catalog = catalog
        self._kernel, self._fitted_on = Kernel(catalog), 0
        self._queue: deque[Point] = deque()
        draws = np.random.default_rng(seed % 2**64).standard_normal(len(catalog))
        self._favour = np.exp(JITTER * draws)[catalog.variant]
        entry = IntDistribution(ABSENT, max(len(catalog) - 1, 0))
        self.distributions: dict[str, BaseDistribution] = dict.fromkeys(Point._fields, entry)

    def plan(self, study: optuna.Study, order: Order) -> int:
        """Queue as much of `order` as the space allows, and say how many trials that is."""
        trials = {Point(**trial.params): trial for trial in study.get_trials(deepcopy=False)}
        pending = [point for point, trial in trials.items() if not trial.state.is_finished()]
        readings = {p: _reading(t) for p, t in trials.items() if t.state.is_finished()}
        if not any(readings.values()):
            # With nothing to go by, search around the first guesses as if they were all good.
            readings.update(dict.fromkeys(pending, Reading(2.0, (1.0, 1.0))))
        with _BLAS_LOCK, _BLAS.limit(limits=1, user_api="blas"):
            evidence = Evidence(self._catalog, readings)
            sure = [p for p in evidence.recombined if order.last and p not in trials]
            sure = sure[: order.trials]
            rest = order._replace(trials=order.trials - len(sure))
            picked = self._pick(evidence, {*trials, *sure}, pending + sure, rest)
        self._queue = deque(sure + picked)
        return len(self._queue)

    def _pick(
        self, evidence: Evidence, taken: set[Point], pending: list[Point], order: Order
    ) -> list[Point]:
        catalog = self._catalog
        if len(evidence.values) > REFIT_GROWTH * self._fitted_on and evidence.values.any():
            self._kernel = self._kernel.fitted(evidence.points, evidence.values)
            self._fitted_on = len(evidence.values)
        posterior = Posterior(self._kernel, evidence.points, evidence.values)
        compiled = np.zeros(catalog.key_count, bool)
        compiled[catalog.key[[entry for point in taken for entry in point.entries]]] = True
        entries = np.flatnonzero(compiled[catalog.key] | (order.new_keys > 0))
        size = max(SHORTLIST, 2 * order.trials)
        worth = chance_to_run(catalog, evidence.readings, entries) * self._favour[entries]
        shortlist = Shortlist(catalog, evidence, posterior, entries, worth, taken, size)
        batch = Batch(catalog, evidence, posterior, shortlist, pending, compiled, order.new_keys)
        return batch.pick(order.trials, last=order.last)

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return self.distributions

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return self._queue.popleft()._asdict()

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        raise ValueError(f"{param_name} is not part of a point")


class LayerStudy:
    """Asks and tells in points. The study lives in memory; the lab keeps the lasting record."""

    def __init__(self, catalog: Catalog, seed: int) -> None:
        self._sampler = LayerSampler(catalog, seed)
        self._study = optuna.create_study(sampler=self._sampler, study_name=STUDY_NAME)
        self._running: dict[Point, optuna.Trial] = {}
        self._recalled: list[tuple[Point, Outcome]] = []

    def ask(self, order: Order) -> list[Point]:
        self._study.add_trials(self._finished(*trial) for trial in self._recalled)
        self._recalled.clear()
        planned = self._sampler.plan(self._study, order)
        return [self._start() for _ in range(planned)]

    def enqueue(self, points: Sequence[Point]) -> None:
        """Start trials that the sampler did not choose."""
        for point in points:
            self._study.enqueue_trial(point._asdict())
            self._start()

    def recall(self, point: Point, outcome: Outcome) -> None:
        """Add an earlier trial. It enters the study only if the sampler is ever asked."""
        self._recalled.append((point, outcome))

    def tell(self, point: Point, outcome: Outcome) -> None:
        trial = self._running.pop(point)
        if outcome.ok and outcome.us:
            trial.set_user_attr("stage_us", outcome.stage_us)
            self._study.tell(trial, outcome.us)
        else:
            self._study.tell(trial, state=TrialState.FAIL)

    def _finished(self, point: Point, outcome: Outcome) -> FrozenTrial:
        us = outcome.us if outcome.ok else None
        return optuna.trial.create_trial(
            state=TrialState.COMPLETE if us else TrialState.FAIL,
            value=us or None,
            params=point._asdict(),
            distributions=self._sampler.distributions,
            user_attrs={"stage_us": outcome.stage_us},
        )

    def _start(self) -> Point:
        trial = self._study.ask(self._sampler.distributions)
        point = Point(**trial.params)
        self._running[point] = trial
        return point


def _reading(trial: FrozenTrial) -> Reading | None:
    return Reading(trial.value, trial.user_attrs["stage_us"]) if trial.value else None
