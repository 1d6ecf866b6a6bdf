"""Device code: the matrix product that both sorted GEMMs are built on."""

import triton
import triton.language as tl

from moetune.kernels.launching import below
from moetune.kernels.moe.activations import Rows
from moetune.kernels.moe.layouts import Operand
from moetune.kernels.moe.weights import block_scale_row, load_weights


@triton.jit
def empty_tile(HEIGHT: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    if TILE.family == "swap" or HEIGHT < TILE.block_m:
        return tl.zeros((TILE.block_n, HEIGHT), tl.float32)
    else:
        return tl.zeros((HEIGHT, TILE.block_n), tl.float32)


@triton.jit
def load_inputs(
    X: Rows, rows: tl.tensor, live: tl.tensor, k: tl.tensor, GEMM: tl.constexpr, TILE: tl.constexpr
) -> tuple[tuple[tl.tensor, tl.tensor], ...]:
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
    inputs: tuple[tuple[tl.tensor, tl.tensor], ...],
    W: Operand,
    W_TMA: tl.tensor_descriptor,
    expert: tl.tensor,
    first_row: tl.tensor,
    k: tl.tensor,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
    CHIP: tl.constexpr,
) -> tl.tensor:
    """Adds the product of `inputs` and `block_n` weight rows."""
    HEIGHT: tl.constexpr = inputs[0][0].shape[0]
    DEPTH: tl.constexpr = inputs[0][0].shape[1]
    SWAP: tl.constexpr = TILE.family == "swap" or HEIGHT < TILE.block_m
    rows = first_row + tl.arange(0, TILE.block_n)
    if GEMM.n % TILE.block_n != 0:
        rows = tl.minimum(rows, GEMM.rows - 1)
    for part in tl.static_range(len(inputs)):
        x, x_scales = inputs[part]
        column = k + part * DEPTH
        if TILE.tma:
            w = W_TMA.load([(expert * GEMM.rows + first_row).to(tl.int32), column])
        else:
            w = load_weights(W, expert, rows, column, DEPTH, x.dtype, GEMM, CHIP)
        if GEMM.quant == "fp8_block":
            # As a vector, since Triton pipelines no scalar load.
            w_scale = block_scale_row(W, expert, first_row, GEMM) + tl.zeros((HEIGHT,), tl.int32)
            scales = x_scales * tl.load(w_scale + column // 128)
            if SWAP:
                acc += tl.dot(w, x.T) * scales[None, :]
            else:
                acc += tl.dot(x, w.T) * scales[:, None]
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
    weight_rows: tl.tensor,
    in_range: tl.tensor,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The product as `[tokens, block_n]`, with the scales that span all of K."""
    if TILE.family == "swap" or rows.shape[0] < TILE.block_m:
        acc = acc.T
    if W.row_scales is not None:
        acc *= tl.load(W.row_scales + weight_rows, in_range, 0.0)[None, :]
    if GEMM.quant == "fp8_token":
        acc *= tl.load(X.scales + rows, live, 0.0)[:, None]
    return acc
