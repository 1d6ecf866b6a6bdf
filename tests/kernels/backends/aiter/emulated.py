"""AITER's real FlyDSL and asm kernels on the emulator, each beside the twin that stands in for it.

This runs in a child process, since a process has either the real FlyDSL or the inert one. The
sorters and quantisers are HIP code, which nothing here compiles, so they stay twins. Twins pass
activation scales in plain row order, so those are rearranged on the way into a real kernel.
"""

import ctypes
import os
from contextlib import ExitStack
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from moetune.kernels.backends.aiter import calls
from moetune.kernels.errors import WrongResult
from tests.kernels.backends.aiter import arithmetic as sums
from tests.kernels.backends.aiter import launches
from tests.kernels.backends.aiter.cpu_runner import CpuAiterRunner
from tests.kernels.backends.aiter.machine import CHECKOUT, rocm_machine
from tests.support.emulator.flydsl_launch import flydsl_on_emulator
from tests.support.emulator.kernel import Kernel, executed

_stack = ExitStack()


@cache
def machine():
    """A runner on AITER with the real FlyDSL, and AITER's functions that have twins."""
    _stack.enter_context(rocm_machine(real_flydsl=True))
    real = {}
    for path in REAL_KERNELS:
        module, _, name = f"aiter.{path}".rpartition(".")
        real[name] = getattr(import_module(module), name)
    return CpuAiterRunner({}), real


def precompiled(shape, candidate, stage, **variables):
    """How many kernels a compiler adds to FlyDSL's cache. No twin stands in for anything."""
    runner, _ = machine()
    folder = Path(os.environ["FLYDSL_RUNTIME_CACHE_DIR"])
    before = set(folder.rglob("*.pkl"))
    with mock.patch.dict(os.environ, variables):
        runner.compile(runner.device(), shape, candidate, stage)
    return len(set(folder.rglob("*.pkl")) - before)


