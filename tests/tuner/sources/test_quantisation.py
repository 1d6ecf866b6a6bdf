"""Each toolkit's description of a checkpoint, to the routed experts' quantisation."""

import pytest

from tests.tuner.sources.samples import DEEPSEEK, layer, refusal


def group(weights, activations=None, targets=("Linear",)):
    return {"targets": list(targets), "weights": weights, "input_activations": activations}


def compressed(*groups, **settings):
    named = {f"group_{index}": group for index, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": named, **settings}


def spec(kind, bits, strategy, **others):
    return {"type": kind, "num_bits": bits, "strategy": strategy, **others}


def quark(weight, inputs, **settings):
    tensors = {"weight": weight, "input_tensors": inputs}
    return {"quant_method": "quark", "global_quant_config": tensors, **settings}


def mixed(algorithms):
    layers = {name: {"quant_algo": algorithm} for name, algorithm in algorithms.items()}
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


CHANNELS = group(spec("float", 8, "channel"), spec("float", 8, "token"))
BLOCKS = group(spec("float", 8, "block", block_structure=[128, 128]), spec("float", 8, "group"))
MX = spec("float", 4, "group", group_size=32)
NV = spec("float", 4, "tensor_group", group_size=16)
MX8 = spec("float", 8, "group", group_size=32)
FFN_IN_NVFP4 = group(NV, NV, ["re:.*ffn.*(gate|up|down)_proj$"])
QUARK_MX = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32}
QUARK_FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_channel"}
QUARK_FP8_LAYER = {"weight": QUARK_FP8, "input_tensors": QUARK_FP8}


@pytest.mark.parametrize(
    ("settings", "quant"),
    [
        (None, "bf16"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8_block"),
        ({"quant_method": "fp8", "weight_block_size": [128.0, 128.0]}, "fp8_block"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "fp8_tensor"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "mxfp4_a8"),
        ({"quant_method": "fbgemm_fp8"}, "fp8_token"),
        ({"quant_method": "mxfp4", "modules_to_not_convert": ["*.mlp.router"]}, "mxfp4_w"),
        (compressed(CHANNELS), "fp8_token"),
        (compressed(BLOCKS), "fp8_block"),
        (compressed(group(spec("float", 8, "tensor"), spec("float", 8, "tensor"))), "fp8_tensor"),
        (compressed(group(spec("int", 8, "channel"), spec("int", 8, "token"))), "int8_token"),
        (compressed(group(MX, MX)), "mxfp4"),
        (compressed(BLOCKS, group(MX, None, [r"re:.*mlp\.experts\..*"])), "mxfp4_w"),
        (compressed(BLOCKS, group(MX, None, ["GptOssExperts"])), "mxfp4_w"),
        (compressed(group(MX, MX, ["re:.*self_attn.*"])), "bf16"),
        (compressed(CHANNELS, ignore=["re:.*shared_experts.*", "re:.*mlp.gate$"]), "fp8_token"),
        (compressed(CHANNELS, ignore=["model.layers.5.mlp.experts"]), "fp8_token"),
        (compressed(CHANNELS, ignore=[r"re:.*layers\.\d+\.mlp\.experts.*"]), "bf16"),
        (compressed(group(MX, MX, ["re:.*attn.*(wq_b|wo_a)$"]), FFN_IN_NVFP4), "nvfp4_w"),
        (compressed(group(MX, MX, [r"re:.*layers\.[1-4]\d\.mlp\..*_proj"])), "mxfp4"),
        (compressed(group(MX, MX, [r"re:.*mlp\.(gate|up|down)_proj$"])), "bf16"),
        (compressed(BLOCKS, group(MX, MX, ["re:(?!.*experts).*_proj$"])), "fp8_block"),
        (compressed(CHANNELS, ignore=[r"re:.*experts\.[0-9]+\.(gate|up|down)_proj$"]), "bf16"),
        (compressed(CHANNELS, ignore=[r"re:.*ffn\.experts\.\d{1,3}\.w[123]"]), "bf16"),
        (compressed(CHANNELS, ignore=[r"re:.*layers\.[0-9]\.mlp\.experts.*"]), "fp8_token"),
        (compressed(CHANNELS, ignore=["re:(?!.*experts).*", "re:.*ffn.*"]), "fp8_token"),
        (mixed({"model.layers.0.mlp.experts": "FP8_BLOCK_SCALES"}), "fp8_block"),
        (mixed({"model.layers.0.self_attn": "FP8", "mtp.layers.0.mlp.experts": "FP8"}), "bf16"),
        (quark(QUARK_MX, QUARK_MX, layer_quant_config={"*.30.*": QUARK_FP8_LAYER}), "mxfp4"),
        (quark(QUARK_MX, QUARK_MX, exclude=["*self_attn*", "*mlp.gate", "lm_head"]), "mxfp4"),
        (quark(QUARK_MX, QUARK_FP8), "mxfp4_a8"),
        (quark(QUARK_MX, None), "mxfp4_w"),
        (quark(QUARK_FP8, QUARK_FP8), "fp8_token"),
        (quark(QUARK_MX, QUARK_MX, layer_quant_config={"*attn*": QUARK_FP8_LAYER}), "mxfp4"),
        (quark(None, None, layer_quant_config={"*mlp.experts": QUARK_FP8_LAYER}), "fp8_token"),
        ({"quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}}, "fp8_tensor"),
    ],
)
def test_the_experts_quantisation_is_read(settings, quant):
    assert layer({**DEEPSEEK, "quantization_config": settings}).quant == quant


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "gptq", "bits": 3}, "int3 per 128"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "fp8", "weight_block_size": [64, 128]}, "fp8 per 64x128"),
        (compressed(format="nvfp4-pack-quantized"), "nvfp4-pack-quantized"),
        (compressed(CHANNELS, BLOCKS), "several schemes"),
        ({"quant_method": "quark"}, "Quark"),
    ],
)
def test_a_scheme_with_no_key_is_named_and_can_be_overridden(settings, named):
    model = {**DEEPSEEK, "quantization_config": settings}
    assert f"quantised with {named}" in refusal(model=model)
    assert "--quant" not in refusal(model=model)
    notices = []
    assert layer(model, quant="fp8_token", notices=notices).quant == "fp8_token"
    assert any("reads no table for fp8_token" in notice for notice in notices)


