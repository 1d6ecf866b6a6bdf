"""The second launch of an engine's gate: the choice of experts, and the sort by expert.

The first is the grounded router's GEMM, split over many programs. Their partial sums are added
here, in a fixed order.
"""

import triton
import triton.language as tl

from moetune.kernels.ops.launch import await_previous_kernel, kernel, padded_size
from moetune.kernels.ops.moe.device.activations import Rows, quantise_rows
from moetune.kernels.ops.moe.device.routed_sort import count_slots, route_tile
from moetune.kernels.ops.moe.device.sort import Routes, Sorted, cut_blocks, to_local
from moetune.kernels.ops.router.selection import sum_partials
from moetune.kernels.reference import RouterTerms


@kernel(
    do_not_specialize=["token_count", "splits", "routers", "block_m", "last_row"],
    do_not_specialize_on_alignment=["PADDING", "TOKEN_IDS"],
)
def gate_kernel(
    X: tl.tensor,
    BIAS: tl.tensor,
    PARTIALS: tl.tensor,
    LOGITS: tl.tensor,
    PADDING: tl.tensor,
    TERMS: RouterTerms,
    TOKEN_IDS: tl.tensor,
    ROUTES: Routes,
    SORTED: Sorted,
    QUANTISED: Rows,
    token_count: tl.tensor,
    splits: tl.tensor,
    routers: tl.tensor,
    block_m: tl.tensor,
    last_row: tl.tensor,
    GLOBAL: tl.constexpr,
    TOKENS: tl.constexpr,
    PARTS: tl.constexpr,
    BINS: tl.constexpr,
    STEP: tl.constexpr,
    ROUTING: tl.constexpr,
    LAYER: tl.constexpr,
    CHIP: tl.constexpr,
) -> None:
    """The first `routers` programs fill LOGITS and ROUTES, and each later one quantises a token.

    Each routes TOKENS tokens. SORTED is filled if it is given, so one program must route all.
    """
    await_previous_kernel(CHIP, admits_next=False)
    program = tl.program_id(0)
    if program < routers:
        tokens = program * TOKENS + tl.arange(0, TOKENS)[:, None]
        logits = _logits(PARTIALS, BIAS, LOGITS, tokens, token_count, splits, GLOBAL, PARTS)
        weights, ids, slots, chosen = route_tile(
            logits, PADDING, TERMS, TOKEN_IDS, tokens, token_count, GLOBAL, ROUTING, LAYER
        )
        tl.store(ROUTES.weights + slots, weights, chosen)
        tl.store(ROUTES.ids + slots, ids, chosen)
        if SORTED is not None:
            _sort(to_local(ROUTES, ids, GLOBAL, LAYER), slots, SORTED, block_m, last_row, BINS)
    elif QUANTISED is not None:
        token = program - routers
        quantise_rows(X, QUANTISED, token, token_count, 1, LAYER.model_dim, STEP, LAYER)


@triton.jit
def _logits(
    PARTIALS: tl.tensor,
    BIAS: tl.tensor,
    LOGITS: tl.tensor,
    tokens: tl.tensor,
    token_count: tl.tensor,
    splits: tl.tensor,
    GLOBAL: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tensor:
    """Stores and returns the logits. They are rounded as the engine's are, to tie as those do."""
    experts = tl.arange(0, padded_size(GLOBAL))[None, :]
    offsets, mask = tokens * GLOBAL + experts, (tokens < token_count) & (experts < GLOBAL)
    sums = sum_partials(PARTIALS, offsets, mask, token_count, splits, GLOBAL, PARTS)
    if BIAS is not None:
        sums += tl.load(BIAS + experts, experts < GLOBAL, 0.0).to(tl.float32)
    logits = sums.to(LOGITS.dtype.element_ty)
    tl.store(LOGITS + offsets, logits, mask)
    return logits


@triton.jit
def _sort(
    experts: tl.tensor,
    slots: tl.tensor,
    SORTED: Sorted,
    block_m: tl.tensor,
    last_row: tl.tensor,
    BINS: tl.constexpr,
) -> None:
    """Fills SORTED from a tile of slots and their experts. A slot counts those before it."""
    COUNT: tl.constexpr = experts.shape[0] * experts.shape[1]
    experts, slots = experts.reshape(COUNT), slots.reshape(COUNT)
    keys = tl.where(experts >= 0, experts, BINS) * COUNT + tl.arange(0, COUNT)
    positions = tl.sum((keys[:, None] < keys[None, :]).to(tl.int32), 0)
    tl.store(SORTED.order + positions, slots, experts >= 0)
    cut_blocks(count_slots(experts, BINS), SORTED, block_m, last_row)
