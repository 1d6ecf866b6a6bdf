"""One round's times: a batch is sent at once, and decodes a fixed number of tokens.

A host stalls now and then, and an engine may compile a kernel for a new count of tokens. Either
would swamp a mean or a total, so every figure is made of medians.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, median, median_low

from moetune.kernels.engines.common.server import Tokens
from moetune.tuner.bench.client import Mark, ServerClient

# At batch 128 and 2 ms a step, an event for each token would be 64,000 a second. That would
# time the server's HTTP layer and this client, and not the model.
TOKENS_PER_EVENT = 8
NEW_TOKENS = 1 + 10 * TOKENS_PER_EVENT
STEPS_AHEAD = 2
# Within these limits, a batch's prefill is repeated for about this share of the round's time.
FEWEST_REPEATS, MOST_REPEATS, REPEATS_SHARE = 3, 8, 0.5

# The progress of each sequence of one request.
Reply = Sequence[Sequence[Mark]]


@dataclass(frozen=True)
class Times:
    """`ran_together` is false if some sequences ended before the whole batch was decoding."""

    tpot_ms: float
    ttft_ms: float
    throughput: float
    ran_together: bool = True


def time_batch(client: ServerClient, prompts: Sequence[Tokens]) -> Times:
    whole = client.stream(prompts, NEW_TOKENS, TOKENS_PER_EVENT)
    if not any(any(_stretches(marks)) for marks in whole):
        raise client.process.failure("sent each sequence in one piece, so it cannot be timed")
    step_s, repeats = times_of(whole).tpot_ms / 1e3, list[Reply]()
    # An engine launches steps ahead, and the last ones would run into the next request.
    time.sleep(STEPS_AHEAD * step_s)
    while len(repeats) < _repeats_wanted(min(map(_prefill_s, [whole, *repeats])), step_s):
        repeats.append(client.stream(prompts, 1, TOKENS_PER_EVENT))
        time.sleep(STEPS_AHEAD * step_s)
    return times_of(whole, repeats)


def times_of(whole: Reply, repeats: Sequence[Reply] = ()) -> Times:
    """The times of a batch that was decoded once, and prefilled again in `repeats`.

    Time per output token comes only from stretches in which every sequence was decoding, so it
    holds no prefill.
    """
    all_began, ends = _prefill_s(whole), [marks[-1].seconds for marks in whole]
    stretches = [stretch for marks in whole for stretch in _stretches(marks)]
    first_ended, prefills = min(ends), [whole, *repeats]
    steady = [(a, b) for a, b in stretches if all_began <= a.seconds and b.seconds <= first_ended]
    step_s = median(
        (b.seconds - a.seconds) / (b.tokens - a.tokens) for a, b in steady or stretches
    )
    usual_s = median_low(map(_prefill_s, prefills)) + (NEW_TOKENS - 1) * step_s
    return Times(
        tpot_ms=1e3 * step_s,
        ttft_ms=1e3 * median_low(fmean(marks[0].seconds for marks in each) for each in prefills),
        throughput=len(whole) * NEW_TOKENS / (usual_s if steady else max(ends)),
        ran_together=bool(steady),
    )


def _prefill_s(reply: Reply) -> float:
    return max(marks[0].seconds for marks in reply)


def _repeats_wanted(prefill_s: float, step_s: float) -> int:
    affordable = round(REPEATS_SHARE * (1 + NEW_TOKENS * step_s / prefill_s))
    return min(max(affordable, FEWEST_REPEATS), MOST_REPEATS)


def _stretches(marks: Sequence[Mark]) -> Iterator[tuple[Mark, Mark]]:
    """Pairs of marks that are `TOKENS_PER_EVENT` apart, even if the server sends more events."""
    start = marks[0]
    for mark in marks[1:]:
        if mark.tokens - start.tokens >= TOKENS_PER_EVENT and mark.seconds > start.seconds:
            yield start, mark
            start = mark
