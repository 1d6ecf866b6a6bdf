"""The persistent kernel, which serves either stage, and its launch."""

from dataclasses import replace

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from moetune.kernels.ops.launch import await_previous_kernel, kernel, launch_options
from moetune.kernels.ops.moe import specs
from moetune.kernels.ops.moe.device.activations import Rows
from moetune.kernels.ops.moe.device.sort import Routes, Sorted
from moetune.kernels.ops.moe.families.persistent.consumer import consume
from moetune.kernels.ops.moe.families.persistent.mailbox import new_mailbox
from moetune.kernels.ops.moe.families.persistent.producer import produce
from moetune.kernels.ops.moe.families.persistent.program import PANEL_BYTES, Program
from moetune.kernels.ops.moe.families.persistent.schedule import Queue
from moetune.kernels.ops.moe.families.persistent.stages import new_stages
from moetune.kernels.ops.moe.layouts import Operand


@kernel(gluon.jit, do_not_specialize=["last_row", "group", "repeat", "cleared"])
def persistent_kernel(
    X: Rows,
    W: Operand,
    W_TMA: tma.tensor_descriptor,
    ROUTES: Routes,
    SORTED: Sorted,
    TARGET: Rows,
    PARTIALS: gl.tensor,
    OUT: gl.tensor,
    last_row: gl.tensor,
    group: gl.tensor,
    repeat: gl.tensor,
    cleared: gl.tensor,
    P: gl.constexpr,
    CHIP: gl.constexpr,
) -> None:
    """Writes a stage's result to TARGET. Stage 1 also zeroes the first `cleared` rows of OUT."""
    stages, mailbox = new_stages(X, P), new_mailbox(P)
    gl.static_assert(P.counter_count <= specs.QUEUE_COUNTERS)
    counters = SORTED.counters + (P.tile.stage - 1) * specs.QUEUE_COUNTERS
    queue = Queue(counters, PARTIALS, last_row, group, repeat)
    if P.tile.stage == 1:  # Stage 2 waits as it posts an item.
        await_previous_kernel(CHIP)
    gl.warp_specialize(
        [
            (produce, (X, W, W_TMA, ROUTES, SORTED, queue, OUT, cleared, stages, mailbox, P)),
            (consume, (W, TARGET, queue, stages, mailbox, P)),
            (consume, (W, TARGET, queue, stages, mailbox, P.second)),
        ],
        [4, 4],
        [P.consumer_registers, P.consumer_registers],
    )


def launch_persistent(
    program: Program,
    x: Rows,
    weight: Operand,
    routes: Routes,
    by_expert: Sorted,
    target: Rows,
    out: Tensor,
    cleared: int,
) -> None:
    tile, chip = program.tile, program.chip
    partials = None
    if program.most_pieces > 1:
        size = program.piece_count, program.width, tile.block_m
        partials = out.new_empty(size, dtype=torch.float32)
    last_row = by_expert.blocks.size(0) - 1
    persistent_kernel[(chip.cu_num,)](
        *(x, weight, _descriptor(weight, program), routes, by_expert, target, partials, out),
        *(last_row, tile.group, tile.repeat, cleared),
        **launch_options(chip, warps=4, P=replace(program, tile=tile.compiled())),
    )


def _descriptor(weight: Operand, program: Program) -> TensorDescriptor | None:
    """The weights in eights of rows, each gate eight with the up eight that lies `n` further."""
    gemm = program.gemm
    if not program.tile.tma:
        return None
    eights = (weight.data.size(0) * gemm.rows - (gemm.rows - gemm.n)) // 8
    return TensorDescriptor(
        weight.data,
        [eights, gemm.halves, 8, gemm.k],
        [8 * gemm.k, gemm.n * gemm.k, gemm.k, 1],
        [program.tile.block_n // 8, gemm.halves, 8, program.panel_depth],
        gl.NVMMASharedLayout(PANEL_BYTES, 8 * gemm.activation_bytes, rank=4),
    )
