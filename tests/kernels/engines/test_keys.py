"""Each engine's rules, and which engine is taken. vLLM's own code is asked in the file beside."""

import pytest

from moetune.kernels.backends import dialect
from moetune.kernels.engines import ENGINES, Engine
from moetune.kernels.engines.common import keys as shared_keys
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import BF16, FP4, FP8, PER_1X64, PER_TOKEN
from moetune.tuner.sources import ShapeOptions, shapes_csv
from tests.tuner.sources.samples import aiter_miss, case, read_content

MODELOPT_FP8 = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}}
LLAMA4 = {
    "model_type": "llama4_text",
    **{"hidden_size": 5120, "intermediate_size": 8192},
    **{"num_local_experts": 16, "num_experts_per_tok": 1},
}


def keys(backend="aiter", arch="gfx950", *, notices=None, model=None, text=None, **options):
    notice = ([] if notices is None else notices).append
    sources = read_content(notice, model=model, text=text)
    return sources.keys(ShapeOptions(**options), dialect(backend), arch, notice)


def key(model, engine, backend="aiter", arch="gfx950", tokens=(16,), **options):
    (shape,) = keys(backend, arch, model=model, engine=engine, tokens=tokens, **options).shapes
    return shape


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    names = set()
    monkeypatch.setattr(Engine, "is_installed", lambda rules: rules.name in names)
    return names


@pytest.mark.parametrize(
    ("model", "engine", "options", "columns"),
    [
        (case("qwen3-30b-bf16"), "vllm", {"tp": 4}, {"inter_dim": 192}),
        (
            case("qwen3-30b-bf16", moe_intermediate_size=2560),
            "vllm",
            {"tp": 8},
            {"inter_dim": 384},
        ),
        (case("kimi-k3"), "vllm", {"tp": 32}, {"inter_dim": 256, "q_dtype_a": FP4}),
        (
            case("kimi-k3"),
            "vllm",
            {"quant": "mxfp4_a8"},
            {"q_dtype_a": FP8, "gate_mode": "interleave"},
        ),
        (
            case("gpt-oss"),
            "vllm",
            {"quant": "mxfp4"},
            {"q_dtype_a": BF16, "gate_mode": "separated"},
        ),
        (case("qwen3-30b-bf16"), "vllm", {"quant": "mxfp4_w"}, {"q_dtype_a": FP8}),
        (case("qwen3-235b-fp8"), "sglang", {"tp": 8}, {"inter_dim": 256}),
        (case("glm47-fp8-token"), "sglang", {"tp": 8}, {"inter_dim": 256}),
        (
            case("qwen3-30b-bf16", model_type="kimi_linear"),
            "vllm",
            {"tp": 8, "backend": "vllm"},
            {"inter_dim": 256},
        ),
        (
            case("deepseek-v41-flash"),
            "vllm",
            {"tp": 4, "backend": "triton", "arch": "sm_90"},
            {"inter_dim": 576, "quant": "mxfp4_w", "swiglu_limit": 10},
        ),
        (case("glm47-fp8-token"), "vllm", {"tp": 8}, {"inter_dim": 192}),
        (case("qwen3-30b-mxfp4"), "sglang", {"tp": 8}, {"inter_dim": 256, "q_dtype_a": FP4}),
        (case("qwen3-30b-bf16"), "sglang", {"quant": "fp8_tensor"}, {"q_type": PER_TOKEN}),
        (case("kimi-k3"), "sglang", {"tp": 8}, {"inter_dim": 512, "q_dtype_a": BF16}),
        (case("kimi-k3"), "sglang", {"tp": 8}, {"gate_mode": "interleave"}),
        (
            case("gemma4-26b"),
            "sglang",
            {"backend": "sglang", "arch": None},
            {"activation": "gelu"},
        ),
        (case("gemma4-26b"), "vllm", {"backend": "vllm"}, {"activation": "gelu_tanh"}),
        (case("gpt-oss"), "sglang", {"tokens": (512,)}, {"model_dim": 3072, "q_dtype_a": FP8}),
        (case("deepseek-v4-flash", model_type="mimo_v2"), "sglang", {}, {"q_dtype_a": FP8}),
        (case("deepseek-v4-flash", swiglu_limit=10), "sglang", {}, {"q_dtype_a": BF16}),
        (
            case("deepseek-fp8"),
            "sglang",
            {"tp": 8, "ep": 2, "fuse_shared": True},
            {"topk": 8, "routes": 9},
        ),
        (LLAMA4, "sglang", {}, {"doweight_stage1": 0}),
        (LLAMA4, "vllm", {}, {"doweight_stage1": 1}),
        (LLAMA4, "vllm", {"backend": "triton", "arch": "sm_90"}, {"doweight_stage1": 0}),
        (
            case("gpt-oss"),
            "vllm",
            {"tp": 2, "backend": "triton", "arch": "sm_90"},
            {"inter_dim": 1472, "model_dim": 2880},
        ),
        (
            case("gpt-oss"),
            "vllm",
            {"tp": 2, "backend": "triton", "arch": "sm_89"},
            {"inter_dim": 1536, "model_dim": 3072},
        ),
        (case("qwen35-awq"), None, {"tp": 8, "backend": "vllm"}, {"q_type": PER_1X64}),
        (
            case("qwen3-235b-fp8"),
            None,
            {"tp": 32, "backend": "vllm"},
            {"inter_dim": 128, "quant_block": 128},
        ),
    ],
)
def test_a_rule(model, engine, options, columns):
    shape = key(model, engine, **options)
    assert {name: getattr(shape, name) for name in columns} == columns


