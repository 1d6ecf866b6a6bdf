"""A cheap first ranking of a layer's candidates, so that the joint posterior stays small."""

from collections import Counter
from collections.abc import Collection
from itertools import islice, product
from math import ceil, isqrt

import numpy as np

from moetune.tuner.search.encoding import ABSENT, ROLES, WHOLE, Encoding, Floats, Ints, Point
from moetune.tuner.search.gp import Posterior, expected_improvement
from moetune.tuner.search.observations import Observations

LEAST_WEIGHT = 1e-12  # nothing is ruled out for good
PAIRED_OPTIONS = 5  # options of each stage of a group that are paired up
BOUND_DEVIATIONS = 1.5  # those options are ranked by a lower confidence bound of this width


class Shortlist:
    """The `size` best untried `points` that `entries` can make, in equal shares for each shape.

    `weight` multiplies an entry's expected improvement, and is mostly its probability to run.
    The attribute has an element for every entry of the encoding, and a last one for ABSENT.
    """

    def __init__(
        self,
        encoding: Encoding,
        observations: Observations,
        posterior: Posterior,
        entries: Ints,
        weight: Floats,
        taken: Collection[Point],
        size: int,
    ) -> None:
        self._encoding, self._entries, self._taken = encoding, entries, taken
        self.weight = np.ones(len(encoding) + 1)
        self.weight[entries] = np.maximum(weight, LEAST_WEIGHT)
        mean, variance = np.zeros((2, len(encoding) + 1))
        mean[entries], variance[entries] = posterior.of_entries(entries)
        lower_bound = mean - BOUND_DEVIATIONS * np.sqrt(variance) - np.log(self.weight)
        points = np.concatenate([self._singles(), self._pairs(mean, lower_bound)])
        tasks, stock = encoding.task[points.max(1)], encoding.stock[points.max(1)].astype(int)
        margin = observations.to_beat[tasks, stock] - mean[points].sum(1)
        gain = self.weight[points].prod(1) * expected_improvement(margin, variance[points].sum(1))
        order = np.argsort(-gain, kind="stable")
        self.points: list[Point] = []
        for task in range(len(encoding.tasks)):
            ranked = (Point(*row.tolist()) for row in points[order[tasks[order] == task]])
            untried = (point for point in ranked if point not in taken)
            self.points += islice(untried, ceil(size / len(encoding.tasks)))

    def _singles(self) -> Ints:
        whole = self._entries[self._encoding.role[self._entries] == WHOLE]
        points = np.full((len(whole), len(ROLES)), ABSENT)
        points[:, WHOLE] = whole
        return points

    def _pairs(self, mean: Floats, lower_bound: Floats) -> Ints:
        """In each two-stage group, the pairs of its options with the best mean or bound."""
        encoding, entries = self._encoding, self._entries
        tried = Counter(int(encoding.block[max(point)]) for point in self._taken)
        pairs: list[tuple[int, ...]] = []
        for index, block in enumerate(encoding.blocks):
            stages = [
                entries[slice(*np.searchsorted(entries, (stage.start, stage.stop)))]
                for stage in block.stages
            ]
            if len(stages) == 1 or not (narrowest := min(map(len, stages))):
                continue
            # Wide enough that some pairs are still untried.
            width = PAIRED_OPTIONS + isqrt(tried[index])
            width = max(width, width * width // narrowest)
            best = [
                {
                    *own[np.argsort(lower_bound[own], kind="stable")[:width]],
                    own[mean[own].argmin()],
                }
                for own in stages
            ]
            pairs += product([ABSENT], *map(sorted, best))
        return np.array(pairs, dtype=np.int64).reshape(-1, len(ROLES))
