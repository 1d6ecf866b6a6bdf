"""The decode path: two launches, with no sort, no separate quantisation and no separate sum.

A program serves one token and a few weight rows, so that even one token fills the chip.
Weights are read again for each token that chose them, which only pays for very few tokens.
"""

import triton
import triton.language as tl

from moetune.kernels.ops.launch import await_previous_kernel, below, kernel
from moetune.kernels.ops.moe.device.activations import (
    activate,
    adjust,
    fp8_scale,
    row_amax,
    to_fp8_blocks,
    to_static_fp8,
)
from moetune.kernels.ops.moe.device.microscaling import round_to_mx
from moetune.kernels.ops.moe.device.output import scaled
from moetune.kernels.ops.moe.device.sort import Routes, local_experts
from moetune.kernels.ops.moe.device.weights import block_scale_row, load_row_scales, load_weights
from moetune.kernels.ops.moe.layouts import Operand


@kernel()
def gemv_gate_up_kernel(
    X: tl.tensor,
    W: Operand,
    ROUTES: Routes,
    HIDDEN: tl.tensor,
    GLOBAL: tl.constexpr,
    LAYER: tl.constexpr,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
    CHIP: tl.constexpr,
) -> None:
    await_previous_kernel(CHIP)
    slot = tl.program_id(0).to(tl.int64) // tl.cdiv(GEMM.n, TILE.block_n)
    n = tl.program_id(0) % tl.cdiv(GEMM.n, TILE.block_n) * TILE.block_n
    expert = local_experts(ROUTES, slot, True, GLOBAL, LAYER).to(tl.int64)
    if expert >= 0:
        halves = tl.arange(0, GEMM.halves)[:, None]
        same = tl.zeros_like(halves)
        starts = X + slot // LAYER.topk * GEMM.k + same
        dots = _row_dots(
            starts, same == 0, W, expert + same, halves * GEMM.n + n, GEMM, TILE, CHIP
        )
        if GEMM.gated:
            gate, up = tl.split(dots.T)
        else:
            gate, up = dots.reshape(TILE.block_n), 0.0
        columns = n + tl.arange(0, TILE.block_n)
        in_range = below(columns, GEMM.n, TILE.block_n)
        routing = tl.load(ROUTES.weights + slot)
        gate, up = adjust(gate, up, routing, W, expert * GEMM.rows + columns, in_range, LAYER)
        tl.store(HIDDEN + slot * GEMM.n + columns, activate(gate, up, LAYER, CHIP), in_range)


@kernel()
def gemv_down_kernel(
    HIDDEN: tl.tensor,
    W: Operand,
    ROUTES: Routes,
    OUT: tl.tensor,
    GLOBAL: tl.constexpr,
    CHOICES: tl.constexpr,
    LAYER: tl.constexpr,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
    CHIP: tl.constexpr,
) -> None:
    """The down product and the sum, CHOICES experts at a time. Weights load during stage 1."""
    token = tl.program_id(0).to(tl.int64) // tl.cdiv(GEMM.n, TILE.block_n)
    n = tl.program_id(0) % tl.cdiv(GEMM.n, TILE.block_n) * TILE.block_n
    columns = n + tl.arange(0, TILE.block_n)
    in_range = below(columns, GEMM.n, TILE.block_n)
    total = tl.zeros((CHOICES, TILE.block_n), tl.float32)
    for first in range(0, LAYER.topk, CHOICES):
        choices = first + tl.arange(0, CHOICES)[:, None]
        slots = token * LAYER.topk + choices
        experts = local_experts(ROUTES, slots, choices < LAYER.topk, GLOBAL, LAYER, CHIP.has_pdl)
        live, experts = experts >= 0, tl.maximum(experts, 0).to(tl.int64)
        first_rows = n + tl.zeros_like(choices)
        dots = _row_dots(HIDDEN + slots * GEMM.k, live, W, experts, first_rows, GEMM, TILE, CHIP)
        if W.bias is not None:
            dots += tl.load(W.bias + experts * GEMM.n + columns, live & in_range[None, :], 0.0)
        if not LAYER.doweight_stage1:
            dots *= tl.load(ROUTES.weights + slots, live, 0.0)
        total += dots
    tl.store(OUT + token * GEMM.n + columns, scaled(tl.sum(total, 0), ROUTES), in_range)


@triton.jit
def _row_dots(
    starts: tl.tensor,
    live: tl.tensor,
    W: Operand,
    experts: tl.tensor,
    first_rows: tl.tensor,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
    CHIP: tl.constexpr,
) -> tl.tensor:
    """`[S, block_n]`: each of S input rows, quantised here, times its own weight rows.

    `starts`, `live`, `experts` and `first_rows` are `[S, 1]`. Stage 2 awaits stage 1 in here.
    """
    S: tl.constexpr = starts.shape[0]
    N: tl.constexpr = TILE.block_n
    DEPTH: tl.constexpr = TILE.block_k
    BLOCK: tl.constexpr = GEMM.block
    FP8: tl.constexpr = W.data.dtype.element_ty
    # The run of columns that a thread holds, and can sum with no help from others.
    RUN: tl.constexpr = 128 if GEMM.prepacked else GEMM.weights_per_load
    rows = first_rows + tl.arange(0, N)[None, :]
    if GEMM.n % N != 0:
        rows = tl.minimum(rows, GEMM.rows - 1)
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
    dots = tl.sum(acc, 2)
    if W.row_scales is not None:
        dots *= load_row_scales(W, experts, rows, GEMM)
    return dots
