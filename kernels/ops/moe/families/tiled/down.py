"""Device code: stage 2, the down GEMM with the routing weight."""

import triton
import triton.language as tl

from moetune.kernels.ops.launch import await_previous_kernel, kernel
from moetune.kernels.ops.moe.device.activations import Rows
from moetune.kernels.ops.moe.device.output import OutputRows, row_factors, store_band
from moetune.kernels.ops.moe.device.sort import Routes, Sorted, claim_tile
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
    args = (HIDDEN, W, W_TMA, ROUTES, SORTED, OUT, expert, column * repeat, repeat)
    for_fitting_bands(_down_block, args, start, count, LAYER, GEMM, TILE, CHIP)


@triton.jit
def _down_block(
    args: tl.tuple,
    bands: tl.tuple,
    LAYER: tl.constexpr,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
    CHIP: tl.constexpr,
) -> None:
    HIDDEN, W, W_TMA, ROUTES, SORTED, OUT, expert, first_tile, repeat = args
    targets = ()
    for band in tl.static_range(len(bands)):
        positions, live = bands[band]
        slots = tl.load(SORTED.order + positions, live, 0)
        rows = (slots // LAYER.topk if TILE.atomic else slots).to(tl.int64)[:, None]
        routing = tl.load(ROUTES.weights + slots, live, 0.0).to(tl.float32)[:, None]
        targets += (OutputRows(OUT + rows * GEMM.n, row_factors(routing, ROUTES, LAYER), live),)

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
            acc = finish_tile(tiles[nth], HIDDEN, bands[nth], W, expert, n, GEMM, TILE)
            store_band(acc, targets[nth], W, True, expert, n, GEMM, TILE)
