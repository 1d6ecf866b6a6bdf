"""Top-k routing fused into the sort, which saves a launch where there are few tokens.

Every program routes all the tokens for itself, in registers, so none waits for another.
"""

import triton
import triton.language as tl

from moetune.kernels.ops.launch import await_previous_kernel, kernel, padded_size
from moetune.kernels.ops.moe.device.activations import Rows, quantise_rows
from moetune.kernels.ops.moe.device.sort import Routes, Sorted, cut_blocks, to_local
from moetune.kernels.ops.router.scoring import choose
from moetune.kernels.ops.router.selection import load_token_ids, without_padding
from moetune.kernels.reference import RouterTerms


@kernel(
    do_not_specialize=["token_count", "block_m", "last_row"],
    do_not_specialize_on_alignment=["PADDING", "TOKEN_IDS"],
)
def routed_sort_kernel(
    LOGITS: tl.tensor,
    PADDING: tl.tensor,
    TERMS: RouterTerms,
    TOKEN_IDS: tl.tensor,
    ROUTES: Routes,
    SORTED: Sorted,
    X: tl.tensor,
    QUANTISED: Rows,
    token_count: tl.tensor,
    block_m: tl.tensor,
    last_row: tl.tensor,
    GLOBAL: tl.constexpr,
    TOKENS: tl.constexpr,
    ROUTING: tl.constexpr,
    BINS: tl.constexpr,
    STEP: tl.constexpr,
    LAYER: tl.constexpr,
    CHIP: tl.constexpr,
) -> None:
    """Does what `sort_kernel` does, on the same grid, and fills the weights and ids of ROUTES."""
    await_previous_kernel(CHIP, admits_next=False)
    program = tl.program_id(0)
    if program <= LAYER.experts:
        tokens = tl.arange(0, TOKENS)[:, None]
        columns = tl.arange(0, padded_size(GLOBAL))[None, :]
        live = tokens < token_count
        scores = tl.load(LOGITS + tokens * GLOBAL + columns, live & (columns < GLOBAL), 0.0)
        weights, ids, slots, chosen = route_tile(
            scores, PADDING, TERMS, TOKEN_IDS, tokens, token_count, GLOBAL, ROUTING, LAYER
        )
        experts = to_local(ROUTES, ids, GLOBAL, LAYER).reshape(TOKENS * ids.shape[1])
        if program == 0:
            tl.store(ROUTES.weights + slots, weights, chosen)
            tl.store(ROUTES.ids + slots, ids, chosen)
            cut_blocks(count_slots(experts, BINS), SORTED, block_m, last_row)
        else:
            mine = experts == program - 1
            earlier = tl.sum(((experts >= 0) & (experts < program - 1)).to(tl.int32))
            positions = earlier + tl.cumsum(mine.to(tl.int32)) - 1
            tl.store(SORTED.order + positions, slots.reshape(experts.shape), mine)
    elif LAYER.format.quantises_activations:
        token = program - 1 - LAYER.experts
        quantise_rows(X, QUANTISED, token, token_count, 1, LAYER.model_dim, STEP, LAYER)


@triton.jit
def route_tile(
    logits: tl.tensor,
    PADDING: tl.tensor,
    TERMS: RouterTerms,
    TOKEN_IDS: tl.tensor,
    tokens: tl.tensor,
    token_count: tl.tensor,
    GLOBAL: tl.constexpr,
    ROUTING: tl.constexpr,
    LAYER: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The weights, ids and slots of `tokens`, and which slots exist. The others' ids are -1."""
    live = tokens < token_count
    token_ids = load_token_ids(TOKEN_IDS, tokens, live)
    weights, ids = choose(logits, TERMS, token_ids, GLOBAL, LAYER.topk, ROUTING)
    places = tl.arange(0, ids.shape[1])[None, :]
    slots, chosen = tokens * LAYER.topk + places, live & (places < LAYER.topk)
    ids = tl.where(chosen, without_padding(ids, PADDING, tokens, live), -1)
    return weights, ids, slots, chosen


@triton.jit
def count_slots(experts: tl.tensor, BINS: tl.constexpr) -> tl.tensor:
    """Each expert's slots, for too few slots to be worth a histogram's atomic adds."""
    return tl.sum((experts[None, :] == tl.arange(0, BINS)[:, None]).to(tl.int32), 1)
