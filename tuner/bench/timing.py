"""One round's times: a batch is sent at once, and decodes a fixed number of tokens."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

from moetune.kernels.engines.common.server import Tokens
from moetune.tuner.bench.client import Mark, ServerClient

# At batch 128 and 2 ms a step, an event for each token would be 64,000 a second. That would
# time the server's HTTP layer and this client, and not the model.
TOKENS_PER_EVENT = 16
NEW_TOKENS = 1 + 5 * TOKENS_PER_EVENT
STEPS_AHEAD = 2
# How a server splits a batch's arrivals varies, so a first token is timed several times. That
# takes up to about this share of the round's own time.
MOST_FIRST_TOKENS, FIRST_TOKENS_SHARE = 9, 0.5


@dataclass(frozen=True)
class Times:
    """`ran_together` is false if some sequences ended before the whole batch was decoding."""

    tpot_ms: float
    ttft_ms: float
    throughput: float
    ran_together: bool = True


def time_batch(client: ServerClient, prompts: Sequence[Tokens]) -> Times:
    marks = client.stream(prompts, NEW_TOKENS, TOKENS_PER_EVENT)
    if (times := times_of(marks)) is None:
        raise client.process.failure("sent each sequence in one piece, so it cannot be timed")
    # An engine launches steps ahead, and the last ones would run into the next request.
    pause_s, firsts = STEPS_AHEAD * times.tpot_ms / 1e3, [times.ttft_ms]
    time.sleep(pause_s)
    prefill_s, round_s = (max(each[end].seconds for each in marks) for end in (0, -1))
    for _ in range(min(MOST_FIRST_TOKENS - 1, round(FIRST_TOKENS_SHARE * round_s / prefill_s))):
        firsts.append(_ttft_ms(client.stream(prompts, 1, TOKENS_PER_EVENT)))
        time.sleep(pause_s)
    return replace(times, ttft_ms=median(firsts))


def times_of(sequences: Sequence[Sequence[Mark]]) -> Times | None:
    """The times, or None if no sequence arrived in pieces.

    Time per output token comes only from stretches in which every sequence was decoding, so it
    holds no prefill. It is their median, since one stall of the host would swamp a mean.
    """
    all_began = max(marks[0].seconds for marks in sequences)
    first_ended = min(marks[-1].seconds for marks in sequences)
    stretches = [stretch for marks in sequences for stretch in _stretches(marks)]
    if not stretches:
        return None
    steady = [(a, b) for a, b in stretches if all_began <= a.seconds and b.seconds <= first_ended]
    steps = ((b.seconds - a.seconds) / (b.tokens - a.tokens) for a, b in steady or stretches)
    tokens = sum(marks[-1].tokens for marks in sequences)
    return Times(
        tpot_ms=1e3 * median(steps),
        ttft_ms=_ttft_ms(sequences),
        throughput=tokens / max(marks[-1].seconds for marks in sequences),
        ran_together=bool(steady),
    )


def _ttft_ms(sequences: Sequence[Sequence[Mark]]) -> float:
    return 1e3 * fmean(marks[0].seconds for marks in sequences)


def _stretches(marks: Sequence[Mark]) -> Iterator[tuple[Mark, Mark]]:
    """Pairs of marks that are `TOKENS_PER_EVENT` apart, even if the server sends more events."""
    start = marks[0]
    for mark in marks[1:]:
        if mark.tokens - start.tokens >= TOKENS_PER_EVENT and mark.seconds > start.seconds:
            yield start, mark
            start = mark