@pytest.mark.parametrize(
    ("model", "engine", "options", "warning"),
    [
        (case("qwen3-30b-bf16"), "sglang", {"tp": 8}, "a 16-bit width of 96 on its Triton kernel"),
        (case("qwen3-30b-int8"), "vllm", {}, "reads no AITER row"),
        (case("gpt-oss"), "vllm", {"arch": "gfx942"}, "only on gfx950"),
        (case("gpt-oss", quantization_config=None), "vllm", {}, "with biases only in MXFP4"),
        (case("qwen3-30b-bf16", **MODELOPT_FP8), "sglang", {}, "modelopt's fp8_tensor on its"),
        (case("qwen3-30b-attention-only-fp8", ignore=[]), "sglang", {}, "reads no AITER row"),
        (case("minimax-m3-mxfp8"), "sglang", {}, "only under --moe-runner-backend aiter"),
        (case("qwen3-30b-quark-mxfp4-w"), "sglang", {}, "loads no Quark checkpoint"),
        (case("glm47-fp8-token", swiglu_limit=10), "sglang", {}, "does not give AITER the clamp"),
        (case("deepseek-fp8"), "vllm", {"tp": 8, "ep": 2}, "never asks for these keys"),
        (case("deepseek-fp8"), "vllm", {"quant": "bf16"}, "reads no table for bf16"),
    ],
)
def test_a_key_that_the_server_will_not_read_is_warned_of(model, engine, options, warning):
    notices = []
    key(model, engine, notices=notices, **options)
    assert any(text.startswith("warning") and warning in text for text in notices)


@pytest.mark.parametrize(
    ("model", "engine", "options", "cause"),
    [
        (case("kimi-k2-int4"), "vllm", {"backend": "vllm", "tp": 128}, "vLLM loads no such shard"),
        (case("ergo"), "vllm", {"backend": "triton"}, "normalises each expert's output"),
        (case("deepseek-fp8"), "sglang", {"ep": 24}, "which SGLang needs"),
        (
            case("deepseek-fp8"),
            "vllm",
            {"ep": 24, "redundant_experts": 4},
            "redundant ones included",
        ),
        (case("deepseek-fp8"), "vllm", {"redundant_experts": 8}, "only with --ep"),
    ],
)
def test_a_deployment_that_the_engine_refuses(model, engine, options, cause):
    with pytest.raises(InputError, match=cause):
        key(model, engine, **options)


