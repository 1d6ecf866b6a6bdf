"""The persistent kernel, which serves either stage, and its launch."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from moetune.kernels.ops.launch import await_previous_kernel, kernel, launch_options
from moetune.kernels.ops.moe import specs
from moetune.kernels.ops.moe.call import Call
from moetune.kernels.ops.moe.device.activations import Rows
from moetune.kernels.ops.moe.device.sort import Routes, Sorted
from moetune.kernels.ops.moe.families.persistent.buffers import new_buffers
from moetune.kernels.ops.moe.families.persistent.consumer import consume
from moetune.kernels.ops.moe.families.persistent.mailbox import new_mailbox
from moetune.kernels.ops.moe.families.persistent.producer import produce
from moetune.kernels.ops.moe.families.persistent.program import PANEL_BYTES, Program
from moetune.kernels.ops.moe.families.persistent.schedule import Queue
from moetune.kernels.ops.moe.layouts import Operand
from moetune.kernels.ops.moe.sorting import sort_slots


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
    smem, mailbox = new_buffers(X, P), new_mailbox(P)
    gl.static_assert(P.counter_count <= specs.QUEUE_COUNTERS)
    counters = SORTED.counters + (P.tile.stage - 1) * specs.QUEUE_COUNTERS
    queue = Queue(counters, PARTIALS, last_row, group, repeat)
    if P.tile.stage == 1:  # Stage 2 waits as it posts an item.
        await_previous_kernel(CHIP)
    gl.warp_specialize(
        [
            (produce, (X, W, W_TMA, ROUTES, SORTED, queue, OUT, cleared, smem, mailbox, P)),
            (consume, (W, TARGET, queue, smem, mailbox, P)),
            (consume, (W, TARGET, queue, smem, mailbox, P.second)),
        ],
        [4, 4],
        [P.consumer_registers, P.consumer_registers],
    )


def gate_up(call: Call) -> Rows:
    x, quantises = sort_slots(call), call.layer.format.fp8_scaling == "tensor"
    hidden = call.new_rows(2, quantised=quantises)
    _launch(call, 1, x, hidden)
    return hidden if quantises else call.quantise_hidden(hidden)


def down(call: Call, hidden: Rows) -> None:
    target = call.down_target()
    _launch(call, 2, hidden, Rows(target))
    call.sum_experts(target)


def _launch(call: Call, stage: int, x: Rows, target: Rows) -> None:
    tile, weight = (call.gate_up, call.w1) if stage == 1 else (call.down, call.w2)
    program, partials = Program(call.layer, call.gemm(stage), tile.compiled(), call.chip), None
    if program.most_k_splits > 1:
        size = program.k_split_capacity, program.width, tile.block_m
        partials = call.out.new_empty(size, dtype=torch.float32)
    persistent_kernel[(call.chip.cu_num,)](
        X=x,
        W=weight,
        W_TMA=_descriptor(weight, program),
        ROUTES=call.scaled_routes if tile.atomic else call.routes,
        SORTED=call.by_expert,
        TARGET=target,
        PARTIALS=partials,
        OUT=call.out,
        last_row=call.block_count,
        group=tile.group,
        repeat=tile.repeat,
        cleared=call.rows_to_clear if stage == 1 else 0,
        **launch_options(call.chip, warps=4, P=program),
    )


def _descriptor(weight: Operand, program: Program) -> TensorDescriptor | None:
    """A TMA view of the weights in groups of 8 rows, which pairs each gate group with its up."""
    gemm = program.gemm
    if not program.tile.tma:
        return None
    if gemm.interleaved:
        eights, steps = weight.data.size(0) * gemm.n // 8, (16, 1, 2)
    else:
        eights = (weight.data.size(0) * gemm.rows - (gemm.rows - gemm.n)) // 8
        steps = 8, gemm.n, 1
    return TensorDescriptor(
        weight.data,
        [eights, gemm.halves, 8, gemm.k],
        [*(rows * gemm.k for rows in steps), 1],
        [program.tile.block_n // 8, gemm.halves, 8, program.panel_depth],
        gl.NVMMASharedLayout(PANEL_BYTES, 8 * gemm.activation_bytes, rank=4),
    )
