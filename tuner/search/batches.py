"""Picks a batch of trials by expected improvement, across all of a layer's shapes."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import islice, product
from math import isqrt

import numpy as np
from scipy.special import ndtr

from moetune.tuner.search.catalog import (
    ABSENT,
    WHOLE,
    Catalog,
    Floats,
    Ints,
    Mask,
    Point,
    as_array,
)
from moetune.tuner.search.evidence import Evidence
from moetune.tuner.search.process import Posterior

SHORTLIST = 1200  # points whose joint posterior is worked out, in all
PAIRED_OPTIONS = 5  # options of each stage of a group that are paired up for the shortlist
OPTIMISM = 1.5  # standard deviations by which those options are given the benefit of doubt


class BatchPicker:
    """Each pick is the best given that the earlier ones will have been measured."""

    def __init__(
        self,
        catalog: Catalog,
        evidence: Evidence,
        posterior: Posterior,
        taken: Collection[Point],
        favour: Floats,
    ) -> None:
        self._catalog, self._evidence, self._posterior = catalog, evidence, posterior
        self._taken, self._favour = taken, favour

    def pick(
        self, count: int, compiled: Mask, new_keys: int, pending: Sequence[Point]
    ) -> list[Point]:
        """Up to `count` points that need at most `new_keys` keys outside `compiled`."""
        catalog = self._catalog
        entries = np.flatnonzero(compiled[catalog.key] | (new_keys > 0))
        worth = np.ones(len(catalog) + 1)  # the last serves ABSENT
        worth[entries] = self._evidence.chance_to_run(entries) * self._favour[entries]
        shortlist = self._shortlist(entries, worth, max(SHORTLIST, 2 * count))
        points = as_array([*pending, *shortlist])
        if not shortlist:
            return []
        belief = self._posterior.jointly(points)
        leads = points.max(1)
        tasks, stock = catalog.task[leads], catalog.stock[leads].astype(int)
        to_beat = self._to_beat()
        keys = np.where(points == ABSENT, catalog.key_count, catalog.key[points])
        compiled = np.append(compiled, True)
        chance, is_open = worth[points].prod(1), np.ones(len(points), bool)

        def take(index: int) -> None:
            is_open[index] = False
            belief.expect_result(index)
            rivals = to_beat[tasks[index], : 1 + stock[index]]
            np.minimum(rivals, belief.mean[index], out=rivals)

        for index in range(len(pending)):
            take(index)
        picked: list[int] = []
        while len(picked) < count:
            needed = (~compiled[keys]).sum(1)
            gain = chance * improvement(to_beat[tasks, stock] - belief.mean, belief.variance)
            gain[~is_open | (needed > new_keys)] = -1.0
            index = int(gain.argmax())
            if gain[index] < 0:
                break
            take(index)
            picked.append(index)
            new_keys -= needed[index]
            compiled[keys[index]] = True
        return [shortlist[index - len(pending)] for index in picked]

    def _to_beat(self) -> Floats:
        """Where nothing has run yet, any time at all is a gain."""
        return np.minimum(self._evidence.to_beat, 2.0)

    def _shortlist(self, entries: Ints, worth: Floats, size: int) -> list[Point]:
        """The untried points of each shape that look best, each entry judged on its own."""
        catalog = self._catalog
        mean, variance = np.zeros((2, len(catalog) + 1))
        mean[entries], variance[entries] = self._posterior.of_entries(entries)
        hope = mean - OPTIMISM * np.sqrt(variance) - np.log(worth)
        whole = entries[catalog.role[entries] == WHOLE]
        points = np.full((len(whole), 3), ABSENT)
        points[:, WHOLE] = whole
        points = np.concatenate([points, self._pairs(entries, mean, hope)])
        leads = points.max(1)
        tasks = catalog.task[leads]
        margin = self._to_beat()[tasks, catalog.stock[leads].astype(int)] - mean[points].sum(1)
        gain = worth[points].prod(1) * improvement(margin, variance[points].sum(1))
        order = np.argsort(-gain, kind="stable")
        shortlist: list[Point] = []
        for task in range(len(catalog.tasks)):
            ranked = (Point(*row.tolist()) for row in points[order[tasks[order] == task]])
            untried = (point for point in ranked if point not in self._taken)
            shortlist += islice(untried, -(-size // len(catalog.tasks)))
        return shortlist

    def _pairs(self, entries: Ints, mean: Floats, hope: Floats) -> Ints:
        """In each two-stage group, the pairs of its surest and its most hopeful options."""
        catalog = self._catalog
        tried = Counter(int(catalog.block[max(point)]) for point in self._taken)
        pairs: list[tuple[int, ...]] = []
        for index, block in enumerate(catalog.blocks):
            if len(block.stages) == 1:
                continue
            # Wide enough that some pairs are still untried.
            width = PAIRED_OPTIONS + isqrt(tried[index])
            stages = [
                entries[slice(*np.searchsorted(entries, (stage.start, stage.stop)))]
                for stage in block.stages
            ]
            if not (narrowest := min(map(len, stages))):
                continue
            width = max(width, width * width // narrowest)
            best = [
                sorted(
                    {*own[np.argsort(hope[own], kind="stable")[:width]], own[mean[own].argmin()]}
                )
                for own in stages
            ]
            pairs += product([ABSENT], *best)
        return np.array(pairs, dtype=np.int64).reshape(-1, 3)


def improvement(margin: Floats, variance: Floats) -> Floats:
    """The expected positive part of a normal variable."""
    spread = np.sqrt(variance)
    z = margin / spread
    return np.maximum(spread * (z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi)), 0.0)
