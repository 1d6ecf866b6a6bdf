"""Both GEMMs in one kernel, which spares a narrow expert a launch and its short loops along K.

A program takes a block of tokens and a *slice* of the expert's width. It keeps the slice's
activations on chip, and adds their product with the down projection to the whole output row.
"""

import triton.language as tl

from moetune.kernels.ops.launch import await_previous_kernel, below, kernel
from moetune.kernels.ops.moe.device.activations import Rows, activate, adjust
from moetune.kernels.ops.moe.device.output import OutputRows, row_factors, store_band
from moetune.kernels.ops.moe.device.sort import Routes, Sorted, claim_tile
from moetune.kernels.ops.moe.device.tiles import (
    Band,
    accumulate,
    empty_tiles,
    finish_tile,
    load_inputs,
    split_halves,
)
from moetune.kernels.ops.moe.layouts import Operand


@kernel(do_not_specialize=["block_count"])
def fused_kernel(
    X: Rows,
    W1: Operand,
    W2: Operand,
    ROUTES: Routes,
    SORTED: Sorted,
    OUT: tl.tensor,
    block_count: tl.tensor,
    LAYER: tl.constexpr,
    GEMM1: tl.constexpr,
    GEMM2: tl.constexpr,
    TILE1: tl.constexpr,
    TILE2: tl.constexpr,
    CHIP: tl.constexpr,
) -> None:
    """Adds the layer's result to OUT, which must start at zero."""
    await_previous_kernel(CHIP)
    slices = tl.cdiv(GEMM1.n, TILE1.block_n)
    expert, start, count, nth = claim_tile(SORTED, block_count, slices, 1, CHIP)
    if count > 0:
        live, first = tl.arange(0, TILE1.block_m) < count, nth * TILE1.block_n
        slots = tl.load(SORTED.order + start + tl.arange(0, TILE1.block_m), live, 0)
        tokens = (slots // LAYER.topk).to(tl.int64)
        band = Band(tokens, live)
        bands = (band,)
        tiles = empty_tiles(bands, GEMM1, TILE1)
        for k in tl.range(0, GEMM1.k, TILE1.block_k, num_stages=TILE1.num_stages):
            x = load_inputs(X, bands, k, GEMM1, TILE1, CHIP)
            tiles = accumulate(tiles, x, W1, None, expert, first, k, GEMM1, TILE1, CHIP)
        acc = finish_tile(tiles[0], X, band, W1, expert, first, GEMM1, TILE1)

        columns = first + tl.arange(0, TILE1.block_n)[None, :]
        in_range = below(columns, GEMM1.n, TILE1.block_n)
        routing = tl.load(ROUTES.weights + slots, live, 0.0).to(tl.float32)[:, None]
        gate, up = split_halves(acc, GEMM1)
        gate, up = adjust(gate, up, routing, W1, expert * GEMM1.rows + columns, in_range, LAYER)
        hidden = tl.where(in_range, activate(gate, up, LAYER, CHIP), 0.0).to(OUT.dtype.element_ty)

        inputs = (((hidden, 1.0),),)  # There is one dot and one band, with no scales.
        factors = row_factors(routing, ROUTES, LAYER)
        target = OutputRows(OUT + tokens[:, None] * GEMM2.n, factors, live)
        for n in tl.range(0, GEMM2.n, TILE2.block_n, num_stages=TILE2.num_stages):
            sums = empty_tiles(bands, GEMM2, TILE2)
            sums = accumulate(sums, inputs, W2, None, expert, n, first, GEMM2, TILE2, CHIP)
            down = finish_tile(sums[0], X, band, W2, expert, n, GEMM2, TILE2)
            store_band(down, target, W2, nth == 0, expert, n, GEMM2, TILE2)
