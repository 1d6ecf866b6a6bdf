"""A model's activation and clamp reach its shapes, from its config and beside its log."""

from dataclasses import replace

import pytest

from moetune.kernels.backends import dialect
from moetune.kernels.specs import ACTIVATIONS, Activation
from moetune.tuner.sources import ShapeOptions, shapes_csv
from moetune.tuner.sources.models.config import Config
from moetune.tuner.sources.models.experts import read_experts
from tests.tuner.sources.samples import (
    DEEPSEEK,
    FP8_BLOCKS,
    aiter_miss,
    case,
    layer,
    read,
    read_content,
    refusal,
)

SILU, STEP = ACTIVATIONS["silu"], ACTIVATIONS["swiglustep"]
CLAMPED = Activation("silu", limit=10.0)
SITU = {"hidden_act": "situ", "activation_situ_beta": 2}


@pytest.mark.parametrize(
    ("keys", "act"),
    [
        ({"swiglu_limit": 10}, CLAMPED),
        ({"swiglu_limit": "10.0"}, CLAMPED),
        *(({"swiglu_limit": off}, SILU) for off in (None, 0, -1, float("inf"))),
        ({"model_type": "gpt_oss", "swiglu_limit": 5}, replace(ACTIVATIONS["swiglu"], limit=5)),
        ({"swiglu_alpha": 1.5, "swiglu_limit": 6}, Activation("swiglu", 1.5, 6.0, 1.0)),
        ({"hidden_act": "gelu"}, ACTIVATIONS["gelu"]),
        ({"hidden_act": "gelu_pytorch_tanh"}, ACTIVATIONS["gelu_tanh"]),
        ({"model_type": "diffusion_gemma"}, ACTIVATIONS["gelu_tanh"]),
        (SITU, Activation("situv2", gate_cap=2.0)),
        (SITU | {"activation_situ_linear_beta": 9}, Activation("situv2", gate_cap=2, up_cap=9)),
    ],
)
def test_an_activations_constants_are_read(keys, act):
    shape = layer(DEEPSEEK | keys)
    assert shape.act == act
    assert read(shapes_csv([shape])) == [shape]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"swiglu_limit": "high"}, "swiglu_limit: must be a number"),
        ({"swiglu_limit": True}, "swiglu_limit: must be a number"),
        ({"swiglu_limits": [0, {"a": 1}]}, "swiglu_limits[1]: must be a number"),
        ({"swiglu_limits": [0, 7], "moe_intermediate_size": [1, 2, 3]}, "which sizes"),
        ({"model_type": "nemotron_shortcut", "activation_clamp_value": 8}, "a soft clamp"),
    ],
)
def test_a_clamp_that_cannot_be_tuned_is_not_dropped(keys, cause):
    assert cause in refusal(model=DEEPSEEK | keys)


@pytest.mark.parametrize(
    ("model_type", "keys", "counts"),
    [
        ("step3p5", {"swiglu_limits": [0, 0, 0, 7]}, {SILU: 2, STEP: 1}),
        ("step3p5", {"swiglu_limits": [7, 0, 0, 0, 7]}, {SILU: 3}),  # A dense layer and a draft.
        ("bailing_hybrid", {"expert_swiglu_limit_list": [None, 7]}, {STEP: 1, SILU: 2}),
        ("exaone_moe", {"swiglu_limits": [0, 10, 10, 0]}, {CLAMPED: 2, SILU: 1}),
        (
            "exaone_moe",
            {"swiglu_limits": [0, 10, 10, 0], "moe_intermediate_size": [64, 64, 64, 32]},
            {CLAMPED: 2, SILU: 1},
        ),
    ],
)
def test_limits_by_layer_give_a_kind_of_layer_each(model_type, keys, counts):
    depth = {"model_type": model_type, "num_hidden_layers": 4, "first_k_dense_replace": 1}
    kinds = read_experts(Config.of(DEEPSEEK | depth | keys))
    assert [(kind.routed.act, kind.layers) for kind in kinds] == list(counts.items())


def test_a_shared_expert_with_another_limit_stays_apart_in_that_layer_alone():
    limits = {"expert_swiglu_limit_list": [0, 7, 7], "share_expert_swiglu_limit_list": [0, 7, 16]}
    model = DEEPSEEK | {"model_type": "bailing_moe_v3", **limits}
    shapes = read(model=model, tokens=(1,), engine="sglang")
    assert [(s.act, s.shared_experts) for s in shapes] == [(SILU, 1), (STEP, 1), (STEP, 0)]


@pytest.mark.parametrize(
    ("backend", "engine"),
    [
        *((backend, "vllm") for backend in ("aiter", "vllm", "triton")),
        *((backend, "sglang") for backend in ("aiter", "sglang", "triton")),
        ("cpu", None),
    ],
)
def test_every_backend_is_given_the_clamp(backend, engine):
    sources = read_content(print, model=DEEPSEEK | FP8_BLOCKS | {"swiglu_limit": 10})
    arch = "gfx950" if backend == "aiter" else "sm_90"
    keys = sources.keys(ShapeOptions(8, engine=engine), dialect(backend), arch, print)
    assert {shape.act for shape in keys.shapes} == {CLAMPED}


@pytest.mark.parametrize("engine", ["vllm", "sglang", "none"])
@pytest.mark.parametrize(
    ("keys", "acts"),
    [({"swiglu_limit": 10}, {CLAMPED}), ({"swiglu_limits": [0, 10]}, {SILU, CLAMPED})],
)
def test_a_model_gives_its_logged_key_the_clamp(engine, keys, acts):
    model = (
        DEEPSEEK | keys | {"quantization_config": case("qwen3-30b-mxfp4")["quantization_config"]}
    )
    sources = read_content(print, model=model, text=aiter_miss(16384, 256, 8))
    found = sources.keys(ShapeOptions(engine=engine), dialect("aiter"), "gfx950", print)
    for token in (1, 16384):
        assert {shape.act for shape in found.shapes if shape.token == token} == acts
    assert found.settings.keys() <= {"engine"}