def checked(shape, candidate, shuffled=True):
    """A sweep's verdict on the real kernels, how far the twins' output is, and what executed."""
    runner, real = machine()
    outputs, twins = [], dict(launches.TWINS)
    real_kernels = {
        path: partial(adapter, real[path.rpartition(".")[2]])
        for path, adapter in REAL_KERNELS.items()
    }
    layer_call = calls.LayerCall.__call__

    def kept(*arguments):
        outputs.append(layer_call(*arguments))
        return outputs[-1]

    executed.clear()
    with ExitStack() as stack:
        stack.enter_context(flydsl_on_emulator())
        stack.enter_context(mock.patch.object(calls.LayerCall, "__call__", kept))
        if not shuffled:
            shuffles = import_module("aiter.ops.shuffle")
            stack.enter_context(mock.patch.object(shuffles, "shuffle_weight", _left_as_it_is))
            runner = CpuAiterRunner({})
        for launchers in (real_kernels, twins):
            with mock.patch.dict(launches.TWINS, launchers), launches.torch_launches():
                try:
                    runner.check(shape, candidate)
                except WrongResult as error:
                    return SimpleNamespace(fault=str(error), executed=set(executed))
    width = shape.model_dim - shape.hidden_pad
    # Each check made the same calls, so these are the last of each.
    last = outputs[len(outputs) // 2 - 1], outputs[-1]
    real_output, twin_output = (output[:, :width].float() for output in last)
    distance = ((real_output - twin_output).norm() / twin_output.norm()).item()
    return SimpleNamespace(
        fault=None,
        executed=set(executed),
        distance=distance,
        skips_padding=bool(last[0][:, width:].isnan().any()),
    )


def _left_as_it_is(weight, *args, **kwargs):
    return weight.clone()


def _arguments(c, **changes):
    return {name: value for name, value in (vars(c) | changes).items() if name != "name"}


def _as_kernels_read(scales, rows, sorted_length, columns):
    """Plain scales as kernels read them: row `i` is that of `rows[i]`, and all are shuffled."""
    plain = scales.view(torch.uint8).flatten()
    plain = plain[: len(plain) // columns * columns].view(-1, columns)
    rows = rows.long().clamp(0, len(plain) - 1)
    padded = plain.new_full((-(-sorted_length // 256) * 256, -(-columns // 8) * 8), 127)
    padded[: len(rows), :columns] = plain[rows]
    return import_module("aiter.utility.fp4_utils").e8m0_shuffle(padded)


def _in_sorted_order(shuffled, columns):
    width = -(-columns // 8) * 8
    rows = shuffled.view(torch.uint8).flatten()
    rows = rows[: len(rows) // (256 * width) * 256 * width].view(-1, width)
    return sums.unshuffled(rows, "aiter.utility.fp4_utils", "e8m0_shuffle")[:, :columns]


def _tokens(sorted_ids):
    return sorted_ids % 2**sums.SLOT_SHIFT


def _slots(sorted_ids, topk):
    return _tokens(sorted_ids) * topk + (sorted_ids >> sums.SLOT_SHIFT)


def _flydsl_stage1(real, c):
    ids, scales = c.sorted_token_ids, c.a1_scale
    if scales is not None:
        columns = c.a.size(1) * (2 if c.a_dtype == "fp4" else 1) // 32
        scales = _as_kernels_read(scales, _tokens(ids), len(ids), columns)
    result = real(**_arguments(c, a1_scale=scales))
    if not isinstance(result, tuple):
        return result
    by_expert = _in_sorted_order(result[1], c.w1.size(1) // 64)
    if c.v2_output_layout:
        return result[0], by_expert.contiguous()
    routes = sums.routes(ids, c.sorted_expert_ids, c.num_valid_ids, c.tile_m)
    by_slot = by_expert.new_zeros(len(c.a) * c.topk, by_expert.size(1))
    by_slot[routes.tokens * c.topk + routes.slots] = by_expert[routes.rows]
    return result[0], by_slot


def _flydsl_stage2(real, c):
    ids, scales = c.sorted_token_ids, c.a2_scale
    if scales is not None:
        columns = c.inter_states.size(-1) * (2 if c.a_dtype == "fp4" else 1) // 32
        scales = _as_kernels_read(scales, _slots(ids, c.topk), len(ids), columns)
    return real(**_arguments(c, a2_scale=scales))


def _flydsl_v2_stage2(real, c):
    scales, count = c.inter_sorted_shuffled_scale, len(c.inter_sorted_quant)
    scales = _as_kernels_read(scales, torch.arange(count), count, c.D_INTER // 32)
    return real(**_arguments(c, inter_sorted_shuffled_scale=scales))


def _mxmoe_stage1(real, c):
    """Its output's scales stay in the real layout, so only mxmoe's own stage 2 may follow."""
    scales = c.a_scale_sorted_shuffled
    if not c.inline_quant:
        scales = _as_kernels_read(scales, c.m_indices, len(c.m_indices), c.D_HIDDEN // 32)
    return real(**_arguments(c, a_scale_sorted_shuffled=scales))


def _unchanged(real, c):
    return real(**_arguments(c))


def _asm_one_stage(real, c):
    """The launcher is C++, so its packing of an MXFP4 kernel's arguments is repeated here."""
    experts, model_dim, inter_dim = len(c.gate), c.out.size(1), c.gate.size(1) // 2
    tile_n, ids = int(c.kernelName.removesuffix("E").rpartition("x")[2]), c.sorted_token_ids
    scales = _as_kernels_read(c.input_scale, _tokens(ids), len(ids), model_dim // 32)
    pointers = [c.out, c.input, c.gate, c.num_valid_ids, c.down, scales, c.fc1_scale, c.fc2_scale]
    pointers += [ctypes.c_void_p(), ids, c.sorted_weights, c.sorted_expert_ids]
    weights = model_dim * inter_dim
    numbers = [model_dim, inter_dim, len(c.input), experts, model_dim // 2, model_dim // 2]
    numbers += [inter_dim // 2, model_dim * 2, weights, weights // 2, weights // 16, weights // 32]
    numbers += [inter_dim * 4, c.topk, 0, inter_dim // tile_n]
    # Each argument takes 16 bytes.
    arguments = [each for pointer in pointers for each in (pointer, ctypes.c_uint64())]
    arguments += [(ctypes.c_uint32 * 4)(number) for number in numbers]
    name = c.kernelName.partition("aiter")[2].lstrip("0123456789").removesuffix("E")
    code = (CHECKOUT / f"hsa/gfx950/fmoe/silu/{name}.co").read_bytes()
    Kernel(code).launch((inter_dim // tile_n, len(c.sorted_expert_ids), 1), (256, 1, 1), arguments)


REAL_KERNELS = {
    "ops.flydsl.moe_kernels.flydsl_moe_stage1": _flydsl_stage1,
    "ops.flydsl.moe_kernels.flydsl_moe_stage2": _flydsl_stage2,
    "ops.flydsl.moe_kernels._run_moe_reduction": _unchanged,
    "ops.flydsl.kernels.mxmoe_dispatcher.mxfp4_moe_gemm2": _flydsl_v2_stage2,
    "ops.flydsl.mxfp4_gemm1_kernels.flydsl_mxfp4_gemm1": _mxmoe_stage1,
    "ops.flydsl.mxfp4_gemm2_kernels.flydsl_mxfp4_gemm2": _unchanged,
    "ops.moe_op.fmoe_g1u1": _asm_one_stage,
}
