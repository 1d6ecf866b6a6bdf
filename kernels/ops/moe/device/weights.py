"""Device code: a tile of an expert's weights, from any layout, as values for a dot."""

import triton
import triton.language as tl

from moetune.kernels.ops.launch import below, load_streamed
from moetune.kernels.ops.moe.device.four_bit import load_packed, load_prepacked
from moetune.kernels.ops.moe.layouts import Operand


@triton.jit
def load_weights(
    W: Operand,
    expert: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
    GEMM: tl.constexpr,
    CHIP: tl.constexpr,
) -> tl.tensor:
    """`[rows, DEPTH]` from column `k`, finite past K. 4-bit values come scaled, as DTYPE."""
    if GEMM.prepacked:
        return load_prepacked(W, expert * GEMM.chunks, rows, k, DEPTH, GEMM, CHIP).to(DTYPE)
    elif GEMM.format.four_bit:
        return load_packed(W, expert * GEMM.rows + rows, k, DEPTH, GEMM, CHIP).to(DTYPE)
    else:
        if GEMM.interleaved:
            rows = tl.where(rows < GEMM.n, 2 * rows, 2 * (rows - GEMM.n) + 1)
        columns = tl.arange(0, DEPTH)[None, :]
        pointers = W.data + (expert * GEMM.rows + rows)[:, None] * GEMM.k + columns
        mask = below(k + columns, GEMM.k, DEPTH)
        return load_streamed(pointers + k, mask, GEMM.non_temporal, CHIP)


@triton.jit
def block_scale_row(
    W: Operand, expert: tl.tensor, row: tl.tensor, GEMM: tl.constexpr
) -> tl.tensor:
    """Where the block-FP8 scales of this row begin."""
    scale_row = (expert * GEMM.rows + row) // GEMM.scale_height
    return W.block_scales + scale_row * (GEMM.k // GEMM.scale_width)


@triton.jit
def load_row_scales(
    W: Operand, expert: tl.tensor, rows: tl.tensor, GEMM: tl.constexpr
) -> tl.tensor:
    if GEMM.has_one_scale:
        return tl.load(W.row_scales + expert + tl.zeros_like(rows))
    else:
        return tl.load(W.row_scales + expert * GEMM.rows + rows)
