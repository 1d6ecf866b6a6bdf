"""From paired rounds to gains, their confidence intervals, and a verdict on speed."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, median, stdev
from typing import NamedTuple

from scipy.special import stdtrit

from moetune.tuner.bench.results import BatchResult, Gain, Verdict
from moetune.tuner.bench.timing import Times

# A verdict reads a dozen intervals, so at 95% one would often stray by chance.
CONFIDENCE = 0.99
# The share of rounds that is left out at each end, so that a stalled one decides nothing.
TRIMMED = 1 / 8
# Two starts of one server differ a little, so a smaller change counts as none.
MARGIN = 0.02


class Round(NamedTuple):
    """Every entrant gets the same prompts in a round. No server restarts within a `stint`."""

    stint: int
    batch: int
    number: int


Rounds = Mapping[Round, Times]


def batch_results(rounds: Rounds, baseline: Rounds | None = None) -> list[BatchResult]:
    """An entrant's median times at each batch size, and its gains over the baseline."""
    results = []
    for batch in sorted({key.batch for key in rounds}):
        own = {key: times for key, times in rounds.items() if key.batch == batch}
        figures: dict[str, object] = {"batch": batch, "rounds": len(own)}
        for name, power in (("tpot_ms", 1), ("ttft_ms", 1), ("throughput", -1)):
            figures[name] = median(getattr(times, name) for times in own.values())
            if baseline:
                stints: dict[int, list[float]] = {}
                for key, times in own.items():
                    ratio = getattr(baseline[key], name) / getattr(times, name)
                    stints.setdefault(key.stint, []).append(ratio**power)
                figures[f"{name.removesuffix('_ms')}_gain"] = gain_of(list(stints.values()))
        results.append(BatchResult.model_validate(figures))
    return results


def gain_of(stints: Sequence[Sequence[float]]) -> Gain:
    """The gain from each stint's ratios: their trimmed geometric mean, with Tukey's t-interval.

    Rounds say nothing of what changes between one start of a server and the next. So the
    interval is widened to hold each stint's own gain.
    """
    logs = [sorted(map(math.log, ratios)) for ratios in stints]
    pooled = sorted(each for stint in logs for each in stint)
    kept = _trimmed(pooled)
    winsorised = [min(max(each, kept[0]), kept[-1]) for each in pooled]
    error = stdev(winsorised) * math.sqrt(len(pooled)) / len(kept)
    # Two noisy rounds could otherwise give an interval that no float can hold.
    half = min(float(stdtrit(len(kept) - 1, (1 + CONFIDENCE) / 2)) * error, math.log(1000))
    centre = fmean(kept)
    ends = [centre - half, centre + half, *(fmean(_trimmed(stint)) for stint in logs)]
    return Gain(value=math.exp(centre), low=math.exp(min(ends)), high=math.exp(max(ends)))


def is_precise(*gains: Gain | None) -> bool:
    """Whether more rounds are not needed, since every interval is within the margin."""
    return all(gain.high / gain.value <= 1 + MARGIN for gain in gains if gain)


def verdict_on_speed(results: Iterable[BatchResult]) -> Verdict:
    gains = [gain for result in results for gain in result.gains()]
    if any(gain.high < 1 - MARGIN for gain in gains):
        return Verdict.SLOWER
    return Verdict.FASTER if any(gain.low > 1 + MARGIN for gain in gains) else Verdict.NO_DIFFERENT


def _trimmed(ordered: Sequence[float]) -> Sequence[float]:
    cut = int(TRIMMED * len(ordered))
    return ordered[cut : len(ordered) - cut]
