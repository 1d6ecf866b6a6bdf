"""Holds SGLang's rules to SGLang: it builds each rank's layer, with no values in it."""

import json
import sys
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch

from moetune.kernels.backends import dialect
from moetune.kernels.engines.sglang.file_names import file_name, spelled
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import FP8
from moetune.tuner.sources import ShapeOptions
from tests.kernels.engines.sglang.fake_gpu import CARD, RUNNER
from tests.tuner.sources.samples import case, layer, read_content

pytestmark = pytest.mark.usefixtures("stock_sglang")

LAYERS = "sglang.srt.layers"
SPLITS = ((1, 1), (4, 1), (8, 1), (16, 1), (32, 1), (8, 2), (8, 8))
SITU = {"activation": "situ", "gemm1_alpha": 4.0, "gemm1_clamp_limit": 25.0}
# What each family's code passes to its layer, beside the sizes.
ARGUMENTS = {
    "swiglu": {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0, "with_bias": True},
    "situv2": {**SITU, "gate_up_interleaved": False},
}


def quant_config(model):
    if not (settings := model.get("quantization_config")):
        return None
    settings = json.loads(json.dumps(settings))
    for group in settings.get("config_groups", {}).values():
        formats = {"float8": "float", "int8": "int", "float4": "mxfp4-pack"}
        weights = group["weights"]
        settings.setdefault(
            "format", f"{formats[weights['type'] + str(weights['num_bits'])]}-quantized"
        )
    reader = import_module(f"{LAYERS}.quantization.mxfp4").Mxfp4Config
    if settings["quant_method"] != "mxfp4":
        reader = import_module(f"{LAYERS}.quantization").get_quantization_config(
            settings["quant_method"]
        )
    config = reader.from_config({"activation_scheme": "dynamic", **settings})
    config.is_fp4_experts = layer(model).quant == "mxfp4_a8"  # The loader looks at the weights.
    return config


