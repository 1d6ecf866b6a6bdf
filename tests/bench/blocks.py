"""Times vLLM's real MoE blocks, from the gate to the experts' sum. It needs a Hopper GPU.

    python -m tests.bench.blocks OUT.csv [--model NAME]...

| Entrant | Is |
| stock | vLLM alone |
| their_gate | The plug-in, with vLLM's gate |
| moetune | The plug-in, with the gate rows that are shipped, or in MOETUNE_CONFIG_ROUTER |
| shared_as_routed | As their_gate, with the shared expert as one that every token chooses |
"""

import argparse
import os
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from moetune.kernels.engines.vllm import plugin
from moetune.kernels.harness.timing import GraphClock
from tests.bench import graphs
from tests.bench.seeded_models import (
    BLOCK_FP8,
    DEEPSEEK_V3_RANK,
    GPT_OSS_20B,
    OFFLINE,
    QWEN3_30B,
    fill,
)
from tests.kernels.engines.vllm.layers import checkpoint, running_vllm
from tests.kernels.engines.vllm.models import Block, built
from tests.kernels.engines.vllm.plugin.test_models import BLOCKS

TOKENS = (1, 2, 4, 8, 16, 32, 128)
COLUMNS = ("model", "tokens", "entrant", "us", "error")

# One rank at TP4.
DEEPSEEK_V4_FLASH_RANK = {
    "hidden_size": 4096,
    "moe_intermediate_size": 512,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "scoring_func": "sqrtsoftplus",
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
}
MODELS = {
    "gpt-oss-20b": Block(BLOCKS["gpt-oss"].path, GPT_OSS_20B, checkpoint("gpt_oss_mxfp4")),
    "qwen3-30b-fp8": Block(
        BLOCKS["Qwen3"].path,
        {**QWEN3_30B, "shared_expert_intermediate_size": 0},
        checkpoint("fp8", **BLOCK_FP8, ignored_layers=["model.layers.1.mlp.gate"]),
    ),
    "deepseek-v3-rank": Block(
        "model_executor.models.deepseek_v2.DeepseekV2MoE",
        DEEPSEEK_V3_RANK,
        checkpoint("fp8", **BLOCK_FP8),
    ),
    "deepseek-v4-flash-rank": BLOCKS["DeepSeek V4"]._replace(settings=DEEPSEEK_V4_FLASH_RANK),
}


def with_shared_as_routed(model):
    """One more expert and one more choice, in one group."""
    more = {name: model.settings[name] + 1 for name in ("n_routed_experts", "num_experts_per_tok")}
    ungrouped = {"n_shared_experts": None, "n_group": 1, "topk_group": 1}
    return model._replace(settings={**model.settings, **more, **ungrouped})


@contextmanager
def loaded(model, device, with_plugin):
    with running_vllm(device) as logged:
        if with_plugin:
            plugin.register()
        with built(model, device, max(TOKENS)) as (block, runner):
            fill(block.named_parameters(prefix="model.mlp"), layers=1)
            for module in block.modules():
                if method := getattr(module, "quant_method", None):
                    method.process_weights_after_loading(module)
            runner.process_weights_after_loading()
            print(*logged, sep="\n", file=sys.stderr)
            yield block, runner


def calls_of(block, cycle):
    """A call for each input. Each has its own gate and shared expert, as a model's layers do."""
    dense = [each for name, each in block.named_parameters() if "routed_experts" not in name]

    def call(x, weights):
        for parameter, data in zip(dense, weights, strict=True):
            parameter.data = data
        # The norm before a block admits no kernel early, and neither does this copy.
        return block(x.clone())

    return [partial(call, x, [each.data.clone() for each in dense]) for x in cycle]


def entrants_of(model, device):
    """Each entrant's name and block, while vLLM is set up to run it."""
    with loaded(model, device, with_plugin=False) as (block, _):
        yield "stock", block
    with loaded(model, device, with_plugin=True) as (block, runner):
        yield "moetune", block
        if runner.taken_gate:
            runner.taken_gate = replace(runner.taken_gate, plans={})
            yield "their_gate", block
    # vLLM's router for DeepSeek-V4 has no kernel for 257 experts.
    if model is MODELS["deepseek-v3-rank"]:
        with loaded(with_shared_as_routed(model), device, with_plugin=True) as (block, _):
            block.gate.e_score_correction_bias.data[-1] = 100
            # A compiled model adds the shared expert within its next norm. These blocks launch a
            # kernel for that, so this one does too.
            block.register_forward_hook(lambda _, inputs, out: out + inputs[0])
            yield "shared_as_routed", block


@torch.no_grad()
def rows_of(name, clock, device="cuda"):
    """`error` is the relative L2 distance from stock's output, where the weights are the same."""
    model, stopwatches, outputs, held = MODELS[name], {}, {}, []
    size = clock.cycle, max(TOKENS), model.settings["hidden_size"]
    cycle = torch.randn(size, generator=torch.Generator().manual_seed(0)).to(device).bfloat16()
    for entrant, block in entrants_of(model, device):
        # vLLM's workspace moves when it grows, so the largest batch goes first.
        for tokens in reversed(TOKENS):
            calls = calls_of(block, cycle[:, :tokens])
            outputs[tokens, entrant] = calls[0]().float()
            stopwatches.setdefault(tokens, {})[entrant] = clock.stopwatch(calls)
            # The graph reads these weights and this workspace after its block is left.
            held.append((calls, workspace()))
    for tokens in TOKENS:
        stock = outputs[tokens, "stock"]
        for entrant, us in graphs.race(stopwatches[tokens]).items():
            error = round(float((outputs[tokens, entrant] - stock).norm() / stock.norm()), 4)
            row = name, tokens, entrant, us, None if entrant == "shared_as_routed" else error
            yield dict(zip(COLUMNS, row, strict=True))


def workspace():
    from vllm.v1.worker.workspace import current_workspace_manager

    return current_workspace_manager()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", dest="models", action="append", choices=MODELS)
    given = parser.parse_args()
    os.environ.update(OFFLINE, MOETUNE_VLLM="strict")
    clock = GraphClock()
    rows = (row for name in given.models or MODELS for row in rows_of(name, clock))
    graphs.record(given.out, COLUMNS, rows)


if __name__ == "__main__":
    main()
