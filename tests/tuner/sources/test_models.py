"""Model families, by the keys and sizes of their published configs."""

import csv

import pytest

from moetune.kernels.backends import dialect
from moetune.kernels.shapes import FP16
from moetune.tuner.sources import ShapeOptions, read_sources
from moetune.tuner.sources.models.config import Config
from moetune.tuner.sources.models.experts import read_experts
from tests.tuner.sources.samples import (
    DEEPSEEK,
    FP8_BLOCKS,
    SHARED,
    aiter_miss,
    layer,
    needs_shared,
    read,
    refusal,
    sizes,
)


def like_mixtral(model_type, hidden, width, experts, topk, **others):
    keys = {"hidden_size": hidden, "intermediate_size": width, "num_experts_per_tok": topk}
    return {"model_type": model_type, "num_local_experts": experts, **keys, **others}


def config(model_type, hidden, **keys):
    return {"model_type": model_type, "hidden_size": hidden, **keys}


def nested(text_config):
    return {"text_config": text_config, "vision_config": {"hidden_size": 1152, "num_experts": 4}}


def without(model, key):
    return {name: value for name, value in model.items() if name != key}


# fmt: off
QWEN = config("qwen3_moe", 2048, intermediate_size=6144, moe_intermediate_size=768,
              num_experts=128, num_experts_per_tok=8)
GEMMA = config("gemma4_text", 2816, intermediate_size=2112, moe_intermediate_size=704,
               num_experts=128, top_k_experts=8, enable_moe_block=True,
               hidden_activation="gelu_pytorch_tanh")
NEMOTRON = config("nemotron_h", 4096, intermediate_size=2688, moe_intermediate_size=2688,
                  moe_latent_size=1024, n_routed_experts=512, num_experts_per_tok=22,
                  n_shared_experts=1, moe_shared_expert_intermediate_size=5376,
                  mlp_hidden_act="relu2", mamba_hidden_act="silu")
ERNIE = config("ernie4_5_moe", 2560, intermediate_size=12288, moe_intermediate_size=1536,
               moe_num_experts=64, moe_k=6, moe_num_shared_experts=2)
GPT_OSS = like_mixtral("gpt_oss", 2880, 2880, 128, 4, hidden_act="silu", experts_per_token=4)
LLAMA = nested(like_mixtral("llama4_text", 5120, 8192, 16, 1, intermediate_size_mlp=16384))

