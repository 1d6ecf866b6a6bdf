"""Holds `fuses_shared` to SGLang, by asking each family's own model class."""

from contextlib import ExitStack
from importlib import import_module
from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from moetune.tuner.sources import ShapeOptions
from tests.kernels.engines.sglang.test_keys import quant_config
from tests.tuner.sources.samples import DEEPSEEK, FP8_BLOCKS, case, read_content

pytestmark = pytest.mark.usefixtures("stock_sglang")

CAPABILITIES = {"sm_90": (9, 0), "gfx942": (9, 4), "gfx950": (9, 5)}
QWEN = {"shared_expert_intermediate_size": 2048}
FLASH = {"hidden_size": 4096, "n_routed_experts": 288, "hidden_act": "silu", "swiglu_limit": 10.0}
LOOSE_SHARED = case("glm47-fp8-token", ignore=["re:.*shared_experts.*"])["quantization_config"]


@pytest.mark.parametrize(
    ("module", "name", "model_type", "keys"),
    [
        ("deepseek_v2", "DeepseekV3ForCausalLM", "deepseek_v3", FP8_BLOCKS),
        (
            "deepseek_v2",
            "DeepseekV3ForCausalLM",
            "deepseek_v3",
            {"quantization_config": LOOSE_SHARED},
        ),
        ("deepseek_v2", "DeepseekV3ForCausalLM", "kimi_k2", {"n_routed_experts": 384}),
        ("deepseek_v2", "DeepseekV2ForCausalLM", "deepseek_v2", {"n_shared_experts": 2}),
        ("deepseek_v2", "DeepseekV32ForCausalLM", "deepseek_v32", {}),
        ("deepseek_v4", "DeepseekV4ForCausalLM", "deepseek_v4", {}),
        ("glm4_moe", "Glm4MoeForCausalLM", "glm4_moe", {"n_routed_experts": 160}),
        ("glm4_moe", "GlmMoeDsaForCausalLM", "glm_moe_dsa", {}),
        ("glm4_moe_lite", "Glm4MoeLiteForCausalLM", "glm4_moe_lite", {}),
        ("glm5_next", "Glm5NextForConditionalGeneration", "glm5_next_text", FLASH | FP8_BLOCKS),
        ("glm5_next", "Glm5NextForConditionalGeneration", "glm5_next_text", FLASH),
        ("minicpm5", "MiniCPM5ForCausalLM", "minicpm5", {}),
        ("minimax_m3", "MiniMaxM3SparseForCausalLM", "minimax_m3", {}),
        ("qwen3_next", "Qwen3NextForCausalLM", "qwen3_next", QWEN),
        ("qwen3_5", "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text", QWEN),
        ("bailing_moe_v3", "BailingMoeV3ForCausalLM", "bailing_hybrid", {"num_shared_experts": 1}),
    ],
)
def test_the_shared_expert_is_fused_where_sglang_fuses_it(module, name, model_type, keys):
    from sglang.srt.layers.moe.utils import resolve_shared_experts_config
    from sglang.srt.runtime_context import get_parallel

    code = import_module(f"sglang.srt.models.{module}")
    model = DEEPSEEK | {"architectures": [name], "model_type": model_type, **keys}
    config = SimpleNamespace(**model, num_hidden_layers=4)
    config.text_config = config
    theirs, ours = {}, {}
    for arch, ep in product(CAPABILITIES, (1, 8)):
        is_amd = arch.startswith("gfx")
        platform = {
            "_is_cuda": not is_amd,
            "_device_sm": 90,
            **dict.fromkeys(("_is_hip", "_use_aiter"), is_amd),
            **dict.fromkeys(("_is_gfx95_supported", "_use_aiter_gfx95"), arch == "gfx950"),
        }
        ranks = {"tp_size": 8, "moe_tp_size": 8 // ep, "moe_ep_size": ep}
        with ExitStack() as stack:
            for each in {module, "deepseek_v2", "qwen2_moe"}:
                stack.enter_context(
                    patch.multiple(f"sglang.srt.models.{each}", create=True, **platform)
                )
            stack.enter_context(
                patch("torch.cuda.get_device_capability", return_value=CAPABILITIES[arch])
            )
            stack.enter_context(patch.dict(get_parallel()._overrides, ranks))
            layout = resolve_shared_experts_config(
                getattr(code, name), config, quant_config(model)
            )
        theirs[arch, ep] = layout.num_fused_shared_experts
        options = ShapeOptions(8, ep, (16,), engine="sglang")
        (shape,) = read_content(print, model=model).shapes(options, None, print, arch)
        ours[arch, ep] = shape.shared_experts
    assert ours == theirs
