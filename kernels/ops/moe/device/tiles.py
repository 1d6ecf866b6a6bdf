"""Device code: the matrix product that the tiled and the fused kernels are built on.

A program multiplies a block of tokens by `block_n` columns. Gated, it takes the columns' gate
rows and up rows in one dot, since the tensor cores are fastest on wide operands. The block is
one or two *bands* of tokens, each a power of two high, which share every load of weights.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from moetune.kernels.ops.launch import below
from moetune.kernels.ops.moe.device.activations import Rows
from moetune.kernels.ops.moe.device.microscaling import load_mx, scaled_dot
from moetune.kernels.ops.moe.device.register_operand import (
    await_earlier_mmas,
    from_load_order,
    load_order,
)
from moetune.kernels.ops.moe.device.weights import block_scale_row, load_row_scales, load_weights
from moetune.kernels.ops.moe.layouts import Operand


class Band(NamedTuple):
    """A band's rows in a GEMM's input, and the mask of those that hold a token."""

    rows: Any
    live: Any


@triton.jit
def for_fitting_bands(
    WORK: tl.constexpr,
    args: tl.tuple,
    start: tl.tensor,
    count: tl.tensor,
    LAYER: tl.constexpr,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
    CHIP: tl.constexpr,
) -> None:
    """Calls WORK with the lowest bands that hold `count` tokens."""
    MAIN: tl.constexpr = TILE.main_band
    if TILE.block_m > MAIN:
        if count > MAIN:
            extra = _band(start + MAIN, count - MAIN, TILE.block_m - MAIN)
            WORK(args, (_band(start, count, MAIN), extra), LAYER, GEMM, TILE, CHIP)
    LOW: tl.constexpr = MAIN // 4 if TILE.tail else 0
    if (count > LOW) & (count <= MAIN):
        WORK(args, (_band(start, count, MAIN),), LAYER, GEMM, TILE, CHIP)
    if TILE.tail:
        if (count > 0) & (count <= LOW):
            WORK(args, (_band(start, count, LOW),), LAYER, GEMM, TILE, CHIP)


@triton.jit
def _band(start: tl.tensor, count: tl.tensor, HEIGHT: tl.constexpr) -> Band:
    return Band((start + tl.arange(0, HEIGHT)).to(tl.int64), tl.arange(0, HEIGHT) < count)


@triton.jit
def empty_tiles(bands: tl.tuple, GEMM: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    tiles = ()
    for band in tl.static_range(len(bands)):
        tile = tl.zeros((bands[band].rows.shape[0], GEMM.halves * TILE.block_n), tl.float32)
        tiles += (tile.T if tile.shape[0] < TILE.swapped_below else tile,)
    return tiles


@triton.jit
def load_inputs(
    X: Rows,
    bands: tl.tuple,
    k: tl.tensor,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
    CHIP: tl.constexpr,
) -> tl.tuple:
    """Loads `block_k` columns of each band. The result has (values, scales) at `[dot][band]`."""
    DEPTH: tl.constexpr = GEMM.chunk if GEMM.chunk else TILE.block_k
    parts = ()
    for offset in tl.static_range(0, min(TILE.block_k, GEMM.k), DEPTH):
        columns, part = offset + tl.arange(0, DEPTH)[None, :], ()
        for band in tl.static_range(len(bands)):
            if TILE.scaled:
                rows, live = bands[band]
                rows, live = rows[:, None], live[:, None]
                part += (load_mx(X.data, X.scales, rows, live, k, DEPTH, GEMM.k, False, CHIP),)
            else:
                chunk = _within_k(k + offset, offset, GEMM, TILE) // DEPTH
                part += (_load_band(X, bands[band], columns, k, chunk, GEMM, TILE),)
        parts += (part,)
    return parts


@triton.jit
def _within_k(
    column: tl.tensor, OFFSET: tl.constexpr, GEMM: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """A chunk's first column. Past K the inputs are zeros, so the last chunk can stand in."""
    if OFFSET > 0:
        LAST: tl.constexpr = (GEMM.k - 1) // GEMM.chunk * GEMM.chunk
        if TILE.block_k < GEMM.k and (LAST + GEMM.chunk) % TILE.block_k != 0:
            column = tl.minimum(column, LAST)
    return column


