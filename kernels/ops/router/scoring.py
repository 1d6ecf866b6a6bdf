"""Device code: turns a tile of logits into each token's experts and weights.

Every kernel that routes calls `choose`, whether it has loaded its logits or computed them.
Tiles are `[tokens, experts]`, and results `[tokens, topk]`, each padded to a power of two.
"""

import triton
import triton.language as tl

from moetune.kernels.ops.launch import padded_size
from moetune.kernels.reference import RouterTerms


@triton.jit
def choose(
    logits: tl.tensor,
    TERMS: RouterTerms,
    token_ids: tl.tensor,
    EXPERTS: tl.constexpr,
    TOPK: tl.constexpr,
    ROUTING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The device twin of `Routing`: the weights and the ids. `token_ids` is `[tokens, 1]`."""
    if ROUTING.is_plain_softmax:
        best, ids = _top_k(logits, EXPERTS, TOPK)
        top = tl.max(best, 1, keep_dims=True)
        live = tl.arange(0, ids.shape[1])[None, :] < TOPK
        weights = _exponentials(best, top, live)
        known = tl.arange(0, logits.shape[1])[None, :] < EXPERTS
        terms = (
            weights if ROUTING.renormalise else _exponentials(logits.to(tl.float32), top, known)
        )
        weights /= tl.sum(terms, 1, keep_dims=True)
    else:
        scores = _scores(logits.to(tl.float32), EXPERTS, ROUTING)
        weights, ids = _chosen(logits, scores, TERMS, token_ids, EXPERTS, TOPK, ROUTING)
        live = tl.arange(0, ids.shape[1])[None, :] < TOPK
        live &= (ids >= 0) & (ids < EXPERTS)  # A table may hold any number.
        weights = tl.where(live, weights, 0.0)
        if ROUTING.renormalise:
            total = tl.sum(weights, 1, keep_dims=True)
            weights /= tl.where(total > 0, total, 1.0)
    if ROUTING.expert_scales:
        weights *= tl.load(TERMS.expert_scales + ids, live, 0.0).to(tl.float32)
    if ROUTING.scale != 1:
        weights *= ROUTING.scale
    return weights, ids


@triton.jit
def _scores(logits: tl.tensor, EXPERTS: tl.constexpr, ROUTING: tl.constexpr) -> tl.tensor:
    if ROUTING.scoring == "sigmoid":
        return tl.sigmoid(logits)
    elif ROUTING.scoring == "sqrtsoftplus":
        # Far from 0, softplus is `z` or `exp(z)`, where the formula would overflow or round to 0.
        power = tl.exp(tl.minimum(logits, 20.0))
        softplus = tl.where(logits < -8.0, power, tl.log(1.0 + power))
        return tl.sqrt(tl.where(logits <= 20.0, softplus, logits))
    else:
        known = tl.arange(0, logits.shape[1])[None, :] < EXPERTS
        top = tl.max(tl.where(known, logits, -float("inf")), 1, keep_dims=True)
        terms = _exponentials(logits, top, known)
        return terms / tl.sum(terms, 1, keep_dims=True)


@triton.jit
def _chosen(
    logits: tl.tensor,
    scores: tl.tensor,
    TERMS: RouterTerms,
    token_ids: tl.tensor,
    EXPERTS: tl.constexpr,
    TOPK: tl.constexpr,
    ROUTING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The chosen experts' scores, and their ids."""
    experts = tl.arange(0, scores.shape[1])[None, :]
    # Scores rise with their logits, which rounding has not yet tied.
    merits = logits
    if ROUTING.biased:
        merits = scores + tl.load(TERMS.bias + experts, experts < EXPERTS, 0.0).to(tl.float32)
    if ROUTING.has_images:
        is_image = (token_ids >= ROUTING.image_ids[0]) & (token_ids <= ROUTING.image_ids[1])
        bias = tl.load(TERMS.image_bias + experts, experts < EXPERTS, 0.0).to(tl.float32)
        merits = tl.where(is_image, scores + bias, merits.to(tl.float32))
    if ROUTING.is_grouped:
        merits = _in_best_groups(merits.to(tl.float32), EXPERTS, ROUTING)
    if ROUTING.hashed:
        listed = TERMS.expert_table + tl.maximum(token_ids, 0).to(tl.int64) * TOPK
        is_listed = ~is_image if ROUTING.has_images else tl.full(token_ids.shape, True, tl.int1)
        return _top_k(merits, EXPERTS, TOPK, scores, listed, is_listed)
    else:
        return _top_k(merits, EXPERTS, TOPK, scores)


@triton.jit
def _in_best_groups(merits: tl.tensor, EXPERTS: tl.constexpr, ROUTING: tl.constexpr) -> tl.tensor:
    """`merits`, with -inf outside each token's best groups. The lower group wins a tie."""
    SIZE: tl.constexpr = EXPERTS // ROUTING.groups
    by_group = merits.reshape(merits.shape[0], merits.shape[1] // SIZE, SIZE)
    worth = tl.max(by_group, 2)
    if ROUTING.biased:
        is_best = by_group == worth[:, :, None]
        second = tl.max(tl.where(is_best, -float("inf"), by_group), 2)
        worth += tl.where(tl.sum(is_best.to(tl.int32), 2) > 1, worth, second)
    # Each group counts those that beat it, which is one reduction however many are kept.
    groups = tl.arange(0, by_group.shape[1])
    own, other = worth[:, :, None], worth[:, None, :]
    wins = (other > own) | ((other == own) & (groups[None, None, :] < groups[None, :, None]))
    rank = tl.sum((wins & (groups[None, None, :] < ROUTING.groups)).to(tl.int32), 2)
    is_kept = rank[:, :, None] < ROUTING.topk_groups
    return tl.where(is_kept, by_group, -float("inf")).reshape(merits.shape)


@triton.jit
def _top_k(
    merits: tl.tensor,
    EXPERTS: tl.constexpr,
    TOPK: tl.constexpr,
    scores: tl.tensor = None,
    listed: tl.tensor = None,
    is_listed: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's best merits in fp32, or else the `scores` there, and their experts.

    The lower expert wins a tie. Where `is_listed`, the experts are read from `listed` instead.
    """
    # A 16-bit merit leaves ten bits of its key free for the expert, which halves the reductions.
    PACKED: tl.constexpr = merits.dtype.primitive_bitwidth == 16
    tl.static_assert(EXPERTS <= 1024)
    merits = merits.to(tl.float32)
    experts = tl.arange(0, merits.shape[1])[None, :]
    places = tl.arange(0, padded_size(TOPK))[None, :]
    # Integers have room below -inf for what is taken, and give NaN a place in the order.
    TAKEN: tl.constexpr = -(2**31)
    bits = tl.where(merits == 0, 0, merits.to(tl.int32, bitcast=True))
    keys = tl.maximum(_mirror_negatives(bits), TAKEN + 1)
    if PACKED:
        keys = (keys | 1023) - experts
    keys = tl.where(experts < EXPERTS, keys, TAKEN)
    best = tl.zeros((merits.shape[0], places.shape[1]), tl.int32)
    ids = tl.zeros_like(best)
    for place in range(TOPK):
        key = tl.max(keys, 1, keep_dims=True)
        if PACKED:
            expert = 1023 - (key & 1023)
        else:
            expert = tl.min(tl.where(keys == key, experts, EXPERTS), 1, keep_dims=True)
        if listed is not None:
            expert = tl.where(is_listed, tl.load(listed + place).to(tl.int32), expert)
        if scores is not None:  # An integer maximum is one instruction. `tl.gather` takes dozens.
            own = tl.where(experts == expert, scores.to(tl.int32, bitcast=True), TAKEN)
            key = tl.max(own, 1, keep_dims=True)
        keys = tl.where(experts == expert, TAKEN, keys)
        best = tl.where(places >= place, key, best)
        ids = tl.where(places == place, expert, ids)
    if scores is None:
        best = _mirror_negatives(best) & (-1024 if PACKED else -1)
    return best.to(tl.float32, bitcast=True), ids


@triton.jit
def _mirror_negatives(bits: tl.tensor) -> tl.tensor:
    """Turns floats' bits into integers of the same order, and back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _exponentials(scores: tl.tensor, top: tl.tensor, live: tl.tensor) -> tl.tensor:
    """A softmax's numerators. Equal infinities share equally, and give no NaN."""
    return tl.where(live, tl.where(scores == top, 1.0, tl.exp(scores - top)), 0.0)
