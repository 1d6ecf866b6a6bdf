"""Whether an entrant answers as the baseline does.

A table has a row for each token count, and any one may be wrong. So an entrant reads prompts and
continues them at every power of two up to the largest batch. The baseline then scores the very
same tokens, which two servers that each chose their own would not share for long.

The baseline's own text is scored in the same way. That gives its own gap: what it costs to
batch the same tokens differently, with no change of kernels.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median, pstdev

from moetune.kernels.engines.common.server import Score, Scores, Tokens
from moetune.tuner.bench.client import NotANumber, ServerClient
from moetune.tuner.bench.prompts import Prompts
from moetune.tuner.bench.results import Answers

# Each batch size scores this many tokens of real text, and as many generated ones.
SCORED_TOKENS = 256
FEWEST_SEQUENCES, MOST_SEQUENCES = 4, 16
# vLLM can only score a prompt whole, and each token's logits take about a megabyte.
LONGEST_PROMPT = 256
# Answers differ above this many times the baseline's own gap, and above the least limit.
OWN_GAPS, LEAST_LIMIT = 2, 0.015
# A larger decode runs the kernels that a prefill runs, and so shows the baseline almost no gap.
LARGEST_UNLIKE_PREFILL = 32
# One batch size has few tokens, so its gap must pass the limit by this many standard errors.
STANDARD_ERRORS = 3
# An impossible token's log-probability is -9999 or -inf, which would swamp a mean.
LARGEST_GAP = 20.0
REPEATED_TOKENS = 16
PHASES = ("prefill", "decode")


@dataclass(frozen=True)
class Sample:
    """What an entrant made of some prompts at one batch size. No `scores` stands for a NaN."""

    batch: int
    tail: int
    prompts: Sequence[Tokens]
    scores: Sequence[Scores] | None


# For each batch size and phase, an entrant's score of each token and the baseline's.
Comparison = Mapping[tuple[int, str], Sequence[tuple[Score, Score]] | None]


def checked_batches(batches: Iterable[int], largest: int) -> list[int]:
    return sorted({*batches, *(2**power for power in range(largest.bit_length()))})


def take_sample(client: ServerClient, prompts: Prompts, batch: int) -> Sample:
    """Samples at temperature 1, since greedy tokens are so likely that a fault hardly shows."""
    count = batch * math.ceil(FEWEST_SEQUENCES / batch)
    drawn = prompts.draw(count, seed=f"answers {batch}", longest=LONGEST_PROMPT)
    kept = min(count, MOST_SEQUENCES)
    tail, scores = SCORED_TOKENS // kept, []
    try:
        for first in range(0, count, batch):
            scores += client.score(drawn[first : first + batch], tail, tail, temperature=1.0)
    except NotANumber:
        return Sample(batch, tail, [], None)
    # A fault may touch only some rows of a batch, such as those of its last tile.
    places = [place * (count - 1) // (kept - 1) for place in range(kept)]
    return Sample(batch, tail, [drawn[i] for i in places], [scores[i] for i in places])


def compare(baseline: ServerClient, samples: Iterable[Sample]) -> Comparison:
    """Has the baseline score the samples' tokens. Raises NotANumber if it gives a NaN itself."""
    comparison: dict[tuple[int, str], list[tuple[Score, Score]] | None] = {}
    for sample in samples:
        if sample.scores is None:
            comparison[sample.batch, "NaN"] = None
            continue
        texts = [
            [*prompt, *(score.token for score in scores.generated)]
            for prompt, scores in zip(sample.prompts, sample.scores, strict=True)
        ]
        prefill, decode = [], []
        rescored = baseline.score(texts, 2 * sample.tail, 1, temperature=0.0)
        for own, theirs in zip(sample.scores, rescored, strict=True):
            # The first new token comes from the prefill too.
            pairs = list(zip([*own.prompt, *own.generated], theirs.prompt, strict=True))
            prefill += pairs[: len(own.prompt) + 1]
            decode += pairs[len(own.prompt) + 1 :]
        comparison |= {(sample.batch, "prefill"): prefill, (sample.batch, "decode"): decode}
    return comparison


def own_answers(own: Comparison) -> Answers:
    """The baseline against itself. Its gap is that of the phase in which it is larger.

    A prefill may give the same bits however it is batched, and then shows no noise at all. The
    median over batch sizes keeps a fault in one of the baseline's rows from raising the limit.
    """
    parts = {
        key: pairs for key, pairs in own.items() if pairs and key[0] <= LARGEST_UNLIKE_PREFILL
    }
    gaps = {
        phase: median(fmean(_gaps(pairs)) for (_, of), pairs in parts.items() if of == phase)
        for phase in PHASES
    }
    noisier = max(gaps, key=gaps.__getitem__)
    pairs = [pair for (_, phase), part in parts.items() if phase == noisier for pair in part]
    limit = max(OWN_GAPS * gaps[noisier], LEAST_LIMIT)
    return Answers(gap=gaps[noisier], agreement=_agreement(pairs), limit=limit, differ_in=[])


def judge(comparison: Comparison, limit: float) -> Answers:
    differ_in = [
        f"{phase} at batch {batch}"
        for (batch, phase), pairs in comparison.items()
        if pairs is None or _least_gap(_gaps(pairs)) > limit
    ]
    pairs = [pair for part in comparison.values() for pair in part or ()]
    gap = fmean(_gaps(pairs)) if pairs else LARGEST_GAP
    if gap > limit and not differ_in:
        differ_in = ["all batches together"]
    return Answers(gap=gap, agreement=_agreement(pairs), limit=limit, differ_in=differ_in)


def is_repeatable(client: ServerClient, prompts: Prompts) -> bool:
    """Whether a prompt, sent alone twice, gives the same log-probabilities to the last bit.

    Larger batches are not tried, since a server may split one in another way each time.
    """
    drawn = prompts.draw(2, seed="repeat", longest=LONGEST_PROMPT)
    try:
        first, second = (
            [client.score([prompt], REPEATED_TOKENS, REPEATED_TOKENS, 0.0) for prompt in drawn]
            for _ in range(2)
        )
    except NotANumber:
        return False
    return first == second


def _gaps(pairs: Iterable[tuple[Score, Score]]) -> list[float]:
    return [min(LARGEST_GAP, abs(ours.logprob - theirs.logprob)) for ours, theirs in pairs]


def _least_gap(gaps: Sequence[float]) -> float:
    return fmean(gaps) - STANDARD_ERRORS * pstdev(gaps) / math.sqrt(len(gaps))


def _agreement(pairs: Sequence[tuple[Score, Score]]) -> float:
    return fmean(ours.top_token == theirs.top_token for ours, theirs in pairs) if pairs else 0.0
