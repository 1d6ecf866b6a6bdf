"""Stage 2: the down GEMM with the routing weight, and the sum over each token's experts."""

import triton
import triton.language as tl

from moetune.kernels.ops.launch import admit_next_kernel, await_previous_kernel, below, kernel
from moetune.kernels.ops.moe.device.activations import Rows
from moetune.kernels.ops.moe.device.sort import Routes, Sorted, claim_tile, local_experts
from moetune.kernels.ops.moe.device.tiles import (
    accumulate,
    empty_tiles,
    finish_tile,
    for_fitting_bands,
    load_inputs,
)
from moetune.kernels.ops.moe.layouts import Operand


@kernel(do_not_specialize=["block_count", "group", "repeat"])
def down_kernel(
    HIDDEN: Rows,
    W: Operand,
    W_TMA: tl.tensor_descriptor,
    ROUTES: Routes,
    SORTED: Sorted,
    OUT: tl.tensor,
    block_count: tl.tensor,
    group: tl.tensor,
    repeat: tl.tensor,
    LAYER: tl.constexpr,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
    CHIP: tl.constexpr,
) -> None:
    """The grouped down GEMM. OUT has a row a token if the sum is atomic, else a row a slot."""
    if TILE.repeat == 1:
        repeat = 1
    columns = tl.cdiv(tl.cdiv(GEMM.n, TILE.block_n), repeat)
    expert, start, count, column = claim_tile(SORTED, block_count, columns, group, CHIP)
    await_previous_kernel(CHIP)
    data = (HIDDEN, W, W_TMA, ROUTES, SORTED, OUT, expert, column * repeat, repeat)
    for_fitting_bands(_down_block, data, start, count, LAYER, GEMM, TILE, CHIP)


@triton.jit
def _down_block(
    data: tl.tuple,
    bands: tl.tuple,
    LAYER: tl.constexpr,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
    CHIP: tl.constexpr,
) -> None:
    HIDDEN, W, W_TMA, ROUTES, SORTED, OUT, expert, first_tile, repeat = data
    targets = ()
    for band in tl.static_range(len(bands)):
        positions, live = bands[band]
        slots = tl.load(SORTED.order + positions, live, 0)
        rows = (slots // LAYER.topk if TILE.atomic else slots).to(tl.int64)[:, None]
        routing = tl.load(ROUTES.weights + slots, live, 0.0).to(tl.float32)[:, None]
        targets += ((OUT + rows * GEMM.n, routing),)

    # Where one step spans K, the rows stay on chip and only weights stream by.
    RESIDENT: tl.constexpr = GEMM.k <= TILE.block_k
    if RESIDENT:
        x = load_inputs(HIDDEN, bands, 0, GEMM, TILE, CHIP)
    remaining = tl.cdiv(GEMM.n, TILE.block_n) - first_tile
    count = 1 if TILE.repeat == 1 else tl.minimum(repeat, remaining)
    for tile in tl.range(count, num_stages=TILE.num_stages):
        n = (first_tile + tile) * TILE.block_n
        tiles = empty_tiles(bands, GEMM, TILE)
        if RESIDENT:
            tiles = accumulate(tiles, x, W, W_TMA, expert, n, 0, GEMM, TILE, CHIP)
        else:
            for k in tl.range(0, GEMM.k, TILE.block_k, num_stages=TILE.num_stages):
                inputs = load_inputs(HIDDEN, bands, k, GEMM, TILE, CHIP)
                tiles = accumulate(tiles, inputs, W, W_TMA, expert, n, k, GEMM, TILE, CHIP)
        for nth in tl.static_range(len(bands)):
            acc = finish_tile(tiles[nth], HIDDEN, *bands[nth], W, expert, n, GEMM, TILE)
            store_band(acc, bands[nth][1], targets[nth], W, True, expert, n, LAYER, GEMM, TILE)


@triton.jit
def store_band(
    acc: tl.tensor,
    live: tl.tensor,
    target: tl.tuple,
    W: Operand,
    adds_bias: tl.tensor,
    expert: tl.tensor,
    n: tl.tensor,
    LAYER: tl.constexpr,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Adds the bias, applies the routing weight and writes. `target` is (row starts, weights)."""
    starts, routing = target
    columns = n + tl.arange(0, TILE.block_n)[None, :]
    in_range = below(columns, GEMM.n, TILE.block_n)
    if W.bias is not None:
        acc += tl.load(W.bias + expert * GEMM.n + columns, in_range & adds_bias, 0.0)
    if not LAYER.doweight_stage1:
        acc *= routing
    out, mask = acc.to(starts.dtype.element_ty), live[:, None] & in_range
    if TILE.atomic:
        tl.atomic_add(starts + columns, out, mask, sem="relaxed")
    else:
        tl.store(starts + columns, out, mask)


@kernel()
def sum_kernel(
    PARTS: tl.tensor,
    ROUTES: Routes,
    OUT: tl.tensor,
    GLOBAL: tl.constexpr,
    STEP: tl.constexpr,
    LAYER: tl.constexpr,
    CHIP: tl.constexpr,
) -> None:
    """Adds each token's rows of PARTS in fp32, in the order of its choices."""
    admit_next_kernel(CHIP)
    token = tl.program_id(0).to(tl.int64) // tl.cdiv(LAYER.model_dim, STEP)
    columns = tl.program_id(0) % tl.cdiv(LAYER.model_dim, STEP) * STEP + tl.arange(0, STEP)
    in_range = below(columns, LAYER.model_dim, STEP)
    masks = ()
    for choice in tl.static_range(LAYER.topk):
        expert = local_experts(
            ROUTES, token * LAYER.topk + choice, True, GLOBAL, LAYER, CHIP.has_pdl
        )
        masks += (in_range & (expert >= 0),)
    await_previous_kernel(CHIP)
    total = tl.zeros((STEP,), tl.float32)
    for choice in tl.static_range(LAYER.topk):
        row = PARTS + (token * LAYER.topk + choice) * LAYER.model_dim
        total += tl.load(row + columns, masks[choice], 0.0)
    tl.store(OUT + token * LAYER.model_dim + columns, total, in_range)
