"""An engine's gate for few tokens: its GEMM, the choice of experts, and the sort by expert.

The GEMM is the grounded router's, split over many programs. Their partial sums are added in a
fixed order, so the logits do not depend on which program finishes last. No program waits for
another.
"""

import triton
import triton.language as tl

from moetune.kernels.ops.launch import await_previous_kernel, kernel, padded_size
from moetune.kernels.ops.moe.device.activations import Rows, quantise_rows
from moetune.kernels.ops.moe.device.routed_sort import count_slots, route_tile
from moetune.kernels.ops.moe.device.sort import Routes, Sorted, cut_blocks, to_local
from moetune.kernels.ops.router.grounding import grounded_tile
from moetune.kernels.ops.router.selection import sum_partials
from moetune.kernels.reference import RouterTerms


@kernel(
    do_not_specialize=["token_count", "splits", "routers", "block_m", "last_row"],
    do_not_specialize_on_alignment=["PADDING", "TOKEN_IDS"],
)
def gate_kernel(
    X: tl.tensor,
    WEIGHT: tl.tensor,
    BIAS: tl.tensor,
    ARRIVALS: tl.tensor,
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
    TILE: tl.constexpr,
    LAYER: tl.constexpr,
    CHIP: tl.constexpr,
) -> None:
    """The first `routers` programs fill LOGITS and ROUTES, and each later one quantises a token.

    With WEIGHT they fill PARTIALS first, and the last to finish routes all the tokens. Without
    it, each routes TOKENS of them. SORTED is filled if it is given, so one program must route all.
    """
    await_previous_kernel(CHIP)
    WIDTH: tl.constexpr = LAYER.model_dim
    program = tl.program_id(0)
    if program < routers:
        if WEIGHT is None:
            first_token, has_sums = program * TOKENS, True
        else:
            tile, split = program // splits, program % splits
            acc, _, offsets, mask = grounded_tile(
                X, WEIGHT, tile, split, splits, token_count, WIDTH, GLOBAL, False, TILE, CHIP
            )
            tl.store(PARTIALS + split * token_count * GLOBAL + offsets, acc, mask)
            first_token, has_sums = 0, _arrives_last(ARRIVALS, routers)
        if has_sums:
            tokens = first_token + tl.arange(0, TOKENS)[:, None]
            logits = _logits(PARTIALS, BIAS, LOGITS, tokens, token_count, splits, GLOBAL, PARTS)
            weights, ids, slots, chosen = route_tile(
                logits, PADDING, TERMS, TOKEN_IDS, tokens, token_count, GLOBAL, ROUTING, LAYER
            )
            tl.store(ROUTES.weights + slots, weights, chosen)
            tl.store(ROUTES.ids + slots, ids, chosen)
            if SORTED is not None:
                _sort(to_local(ROUTES, ids, GLOBAL, LAYER), slots, SORTED, block_m, last_row, BINS)
    elif QUANTISED is not None:
        quantise_rows(X, QUANTISED, program - routers, token_count, 1, WIDTH, STEP, LAYER)


@triton.jit
def _arrives_last(ARRIVALS: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Whether every program has now stored its sums, which this one may then read."""
    # One thread counts for the program, so the stores of all its threads must come first.
    tl.debug_barrier()
    is_last = tl.atomic_add(ARRIVALS, 1, sem="acq_rel", scope="gpu") == programs - 1
    tl.store(ARRIVALS, 0, is_last)
    return is_last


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
