"""Device code: each token's best experts, and the softmax over their scores."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moetune.kernels.ops.launch import await_previous_kernel, kernel, padded_size
from moetune.kernels.specs import Routing


class Choices(NamedTuple):
    """The outputs, `[tokens, topk]` each, whose rows lie `stride` apart."""

    weights: Tensor
    ids: Tensor
    stride: int


class Scores(NamedTuple):
    """A serving engine's router logits, `[tokens, experts]` and contiguous.

    Tokens that `padding` marks get the id -1.
    """

    logits: Tensor
    padding: Tensor | None = None
    routing: Routing = Routing()


@triton.jit
def top_k(
    scores: tl.tensor, EXPERTS: tl.constexpr, TOPK: tl.constexpr, ROUTING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The device twin of `Routing`: each row's weights and ids, padded to a power of two."""
    # A 16-bit score leaves ten bits of its key free for the expert, which halves the reductions.
    PACKED: tl.constexpr = scores.dtype.primitive_bitwidth == 16
    tl.static_assert(EXPERTS <= 1024)
    scores = scores.to(tl.float32)
    experts = tl.arange(0, scores.shape[1])[None, :]
    places = tl.arange(0, padded_size(TOPK))[None, :]
    # Integers have room below -inf for what is taken, and give NaN a place in the order.
    TAKEN: tl.constexpr = -(2**31)
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))
    keys = tl.maximum(_mirror_negatives(bits), TAKEN + 1)
    if PACKED:
        keys = (keys | 1023) - experts
    keys = tl.where(experts < EXPERTS, keys, TAKEN)
    best_keys = tl.zeros((scores.shape[0], places.shape[1]), tl.int32)
    ids = tl.zeros_like(best_keys)
    for place in range(TOPK):
        key = tl.max(keys, 1, keep_dims=True)
        if PACKED:
            expert = 1023 - (key & 1023)
        else:
            expert = tl.min(tl.where(keys == key, experts, EXPERTS), 1, keep_dims=True)
        keys = tl.where(experts == expert, TAKEN, keys)
        best_keys = tl.where(places >= place, key, best_keys)
        ids = tl.where(places == place, expert, ids)

    best = (_mirror_negatives(best_keys) & (-1024 if PACKED else -1)).to(tl.float32, bitcast=True)
    top = tl.max(best, 1, keep_dims=True)
    weights = _exponentials(best, top, places < TOPK)
    terms = weights if ROUTING.renormalise else _exponentials(scores, top, experts < EXPERTS)
    return weights / tl.sum(terms, 1, keep_dims=True), ids


@triton.jit
def _mirror_negatives(bits: tl.tensor) -> tl.tensor:
    """Turns floats' bits into integers of the same order, and back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _exponentials(scores: tl.tensor, top: tl.tensor, live: tl.tensor) -> tl.tensor:
    """A softmax's numerators. Equal infinities share equally, and give no NaN."""
    return tl.where(live, tl.where(scores == top, 1.0, tl.exp(scores - top)), 0.0)


@triton.jit
def without_padding(
    ids: tl.tensor, PADDING: tl.tensor, tokens: tl.tensor, live: tl.tensor
) -> tl.tensor:
    if PADDING is not None:
        ids = tl.where(tl.load(PADDING + tokens, live, 0) != 0, -1, ids)
    return ids


@triton.jit
def store_choices(
    OUT: Choices,
    weights: tl.tensor,
    ids: tl.tensor,
    tokens: tl.tensor,
    live: tl.tensor,
    TOPK: tl.constexpr,
) -> None:
    """Stores what `top_k` gave. `tokens` and `live` are `[tokens, 1]`."""
    places = tl.arange(0, ids.shape[1])[None, :]
    offsets, mask = tokens * OUT.stride + places, live & (places < TOPK)
    tl.store(OUT.weights + offsets, weights, mask)
    tl.store(OUT.ids + offsets, ids, mask)


@kernel(do_not_specialize=["token_count", "splits"], do_not_specialize_on_alignment=["PADDING"])
def select_kernel(
    LOGITS: tl.tensor,
    PADDING: tl.tensor,
    PARTIALS: tl.tensor,
    OUT: Choices,
    alpha: tl.tensor,
    token_count: tl.tensor,
    splits: tl.tensor,
    EXPERTS: tl.constexpr,
    TOPK: tl.constexpr,
    ROUTING: tl.constexpr,
    BLOCK_M: tl.constexpr,
    PARTS: tl.constexpr,
    CHIP: tl.constexpr,
) -> None:
    """Top-k and softmax over LOGITS, plus `alpha` times the sum of PARTIALS if there are any.

    PARTIALS is `[splits, tokens, experts]`, and is read PARTS splits at a time.
    """
    await_previous_kernel(CHIP)
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    experts = tl.arange(0, padded_size(EXPERTS))[None, :]
    live = tokens < token_count
    offsets, mask = tokens * EXPERTS + experts, live & (experts < EXPERTS)
    scores = tl.load(LOGITS + offsets, mask, 0.0)
    if PARTIALS is not None:
        total = tl.zeros((PARTS, BLOCK_M, experts.shape[1]), tl.float32)
        for first in range(0, splits, PARTS):
            parts = (first + tl.arange(0, PARTS)).to(tl.int64)[:, None, None]
            pointers = PARTIALS + parts * token_count * EXPERTS + offsets[None, :, :]
            total += tl.load(pointers, (parts < splits) & mask[None, :, :], 0.0)
        scores = scores.to(tl.float32) + alpha * tl.sum(total, 0)
    weights, ids = top_k(scores, EXPERTS, TOPK, ROUTING)
    store_choices(OUT, weights, without_padding(ids, PADDING, tokens, live), tokens, live, TOPK)
