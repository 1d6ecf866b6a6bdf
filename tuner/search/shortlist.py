"""Narrows a layer's candidates down to those that are worth weighing against each other."""

from collections import Counter
from collections.abc import Collection
from itertools import islice, product
from math import ceil, isqrt

import numpy as np

from moetune.tuner.search.catalog import ABSENT, ROLES, WHOLE, Catalog, Floats, Ints, Point
from moetune.tuner.search.evidence import Evidence
from moetune.tuner.search.process import Posterior, improvement

LEAST_WORTH = 1e-12  # nothing is ruled out for good
PAIRED_OPTIONS = 5  # options of each stage of a group that are paired up
OPTIMISM = 1.5  # standard deviations by which those options are given the benefit of doubt


class Shortlist:
    """`points` are the `size` best that `entries` can make, in equal shares for each shape.

    `worth` discounts each entry's expected gain. The attribute has an element for every entry
    of the catalog, and a last one for ABSENT.
    """

    def __init__(
        self,
        catalog: Catalog,
        evidence: Evidence,
        posterior: Posterior,
        entries: Ints,
        worth: Floats,
        taken: Collection[Point],
        size: int,
    ) -> None:
        self._catalog, self._entries, self._taken = catalog, entries, taken
        self.worth = np.ones(len(catalog) + 1)
        self.worth[entries] = np.maximum(worth, LEAST_WORTH)
        mean, variance = np.zeros((2, len(catalog) + 1))
        mean[entries], variance[entries] = posterior.of_entries(entries)
        hope = mean - OPTIMISM * np.sqrt(variance) - np.log(self.worth)
        points = np.concatenate([self._singles(), self._pairs(mean, hope)])
        tasks, stock = catalog.task[points.max(1)], catalog.stock[points.max(1)].astype(int)
        margin = evidence.to_beat[tasks, stock] - mean[points].sum(1)
        gain = self.worth[points].prod(1) * improvement(margin, variance[points].sum(1))
        order = np.argsort(-gain, kind="stable")
        self.points: list[Point] = []
        for task in range(len(catalog.tasks)):
            ranked = (Point(*row.tolist()) for row in points[order[tasks[order] == task]])
            untried = (point for point in ranked if point not in taken)
            self.points += islice(untried, ceil(size / len(catalog.tasks)))

    def _singles(self) -> Ints:
        whole = self._entries[self._catalog.role[self._entries] == WHOLE]
        points = np.full((len(whole), len(ROLES)), ABSENT)
        points[:, WHOLE] = whole
        return points

    def _pairs(self, mean: Floats, hope: Floats) -> Ints:
        """In each two-stage group, the pairs of its surest and its most hopeful options."""
        catalog, entries = self._catalog, self._entries
        tried = Counter(int(catalog.block[max(point)]) for point in self._taken)
        pairs: list[tuple[int, ...]] = []
        for index, block in enumerate(catalog.blocks):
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
                {*own[np.argsort(hope[own], kind="stable")[:width]], own[mean[own].argmin()]}
                for own in stages
            ]
            pairs += product([ABSENT], *map(sorted, best))
        return np.array(pairs, dtype=np.int64).reshape(-1, len(ROLES))
