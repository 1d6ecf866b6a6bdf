"""Host code: launches the tiled kernels."""

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moetune.kernels.ops.launch import cdiv, launch_options
from moetune.kernels.ops.moe.call import Call
from moetune.kernels.ops.moe.device.activations import Rows
from moetune.kernels.ops.moe.families.tiled.down import down_kernel
from moetune.kernels.ops.moe.families.tiled.gate_up import gate_up_kernel, merge_kernel
from moetune.kernels.ops.moe.layouts import Operand
from moetune.kernels.ops.moe.sorting import sort_slots
from moetune.kernels.ops.moe.specs import GemmSpec
from moetune.kernels.ops.moe.variants import PERSISTENT, GemmVariant

MERGE_ROWS, MERGE_COLUMNS = 8, 128


def gate_up(call: Call) -> Rows:
    x = sort_slots(call)
    tile, gemm, splits = call.gate_up, call.gemm(1), max(call.plan.ksplit, 1)
    has_whole_blocks = gemm.block_fp8 and (splits > 1 or tile.block_n >= gemm.block)
    quantises = has_whole_blocks or gemm.format.fp8_scaling == "tensor"
    hidden, partials = call.new_rows(2, quantised=quantises), None
    if splits > 1:
        partials = call.x.new_empty((splits, call.slots, gemm.rows), dtype=torch.float32)
    gate_up_kernel[(call.block_count * cdiv(gemm.n, tile.block_n), splits)](
        X=x,
        W=call.w1,
        W_TMA=_descriptor(call.w1, gemm, tile),
        ROUTES=call.routes,
        SORTED=call.by_expert,
        HIDDEN=hidden,
        PARTIALS=partials,
        OUT=call.out,
        slot_count=call.slots,
        block_count=call.block_count,
        group=min(tile.group, call.block_count),
        cleared=call.rows_to_clear,
        admits_down=_admits_down(call),
        **call.options(gemm, tile),
    )
    if partials is not None:
        _merge(call, gemm, partials, hidden)
    return hidden if quantises else call.quantise_hidden(hidden)


def _merge(call: Call, gemm: GemmSpec, partials: Tensor, hidden: Rows) -> None:
    grid = call.block_count * cdiv(gemm.n, MERGE_COLUMNS), cdiv(call.gate_up.block_m, MERGE_ROWS)
    merge_kernel[grid](
        PARTIALS=partials,
        W=call.w1,
        ROUTES=call.routes,
        SORTED=call.by_expert,
        HIDDEN=hidden,
        slot_count=call.slots,
        block_count=call.block_count,
        splits=call.plan.ksplit,
        admits_down=_admits_down(call),
        BLOCK_M=MERGE_ROWS,
        BLOCK_N=MERGE_COLUMNS,
        **launch_options(call.chip, warps=4, LAYER=call.layer, GEMM=gemm),
    )


def down(call: Call, hidden: Rows) -> None:
    tile, gemm, target = call.down, call.gemm(2), call.down_target()
    down_kernel[(_down_programs(call),)](
        HIDDEN=hidden,
        W=call.w2,
        W_TMA=_descriptor(call.w2, gemm, tile),
        ROUTES=call.scaled_routes if tile.atomic else call.routes,
        SORTED=call.by_expert,
        OUT=target,
        block_count=call.block_count,
        group=min(tile.group, call.block_count),
        repeat=tile.repeat,
        **call.options(gemm, tile),
    )
    call.sum_experts(target)


def _down_programs(call: Call) -> int:
    return call.block_count * cdiv(call.layer.model_dim, call.down.block_n * call.down.repeat)


def _admits_down(call: Call) -> int:
    """Persistent programs cannot crowd, since each takes a whole SM."""
    return int(call.down.family == PERSISTENT or call.fills_chip(_down_programs(call)))


def _descriptor(weight: Operand, gemm: GemmSpec, tile: GemmVariant) -> TensorDescriptor | None:
    if not tile.tma:
        return None
    depth = gemm.chunk or tile.block_k
    if gemm.interleaved:  # A half starts at any row, and takes every other one from there.
        starts = (len(weight.data) - 1) * gemm.rows + 2
        halves = weight.data.as_strided((starts, gemm.n, gemm.k), (gemm.k, 2 * gemm.k, 1))
    else:
        halves = weight.data.view(-1, gemm.n, gemm.k)
    return TensorDescriptor.from_tensor(halves, [gemm.halves, tile.block_n, depth])
