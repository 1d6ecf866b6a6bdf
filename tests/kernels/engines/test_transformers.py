import logging
from importlib import import_module

import pytest
import torch

pytestmark = pytest.mark.engines("transformers")
transformers = pytest.importorskip("transformers", "5")
engine = import_module("moetune.kernels.engines.transformers")

SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}
QWEN = {"num_experts": 4, "moe_intermediate_size": 32}


@pytest.fixture
def calls(monkeypatch):
    seen, run = [], engine.fused_moe
    monkeypatch.setattr(engine, "fused_moe", lambda *a, **k: seen.append(k) or run(*a, **k))
    engine._warn_once.cache_clear()
    return seen


def outputs(device, kind, dtype=torch.bfloat16, **settings):
    """A tiny model, its logits under our experts, and their distance from its own loop's."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=dtype, experts_implementation="moetune"
    ).to(device)
    tokens = torch.arange(1, 6, device=device)[None]
    ours = model(tokens).logits.float()
    model.set_experts_implementation("eager")
    theirs = model(tokens).logits.float()
    return model, ours, (ours - theirs).norm() / theirs.norm()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3_moe", QWEN),
        ("qwen3_moe", {**QWEN, "hidden_act": "gelu_pytorch_tanh"}),
        ("mixtral", {"num_local_experts": 4, "hidden_act": "gelu"}),
    ],
)
@torch.inference_mode()
def test_inference_runs_our_kernels(device, calls, kind, settings):
    assert outputs(device, kind, **settings)[2] < 0.02
    activation = settings.get("hidden_act", "silu").replace("pytorch_", "")
    assert [call["activation"] for call in calls] == [activation]


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("gpt_oss", {"num_local_experts": 4, "head_dim": 32}, "transposed or interleaved"),
        ("qwen3_moe", {**QWEN, "hidden_act": "mish"}, "lack its activation"),
        ("qwen3_moe", {**QWEN, "dtype": torch.float32}, "not both bfloat16"),
    ],
)
@torch.no_grad()
def test_an_unknown_layout_falls_back_and_says_why(device, calls, caplog, kind, settings, reason):
    with caplog.at_level(logging.WARNING, "moetune"):
        assert outputs(device, kind, **settings)[2] < 0.02
    assert not calls
    assert reason in caplog.text


def test_training_falls_back_and_reaches_the_experts(device, calls):
    model, logits, _ = outputs(device, "qwen3_moe", **QWEN)
    logits.square().sum().backward()
    assert not calls
    assert model.model.layers[0].mlp.experts.gate_up_proj.grad.any()


@torch.no_grad()
def test_a_rank_adds_nothing_for_experts_that_are_elsewhere(device):
    experts = outputs(device, "qwen3_moe", **QWEN)[0].model.layers[0].mlp.experts
    x = torch.randn(1, 64, dtype=torch.bfloat16, device=device)
    ids = torch.tensor([[2, 4, 4, 4, 4]], device=device)
    out = engine.experts_forward(experts, x, ids, torch.ones_like(x[:, :5]))
    expected = experts(x, ids[:, :1], torch.ones_like(x[:, :1]))
    assert (out - expected).norm() < 0.02 * expected.norm()


def test_fp8_experts_take_the_name_and_run_on_their_own_kernels(monkeypatch):
    registry, module = engine.ALL_FP8_EXPERTS_FUNCTIONS, torch.nn.Module()
    monkeypatch.setitem(registry._global_mapping, "grouped_mm", lambda *given: given)
    assert registry.get_interface("moetune", None)(module, 1, 2, 3) == (module, 1, 2, 3)