@contextmanager
def built(model, tp, ep):
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
    from sglang.srt.runtime_context import get_parallel

    whole = layer(model)
    ranks = {"moe_tp_size": tp // ep, "moe_ep_size": ep}
    with patch.dict(get_parallel()._overrides, ranks), torch.device("meta"):
        yield FusedMoE(
            num_experts=whole.expert,
            hidden_size=whole.model_dim,
            intermediate_size=whole.inter_dim,
            layer_id=3,
            top_k=whole.topk,
            params_dtype=torch.bfloat16,
            quant_config=quant_config(model),
            prefix="model.layers.3.mlp.experts",
            **ARGUMENTS.get(whole.activation, {"swiglu_limit": whole.act.limit}),
        )


def ours(model, backend, arch, tp, ep=1):
    """Our key, or None if we refuse the layer or warn that SGLang reads no row for it."""
    options, notices = ShapeOptions(tp, ep, (16,), fuse_shared=False, engine="sglang"), []
    with suppress(InputError):
        sources = read_content(print, model=model)
        (key,) = sources.keys(options, dialect(backend), arch, notices.append).shapes
        return None if any("reads no" in notice for notice in notices) else key
    return None


def file_asked_for(model, tp, ep):
    configs = import_module(f"{RUNNER}.fused_moe_triton_config")
    with suppress(ValueError, AssertionError), built(model, tp, ep) as experts:
        info = (experts.scheme or experts.quant_method).get_triton_quant_info(experts)
        flags = ("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16")
        dtype = configs.get_config_dtype_str(
            torch.bfloat16, **{flag: getattr(info, flag) for flag in flags}
        )
        count, _, width = info.w2_weight.shape
        return configs.get_config_file_name(
            count, width, dtype, info.block_shape, info.per_channel_quant
        )
    return None


@pytest.mark.parametrize(
    "name",
    [
        "qwen3-30b-bf16",
        "deepseek-fp8",
        "qwen3-235b-fp8",
        "glm47-fp8-token",
        "qwen3-30b-attention-only-fp8",
    ],
)
def test_the_file_is_the_one_that_sglangs_layer_asks_for(name):
    theirs = {split: file_asked_for(case(name), *split) for split in SPLITS}
    keys = {split: ours(case(name), "sglang", "sm_90", *split) for split in SPLITS}
    assert {split: key and spelled(file_name(key, CARD)) for split, key in keys.items()} == theirs
    assert sum(map(bool, theirs.values())) >= 6


class Names:
    """Stands for an enum of AITER's, each of whose members is its own name."""

    def __getattr__(self, name):
        return name


@pytest.fixture
def fused_moe(monkeypatch):
    """Makes SGLang take this machine for an MI355X with AITER, whose `fused_moe` is a mock."""
    modes = {name: SimpleNamespace(value=name.lower()) for name in ("INTERLEAVE", "SEPARATED")}
    aiter = Mock(ActivationType=Names(), QuantType=Names(), GateMode=SimpleNamespace(**modes))
    aiter.dtypes.fp8 = FP8
    for name in ("aiter", "aiter.fused_moe", "aiter.ops.flydsl.moe_common", "aiter.ops.shuffle"):
        monkeypatch.setitem(sys.modules, name, aiter)
    facts = {
        **dict.fromkeys(("_use_aiter", "_is_hip", "_is_shuffle_moe_mxfp4"), True),
        "_is_cpu": False,
        "is_gfx95_supported": lambda: True,
    }
    for shuffle in (
        "shuffle_weight",
        "shuffle_scale",
        "shuffle_weight_a16w4",
        "shuffle_scale_a16w4",
    ):
        facts[shuffle] = lambda tensor, *_, **__: tensor
        setattr(aiter, shuffle, facts[shuffle])
    methods = (
        "fp8",
        "mxfp4",
        "unquant",
        "compressed_tensors.schemes.compressed_tensors_w8a8_fp8_moe",
    )
    with ExitStack() as stack:
        for method in methods:
            stack.enter_context(
                patch.multiple(f"{LAYERS}.quantization.{method}", create=True, **facts)
            )
        runner = f"{LAYERS}.moe.moe_runner.aiter"
        stack.enter_context(patch.multiple(runner, create=True, _SMALLM_MOE_ON=False, **facts))
        stack.enter_context(
            patch("sglang.kernels.ops.moe.moe_sorting_small.apply_aiter_small_moe_sort_patch")
        )
        yield aiter.fused_moe


def call_to_aiter(fused_moe, model, tp):
    """The arguments with which a layer calls AITER, or None if it runs on another kernel."""
    from sglang.srt.layers.moe.token_dispatcher import StandardDispatchOutput
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    with built(model, tp, 1) as experts:
        method = experts.quant_method
        runner = getattr(method, "_aiter_runner", None) or (experts.scheme or method).runner
        if not runner.runner_backend.is_aiter():
            return None
        if model["model_type"].startswith("deepseek_v4"):  # As its decoder layer does.
            experts.fp8_activations = model["model_type"] == "deepseek_v41"
        if model.get("quantization_config"):
            method.process_weights_after_loading(experts)
        routes = torch.ones(16, experts.top_k)
        routing = StandardTopKOutput(routes, routes.int(), None)
        x = torch.ones(16, layer(model).model_dim, dtype=torch.bfloat16)
        method.apply(experts, StandardDispatchOutput(x, None, routing))
    return fused_moe.call_args.kwargs


@pytest.mark.parametrize("interleaves", ["1", "0"])
@pytest.mark.parametrize(
    ("model", "is_called"),
    [
        (case("qwen3-30b-bf16"), True),
        (case("qwen3-235b-fp8"), True),
        (case("glm47-fp8-token"), True),
        (case("gpt-oss-120b"), True),
        (case("kimi-k3"), True),
        (case("deepseek-v41-flash"), True),
        (case("deepseek-v4-flash", swiglu_limit=10), True),
        (case("deepseek-v4-flash", model_type="mimo_v2"), True),
        (case("ernie55-bf16"), False),
        (case("qwen3-30b-attention-only-fp8", ignore=[]), False),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_aiters_key_is_that_of_sglangs_call(fused_moe, monkeypatch, model, is_called, interleaves):
    monkeypatch.setenv("SGLANG_USE_AITER_MOE_GU_ITLV", interleaves)
    for tp in (2, 8) if is_called else (2,):
        call, key = call_to_aiter(fused_moe, model, tp), ours(model, "aiter", "gfx950", tp)
        assert (call is None) == (key is None)
        assert tp > 2 or bool(key) == is_called
        if key is None:
            continue
        count, hidden, stored_width = call["w2"].shape
        assert (key.expert, key.model_dim) == (count, hidden)
        assert key.inter_dim == stored_width * (2 if key.format.four_bit else 1)
        assert key.act_type == f"ActivationType.{call['activation']}"
        assert key.q_type == f"QuantType.{call['quant_type']}".replace("128x128", "1x128")
        assert key.gate_mode == call.get("gate_mode", "separated")
        assert key.act.limit == call.get("swiglu_limit")
        assert (key.hidden_pad, key.intermediate_pad) == (
            call["hidden_pad"],
            call["intermediate_pad"],
        )
        if key.format.mxfp4:  # At 16 tokens AITER takes FP8 activations only if told to.
            assert (key.q_dtype_a == FP8) == (call.get("quant_dtype_a") == FP8)