@pytest.mark.parametrize(("drops", "plain", "fused"), [(True, 7, 9), (False, 8, 10)])
def test_top_k_under_ep_follows_the_installed_aiter(monkeypatch, drops, plain, fused):
    monkeypatch.setattr(shared_keys, "_drops_ep_slot", lambda: drops)
    shapes = [key(case("deepseek-fp8"), "vllm", ep=8, fuse_shared=each) for each in (False, True)]
    assert [(shape.topk, shape.routes) for shape in shapes] == [(plain, 8), (fused, 9)]


def test_the_bucket_in_which_the_activation_type_changes_has_both_keys():
    shapes = keys(model=case("gpt-oss"), engine="vllm").shapes
    assert [shape.token for shape in shapes if shape.q_dtype_a == BF16][-1] == 256
    assert next(shape.token for shape in shapes if shape.q_dtype_a == FP8) == 256


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt-oss", {"tp": 8}),
        ("gpt-oss", {"quant": "mxfp4"}),
        ("deepseek-v4-flash", {"ep": 4}),
        ("kimi-k3", {"tp": 16}),
        ("qwen3-235b-fp8", {"tp": 8}),
    ],
)
def test_printed_keys_read_back_as_themselves(engine, name, options):
    shapes = keys(model=case(name), engine=engine, **options).shapes
    assert keys(text=shapes_csv(shapes), engine=engine).shapes == shapes


@pytest.mark.parametrize("quant", [None, "bf16"])
def test_the_plug_ins_keys_read_back_as_themselves(quant):
    shapes = keys(
        "triton", "sm_90", model=case("gpt-oss"), engine="vllm", tp=8, quant=quant
    ).shapes
    assert keys("triton", "sm_90", text=shapes_csv(shapes), engine="vllm").shapes == shapes


@pytest.mark.parametrize(("arch", "width"), [("sm_90", 480), ("sm_80", 464)])
def test_16_bit_widths_are_padded_for_the_plug_in_only_on_hopper(arch, width):
    model = case("qwen3-30b-bf16", moe_intermediate_size=464)
    assert keys("triton", arch, model=model, engine="vllm").shapes[0].inter_dim == width


def test_our_kernels_are_tuned_up_to_vllms_largest_batch():
    planned = keys("triton", "sm_90", model=case("qwen3-30b-bf16"), engine="vllm")
    assert (planned.shapes[-1].token, planned.settings) == (16384, {"engine": "vllm"})
    plain = keys("triton", "sm_90", model=case("qwen3-30b-bf16"))
    assert (plain.shapes[-1].token, plain.settings) == (8192, {})


@pytest.mark.parametrize(
    ("prefix", "present", "engine"),
    [
        ("(Worker_TP0 pid=11) ", {"sglang"}, "vllm"),
        ("[2026-08-22 09:14:51 TP0 EP0] ", {"vllm"}, "sglang"),
        ("", {"sglang"}, "sglang"),
        ("", {"sglang", "vllm"}, None),
        ("", set(), None),
    ],
)
def test_aiter_takes_the_logs_engine_and_else_the_installed_one(
    installed, prefix, present, engine
):
    installed.update(present)
    assert keys(text=prefix + aiter_miss()).settings.get("engine") == engine
    assert keys(text=prefix + aiter_miss(), engine="none").settings.get("engine") is None


def test_an_installed_engine_changes_a_model_and_leaves_a_list_alone(installed):
    installed.add("vllm")
    assert key(case("qwen3-30b-bf16"), None, tp=8).inter_dim == 128
    listed = "token,model_dim,inter_dim,expert,topk\n16,2048,96,128,8"
    assert [keys(text=listed, engine=e).shapes[0].inter_dim for e in (None, "vllm")] == [96, 128]


def test_a_logged_layer_is_widened_as_its_engine_would_call_it():
    logged = aiter_miss(512, 128, 4, act="'ActivationType.Swiglu'").replace(FP4, FP8, 1)
    shapes = keys(text=logged, engine="vllm", tokens=(16,)).shapes
    assert [(s.token, s.q_dtype_a, s.gate_mode) for s in shapes] == [
        (16, BF16, "interleave"),
        (512, FP8, "interleave"),
    ]
    (shape,) = keys(text=aiter_miss(16, 32, 7), engine="vllm", ep=8).shapes
    assert (shape.topk, shape.routes) == (7, 8)