@pytest.mark.parametrize(
    ("settings", "quant", "block", "zero_points"),
    [
        ({"quant_method": "awq", "bits": 4}, "int4_w", 128, 1),
        (
            {"quant_method": "awq", "w_bit": 4, "q_group_size": 64, "zero_point": False},
            "int4_w",
            64,
            0,
        ),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}, "int4_w", 32, 1),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, "int8_w", 0, 0),
        (
            {"quant_method": "gptq", "dynamic": {"-:.*attn.*": {}, "-:.*shared_expert.*": {}}},
            "int4_w",
            128,
            0,
        ),
        ({"quant_method": "gptq", "dynamic": {"+:.*experts.*": {"bits": 8}}}, "int8_w", 128, 0),
        ({"quant_method": "gptq", "dynamic": {r"-:.*mlp\.experts.*": {}}}, "bf16", 0, 0),
        ({"quant_method": "auto-round", "bits": 4, "group_size": 64}, "int4_w", 64, 0),
        (
            compressed(group(spec("int", 4, "group", group_size=128, symmetric=False))),
            "int4_w",
            128,
            1,
        ),
        (compressed(group(spec("int", 8, "group", group_size=32))), "int8_w", 32, 0),
        (compressed(group(NV, NV)), "nvfp4_w", 16, 0),
        (compressed(group(NV)), "nvfp4_w", 16, 0),
        (compressed(group(MX8, MX8)), "mxfp8", 32, 0),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4_w", 16, 0),
        ({"quantization": {"quant_algo": "W4A16_AWQ", "has_zero_point": True}}, "int4_w", 128, 1),
        ({"quantization": {"quant_algo": "MXFP8"}}, "mxfp8", 32, 0),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, "mxfp8", 32, 0),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "fp8_block", 64, 0),
        (quark({**QUARK_MX, "dtype": "uint4"}, None), "int4_w", 32, 1),
    ],
)
def test_blocks_and_zero_points_are_read(settings, quant, block, zero_points):
    model = {**DEEPSEEK, "quantization_config": settings}
    for shape in (layer(model), layer(model, quant=quant)):
        assert (shape.quant, shape.quant_block, shape.zero_points) == (quant, block, zero_points)


