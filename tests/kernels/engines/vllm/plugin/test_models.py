"""The table of model families in docs/models.md, against vLLM's own MoE blocks."""

from types import SimpleNamespace

import pytest
import torch

from moetune.kernels.engines.common.keys import Checkpoint
from moetune.kernels.engines.vllm import ENGINE
from moetune.kernels.engines.vllm.allow_list import planned_refusal
from moetune.kernels.shapes import MoeShape
from moetune.tuner.sources.models.families import folded
from tests.kernels.engines.vllm.layers import checkpoint
from tests.kernels.engines.vllm.models import Block, TransformersBlock, built
from tests.support.families import WIDTH, activation_cell, model_families

GROUPS = {"n_group": 4, "topk_group": 2}
MXFP4 = {"num_bits": 4, "type": "float", "symmetric": True, "strategy": "group", "group_size": 32}
PACKED_MXFP4 = checkpoint(
    "compressed-tensors",
    format="mxfp4-pack-quantized",
    config_groups={"all": {"targets": ["Linear"], "weights": MXFP4}},
    ignore=["re:.*shared_experts.*", "re:.*routed_expert_.*"],
)
DEEPSEEK_V4 = {"scoring_func": "sqrtsoftplus", "swiglu_limit": 10.0, "n_shared_experts": None}
KIMI = {
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "use_grouped_topk": True,
    "latent_moe_use_norm": True,
    "routed_expert_hidden_size": None,
}
KIMI_K3 = {
    **KIMI,
    "routed_expert_hidden_size": WIDTH,
    "hidden_act": "situ",
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
}
STEP = {
    "swiglu_limits": [0, 7],
    "swiglu_limits_shared": None,
    "use_moe_router_bias": True,
    "need_fp32_gate": True,
}
GEMMA = {
    "hidden_activation": "gelu_pytorch_tanh",
    "per_layer_config": [SimpleNamespace(head_dim=1, num_key_value_heads=1)] * 2,
    **dict.fromkeys(("num_attention_heads", "max_position_embeddings"), 1),
}
MINIMAX_M3 = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "hidden_act": "swigluoai"}


def old(path, **settings):
    return Block(f"model_executor.models.{path}", settings)


def new(path, quant_config=lambda: None, **settings):
    return Block(f"models.{path}", settings, quant_config)


def deepseek_v4s(path):
    def make():
        from importlib import import_module

        settings = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
        }
        return import_module(f"vllm.models.{path}.quant_config").DeepseekV4FP8Config.from_config(
            settings
        )

    return make


