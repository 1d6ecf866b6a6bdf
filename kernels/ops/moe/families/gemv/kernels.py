"""The decode path: two launches, with no sort, no separate quantisation and no separate sum.

A program serves one token and a few weight rows, so that even one token fills the chip.
Weights are read again for each token that chose them, which only pays for very few tokens.
"""

import triton
import triton.language as tl

from moetune.kernels.ops.launch import admit_next_kernel, await_previous_kernel, below, kernel
from moetune.kernels.ops.moe.device.activations import (
    activate,
    adjust,
)
from moetune.kernels.ops.moe.device.output import scaled
from moetune.kernels.ops.moe.device.sort import Routes, local_experts
from moetune.kernels.ops.moe.device.weights import load_row_scales
from moetune.kernels.ops.moe.families.gemv.fma import fma_dots
from moetune.kernels.ops.moe.families.gemv.mma import mma_dots
from moetune.kernels.ops.moe.layouts import Operand


@kernel(do_not_specialize=["admits_down"])
def gemv_gate_up_kernel(
    X: tl.tensor,
    W: Operand,
    ROUTES: Routes,
    HIDDEN: tl.tensor,
    admits_down: tl.tensor,
    GLOBAL: tl.constexpr,
    LAYER: tl.constexpr,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
    CHIP: tl.constexpr,
) -> None:
    await_previous_kernel(CHIP, admits_down != 0)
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
        admit_next_kernel(CHIP)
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
    """The down product and the sum, CHOICES experts at a time."""
    if TILE.mma:  # Triton pipelines its loads, and would move them above a wait in the loop.
        await_previous_kernel(CHIP, admits_next=False)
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
    admit_next_kernel(CHIP)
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
    """`[S, block_n]`: each of S input rows times its own weight rows.

    `starts`, `live`, `experts` and `first_rows` are `[S, 1]`.
    """
    rows = first_rows + tl.arange(0, TILE.block_n)[None, :]
    if GEMM.n % TILE.block_n != 0:
        rows = tl.minimum(rows, GEMM.rows - 1)
    if TILE.mma:
        dots = mma_dots(starts, live, W, experts, rows, GEMM, TILE, CHIP)
    else:
        dots = fma_dots(starts, live, W, experts, first_rows, rows, GEMM, TILE, CHIP)
    if W.row_scales is not None:
        dots *= load_row_scales(W, experts, rows, GEMM)
    return dots