# A config, its sizes, its activation, and the experts that fusing adds; None if it cannot.
FAMILIES = {
    "DeepSeek-V3": (DEEPSEEK, (7168, 2048, 256, 8), "silu", 1),
    "Kimi-K2.5": (nested({**DEEPSEEK, "model_type": "kimi_k2", "n_routed_experts": 384,
                          "top_k": 50}), (7168, 2048, 384, 8), "silu", 1),
    "Kimi-K3": (config("kimi_linear", 7168, routed_expert_hidden_size=3584, num_experts=896,
                       moe_intermediate_size=3072, num_experts_per_token=16, hidden_act="situ",
                       num_shared_experts=2), (3584, 3072, 896, 16), "situv2", None),
    "Qwen3": (QWEN, (2048, 768, 128, 8), "silu", 0),
    "Qwen3-Omni": ({"thinker_config": nested(QWEN), "talker_config": nested(DEEPSEEK)},
                   (2048, 768, 128, 8), "silu", 0),
    "Qwen3-Next": (config("qwen3_next", 2048, moe_intermediate_size=512, num_experts=512,
                          num_experts_per_tok=10, shared_expert_intermediate_size=512),
                   (2048, 512, 512, 10), "silu", 1),
    "Qwen1.5": (config("qwen2_moe", 2048, moe_intermediate_size=1408, num_experts=60,
                       num_experts_per_tok=4, shared_expert_intermediate_size=5632),
                (2048, 1408, 60, 4), "silu", None),
    "GLM-5": ({**DEEPSEEK, "model_type": "glm_moe_dsa", "hidden_size": 6144, "index_topk": 2048},
              (6144, 2048, 256, 8), "silu", 1),
    "Mixtral": (like_mixtral("mixtral", 4096, 14336, 8, 2), (4096, 14336, 8, 2), "silu", 0),
    "Mistral's own format": ({"dim": 4096, "hidden_dim": 14336,
                              "moe": {"num_experts": 8, "num_experts_per_tok": 2}},
                             (4096, 14336, 8, 2), "silu", 0),
    "Llama 4": (LLAMA, (5120, 8192, 16, 1), "silu", 1),
    "gpt-oss": (GPT_OSS, (2880, 2880, 128, 4), "swiglu", 0),
    "gpt-oss by class": ({**GPT_OSS, "model_type": None, "architectures": ["GptOssForCausalLM"]},
                         (2880, 2880, 128, 4), "swiglu", 0),
    "MiniMax-M2": (like_mixtral("minimax_m2", 3072, 1536, 256, 8, shared_intermediate_size=0),
                   (3072, 1536, 256, 8), "silu", 0),
    "MiniMax-M3": (nested(like_mixtral(None, 6144, 3072, 128, 4, swiglu_alpha=1.702,
                                       dense_intermediate_size=12288,
                                       shared_intermediate_size=3072)),
                   (6144, 3072, 128, 4), "swiglu", 1),
    "DBRX": ({"model_type": "dbrx", "d_model": 6144, "ffn_config": {
                 "ffn_hidden_size": 10752, "moe_num_experts": 16, "moe_top_k": 4,
                 "ffn_act_fn": {"name": "silu"}}}, (6144, 10752, 16, 4), "silu", 0),
    "Jamba": (config("jamba", 4096, intermediate_size=14336, num_experts=16,
                     num_experts_per_tok=2), (4096, 14336, 16, 2), "silu", 0),
    "Granite 4": (like_mixtral("granitemoehybrid", 4096, 768, 72, 10,
                               shared_intermediate_size=1536), (4096, 768, 72, 10), "silu", None),
    "Gemma 4": (nested(GEMMA), (2816, 704, 128, 8), "gelu_tanh", 0),
    "Nemotron 3": (NEMOTRON, (1024, 2688, 512, 22), "relu2", None),
    "OLMoE": (config("olmoe", 2048, intermediate_size=1024, num_experts=64,
                     num_experts_per_tok=8), (2048, 1024, 64, 8), "silu", 0),
    "Phi-3.5": (like_mixtral("phimoe", 4096, 6400, 16, 2), (4096, 6400, 16, 2), "silu", 0),
    "Ernie 4.5": (ERNIE, (2560, 1536, 64, 6), "silu", 2),
    "Hunyuan": (config("hunyuan_v1_moe", 4096, intermediate_size=3072, num_experts=64,
                       moe_intermediate_size=[3072] * 32, moe_topk=[8] * 32,
                       num_shared_expert=[1] * 32), (4096, 3072, 64, 8), "silu", 1),
    "LongCat": (config("longcat_flash", 6144, ffn_hidden_size=12288, expert_ffn_hidden_size=2048,
                       n_routed_experts=512, zero_expert_num=256, moe_topk=12),
                (6144, 2048, 512, 12), "silu", 0),
    "a new family": ({**QWEN, "model_type": "unheard_of"}, (2048, 768, 128, 8), "silu", 0),
}
# fmt: on


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_is_read(name):
    model, expected, activation, shared = FAMILIES[name]
    plain = layer(model)
    assert (sizes(plain), plain.activation, plain.shared_experts) == (expected, activation, 0)
    assert plain.use_g1u1 == (model is not NEMOTRON)
    assert plain.doweight_stage1 == (model is LLAMA)
    if shared is None:
        assert "fuse_shared: the shared expert cannot" in refusal(model=model, fuse_shared=True)
    else:
        fused = layer(model, fuse_shared=True)
        assert fused.expert - plain.expert == fused.topk - plain.topk == shared
        assert fused.shared_experts == shared


@needs_shared("models")
def test_every_expected_row_matches():
    rows = list(csv.DictReader((SHARED / "models/expected.csv").read_text().splitlines()))
    assert rows
    for row in rows:
        path, split = SHARED / "models" / row["file"], (int(row["tp"]), int(row["ep"]), (1,))
        model = read_sources([path], print)
        (plain,) = model.shapes(ShapeOptions(*split), None, print)
        (fused,) = model.shapes(ShapeOptions(*split, fuse_shared=True), None, print)
        found = {**plain.sizes(), "shared_experts": fused.shared_experts}
        del found["token"]
        assert found == {name: int(row[name]) for name in found}, row


