"""The table of model families in docs/models.md, against SGLang's own MoE blocks."""

from importlib import import_module
from inspect import signature
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from moetune.kernels.shapes import SWIGLU, MoeShape
from tests.kernels.engines.sglang.layers import SglangLayer, serve
from tests.support.families import CONFIG, SIZES, WIDTH, activation_cell, model_families

DEEPSEEK = "deepseek_v2.DeepseekV2MoE"
CLAMPED = {"swiglu_limit": 10.0}
STEP = {
    "swiglu_limits": [0, 7],
    "swiglu_limits_shared": [0, 0],
    "use_moe_router_bias": True,
    "need_fp32_gate": True,
}
KIMI = {
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "use_grouped_topk": True,
    **dict.fromkeys(
        ("activation_situ_beta", "activation_situ_linear_beta", "routed_expert_hidden_size")
    ),
}
# By the names in the table's first column: the class, and what its config adds to CONFIG.
BLOCKS = {
    "Qwen3": ("qwen3_moe.Qwen3MoeSparseMoeBlock", {}),
    "Qwen3-Next, 3.5, 4": ("qwen2_moe.Qwen2MoeSparseMoeBlock", {"model_type": "qwen3_next"}),
    "gpt-oss": ("gpt_oss.GptOssSparseMoeBlock", {"swiglu_limit": 7.0, "dtype": torch.bfloat16}),
    "Mixtral": ("mixtral.MixtralMoE", {}),
    "Granite": ("granitemoe.GraniteMoeMoE", {}),
    "Step 3": ("step3_vl.Step3TextMoEMLP", {}),
    "Mistral Large 3, 4": (DEEPSEEK, {"scoring_func": "softmax", "topk_method": None}),
    "DeepSeek V3, V3.2, Kimi K2, GLM-5": (DEEPSEEK, {}),
    "GLM-4.5 to 4.7": ("glm4_moe.Glm4MoeSparseMoeBlock", {}),
    "MiniMax M2": ("minimax_m2.MiniMaxM2MoE", {}),
    "Hunyuan V3": ("hunyuan_v3.HYV3MoEFused", {}),
    "Ling 2": ("bailing_moe.BailingMoESparseMoeBlock", {}),
    "Kimi Linear": ("kimi_linear.KimiMoE", KIMI),
    "MiMo V2": ("mimo_v2.MiMoV2MoE", {}),
    "LFM2": ("lfm2_moe.Lfm2MoeSparseMoeBlock", {"use_expert_bias": True}),
    "Nemotron 3": ("nemotron_h.NemotronHMoE", {"mlp_hidden_act": "relu2"}),
    "ERNIE 4.5": ("ernie4.Ernie4Moe", {}),
    "Llama 4": ("llama4.Llama4MoE", {"num_experts_per_tok": 1}),
    "Step 3.5": ("step3p5.Step3p5MoEMLP", STEP),
    "Step 5": ("step5.Step5MoE", STEP),
    "Ling 3": ("bailing_moe_v3.BailingMoE", {"expert_swiglu_limit_list": [0, 4]}),
    "GLM-5-Next": (DEEPSEEK, CLAMPED),
    "Hunyuan V4": (DEEPSEEK, CLAMPED),
    "DeepSeek V4": (DEEPSEEK, CLAMPED),
    "DeepSeek V4.1": (DEEPSEEK, CLAMPED),
    "MiniMax M3": (
        "minimax_m3.MiniMaxM3MoE",
        {"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "hidden_act": "swigluoai"},
    ),
    "Gemma 4": ("gemma4_causal.Gemma4MoE", {"hidden_activation": "gelu_pytorch_tanh"}),
    "Kimi K3": (
        "kimi_k3.KimiK3MoE",
        {
            **KIMI,
            "hidden_act": "situ",
            "activation_situ_beta": 4.0,
            "activation_situ_linear_beta": 25.0,
        },
    ),
    "Qwen2-MoE": ("qwen2_moe.Qwen2MoeSparseMoeBlock", {"model_type": "qwen2_moe"}),
    "OLMoE": ("olmoe.OlmoeMoE", {}),
    "Hunyuan V1": ("hunyuan.HunYuanSparseMoeBlock", {"moe_topk": 2, "use_mixed_mlp_moe": 0}),
    "Nemotron 4": (
        "nemotron_shortcut.NemotronShortcutMoE",
        {
            "moe_latent_size": WIDTH,
            "activation_clamp_value": 1.0,
            "mlp_hidden_act": "relu2",
            "moe_use_norm_before_up_proj": True,
            "mlp_bias": False,
        },
    ),
    "Muse Spark": (
        "muse_spark.MuseSpark1xMoE",
        {
            "num_shared_experts": 0,
            "output_multiplier": 1.0,
            "moe_hidden_size": WIDTH,
            "post_norm_eps": 1e-6,
        },
    ),
    "Ergo": ("ergo.ErgoMoEFeedForward", {"moe_routed_scaling_factor": 1.0}),
}


def build(path, settings, device):
    from sglang.srt.runtime_context import get_parallel

    module, name = f"sglang.srt.models.{path}".rsplit(".", 1)
    module, config = import_module(module), SimpleNamespace(**CONFIG | settings)
    block = getattr(module, name)
    known = {
        **SIZES,
        "config": config,
        "layer_id": 1,
        "layer_idx": 1,
        "quant_config": None,
        "prefix": "model.layers.1.mlp",
        "c": config,
        "lid": 1,
        "qcfg": None,
        "nvfp4_checkpoint": False,
    }
    wanted = signature(block.__init__).parameters
    torch_group = SimpleNamespace(size=lambda: 1, rank=lambda: 0)
    group = SimpleNamespace(world_size=1, rank_in_group=0, device_group=torch_group)
    place = get_parallel().override(
        tp_rank=0,
        attn_tp_rank=0,
        **dict.fromkeys(("tp_group", "attn_tp_group", "moe_ep_group"), group),
    )
    # Nemotron 4 starts only where the server's arguments name a runner.
    any_runner = patch.dict(vars(module), _check_clamped_relu2_backend=lambda: None)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with place, any_runner, torch.device(device):
            return block(**{name: known[name] for name in wanted if name in known})
    finally:
        torch.set_default_dtype(torch.float32)


def served_layers(block):
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

    from moetune.kernels.engines.sglang.plugin import verdicts

    layers = [each for each in block.modules() if isinstance(each, FusedMoE)]
    for layer in layers:
        layer.quant_method.process_weights_after_loading(layer)
    verdicts.serve(block)
    functions = (getattr(layer.runner, "fused_func", None) for layer in layers)
    return [each.plugin_layer for each in functions if hasattr(each, "plugin_layer")]


def test_every_row_has_a_block():
    assert list(model_families()) == list(BLOCKS)


@pytest.mark.parametrize("family", BLOCKS)
def test_the_table_says_who_serves_a_family(log, device, monkeypatch, family):
    from moetune.kernels.engines.sglang.plugin import self_check

    monkeypatch.setattr(self_check, "require_agreement", lambda *_: None)
    row, layers = model_families()[family], served_layers(build(*BLOCKS[family], device))
    assert row["SGLang: experts"] == ("moetune" if layers else "SGLang"), log()
    for layer in layers:
        cell = activation_cell(layer.spec.act)
        assert cell == row["Activation"] or f"SGLang computes {cell}" in row["Notes"]
        assert layer.routing is None
    assert layers or row["Notes"]


def test_gpt_osss_alternating_rows_are_read_in_place(log, device):
    options = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0}
    layer = SglangLayer(MoeShape(2, 64, 32, 2, 2, SWIGLU), device, biased=True, **options)
    for rows in (layer.experts.w13_weight, layer.experts.w13_weight_bias):
        rows.data.copy_(torch.stack(rows.chunk(2, 1), 2).flatten(1, 2))
    serve(layer)
    assert layer.is_served, log()
    assert layer.error(layer()) < 0.01