def test_int4_is_listed_as_aiter_spells_it():
    settings = compressed(group(spec("int", 4, "group", group_size=32)))
    shape = layer({"text_config": {**DEEPSEEK, "quantization_config": settings}})
    assert (shape.q_dtype_a, shape.q_dtype_w) == ("torch.bfloat16", "torch.int4")


def test_a_draft_layer_in_another_format_is_named_as_left_out():
    settings = mixed({"model.layers.0.mlp.experts": "NVFP4", "mtp.layers.0.mlp.experts": "FP8"})
    notices = []
    assert layer({**DEEPSEEK, "quantization_config": settings}, notices=notices).quant == "nvfp4_w"
    assert any("MTP" in notice and "left out" in notice for notice in notices)


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        ("re:(", "is no regular expression"),
        ("re:((a{999}){999}){999}", "is too costly"),
        ("re:" + "(" * 5000 + ")" * 5000, "is too costly"),
        (r"re:(.|..|...)*\1(?<!.)", "is too costly"),
    ],
    ids=["invalid", "repeats", "nesting", "backtracking"],
)
def test_a_pattern_that_cannot_be_judged_is_no_answer(monkeypatch, pattern, reason):
    monkeypatch.setattr("moetune.tuner.sources.models.patterns.PATIENCE_S", 0.5)
    model = {**DEEPSEEK, "quantization_config": compressed(group(MX, MX, [pattern]))}
    assert reason in refusal(model=model)
    assert layer(model, quant="mxfp4").quant == "mxfp4"


DEEP = DEEPSEEK | {"num_hidden_layers": 12, "first_k_dense_replace": 2}
EXPERTS = "model.layers.{}.mlp.experts"
EACH_WEIGHT = [f"{EXPERTS.format(n)}.{e}.down_proj" for n in range(2, 12) for e in range(64)]


def auto_round(extra):
    return {"quant_method": "auto-round", "bits": 4, "group_size": 128, "extra_config": extra}


def targeting(scheme, *layers):
    return {**scheme, "targets": [f"re:.*layers\\.{layer}\\.mlp\\.experts.*" for layer in layers]}


@pytest.mark.parametrize(
    ("settings", "quant", "other"),
    [
        (compressed(CHANNELS, ignore=[r"re:.*layers\.([2-9]|1[01])\.mlp\.exp.*"]), "bf16", None),
        (compressed(CHANNELS, ignore=[r"re:.*\.\d\.mlp.*", r"re:.*\.1\d\.mlp.*"]), "bf16", None),
        (compressed(CHANNELS, ignore=EACH_WEIGHT), "bf16", None),
        (compressed(CHANNELS, ignore=[f"re:{name}$" for name in EACH_WEIGHT]), "bf16", None),
        (compressed(CHANNELS, ignore=EACH_WEIGHT[64:]), "fp8_token", "bf16"),
        (compressed(CHANNELS, ignore=[r"re:.*layers\.(0|1|12)\..*"]), "fp8_token", None),
        (quark(QUARK_MX, QUARK_MX, exclude=[f"*.{n}.mlp.*" for n in range(12)]), "bf16", None),
        ({"quant_method": "awq", "modules_to_not_convert": ["mlp.experts"]}, "bf16", None),
        ({"quant_method": "awq", "modules_to_not_convert": ["shared_expert"]}, "int4_w", None),
        ({"quant_method": "awq", "modules_to_not_convert": ["mlp"]}, "bf16", None),
        ({"quant_method": "awq", "modules_to_not_convert": ["gate", "mlp.gate"]}, "int4_w", None),
        (auto_round({r"mlp\.experts.*": {"bits": 8}}), "int8_w", None),
        (auto_round({"model.layers.2.mlp.gate": {"bits": 16}}), "int4_w", None),
        (auto_round({EACH_WEIGHT[0]: {"bits": 16}}), "int4_w", "bf16"),
        (compressed(group(MX, MX, [r"re:.*\.(wq_a|wkv|wo_a)$"])), "bf16", None),
        ({"quant_method": "gptq", "dynamic": {r"-:.*\.([2-9]|1[01])\.mlp": {}}}, "bf16", None),
        (
            quark(QUARK_MX, QUARK_MX, layer_quant_config={"*.5.*": QUARK_FP8_LAYER}),
            "mxfp4",
            "fp8_token",
        ),
        # DeepSeek and GLM number their draft layer after the others.
        (mixed({EXPERTS.format(2): "NVFP4", EXPERTS.format(12): "FP8"}), "nvfp4_w", None),
        (compressed(targeting(CHANNELS, *range(12)), targeting(BLOCKS, 12)), "fp8_token", None),
        (compressed(targeting(BLOCKS, 2, 3)), "fp8_block", "bf16"),
        (compressed(CHANNELS, targeting(BLOCKS, 2, 3)), "fp8_token", "fp8_block"),
        (compressed(CHANNELS, ignore=["re:.*layers.1.*"]), "fp8_token", "bf16"),
        (compressed(CHANNELS, {**BLOCKS, "targets": ["re:mtp.*experts.*"]}), "fp8_token", None),
        (
            compressed(targeting(CHANNELS, 2), targeting(BLOCKS, "([3-9]|1.)")),
            "fp8_block",
            "fp8_token",
        ),
        (
            mixed({EXPERTS.format(n): "NVFP4" if n > 2 else "FP8" for n in range(2, 12)}),
            "nvfp4_w",
            "fp8_tensor",
        ),
    ],
)
def test_patterns_are_judged_on_the_models_own_layers(settings, quant, other):
    model, notices = DEEP | {"quantization_config": settings}, []
    assert layer(model, notices=notices).quant == quant
    warnings = [notice for notice in notices if notice.startswith("warning")]
    assert [f"--quant {other} tunes those" in each for each in warnings] == [True] * bool(other)
    if other:
        notices.clear()
        assert layer(model, quant=other, notices=notices).quant == other
        assert not any(notice.startswith("warning") for notice in notices)


