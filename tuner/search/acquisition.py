"""Picks a batch of trials by expected improvement, across all of a layer's shapes."""

from collections.abc import Sequence

import numpy as np

from moetune.tuner.search.encoding import ABSENT, Encoding, Mask, Point, as_array
from moetune.tuner.search.gp import BatchPosterior, Posterior, expected_improvement
from moetune.tuner.search.observations import Observations
from moetune.tuner.search.shortlist import Shortlist

# A shape's gains are divided by this power of its trials. The model has one scale for the whole
# layer, so it would spend on flat landscapes what the steep ones need.
TRIAL_COUNT_EXPONENT = 2.0


class BatchAcquisition:
    """A greedy choice of several trials, by the kriging believer heuristic.

    Each pick has the highest expected improvement, given that the `pending` trials and the
    earlier picks will turn out as predicted. The picks compile at most `new_keys` keys outside
    `compiled`.
    """

    def __init__(
        self,
        encoding: Encoding,
        observations: Observations,
        posterior: Posterior,
        shortlist: Shortlist,
        pending: Sequence[Point],
        compiled: Mask,
        new_keys: int,
    ) -> None:
        self._observations, self._new_keys = observations, new_keys
        listed = [*pending, *shortlist.points]
        # The stages that can be timed apart come last, and are never picked themselves.
        parts = (part for point in listed for part in observations.parts_of(point))
        self._rows = {point: row for row, point in enumerate(dict.fromkeys([*listed, *parts]))}
        self._points = points = as_array(self._rows)
        self._posterior = BatchPosterior(posterior, points)
        self._chance = shortlist.weight[points].prod(1)
        self._tasks = encoding.task[points.max(1)]
        self._stock = encoding.stock[points.max(1)].astype(int)
        self._to_beat = observations.to_beat.copy()
        # The last element of `_compiled` and of `_timed` serves ABSENT.
        self._keys = np.where(points == ABSENT, ABSENT, encoding.key[points])
        self._compiled = np.append(compiled, True)
        self._timed = np.zeros(len(encoding) + 1, bool)
        self._timed[observations.points] = self._timed[ABSENT] = True
        tried = encoding.task[as_array(observations.readings).max(1)]
        self._tried = np.bincount(tried, minlength=len(encoding.tasks))
        self._open = np.arange(len(points)) < len(listed)
        for index in range(len(pending)):
            self._take(index)

    def pick(self, count: int, *, last: bool) -> list[Point]:
        """Up to `count` points. Unless they are the `last`, stages can be paired up later."""
        picked: list[Point] = []
        while len(picked) < count:
            needed = (~self._compiled[self._keys]).sum(1)
            allowed = self._open & (needed <= self._new_keys)
            if not allowed.any():
                break
            margin = self._to_beat[self._tasks, self._stock] - self._posterior.mean
            gain = self._chance * expected_improvement(margin, self._posterior.variance)
            gain /= (1 + self._tried[self._tasks]) ** TRIAL_COUNT_EXPONENT
            index = int(np.where(allowed, gain, -1).argmax())
            if self._observations.has_stage_times and not last:
                untimed = allowed & self._with_untimed_partner(index)
                index = int(np.where(untimed, gain, -1).argmax()) if untimed.any() else index
            self._new_keys -= needed[index]
            self._take(index)
            picked.append(Point(*self._points[index].tolist()))
        return picked

    def _with_untimed_partner(self, index: int) -> Mask:
        """The pairs that share this pair's untimed kernel, and whose other is untimed too."""
        is_new = ~self._timed[self._points]
        same = (self._points == self._points[index])[:, is_new[index]].all(1)
        return same & (is_new.sum(1) == 2) & (is_new[index].sum() == 1)

    def _take(self, index: int) -> None:
        point = Point(*self._points[index].tolist())
        self._open[index] = False
        self._tried[self._tasks[index]] += 1
        self._compiled[self._keys[index]] = True
        self._timed[point.entries] = True
        for part in self._observations.parts_of(point):
            self._posterior.condition_on(self._rows[part])
        rivals = self._to_beat[self._tasks[index], : 1 + self._stock[index]]
        np.minimum(rivals, self._posterior.mean[index], out=rivals)
