"""Device code: the matrix product that both sorted GEMMs are built on.

A tile is HEIGHT tokens by `block_n` columns. Gated, it multiplies the columns' gate rows and
up rows in one dot, since the tensor cores are fastest on wide operands.
"""

import triton
import triton.language as tl

from moetune.kernels.launching import below
from moetune.kernels.moe.activations import Rows
from moetune.kernels.moe.layouts import Operand
from moetune.kernels.moe.weights import block_scale_row, load_weights


@triton.jit
def empty_tile(HEIGHT: tl.constexpr, GEMM: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    if TILE.family == "swap" or HEIGHT < TILE.block_m:
        return tl.zeros((GEMM.halves * TILE.block_n, HEIGHT), tl.float32)
    else:
        return tl.zeros((HEIGHT, GEMM.halves * TILE.block_n), tl.float32)


@triton.jit
def load_inputs(
    X: Rows, rows: tl.tensor, live: tl.tensor, k: tl.tensor, GEMM: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """`block_k` columns of the input rows, as one (values, block scales) pair for each dot."""
    DEPTH: tl.constexpr = 128 if GEMM.chunked else TILE.block_k
    parts = ()
    for offset in tl.static_range(0, TILE.block_k, DEPTH):
        columns = offset + tl.arange(0, DEPTH)[None, :]
        mask = live[:, None] & below(k + columns, GEMM.k, DEPTH)
        values = tl.load(X.data + rows[:, None] * GEMM.k + columns + k, mask, 0.0)
        if GEMM.quant == "fp8_block":
            scales = tl.load(X.scales + rows * (GEMM.k // 128) + (k + offset) // 128, live, 0.0)
        else:
            scales = live
        parts += ((values, scales),)
    return parts


@triton.jit
def accumulate(
    acc: tl.tensor,
    inputs: tl.tuple,
    W: Operand,
    W_TMA: tl.tensor_descriptor,
    expert: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
    CHIP: tl.constexpr,
) -> tl.tensor:
    """Adds the product of `inputs` and the weights of the columns from `n`."""
    HEIGHT: tl.constexpr = inputs[0][0].shape[0]
    DEPTH: tl.constexpr = inputs[0][0].shape[1]
    WIDTH: tl.constexpr = GEMM.halves * TILE.block_n
    SWAP: tl.constexpr = TILE.family == "swap" or HEIGHT < TILE.block_m
    for part in tl.static_range(len(inputs)):
        x, x_scales = inputs[part]
        column = k + part * DEPTH
        if TILE.tma:
            w = W_TMA.load([expert.to(tl.int32) * GEMM.halves, n, column]).reshape(WIDTH, DEPTH)
        elif GEMM.arranged and WIDTH >= 16 * TILE.warps:
            # A load deals out rows eight to a warp, and the tensor cores want sixteen. Asking
            # for them in that order spares the decoded weights a trip through shared memory.
            order = _swap_axes(tl.arange(0, WIDTH)[:, None], TILE.warps, 2).reshape(WIDTH)
            rows = _weight_rows(order, n, GEMM, TILE)
            w = load_weights(W, expert, rows, column, DEPTH, x.dtype, GEMM, CHIP)
            w = _swap_axes(w, 2, TILE.warps)
        else:
            rows = _weight_rows(tl.arange(0, WIDTH), n, GEMM, TILE)
            w = load_weights(W, expert, rows, column, DEPTH, x.dtype, GEMM, CHIP)
        if GEMM.quant == "fp8_block":
            # As a vector, since Triton pipelines no scalar load.
            first = block_scale_row(W, expert, n, GEMM) + tl.zeros((HEIGHT,), tl.int32)
            scales = tl.expand_dims(x_scales * tl.load(first + column // 128), 1 - SWAP)
            if GEMM.gated:
                up = x_scales * tl.load(first + GEMM.n // 128 * (GEMM.k // 128) + column // 128)
                is_up = tl.expand_dims(tl.arange(0, WIDTH) >= TILE.block_n, 0 + SWAP)
                scales = tl.where(is_up, tl.expand_dims(up, 1 - SWAP), scales)
            acc += (tl.dot(w, x.T) if SWAP else tl.dot(x, w.T)) * scales
        elif SWAP:
            acc = tl.dot(w, x.T, acc)
        else:
            acc = tl.dot(x, w.T, acc)
    return acc


@triton.jit
def finish_tile(
    acc: tl.tensor,
    X: Rows,
    rows: tl.tensor,
    live: tl.tensor,
    W: Operand,
    expert: tl.tensor,
    n: tl.tensor,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The product with tokens down its rows, and with the scales that span all of K."""
    if TILE.family == "swap" or rows.shape[0] < TILE.block_m:
        acc = acc.T
    if W.row_scales is not None:
        weight_rows = _weight_rows(tl.arange(0, acc.shape[1]), n, GEMM, TILE)
        acc *= tl.load(W.row_scales + expert * GEMM.rows + weight_rows)[None, :]
    if GEMM.quant == "fp8_token":
        acc *= tl.load(X.scales + rows, live, 0.0)[:, None]
    return acc


@triton.jit
def _weight_rows(
    places: tl.tensor, n: tl.tensor, GEMM: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """The weight row for each place in a tile. Columns past the end repeat the last."""
    columns = n + places % TILE.block_n
    if GEMM.n % TILE.block_n != 0:
        columns = tl.minimum(columns, GEMM.n - 1)
    return places // TILE.block_n * GEMM.n + columns


@triton.jit
def _swap_axes(tile: tl.tensor, OUTER: tl.constexpr, INNER: tl.constexpr) -> tl.tensor:
    """Sees the rows as `[..., OUTER, INNER, 8]`, and swaps the two."""
    REST: tl.constexpr = tile.shape[0] // (8 * OUTER * INNER)
    parts = tile.reshape(REST, OUTER, INNER, 8, tile.shape[1])
    return parts.permute(0, 2, 1, 3, 4).reshape(tile.shape)
