"""A layer's Optuna study, with `ask` and `tell` in terms of an encoding's points."""

import logging
from collections.abc import Sequence

import optuna
from optuna.trial import TrialState

from moetune.kernels.results import Outcome
from moetune.tuner.search.budget import BatchLimits
from moetune.tuner.search.encoding import Encoding, Point
from moetune.tuner.search.samplers import sampler_named

# Optuna announces each study on stderr. Only ours are silenced.
STUDY_NAME = "moetune-layer"
logging.getLogger(optuna.storages.InMemoryStorage.__module__).addFilter(
    lambda record: STUDY_NAME not in record.getMessage()
)


class LayerStudy:
    """One in-memory study for all of a layer's token counts. The database is the lasting record.

    Its objective is a trial's time over the first good time of the same shape, so that token
    counts of any size compare.
    """

    def __init__(self, encoding: Encoding, sampler: str, seed: int) -> None:
        self._sampler = sampler_named(sampler, encoding, seed)
        self.study = optuna.create_study(sampler=self._sampler, study_name=STUDY_NAME)
        self._running: dict[Point, optuna.Trial] = {}
        self._first_us: dict[int, float] = {}

    def ask(self, limits: BatchLimits) -> list[Point]:
        """Start the trials that the sampler chooses."""
        return [self._start() for _ in range(self._sampler.prepare(self.study, limits))]

    def enqueue(self, points: Sequence[Point]) -> None:
        """Start trials that the sampler did not choose."""
        for point in points:
            self.study.enqueue_trial(self._sampler.parameters(point))
            self._start(point)

    def tell(self, point: Point, outcome: Outcome) -> None:
        trial = self._running.pop(point)
        if outcome.ok and (us := outcome.us):
            trial.set_user_attr("us", us)
            trial.set_user_attr("stage_us", outcome.stage_us)
            first_us = self._first_us.setdefault(self._sampler.encoding.task_of(point), us)
            self.study.tell(trial, us / first_us)
        else:
            self.study.tell(trial, state=TrialState.FAIL)

    def _start(self, point: Point | None = None) -> Point:
        trial = self.study.ask(self._sampler.distributions)
        if point is None:
            _ = trial.relative_params  # With no parameter that varies, nothing has sampled yet.
            point = self._sampler.last_point
        trial.set_user_attr("point", tuple(point))
        self._running[point] = trial
        return point
