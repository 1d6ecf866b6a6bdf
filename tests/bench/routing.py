"""Where a served layer should route its tokens: in vLLM's kernel, in ours, or in our sort.

    python -m tests.bench.routing OUT.csv

A time is the router's GEMM, the routing and the whole MoE layer, in a CUDA graph.
"""

import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

from moetune.kernels.engines.common.layer import PluginLayer
from moetune.kernels.ops.moe import sorting
from moetune.kernels.ops.moe.specs import LayerSpec
from moetune.kernels.ops.router.launch import new_choices
from moetune.kernels.ops.router.selection import Scores
from moetune.kernels.reference import MoeInputs
from moetune.kernels.runtime.tables import table_path
from moetune.kernels.runtime.weights import checked_weights
from moetune.kernels.shapes import SWIGLU, MoeShape
from moetune.kernels.specs import Routing
from tests.bench import graphs
from tests.support.layers import Layer

LAYERS = {
    "qwen3-30b-fp8": MoeShape(1, 2048, 768, 128, 8).with_quant("fp8_block"),
    "gpt-oss-20b": MoeShape(1, 2880, 2880, 32, 4, SWIGLU).with_quant("mxfp4_w"),
}
TOKENS, CYCLE = (1, 4, 8, 16, 32, 128), 8
UNLIMITED = {"MOST_ROUTED_EXPERTS": 1024, "MOST_ROUTED_SLOTS": 1024}


def call(served, weights, gate, x, by_vllm):
    logits, topk = x @ gate.T, served.spec.topk
    routes = fused_topk(x, logits, topk, True) if by_vllm else new_choices(logits, topk)
    scores = None if by_vllm else Scores(logits)
    served.run(*weights, MoeInputs(x, *routes[:2]), torch.empty_like(x), scores)


def rows():
    for name, shape in LAYERS.items():
        prepared = Layer(shape, "cuda").prepared().values()
        weights = [weight.operand for weight in checked_weights(*prepared, None, None, None)]
        table = table_path("moe", None)
        served = PluginLayer(
            LayerSpec.of(shape), shape.expert, max(TOKENS), Routing(), table, False
        )
        gate = torch.randn(shape.expert, shape.model_dim, dtype=torch.bfloat16, device="cuda") / 32
        for tokens in TOKENS:
            cycle, entrants = gate.new_empty(CYCLE, tokens, shape.model_dim).normal_(), {}
            for place, tiles in {"vllm": (), "own_launch": (), "in_sort": (8, 32, 128)}.items():
                run = partial(call, served, weights, gate, by_vllm=place == "vllm")
                with patch.multiple(sorting, ROUTED_TILES=tiles, **UNLIMITED):
                    entrants[f"{place}_us"] = graphs.capture([partial(run, x) for x in cycle])
            yield {"layer": name, "tokens": tokens, **graphs.race(entrants)}


if __name__ == "__main__":
    columns = ["layer", "tokens", "vllm_us", "own_launch_us", "in_sort_us"]
    graphs.record(Path(sys.argv[1]), columns, rows())