@pytest.mark.parametrize(
    ("split", "width", "experts", "ep"),
    [
        ({"tp": 8}, 256, 256, 1),
        ({"tp": 8, "ep": 8}, 2048, 32, 8),
        ({"tp": 8, "ep": 2}, 512, 128, 2),
        ({"ep": 64}, 2048, 4, 64),
        ({"tp": 8, "ep": 8, "fuse_shared": True}, 2048, 33, 8),
    ],
)
def test_tp_divides_the_width_and_ep_the_experts(split, width, experts, ep):
    shape = layer(DEEPSEEK, **split)
    assert (shape.inter_dim, shape.expert, shape.ep) == (width, experts, ep)
    assert shape.global_experts - shape.shared_experts == 256


def test_token_counts_default_to_the_backends():
    assert [shape.token for shape in read(model=QWEN)] == [2**power for power in range(14)]
    assert len(read(model=QWEN, dialect=dialect("vllm"))) == 18


def test_each_kind_of_layer_gives_its_own_shape():
    two_widths = {**ERNIE, "moe_num_experts": [64, 64], "moe_intermediate_size": [1536, 512]}
    assert [shape.inter_dim for shape in read(model=two_widths, tokens=(1,))] == [1536, 512]
    blocks = [{"block_type": "mamba"}, *({"block_type": "moe", "moe_k": k} for k in (4, 8, 4))]
    shapes = read(model={**ERNIE, "block_configs": blocks}, tokens=(1,))
    assert [shape.topk for shape in shapes] == [4, 8]


def test_the_dtype_may_stand_outside_the_language_model():
    assert layer({**nested(QWEN), "torch_dtype": "float16"}).dtype == FP16


def test_the_keys_behind_the_numbers_are_named():
    notices = []
    layer(nested({**DEEPSEEK, **FP8_BLOCKS}), tp=8, notices=notices)
    said = "\n".join(notices)
    for fact in (
        "model_dim 7168 (text_config.hidden_size)",
        "width 2048 (text_config.moe_intermediate_size)",
        "experts 256 (text_config.n_routed_experts)",
        "top-k 8 (text_config.num_experts_per_tok)",
        "shared experts 1 (text_config.n_shared_experts)",
        "fp8_block (text_config.quantization_config: fp8)",
        "256 experts of width 256",
    ):
        assert fact in said


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (config("llama", 4096, intermediate_size=14336), "is a dense model"),
        (like_mixtral("granitemoehybrid", 2048, 8192, 0, 0), "dense model.*num_local_experts=0"),
        ({**GEMMA, "enable_moe_block": False}, "dense model.*enable_moe_block=False"),
        ({**without(QWEN, "num_experts_per_tok"), "top_k": 50}, "no key for the top-k"),
        (without(QWEN, "num_experts"), "no key for the expert count"),
        (without(QWEN, "hidden_size"), "no key for the hidden size"),
        (without(DEEPSEEK, "moe_intermediate_size"), "intermediate_size=18432 is the dense MLP's"),
        ({**QWEN, "num_local_experts": 64}, "num_experts=128 and num_local_experts=64 conflict"),
        ({**QWEN, "num_experts": 4}, "top-k is above the expert count"),
        ({**QWEN, "hidden_size": 20.5}, "hidden_size: must be a whole number"),
        ({**QWEN, "hidden_act": "mish"}, "hidden_act: the activation 'mish' is not one of"),
        ({**ERNIE, "moe_k": [2, 4], "moe_num_experts": [8, 16, 32]}, "differ in length"),
        ({**ERNIE, "moe_k": [2, 4] * 1000}, "more than 1,024 layers"),
        ({"name": "some package"}, "is no MoE model's config"),
        ("Qwen/Qwen3-30B-A3B", "must be a JSON object"),
    ],
)
def test_a_config_that_leaves_doubt_is_refused(model, cause):
    with pytest.raises(ValueError, match=cause):
        layer(model)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tp": 5}, "tp: 5 does not divide the experts' width, 768"),
        ({"ep": 3}, "ep: 3 does not divide the 128 experts"),
        ({"tp": 4, "ep": 8}, "ep: 8 does not divide tp 4"),
        ({"tp": 0}, "tp: must be a whole number from 1"),
        ({"tp": 4, "quant": "fp8_block"}, "inter_dim: 192 is no multiple of the quant block, 128"),
        ({"quant": "int3"}, "quant: 'int3' is not one of"),
    ],
)
def test_a_split_that_no_engine_runs_is_refused(options, cause):
    assert cause in refusal(model=QWEN, **options)


