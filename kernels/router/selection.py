"""Device code: each token's best experts, and the softmax over their scores."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moetune.kernels.launching import await_previous_kernel


class Choices(NamedTuple):
    """The outputs, `[tokens, topk]` each, whose rows lie `stride` apart."""

    weights: Tensor
    ids: Tensor
    stride: int


@triton.jit
def choose(
    scores: tl.tensor,
    OUT: Choices,
    tokens: tl.tensor,
    live: tl.tensor,
    EXPERTS: tl.constexpr,
    TOPK: tl.constexpr,
) -> None:
    """`scores` is fp32 `[tokens, experts]`; `tokens` and `live` are `[tokens, 1]`."""
    experts = tl.arange(0, scores.shape[1])[None, :]
    places = tl.arange(0, triton.next_power_of_2(TOPK))[None, :]
    # Integers have room below -inf for what is taken, and give NaN a place in the order.
    TAKEN: tl.constexpr = -(2**31)
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))
    keys = tl.where(experts < EXPERTS, tl.maximum(_mirror_negatives(bits), TAKEN + 1), TAKEN)
    best_keys = tl.zeros((scores.shape[0], places.shape[1]), tl.int32)
    ids = tl.zeros_like(best_keys)
    for place in range(TOPK):
        key = tl.max(keys, 1, keep_dims=True)
        expert = tl.min(tl.where(keys == key, experts, EXPERTS), 1, keep_dims=True)
        keys = tl.where(experts == expert, TAKEN, keys)
        best_keys = tl.where(places >= place, key, best_keys)
        ids = tl.where(places == place, expert, ids)

    best = _mirror_negatives(best_keys).to(tl.float32, bitcast=True)
    top = tl.max(best, 1, keep_dims=True)
    weights = tl.where(places < TOPK, tl.where(best == top, 1.0, tl.exp(best - top)), 0.0)
    offsets, mask = tokens * OUT.stride + places, live & (places < TOPK)
    tl.store(OUT.weights + offsets, weights / tl.sum(weights, 1, keep_dims=True), mask)
    tl.store(OUT.ids + offsets, ids, mask)


@triton.jit
def _mirror_negatives(bits: tl.tensor) -> tl.tensor:
    """Turns floats' bits into integers of the same order, and back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit(do_not_specialize=["token_count", "splits"])
def select_kernel(
    LOGITS: tl.tensor,
    PARTIALS: tl.tensor,
    OUT: Choices,
    alpha: tl.tensor,
    token_count: tl.tensor,
    splits: tl.tensor,
    EXPERTS: tl.constexpr,
    TOPK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    PARTS: tl.constexpr,
    CHIP: tl.constexpr,
) -> None:
    """PARTIALS, if given, is `[splits, tokens, experts]`, and is read PARTS splits at a time."""
    await_previous_kernel(CHIP)
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))[None, :]
    offsets, mask = tokens * EXPERTS + experts, (tokens < token_count) & (experts < EXPERTS)
    scores = tl.load(LOGITS + offsets, mask, 0.0).to(tl.float32)
    if PARTIALS is not None:
        total = tl.zeros((PARTS, BLOCK_M, experts.shape[1]), tl.float32)
        for first in range(0, splits, PARTS):
            parts = (first + tl.arange(0, PARTS)).to(tl.int64)[:, None, None]
            pointers = PARTIALS + parts * token_count * EXPERTS + offsets[None, :, :]
            total += tl.load(pointers, (parts < splits) & mask[None, :, :], 0.0)
        scores += alpha * tl.sum(total, 0)
    choose(scores, OUT, tokens, tokens < token_count, EXPERTS, TOPK)