@triton.jit
def _load_band(
    X: Rows,
    band: Band,
    columns: tl.tensor,
    k: tl.tensor,
    chunk: tl.tensor,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    rows, live = band
    mask = live[:, None] & below(k + columns, GEMM.k, TILE.block_k)
    values = tl.load(X.data + rows[:, None] * GEMM.k + columns + k, mask, 0.0)
    if GEMM.block_fp8:
        return values, tl.load(X.scales + rows * (GEMM.k // GEMM.block) + chunk, live, 0.0)
    else:
        return values, 1.0


@triton.jit
def accumulate(
    tiles: tl.tuple,
    inputs: tl.tuple,
    W: Operand,
    W_TMA: tl.tensor_descriptor,
    expert: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
    CHIP: tl.constexpr,
) -> tl.tuple:
    """Adds the product of `inputs` and the weights of the columns from `n`."""
    sample, _ = inputs[0][0]  # Every dot and band has this dtype and depth.
    DTYPE: tl.constexpr = sample.dtype
    DEPTH: tl.constexpr = sample.shape[1]
    WIDTH: tl.constexpr = GEMM.halves * TILE.block_n
    if GEMM.format.four_bit:
        await_earlier_mmas(TILE, CHIP)
    for part in tl.static_range(len(inputs)):
        column = _within_k(k + part * DEPTH, part * DEPTH, GEMM, TILE)
        if TILE.tma:
            half = expert.to(tl.int32) * (GEMM.rows if GEMM.interleaved else GEMM.halves)
            w = W_TMA.load([half, n, column]).reshape(WIDTH, DEPTH)
        elif TILE.scaled:
            rows = expert * GEMM.rows + _weight_rows(tl.arange(0, WIDTH), n, GEMM, TILE)[:, None]
            STREAMED: tl.constexpr = GEMM.non_temporal
            w = load_mx(
                W.data, W.block_scales, rows, True, k, TILE.block_k, GEMM.k, STREAMED, CHIP
            )
        elif GEMM.prepacked and WIDTH >= 16 * TILE.warps:
            rows = _weight_rows(load_order(WIDTH, TILE.warps), n, GEMM, TILE)
            w = load_weights(W, expert, rows, column, DEPTH, DTYPE, GEMM, CHIP)
            w = from_load_order(w, TILE.warps)
        else:
            rows = _weight_rows(tl.arange(0, WIDTH), n, GEMM, TILE)
            w = load_weights(W, expert, rows, column, DEPTH, DTYPE, GEMM, CHIP)
        sums = ()
        for band in tl.static_range(len(tiles)):
            sums += (_dot(tiles[band], inputs[part][band], w, W, expert, n, column, GEMM, TILE),)
        tiles = sums
    return tiles


@triton.jit
def _dot(
    acc: tl.tensor,
    inputs: tl.tuple,
    w: tl.tensor,
    W: Operand,
    expert: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    x, x_scales = inputs
    SWAP: tl.constexpr = x.shape[0] < TILE.swapped_below
    if TILE.scaled:
        return scaled_dot(inputs, w, acc)
    elif GEMM.narrow_blocks:
        rows = _weight_rows(tl.arange(0, w.shape[0]), n, GEMM, TILE)
        w_scales = tl.load(block_scale_row(W, expert, rows, GEMM) + k // GEMM.scale_width)
        scales = tl.expand_dims(x_scales, 1 - SWAP) * tl.expand_dims(w_scales, 0 + SWAP)
        return acc + (tl.dot(w, x.T) if SWAP else tl.dot(x, w.T)) * scales
    elif GEMM.block_fp8:
        # As a vector, since Triton pipelines no scalar load.
        first = block_scale_row(W, expert, n, GEMM) + tl.zeros(x_scales.shape, tl.int32)
        scales = tl.expand_dims(x_scales * tl.load(first + k // 128), 1 - SWAP)
        if GEMM.gated:
            up = x_scales * tl.load(first + GEMM.n // 128 * (GEMM.k // 128) + k // 128)
            is_up = tl.expand_dims(tl.arange(0, w.shape[0]) >= TILE.block_n, 0 + SWAP)
            scales = tl.where(is_up, tl.expand_dims(up, 1 - SWAP), scales)
        return acc + (tl.dot(w, x.T) if SWAP else tl.dot(x, w.T)) * scales
    else:
        return tl.dot(w, x.T, acc) if SWAP else tl.dot(x, w.T, acc)


@triton.jit
def finish_tile(
    acc: tl.tensor,
    X: Rows,
    band: Band,
    W: Operand,
    expert: tl.tensor,
    n: tl.tensor,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Turns the sums to `[tokens, columns]`, and applies the scales that span all of K."""
    if band.rows.shape[0] < TILE.swapped_below:
        acc = acc.T
    if W.row_scales is not None:
        weight_rows = _weight_rows(tl.arange(0, acc.shape[1]), n, GEMM, TILE)
        acc *= load_row_scales(W, expert, weight_rows, GEMM)[None, :]
    if GEMM.format.fp8_scaling == "row":
        acc *= tl.load(X.scales + band.rows, band.live, 0.0)[:, None]
    elif GEMM.format.fp8_scaling == "tensor":
        acc *= tl.load(X.scales)
    return acc


@triton.jit
def split_halves(acc: tl.tensor, GEMM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A finished tile's gate and up columns. An ungated tile stands for both."""
    if GEMM.gated:
        return tl.split(acc.reshape(acc.shape[0], 2, acc.shape[1] // 2).permute(0, 2, 1))
    else:
        return acc, acc


@triton.jit
def _weight_rows(
    places: tl.tensor, n: tl.tensor, GEMM: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """The weight row for each place in a tile. Columns past the end repeat the last."""
    columns = n + places % TILE.block_n
    if GEMM.n % TILE.block_n != 0:
        columns = tl.minimum(columns, GEMM.n - 1)
    return places // TILE.block_n * GEMM.n + columns
