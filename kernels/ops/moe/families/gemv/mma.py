"""Device code: matrix-vector products of prepacked weights, on the tensor cores.

A multiply and an add for each weight take longer than reading 4 bits does. An MMA does both, and
has eight input rows where one token needs one. So a tile stacks weight rows that meet
different inputs: a token's experts, or *splits* of K. Each row keeps only its own input's sum.
"""

import triton
import triton.language as tl

from moetune.kernels.ops.launch import below
from moetune.kernels.ops.moe.device.four_bit import load_prepacked
from moetune.kernels.ops.moe.device.register_operand import (
    await_earlier_mmas,
    from_load_order,
    load_order,
)
from moetune.kernels.ops.moe.layouts import Operand


@triton.jit
def mma_dots(
    starts: tl.tensor,
    live: tl.tensor,
    W: Operand,
    experts: tl.tensor,
    rows: tl.tensor,
    GEMM: tl.constexpr,
    TILE: tl.constexpr,
    CHIP: tl.constexpr,
) -> tl.tensor:
    """`[S, block_n]`: each of S input rows times its `rows` of weights, less their row scales."""
    S: tl.constexpr = rows.shape[0]
    N: tl.constexpr = rows.shape[1]
    SPLITS: tl.constexpr = max(16 * TILE.warps // (S * N), 1)
    HEIGHT: tl.constexpr = SPLITS * S * N
    # Gate and up meet the same input.
    OWN: tl.constexpr = 1 if TILE.stage == 1 else S
    INPUTS: tl.constexpr = max(SPLITS * OWN, 8)
    PARTS: tl.constexpr = TILE.block_k // 128

    # The tile's rows run through splits, then inputs, then columns.
    places = load_order(HEIGHT, TILE.warps)
    experts = tl.gather(experts.reshape(S), places // N % S, 0)
    rows = tl.gather(rows.reshape(S * N), places % (S * N), 0)
    inputs = tl.arange(0, INPUTS)
    first = tl.gather(starts.reshape(S).to(tl.int64), inputs % OWN, 0).to(starts.dtype)
    first = tl.multiple_of(first, 16)[:, None]
    live = (tl.gather(live.reshape(S).to(tl.int32), inputs % OWN, 0) > 0) & (inputs < SPLITS * OWN)

    acc = tl.zeros((HEIGHT, INPUTS), tl.float32)
    for step in tl.range(0, GEMM.chunks, PARTS * SPLITS, num_stages=TILE.num_stages):
        await_earlier_mmas(TILE, CHIP)
        for part in tl.static_range(0, PARTS * SPLITS, SPLITS):
            columns = ((step + part + inputs // OWN) * 128)[:, None] + tl.arange(0, 128)[None, :]
            mask = live[:, None] & below(columns, GEMM.k, 128 * PARTS * SPLITS)
            x = tl.load(first + columns, mask, 0.0)
            chunks = step + part + places // (S * N)
            if GEMM.chunks % (PARTS * SPLITS) != 0:  # Past K the inputs are zeros.
                chunks = tl.minimum(chunks, GEMM.chunks - 1)
            w = load_prepacked(W, experts * GEMM.chunks + chunks, rows, 0, 128, GEMM, CHIP)
            acc = tl.dot(from_load_order(w.to(x.dtype), TILE.warps), x.T, acc)
    own = tl.arange(0, HEIGHT) // (S // OWN * N)
    dots = tl.sum(tl.where(own[:, None] == inputs[None, :], acc, 0.0), 1)
    return tl.sum(dots.reshape(SPLITS, S, N), 0)
