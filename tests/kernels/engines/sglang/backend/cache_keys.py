"""Compares the Triton cache entries that `compile` makes with those that SGLang asks for.

It runs in a process of its own, since Triton's interpreter must be off, and prints each
disagreement. Both sides stop at the key, but for one pair, whose machine code is compared.
"""

import sys
from collections import defaultdict
from dataclasses import replace
from unittest.mock import patch

import torch
import triton

from moetune.kernels.backends.json_configs.configs import KERNEL
from moetune.kernels.backends.json_configs.precompile import installed_kernel
from moetune.kernels.engines.sglang.backend import pairs
from moetune.kernels.engines.sglang.backend.precompile import (
    KERNEL_MODULE,
    precompile,
    share_across_batches,
)
from moetune.kernels.harness.compiling import compile_only
from moetune.kernels.harness.problems import Routes, problem_for
from moetune.kernels.shapes import GELU, PER_1X64, SWIGLU, MoeShape
from tests.kernels.engines.sglang.backend.rig import CpuSglangRunner, pretend_hopper
from tests.kernels.engines.vllm.backend.cache_keys import cache_key

TOKENS = (1, 4, 5, 64, 65, 513)
LAYERS = (
    MoeShape(1, 72, 40, 8, 1, GELU, use_g1u1=0, doweight_stage1=1).with_quant("fp16"),
    MoeShape(1, 64, 32, 9, 3, shared_experts=1, ep=4, act_type=SWIGLU),
    MoeShape(1, 256, 384, 9, 8).with_quant("fp8_block"),
    MoeShape(1, 128, 128, 9, 3, shared_experts=1).with_quant("fp8_block"),
    MoeShape(1, 256, 320, 4, 2).with_quant("fp8_block"),
    MoeShape(1, 64, 48, 6, 4).with_quant("fp8_tensor"),
    MoeShape(1, 64, 48, 16, 2).with_quant("int8_token"),
    MoeShape(1, 64, 48, 16, 2).with_quant("int8_w"),
    replace(MoeShape(1, 512, 512, 4, 2).with_quant("int4_w"), zero_points=1),
    replace(MoeShape(1, 128, 64, 8, 1).with_quant("int8_w"), q_type=PER_1X64),
)
QWEN = MoeShape(1, 2048, 768, 128, 8).with_quant("fp8_block")


def disagreements(runner, layer):
    problem = problem_for(layer, "cpu")
    weights = runner.arrange(layer, problem.weights())
    binaries = defaultdict(set)
    for shape in map(layer.with_token, TOKENS):
        inputs = problem.inputs(shape.token, Routes.EQUAL)
        space = runner.space(shape)
        ends = [
            (space.groups[end], [each[end] for each in space.groups[end].stages])
            for end in (0, 1, -1)
        ]
        listed = {group.candidate(*options): options for group, options in ends}
        for candidate in (*listed, space.default):
            with runner.launcher(shape, candidate) as launcher, compile_only("sm_90") as asked:
                launcher.run(weights, inputs)
            if len(asked) != 2 or precompile(shape, pairs.config_of(candidate), "sm_90") != asked:
                yield f"{shape}: {candidate} is compiled under another key"
            for option, binary in zip(listed.get(candidate, ()), asked, strict=False):
                binaries[option.compile_key].add(binary)
    if any(len(found) > 1 for found in binaries.values()):
        yield f"{layer}: one compile key stands for several binaries"


def code_differs(runner):
    """Whether a server's kernel, where its rows come in 16s, is another than a sweep's."""
    shape = QWEN.with_token(4)
    pair = pairs.config_of(runner.space(shape).starts[-1])
    servers, sweeps = (installed_kernel.__wrapped__(KERNEL_MODULE, KERNEL) for _ in range(2))
    both = servers, share_across_batches(sweeps)
    kernels = [precompile(shape, pair, "sm_90", [1], kernel)[0] for kernel in both]
    assert kernels[0].hash != kernels[1].hash
    return kernels[0].asm["cubin"] != kernels[1].asm["cubin"]


def main():
    torch.set_num_threads(1)
    with pretend_hopper(launches_early=True):
        runner = CpuSglangRunner({})
        splits_blocks = not runner.sglang.version.startswith("0.")
        layers = [each for each in LAYERS if splits_blocks or each.inter_dim != 320]
        with patch.object(triton.compiler, "compile", cache_key):
            faults = [fault for layer in layers for fault in disagreements(runner, layer)]
        if code_differs(runner):
            faults.append("a sweep times other machine code than a server runs")
    return "\n".join(faults) or 0


if __name__ == "__main__":
    sys.exit(main())
