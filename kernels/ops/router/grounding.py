"""Device code: `hidden @ expert_ground.T` at fp32 accuracy, with top-k as its epilogue."""

import triton.language as tl

from moetune.kernels.ops.launch import await_previous_kernel, below, kernel, load_streamed
from moetune.kernels.ops.router.products import exact_dot
from moetune.kernels.ops.router.scoring import choose
from moetune.kernels.ops.router.selection import Choices, store_choices


@kernel(do_not_specialize=["token_count"])
def grounding_kernel(
    HIDDEN: tl.tensor,
    GROUND: tl.tensor,
    LOGITS: tl.tensor,
    PARTIALS: tl.tensor,
    OUT: Choices,
    alpha: tl.tensor,
    token_count: tl.tensor,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOPK: tl.constexpr,
    ROUTING: tl.constexpr,
    NON_TEMPORAL: tl.constexpr,
    TILE: tl.constexpr,
    CHIP: tl.constexpr,
) -> None:
    """The grounding GEMM and the top-k of the scores.

    With PARTIALS it is a split-K GEMM along the grid's second axis, and `select_kernel` finishes.
    """
    await_previous_kernel(CHIP)
    tile, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    EXPERT_TILES: tl.constexpr = (EXPERTS + TILE.block_e - 1) // TILE.block_e
    first_token = (tile // EXPERT_TILES).to(tl.int64) * TILE.block_m
    tokens = first_token + tl.arange(0, TILE.block_m)[:, None]
    experts = tile % EXPERT_TILES * TILE.block_e + tl.arange(0, TILE.block_e)
    live, known = tokens < token_count, below(experts, EXPERTS, TILE.block_e)

    STEPS: tl.constexpr = (WIDTH + TILE.block_k - 1) // TILE.block_k
    first_step = STEPS * split // splits
    last_step = STEPS * (split + 1) // splits
    acc = tl.zeros((TILE.block_m, TILE.block_e), tl.float32)
    for step in range(first_step, last_step):
        columns = step * TILE.block_k + tl.arange(0, TILE.block_k)[None, :]
        in_range = below(columns, WIDTH, TILE.block_k)
        x = load_streamed(HIDDEN + tokens * WIDTH + columns, live & in_range, NON_TEMPORAL, CHIP)
        rows = GROUND + experts[:, None].to(tl.int64) * WIDTH
        ground = tl.load(rows + columns, known[:, None] & in_range, 0.0)
        acc = exact_dot(x, ground, acc, CHIP)

    offsets, mask = tokens * EXPERTS + experts[None, :], live & known[None, :]
    if PARTIALS is not None:
        part = split.to(tl.int64) * token_count * EXPERTS
        tl.store(PARTIALS + part + offsets, acc, mask)
    else:
        scores = tl.load(LOGITS + offsets, mask, 0.0).to(tl.float32) + alpha * acc
        weights, ids = choose(scores, None, None, EXPERTS, TOPK, ROUTING)
        store_choices(OUT, weights, ids, tokens, tokens < token_count, TOPK)
