"""Compares the Triton cache entries that `compile` makes with those that vLLM asks for.

It runs in a process of its own, since Triton's interpreter must be off, and prints each
disagreement. Nothing is compiled: both sides stop at the key.
"""

import sys
from collections import defaultdict
from dataclasses import replace
from unittest.mock import patch

import torch
import triton
from triton.compiler import make_backend
from triton.runtime.cache import get_cache_key

from moetune.kernels.backends.json_configs import configs
from moetune.kernels.engines.vllm.backend import DIALECT
from moetune.kernels.engines.vllm.backend.precompile import precompile
from moetune.kernels.harness.compiling import compile_only
from moetune.kernels.harness.problems import Routes, problem_for
from moetune.kernels.shapes import GELU, PER_1X64, PER_64X64, MoeShape
from tests.kernels.engines.vllm.fake_gpu import CARDS, CpuVllmRunner, OnGpu, pretend_gpu

TOKENS = (1, 2, 3, 4, 5, 8, 15, 16, 17, 24, 64, 129)
LAYERS = (
    MoeShape(1, 64, 48, 128, 8),
    MoeShape(1, 72, 40, 8, 2, act_type=GELU, use_g1u1=0).with_quant("fp16"),
    MoeShape(1, 64, 32, 16, 1, doweight_stage1=1),
    MoeShape(1, 64, 32, 9, 3, shared_experts=1, ep=4),
    MoeShape(1, 384, 128, 33, 9, shared_experts=1).with_quant("fp8_block"),
    MoeShape(1, 128, 2048, 8, 2).with_quant("fp8_block"),
    MoeShape(1, 128, 128, 8, 1, use_g1u1=0).with_quant("fp8_block"),
    MoeShape(1, 64, 40, 60, 4).with_quant("fp8_token"),
    MoeShape(1, 64, 40, 60, 4).with_quant("fp8_tensor"),
    MoeShape(1, 64, 48, 16, 2).with_quant("int8_token"),
    MoeShape(1, 64, 48, 16, 2).with_quant("int8_w"),
    replace(MoeShape(1, 128, 192, 16, 2).with_quant("fp8_block"), q_type=PER_64X64),
    MoeShape(1, 64, 96, 16, 4, ep=2).with_quant("int4_w"),
    replace(MoeShape(1, 512, 64, 8, 2).with_quant("int4_w"), zero_points=1),
    replace(MoeShape(1, 128, 64, 8, 1, doweight_stage1=1).with_quant("int8_w"), q_type=PER_1X64),
)


def cache_key(source, target, options):
    backend = make_backend(target)
    return get_cache_key(source, backend, backend.parse_options(options), {})


def disagreements(arch, layer):
    runner, problem = CpuVllmRunner({}, arch), problem_for(layer, "cpu")
    weights = runner.arrange(layer, problem.weights())
    weights = weights._replace(w1=weights.w1.as_subclass(OnGpu), w2=weights.w2.as_subclass(OnGpu))
    binaries, names = defaultdict(set), defaultdict(set)
    for shape in map(layer.with_token, TOKENS):
        inputs = problem.inputs(shape.token, Routes.EQUAL)
        space = runner.space(shape)
        ends = [(group, group.stages[0][end]) for group in space.groups for end in (0, -1)]
        keys = {group.candidate(option): option.compile_key for group, option in ends}
        for candidate in (*keys, space.default):
            with runner.launcher(shape, candidate) as launcher, compile_only(arch) as asked:
                launcher.run(weights, inputs)
            if len(asked) != 2 or precompile(shape, configs.config_of(candidate), arch) != asked:
                yield f"{arch}, {shape}: {candidate} is compiled under another key"
            if candidate in keys:
                binaries[keys[candidate]].add(tuple(asked))
                names[tuple(asked)].add(keys[candidate])
    if any(len(found) > 1 for found in binaries.values()):
        yield f"{arch}, {layer}: one compile key stands for several binaries"
    if any(len(found) > 1 for found in names.values()):
        yield f"{arch}, {layer}: one binary has several compile keys"


def main():
    torch.set_num_threads(1)
    faults = []
    for arch in CARDS:
        with pretend_gpu(arch), patch.object(triton.compiler, "compile", cache_key):
            for layer in LAYERS:
                faults += disagreements(arch, DIALECT.engine_shape(layer, arch))
    return "\n".join(faults) or 0


if __name__ == "__main__":
    sys.exit(main())