@pytest.mark.parametrize(
    ("model_type", "block", "other"),
    [
        ("deepseek_v4", "ffn", "feed_forward"),
        ("llama4_text", "feed_forward", "mlp"),
        ("nemotron_h", "mixer", "mlp"),
        ("step3p5", "moe", "mlp"),
        ("qwen3_moe", "mlp", "block_sparse_moe"),
    ],
)
def test_only_a_familys_own_block_excludes_its_experts(model_type, block, other):
    for name, quant in ((block, "bf16"), (other, "fp8_token")):
        settings = compressed(CHANNELS, ignore=[f"re:.*{name}.*"])
        model = DEEP | {"model_type": model_type, "quantization_config": settings}
        assert layer(model).quant == quant


def test_a_target_that_spells_no_known_module_is_not_taken_for_16_bits():
    model = DEEP | {"quantization_config": compressed(group(MX, MX, [r"re:.*bank\.w[123]"]))}
    assert "cannot tell whether the target" in refusal(model=model)


@pytest.mark.parametrize(
    ("settings", "shared"),
    [
        (compressed(CHANNELS, ignore=["re:.*shared_expert_gate$", "re:.*mlp.gate$"]), 1),
        (compressed(CHANNELS, ignore=["re:.*shared_experts.*"]), 0),
        (compressed(BLOCKS, group(MX, MX, [r"re:.*mlp\.experts\..*"])), 0),
        (quark(QUARK_MX, QUARK_MX, exclude=["model.layers.12.mlp.shared_experts.down_proj"]), 1),
        (quark(QUARK_MX, QUARK_MX, exclude=["model.layers.2.mlp.shared_experts.down_proj"]), 0),
        (quark(QUARK_MX, QUARK_MX, layer_quant_config={"*shared_experts*": QUARK_FP8_LAYER}), 0),
        (mixed({EXPERTS.format(2): "FP8", "model.layers.2.mlp.shared_experts.up_proj": "FP8"}), 1),
        (mixed({EXPERTS.format(2): "FP8"}), 0),
        ({"quant_method": "fp8", "expert_dtype": "fp4", "weight_block_size": [128, 128]}, 0),
    ],
)
def test_a_shared_expert_in_another_format_is_not_fused_by_default(settings, shared):
    model = DEEP | {"quantization_config": settings}
    assert layer(model, engine="sglang").shared_experts == shared
