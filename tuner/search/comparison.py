"""Whether one candidate is faster than another, from timings that were taken in turns."""

from collections.abc import Iterable
from math import exp, inf, log, sqrt
from statistics import fmean, variance
from typing import NamedTuple

from moetune.kernels.results import Outcome

TRIMMED = 0.2  # of the timings at each end, so that a stall passes for neither noise nor a loss
# Candidates are compared up to three times as their timings accumulate. At this many standard
# errors, those three looks together call an equal candidate faster about 3% of the time.
STANDARD_ERRORS = 2.4
LEAST_GAIN = 0.002  # timers drift by this much even where their samples agree


class Comparison(NamedTuple):
    """`gain` is the slower time over the faster, less one. Chance alone can reach `noise`."""

    gain: float
    noise: float

    def shows(self, least_gain: float = 0.0) -> bool:
        """Whether the gain is more than the noise, and at least `least_gain`."""
        return self.gain > max(self.noise, LEAST_GAIN) and self.gain >= least_gain


def compare(old: Outcome, new: Outcome) -> Comparison:
    """How much faster `new` is: Yuen's trimmed-mean test, on the logarithms of the times."""
    (old_mean, old_error), (new_mean, new_error) = map(_trimmed_mean, (old, new))
    noise = STANDARD_ERRORS * sqrt(old_error + new_error)
    return Comparison(exp(old_mean - new_mean) - 1, noise)


def pooled(outcomes: Iterable[Outcome]) -> Outcome:
    """One candidate's timings from several heats as one outcome."""
    first, *others = outcomes
    timings = sum((other.timings for other in others), first.timings)
    return Outcome(first.status, timings, first.error)


def _trimmed_mean(outcome: Outcome) -> tuple[float, float]:
    """The trimmed mean of the log times, and its squared standard error."""
    logs = sorted(log(timing.us) for timing in outcome.timings)
    cut = int(TRIMMED * len(logs))
    kept = logs[cut : len(logs) - cut]
    if len(kept) < 2:
        return kept[0], inf
    winsorised = [kept[0]] * cut + kept + [kept[-1]] * cut
    spread = variance(winsorised) * (len(logs) - 1)
    return fmean(kept), spread / (len(kept) * (len(kept) - 1))
