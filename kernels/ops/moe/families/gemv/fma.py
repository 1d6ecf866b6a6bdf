"""Device code: matrix-vector products with a multiply and an add for each weight."""

import triton
import triton.language as tl

from moetune.kernels.ops.launch import await_previous_kernel, below
from moetune.kernels.ops.moe.device.activations import (
    fp8_scale,
    row_amax,
    to_fp8_blocks,
    to_static_fp8,
)
from moetune.kernels.ops.moe.device.microscaling import round_to_mx
from moetune.kernels.ops.moe.device.weights import block_scale_row, load_weights
from moetune.kernels.ops.moe.layouts import Operand


@triton.jit
def fma_dots(
    starts: tl.tensor,
    live: tl.tensor,
    W: Operand,
    experts: tl.tensor,
    first_rows: tl.tensor,
    rows: tl.tensor,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
    CHIP: tl.constexpr,
) -> tl.tensor:
    """`[S, block_n]`: each of S input rows, quantised here, times its `rows` of weights.

    Row scales are left out. Stage 2 awaits stage 1 in here, once it has loaded its first weights.
    """
    S: tl.constexpr = starts.shape[0]
    N: tl.constexpr = TILE.block_n
    DEPTH: tl.constexpr = TILE.block_k
    BLOCK: tl.constexpr = GEMM.block
    FP8: tl.constexpr = W.data.dtype.element_ty
    # The run of columns that a thread holds, and can sum with no help from others.
    RUN: tl.constexpr = 128 if GEMM.prepacked else GEMM.weights_per_load
    flat_experts = tl.broadcast_to(experts, (S, N)).reshape(S * N)
    if GEMM.format.fp8_scaling == "row":
        await_previous_kernel(CHIP)
        row_scale = fp8_scale(row_amax(starts, live, GEMM.k, DEPTH), FP8)

    acc = tl.zeros((S, N, DEPTH // RUN), tl.float32)
    for k in tl.range(0, GEMM.k, DEPTH, loop_unroll_factor=TILE.num_stages):
        w = load_weights(W, flat_experts, rows.reshape(S * N), k, DEPTH, tl.float32, GEMM, CHIP)
        if TILE.stage == 2:
            if k == 0:
                await_previous_kernel(CHIP)
        columns = k + tl.arange(0, DEPTH)[None, :]
        x = tl.load(starts + columns, live & below(columns, GEMM.k, DEPTH), 0.0).to(tl.float32)
        if GEMM.block_fp8:
            blocks = k // BLOCK + tl.arange(0, DEPTH // BLOCK)[None, :]
            SPAN: tl.constexpr = GEMM.scale_width // BLOCK
            places = blocks if SPAN == 1 else blocks // SPAN
            pointers = block_scale_row(W, experts, first_rows, GEMM) + places
            w_scales = tl.load(pointers, below(blocks, GEMM.k // BLOCK, DEPTH // BLOCK), 0.0)
            values, scales = to_fp8_blocks(x, BLOCK, FP8)
            x = (values.to(tl.float32) * (scales * w_scales)[:, :, None]).reshape(S, DEPTH)
        elif GEMM.format.fp8_scaling == "row":
            x = (x / row_scale).to(FP8).to(tl.float32) * row_scale
        elif GEMM.format.fp8_scaling == "tensor":
            scale = tl.load(W.input_scale)
            x = to_static_fp8(x, scale, FP8).to(tl.float32) * scale
        elif GEMM.format.mx_activations:
            x = round_to_mx(x, GEMM.format)
        products = w.to(tl.float32).reshape(S, N, DEPTH) * x[:, None, :]
        acc += tl.sum(products.reshape(S, N, DEPTH // RUN, RUN), 3)
    return tl.sum(acc, 2)
