"""The trials so far as training data: losses against each shape's best, in warped units."""

from collections.abc import Mapping
from math import inf
from statistics import fmean, median

import numpy as np

from moetune.kernels.results import Timing
from moetune.tuner.search.encoding import (
    ABSENT,
    FIRST,
    SECOND,
    Encoding,
    Floats,
    Ints,
    Point,
    as_array,
    warp,
)

ANY_TIME = 2.0  # the value to beat for a shape on which nothing has run yet
# The model's cost is cubic in this. Beyond it, the slowest trials are thinned out.
MOST_OBSERVATIONS = 700


# None stands for a trial that failed.
Times = Mapping[Point, Timing | None]


class Observations:
    """The training data: `values` are the losses of `points` against their shape's best.

    A trial with stage times gives two points, each of one stage. `to_beat[task, stock]` is
    the value of a shape's best trial, overall (0) or among the stock groups (1). It counts
    the `recombined` points as tried: untried pairs of stages that have been timed.
    """

    def __init__(self, encoding: Encoding, readings: Times) -> None:
        self._encoding, self.readings = encoding, readings
        by_task: list[dict[Point, Timing]] = [{} for _ in encoding.tasks]
        for point, reading in readings.items():
            if reading is not None:
                by_task[encoding.task_of(point)][point] = reading
        self.to_beat = np.full((len(by_task), 2), ANY_TIME)
        self.recombined: list[Point] = []
        observed: dict[Point, list[float]] = {}
        for task, own in enumerate(by_task):
            for point, parts in _losses(own).items():
                for part, value in parts.items():
                    observed.setdefault(part, []).append(value)
                self._lower_the_bar(task, point, sum(parts.values()))
            for point in self._recombine(own):
                self.recombined.append(point)
                self._lower_the_bar(task, point, sum(fmean(observed[p]) for p in point.parts))
        self.has_stage_times = any(point not in readings for point in observed)
        values = np.array([fmean(repeats) for repeats in observed.values()])
        kept = _thinned(values)
        self.points, self.values = as_array(observed)[kept], values[kept]

    def parts_of(self, point: Point) -> list[Point]:
        """What a trial of `point` will give a time for."""
        return point.parts if self.has_stage_times else [point]

    def _lower_the_bar(self, task: int, point: Point, value: float) -> None:
        rivals = self.to_beat[task, : 1 + int(self._encoding.stock[max(point)])]
        np.minimum(rivals, value, out=rivals)

    def _recombine(self, readings: Mapping[Point, Timing]) -> list[Point]:
        """The untried pair of measured stages that should beat a shape's best, if one does."""
        encoding = self._encoding
        times: dict[int, list[float]] = {}
        for point, reading in readings.items():
            if shares := _shares(point, reading):
                for entry, share in zip(point.entries, shares, strict=True):
                    times.setdefault(entry, []).append(share)
        fastest: dict[tuple[int, int], tuple[float, int]] = {}
        for entry, repeats in times.items():
            place = (int(encoding.block[entry]), int(encoding.role[entry]))
            fastest[place] = min(fastest.get(place, (inf, entry)), (median(repeats), entry))
        pairs = [
            (us + fastest[block, SECOND][0], Point(ABSENT, entry, fastest[block, SECOND][1]))
            for (block, role), (us, entry) in fastest.items()
            if role == FIRST
        ]
        found = []
        for stock_only in (False, True):
            eligible = encoding.stock | (not stock_only)
            best = min((r.us for p, r in readings.items() if eligible[max(p)]), default=inf)
            found += sorted(
                (us, point)
                for us, point in pairs
                if us < best and eligible[max(point)] and point not in self.readings
            )[:1]
        return list(dict.fromkeys(point for _, point in found))


def _shares(point: Point, timing: Timing) -> tuple[float, float] | None:
    """A pair's two stage times, if known, adding up to the whole: each bears half of the rest."""
    if point.whole != ABSENT or len(timing.stage_us) != 2 or min(timing.stage_us) <= 0:
        return None
    first, second = timing.stage_us
    rest = (timing.us - first - second) / 2
    return first + rest, second + rest


def _losses(readings: Mapping[Point, Timing]) -> dict[Point, dict[Point, float]]:
    """For each trial of one shape, the value of each part of it that was timed."""
    shares = {p: s for p, r in readings.items() if (s := _shares(p, r))}
    floor = min((reading.us for reading in readings.values()), default=inf)
    stage_floors = [min(stage) for stage in zip(*shares.values(), strict=True)]
    # Where a one-stage kernel leads, the stages share the blame for the gap to it.
    gap = max(sum(stage_floors) - floor, 0.0) / 2
    ideal = min(floor, sum(stage_floors)) if sum(stage_floors) > 0 else floor
    losses = {}
    for point, reading in readings.items():
        if point in shares:
            losses[point] = {
                part: float(warp(2 * (us - least + gap) / floor)) / 2
                for part, us, least in zip(point.parts, shares[point], stage_floors, strict=True)
            }
        else:
            losses[point] = {point: float(warp((reading.us - ideal) / floor))}
    return losses


def _thinned(values: Floats) -> Ints:
    """The best half of what the model can hold, and an even sample of the rest."""
    if len(values) <= MOST_OBSERVATIONS:
        return np.arange(len(values))
    order, half = np.argsort(values, kind="stable"), MOST_OBSERVATIONS // 2
    return order[np.r_[:half, np.linspace(half, len(values) - 1, half).astype(int)]]
