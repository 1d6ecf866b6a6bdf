"""Compares our routing with an engine's own.

Both sides get seeded terms. A model's own may not be loaded yet, or be too even to show a fault.
"""

import math

import torch
from torch import Tensor

from moetune.kernels.ops.router.launch import new_choices, select
from moetune.kernels.ops.router.selection import Scores
from moetune.kernels.reference import RouterTerms
from moetune.kernels.runtime.tensors import chip_of
from moetune.kernels.specs import Routing

# The share of tokens whose experts may differ, since two kernels round a near-tie differently.
# A bias, a group or a table that is read wrongly changes far more.
NEAR_TIES = 0.1
# The ordinary token ids that are drawn, beside any image's.
TEXT_IDS = 4


def seeded_scores(
    routing: Routing, tokens: int, experts: int, topk: int, device: torch.device | str
) -> Scores:
    """Random fp32 logits, with all else that `routing` reads."""
    chance = torch.Generator().manual_seed(0)

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=chance, dtype=torch.float32, device="cpu").to(device)

    # The ids start before an image's and end after them.
    first, last = routing.image_ids or (0, 0)
    known_ids = range(max(first - TEXT_IDS, 0), last + TEXT_IDS)
    token_ids = known_ids.start + torch.arange(tokens, device=device) % len(known_ids)
    table = None
    if routing.hashed:
        table = torch.zeros((known_ids.stop, topk), dtype=torch.int32, device=device)
        table[known_ids.start :] = normal(len(known_ids), experts).topk(topk).indices
    # A bias of about the scores' spread changes the choice, and does not make it alone.
    spread = 1 / experts if routing.scoring == "softmax" else 1 / 4
    terms = RouterTerms(
        bias=spread * normal(experts) if routing.biased else None,
        expert_scales=1 + normal(experts).tanh() / 2 if routing.expert_scales else None,
        expert_table=table,
        image_bias=spread * normal(experts) if routing.has_images else None,
    )
    return Scores(
        logits=normal(tokens, experts),
        routing=routing,
        terms=terms if any(each is not None for each in terms) else None,
        token_ids=token_ids.int() if routing.reads_token_ids else None,
    )


def gap_from(scores: Scores, weights: Tensor, ids: Tensor) -> float:
    """The largest difference from the engine's `weights`. Infinite if it chose other experts."""
    ours = new_choices(scores.logits, ids.size(1))
    select(chip_of(scores.logits.device), scores, ours)
    (our_ids, our_places), (their_ids, their_places) = ours.ids.sort(), ids.int().sort()
    is_same = (our_ids == their_ids).all(1)
    if is_same.float().mean() < 1 - NEAR_TIES:
        return math.inf
    gaps = ours.weights.gather(1, our_places) - weights.float().gather(1, their_places)
    return gaps[is_same].abs().max().nan_to_num(math.inf).item() / max(scores.routing.scale, 1)