def test_an_mxfp4_width_stays_unpadded_since_engines_pad_it():
    notices = []
    assert layer(GPT_OSS, tp=8, quant="mxfp4_w", notices=notices).inter_dim == 360
    assert "inter_dim 360 is no multiple of the quant block, 32" in notices[-1]


@pytest.mark.parametrize(
    ("keys", "count"),
    [
        ({}, None),
        ({"num_hidden_layers": 61, "first_k_dense_replace": 3, "moe_layer_freq": 1}, 58),
        ({"num_hidden_layers": 8, "decoder_sparse_step": 2, "mlp_only_layers": [1]}, 3),
        ({"num_hidden_layers": 32, "expert_layer_period": 2, "expert_layer_offset": 1}, 16),
        ({"num_hidden_layers": 28, "moe_layer_start_index": 1, "moe_layer_end_index": 26}, 26),
        ({"hybrid_override_pattern": "MEM*EME"}, 3),
        ({"moe_layer_freq": [0, 1, 1]}, 2),
        ({"mlp_layer_types": ["dense", "sparse"]}, 1),
        ({"moe_layers_enum": "4,5,6"}, 3),
    ],
)
def test_the_moe_layers_are_counted(keys, count):
    (experts,) = read_experts(Config.of({**DEEPSEEK, **keys}))
    assert experts.layers == count


def test_ergo_is_ungated_though_its_config_names_no_activation():
    sizes = {"moe_intermediate_size": 1024, "num_experts": 128, "num_experts_per_tok": 8}
    shape = layer(config("ergo", 2048, **sizes))
    assert (shape.activation, shape.use_g1u1) == ("relu2", 0)


@pytest.mark.parametrize(
    "keys",
    [
        {"ffn_hidden_size": 8192},
        {"ffn_hidden_size_list": [0, 8192, 0, 8192]},
        {"ffn_hidden_size": 2, "moe_intermediate_size": 4096},
    ],
)
def test_zayas_width_may_be_that_of_gate_and_up_together(keys):
    model = config("zaya", 2048, num_experts=24, moe_router_topk=1, **keys)
    assert sizes(layer(model)) == (2048, 4096, 24, 1)


@pytest.mark.parametrize(
    "draft",
    [
        {"dspark_n_routed_experts": 60, "dspark_num_experts_per_tok": 3},
        {"mtp_num_experts": 60, "mtp_num_experts_per_tok": 3},
    ],
)
def test_a_draft_models_experts_are_tuned_only_from_a_log(draft):
    notices = []
    assert layer(DEEPSEEK | draft, notices=notices).expert == 256
    assert any("its draft model has 60 experts" in notice for notice in notices)
    (shape,) = read(aiter_miss(16, 60, 3), model=DEEPSEEK | draft, tokens=(16,))
    assert sizes(shape) == (7168, 512, 60, 3)


@pytest.mark.parametrize(("keys", "limit"), [({}, 10), ({"swiglu_limit": 0}, 0)])
def test_hunyuan_4_clamps_unless_its_config_says_otherwise(keys, limit):
    assert layer(DEEPSEEK | {"model_type": "hy_v4_flash"} | keys).swiglu_limit == limit


def test_inkling_2s_soft_caps_are_situs_and_no_engine_reads_its_rows():
    caps, notices = {"mlp_gate_softcap": 6.0, "mlp_up_softcap": 12.0}, []
    act = layer(DEEPSEEK | {"model_type": "inkling2_model"} | caps, notices=notices).act
    assert (act.kind, act.gate_cap, act.up_cap) == ("situv2", 6, 12)
    assert "read no table" in "".join(notices)
