"""Whether DeepSeek-V3's shared expert is faster on vLLM's second stream, or among our experts.

    python -m tests.bench.shared_expert OUT.csv

Both sides are vLLM's real block at TP8 under the plug-in, from the gate to the experts' sum, in a
CUDA graph. One has a shared expert. The other has a 257th expert, which every token chooses.
"""

import os
import sys
from functools import partial
from pathlib import Path

import torch

from moetune.kernels.engines.vllm import plugin
from moetune.kernels.harness.timing import GraphClock
from tests.bench import graphs
from tests.bench.seeded_models import OFFLINE, fill
from tests.kernels.engines.vllm.layers import checkpoint, running_vllm
from tests.kernels.engines.vllm.models import Block, built

TOKENS = (1, 8, 32, 128)
WIDTH, EXPERTS, TOPK = 7168, 256, 8
FP8 = checkpoint("fp8", activation_scheme="dynamic", weight_block_size=[128, 128])


def block_with(fused):
    settings = {
        "hidden_size": WIDTH,
        "moe_intermediate_size": 256,
        "n_routed_experts": EXPERTS + fused,
        "num_experts_per_tok": TOPK + fused,
        "n_shared_experts": None if fused else 1,
    }
    return Block("model_executor.models.deepseek_v2.DeepseekV2MoE", settings, FP8)


def load(block, runner):
    fill(block.named_parameters(prefix="mlp"), layers=1)
    block.gate.e_score_correction_bias.data[EXPERTS:] = 100
    for module in block.modules():
        if method := getattr(module, "quant_method", None):
            method.process_weights_after_loading(module)
    runner.process_weights_after_loading()


def call(runner, x):
    # The norm before a block admits no kernel early, and neither does this copy.
    x = x.clone()
    return runner._forward_impl(x, x, x if runner.shared_experts is not None else None)


@torch.no_grad()
def rows(clock, device="cuda"):
    chance, stopwatches, blocks = torch.Generator(device).manual_seed(0), {}, []
    size = clock.cycle, max(TOKENS), WIDTH
    cycle = torch.randn(size, generator=chance, device=device).bfloat16()
    for name, fused in {"second_stream_us": False, "fused_us": True}.items():
        with built(block_with(fused), device, max(TOKENS)) as (block, runner):
            load(block, runner)
            blocks.append(block)  # The graphs read its weights.
            for tokens in TOKENS:
                calls = [partial(call, runner, x[:tokens]) for x in cycle]
                stopwatches.setdefault(tokens, {})[name] = clock.stopwatch(calls)
    for tokens, entrants in stopwatches.items():
        yield {"tokens": tokens, **graphs.race(entrants)}


if __name__ == "__main__":
    os.environ.update(OFFLINE, MOETUNE_VLLM="strict")
    with running_vllm("cuda"):
        plugin.register()
        columns = ["tokens", "second_stream_us", "fused_us"]
        graphs.record(Path(sys.argv[1]), columns, rows(GraphClock()))