# By the names in the table's first column.
BLOCKS = {
    "Qwen3": old("qwen3_moe.Qwen3MoeSparseMoeBlock"),
    "Qwen3-Next, 3.5, 4": old("qwen3_next.Qwen3NextSparseMoeBlock"),
    "gpt-oss": old("gpt_oss.MLPBlock"),
    "Mixtral": old("mixtral.MixtralMoE"),
    "Granite": old("granitemoe.GraniteMoeMoE"),
    "Step 3": old("step3_text.FusedMoEBlock"),
    "Mistral Large 3, 4": new(
        "mistral.nvidia.moe.MistralMoE", scoring_func="softmax", topk_method=None
    ),
    "DeepSeek V3, V3.2, Kimi K2, GLM-5": old("deepseek_v2.DeepseekV2MoE", **GROUPS),
    "GLM-4.5 to 4.7": old("glm4_moe.Glm4MoE"),
    "MiniMax M2": old("minimax_m2.MiniMaxM2MoE", use_routing_bias=True),
    "Hunyuan V3": old("hy_v3.HYV3MoEFused"),
    "Ling 2": old(
        "bailing_moe.BailingMoE",
        score_function="sigmoid",
        moe_router_enable_expert_bias=True,
        **GROUPS,
    ),
    "Kimi Linear": new("kimi_k3.nvidia.model.KimiMoE", **KIMI),
    "MiMo V2": old("mimo_v2.MiMoV2MoE"),
    "LFM2": old("lfm2_moe.Lfm2MoeSparseMoeBlock", use_expert_bias=True),
    "Nemotron 3": new(
        "nemotron_h.common.model.NemotronHMoE", mlp_hidden_act="relu2", mlp_bias=False
    ),
    "ERNIE 4.5": old("ernie45_moe.Ernie4_5_MoeMoE"),
    "Llama 4": old("llama4.Llama4MoE", num_experts_per_tok=1),
    "Step 3.5": old("step3p5.FusedMoEBlock", **STEP),
    "Step 5": new("step5.nvidia.model.Step5MoE", **STEP),
    "Ling 3": old("bailing_moe_v3.BailingMoeV3MoE", expert_swiglu_limit_list=[0, 4], **GROUPS),
    "GLM-5-Next": new("glm5next.common.model.Glm5NextMoE", swiglu_limit=10.0),
    "Hunyuan V4": new("hy_v4.nvidia.moe.HYV4MoEFused", swiglu_limit=10.0),
    "DeepSeek V4": new(
        "deepseek_v4.nvidia.model.DeepseekV4MoE", deepseek_v4s("deepseek_v4"), **DEEPSEEK_V4
    ),
    "DeepSeek V4.1": new(
        "deepseek_v41.nvidia.model.DeepseekV4MoE",
        deepseek_v4s("deepseek_v41"),
        vision_n_layers=1,
        **DEEPSEEK_V4,
    ),
    "MiniMax M3": new("minimax_m3.nvidia.model.MiniMaxM3MoE", **MINIMAX_M3)._replace(
        without="MiniMaxM3MLP"
    ),
    "Gemma 4": old("gemma4.Gemma4DecoderLayer", **GEMMA)._replace(without="Gemma4Attention"),
    "Kimi K3": new("kimi_k3.nvidia.model.KimiMoE", PACKED_MXFP4, **KIMI_K3),
    "Qwen2-MoE": TransformersBlock(
        "qwen2_moe", "Qwen2MoeSparseMoeBlock", {"moe_intermediate_size": WIDTH}
    ),
    "OLMoE": TransformersBlock("olmoe", "OlmoeSparseMoeBlock"),
    "Hunyuan V1": TransformersBlock("hunyuan_v1_moe", "HunYuanMoEV1Moe", {"moe_topk": 2}),
    "Nemotron 4": new(
        "nemotron_shortcut.nvidia.moe.layer.NemotronShortcutMoE",
        moe_latent_size=WIDTH,
        moe_use_norm_before_up_proj=True,
        activation_clamp_value=1.0,
        mlp_hidden_act="relu2",
        mlp_bias=False,
    ),
    "Muse Spark": new(
        "muse_spark.nvidia.model.MuseSparkMoE",
        moe_hidden_size=WIDTH,
        output_multiplier=1.0,
        post_norm_eps=1e-6,
    ),
    "Ergo": new(
        "ergo.nvidia.moe.ErgoMoE", moe_expert_output_rms_norm=True, moe_routed_scaling_factor=1.0
    ),
}
# A layer of the same model that routes in another way.
HASH_LAYER = BLOCKS["DeepSeek V4"]._replace(settings={**DEEPSEEK_V4, "num_hash_layers": 2})
SMALL = {
    **dict.fromkeys(("hidden_size", "routed_expert_hidden_size"), 128),
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 32),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
}
# How a family's configs name it, where that is not the table's name in lower case.
MODEL_TYPES = {"DeepSeek V3, V3.2, Kimi K2, GLM-5": "deepseekv3", "Granite": "granitemoe"}


def laid_out(runner):
    """How the plug-in serves a layer once it is loaded, or None."""
    layer = runner.routed_experts
    if "process_weights_after_loading" in vars(layer.quant_method):
        layer.quant_method.process_weights_after_loading(layer)
    return getattr(layer, "moetune", None)


def router_words(routing):
    """A router in the table's words."""
    if routing is None:
        return {"its own"}
    traits = {
        "bias": routing.biased,
        "groups": routing.is_grouped,
        "hash": routing.hashed,
        "images": routing.has_images,
        "expert scales": routing.expert_scales,
        "on the input": routing.weighs_input,
    }
    return {routing.scoring, *(word for word, applies in traits.items() if applies)}


