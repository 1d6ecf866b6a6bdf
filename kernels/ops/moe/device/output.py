"""Device code: stores stage 2's result, and sums it over each token's experts."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from moetune.kernels.ops.launch import admit_next_kernel, await_previous_kernel, below, kernel
from moetune.kernels.ops.moe.device.sort import Routes, local_experts
from moetune.kernels.ops.moe.layouts import Operand


class OutputRows(NamedTuple):
    """Where a band's rows of the output start, their `row_factors`, and which of them exist."""

    starts: Any
    factors: Any
    live: Any


@triton.jit
def scaled(values: tl.tensor, ROUTES: Routes) -> tl.tensor:
    if ROUTES.scale is not None:
        values *= ROUTES.scale
    return values


@triton.jit
def row_factors(routing: tl.tensor, ROUTES: Routes, LAYER: tl.constexpr) -> tl.tensor:
    """What multiplies stage 2's rows: their routing weights, unless stage 1 has applied those."""
    if LAYER.doweight_stage1:
        routing = tl.full(routing.shape, 1.0, tl.float32)
    return scaled(routing, ROUTES)


@triton.jit
def store_band(
    acc: tl.tensor,
    target: OutputRows,
    W: Operand,
    adds_bias: tl.tensor,
    expert: tl.tensor,
    n: tl.tensor,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Adds the bias, applies the rows' factors, and writes the columns from `n`."""
    starts, factors, live = target
    columns = n + tl.arange(0, TILE.block_n)[None, :]
    in_range = below(columns, GEMM.n, TILE.block_n)
    if W.bias is not None:
        acc += tl.load(W.bias + expert * GEMM.n + columns, in_range & adds_bias, 0.0)
    acc *= factors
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
    tl.store(OUT + token * LAYER.model_dim + columns, scaled(total, ROUTES), in_range)
