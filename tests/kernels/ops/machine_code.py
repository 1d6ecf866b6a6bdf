"""Runs in a child process, where Triton compiles and does not interpret."""

import gc

import torch
from torch.utils._pytree import tree_map_only

from moetune.kernels.backends.triton.runner import compiled_kernels
from moetune.kernels.harness.compiling import compile_only
from moetune.kernels.harness.problems import MoeProblem
from moetune.kernels.ops.launch import Kernel
from moetune.kernels.ops.moe import layer
from moetune.kernels.ops.moe.layouts import plain_operand
from moetune.kernels.ops.moe.plans import MoePlan
from moetune.kernels.ops.moe.specs import LayerSpec
from moetune.kernels.ops.router.launch import new_choices, select
from moetune.kernels.ops.router.selection import Gate, Scores
from tests.kernels.ops import sass
from tests.support.routers import ROUTERS


def routing(chip, shape, candidate, gate_plan=None):
    """The assembly of the kernels of a call that routes its own tokens, by name."""
    weights, inputs = MoeProblem(shape, "meta").outline(shape.token)
    logits = inputs.x.new_empty((shape.token, shape.expert))
    scores = Scores(logits, logits.new_empty(shape.token, dtype=torch.bool))
    if gate_plan:
        weight, bias = (
            inputs.x.new_empty(shape.expert, *size) for size in ([shape.model_dim], [])
        )
        scores = scores._replace(gate=Gate(weight, bias, gate_plan))
    pairs = (weights.w1, weights.w1_scale), (weights.w2, weights.w2_scale)
    operands = (plain_operand(*pair, shape.quant) for pair in pairs)
    arguments = LayerSpec.of(shape), MoePlan.of(candidate), chip, *operands
    with compile_only(chip.arch) as kernels:
        layer.MoeLaunch(*arguments, inputs, scores=scores).first_stage()
    return {kernel.name.removeprefix("moetune_"): kernel.asm["ptx"] for kernel in kernels}


def selection(chip, name):
    """The assembly of the kernel that routes as one of ROUTERS."""
    router = ROUTERS[name]
    scores = tree_map_only(torch.Tensor, lambda each: each.to("meta"), router.scores(1))
    with compile_only(chip.arch) as kernels:
        select(chip, scores, new_choices(scores.logits, router.topk))
    return kernels[0].asm["amdgcn" if chip.amd else "ptx"]


def compiled(chip, shape, candidate, stage=None):
    """Each kernel's assembly and shared memory, by name."""
    return {
        kernel.src.fn.__name__: (
            kernel.asm["amdgcn" if chip.amd else "ptx"],
            kernel.metadata.shared,
        )
        for kernel in compiled_kernels(chip, shape, candidate, stage)
    }


def overwritten_operands(chip, shape, candidate):
    """For each kernel that multiplies from registers, the writes that race with those MMAs."""
    codes = {
        kernel.name: sass.of(kernel.asm["cubin"])
        for kernel in compiled_kernels(chip, shape, candidate)
    }
    return {
        name: sass.writes_to_operands_in_use(code)
        for name, code in codes.items()
        if any(map(sass.register_operand, code))
    }


def source_keys(step):
    """What each kernel's source adds to its cache key, taken forwards or backwards."""
    kernels = [each.function for each in gc.get_objects() if type(each) is Kernel]
    kernels.sort(key=lambda kernel: kernel.__name__)
    return {kernel.__name__: kernel.cache_key for kernel in kernels[::step]}