def test_every_row_has_a_block():
    assert list(model_families()) == list(BLOCKS)


@pytest.mark.parametrize("family", BLOCKS)
def test_the_table_says_who_serves_a_family(device, logged, monkeypatch, family):
    from moetune.kernels.engines.vllm.plugin import gates

    monkeypatch.setattr(gates, "gate_plans", lambda *_: {1: None})
    # Only whether the gate is of a kind that we take matters here. A CPU cannot run them all.
    monkeypatch.setattr(gates, "require_agreement", lambda *_: None)
    monkeypatch.setattr(gates, "stock_logits", lambda _, x: x)
    row, layers = model_families()[family], []
    for block in (BLOCKS[family], *[HASH_LAYER] * (family == "DeepSeek V4")):
        with built(block, device) as (_, runner):
            layers.append(laid_out(runner))
            if layers[-1] is not None:
                runner.process_weights_after_loading()
    names = Checkpoint(names=(MODEL_TYPES.get(family, folded(family)),))
    has_gate = getattr(runner, "taken_gate", None) is not None
    assert row["vLLM: gate"] == ("moetune" if has_gate else "vLLM"), logged
    assert ENGINE.yields_gate(names) == has_gate
    if layers[0] is None:
        assert row["vLLM: experts"] == row["vLLM: routing"] == "vLLM"
        assert row["Notes"]
        assert "leaving MoE layers to vLLM's own kernels" in logged[0]
        assert planned_refusal(MoeShape(1, WIDTH, WIDTH, 8, 2), names)
        return
    act, routing = layers[0].spec.act, layers[0].routing
    assert row["vLLM: experts"] == "moetune"
    assert row["vLLM: routing"] == ("vLLM" if routing is None else "moetune")
    assert row["Activation"] == activation_cell(act)
    assert set(row["Router"].split(", ")) == set().union(
        *(router_words(x.routing) for x in layers)
    )
    assert planned_refusal(layers[0].shape(1), names) is None


def stock_and_served(block, device, monkeypatch, call):
    """Requires that `call` gives the same on our kernels as on vLLM's. Returns our runner."""
    from moetune.kernels.engines.vllm.plugin import verdicts

    outputs = []
    for consider in (lambda _: None, verdicts.consider):
        monkeypatch.setattr(verdicts, "consider", consider)
        with built(block, device) as (_, runner), torch.no_grad():
            layer = runner.routed_experts
            layer.quant_method.process_weights_after_loading(layer)
            outputs.append(call(runner).float())
    assert (outputs[1] - outputs[0]).norm() < 0.02 * outputs[0].norm()
    assert hasattr(layer, "moetune")
    return runner


def normal(device, *size):
    return torch.randn(size, generator=torch.Generator().manual_seed(0)).to(device)


def test_kimi_k3s_own_runner_is_checked_and_served(device, checked, monkeypatch):
    settings = {**KIMI_K3, **SMALL, "num_shared_experts": None, "latent_moe_use_norm": False}
    x, logits = normal(device, 3, 128).bfloat16(), normal(device, 3, 4)
    block = new("kimi_k3.nvidia.model.KimiMoE", **settings)
    runner = stock_and_served(block, device, monkeypatch, lambda runner: runner(x, logits))
    assert type(runner).__name__ == "MoetuneLatentMoERunner"


def test_the_runner_that_takes_transformers_routes_is_served(device, logged, monkeypatch):
    x, (weights, ids) = normal(device, 3, 128).bfloat16(), normal(device, 3, 4).topk(2)
    block = TransformersBlock("olmoe", "OlmoeSparseMoeBlock", SMALL, is_fused=False)
    runner = stock_and_served(block, device, monkeypatch, lambda runner: runner(x, ids, weights))
    assert type(runner).__name__ == "MoetuneTransformersMoERunner"


def test_minimax_m3_is_refused_only_in_four_bits():
    m3, shape = Checkpoint(names=("minimaxm3",)), MoeShape(1, WIDTH, WIDTH, 8, 2)
    assert planned_refusal(shape.with_quant("fp8_block"), m3) is None
    assert "trained with quantised" in planned_refusal(shape.with_quant("nvfp4_w"), m3)
