"""vLLM's real MoE blocks, with rows that hand their gate to our kernels."""

import pytest
import torch

from moetune.kernels.engines.common.layer import PluginLayer
from tests.kernels.engines.vllm.models import built
from tests.kernels.engines.vllm.plugin.test_models import BLOCKS, normal
from tests.support.families import EXPERTS, TOPK
from tests.support.routers import write_gate_rows

WIDTH = 128
SMALL = {"hidden_size": WIDTH, "intermediate_size": 32, "moe_intermediate_size": 32}
ROWS = {1: "paired", 4: "split", 8: "library"}


@pytest.fixture
def gated_tokens(logged, monkeypatch):
    """The token counts of the calls whose gate our kernels have run."""
    counts, run = [], PluginLayer.run

    def noting(layer, w1, w2, inputs, out, scores):
        if scores is not None and scores.gate is not None:
            counts.append(len(out))
        run(layer, w1, w2, inputs, out, scores)

    monkeypatch.setattr(PluginLayer, "run", noting)
    return counts


@pytest.fixture
def rows(device, tmp_path, monkeypatch):
    def install(width, families=ROWS):
        path = tmp_path / f"{width}.csv"
        write_gate_rows(path, device, (width, EXPERTS, TOPK), families)
        monkeypatch.setenv("MOETUNE_CONFIG_ROUTER", str(path))

    return install


def loaded(block, runner):
    """Finishes a block's weights as vLLM's loader does."""
    for module in block.modules():
        if module is runner.routed_experts:
            module.quant_method.process_weights_after_loading(module)
    runner.process_weights_after_loading()
    return block


def small(family):
    block = BLOCKS[family]
    return block._replace(settings={**block.settings, **SMALL})


@pytest.mark.parametrize("family", ["Qwen3", "DeepSeek V3, V3.2, Kimi K2, GLM-5", "gpt-oss"])
def test_a_block_gives_the_same_with_its_gate_taken(device, logged, gated_tokens, rows, family):
    batches, outputs = [normal(device, count, WIDTH).bfloat16() for count in (1, 3, 7)], []
    for width in (2 * WIDTH, WIDTH):
        rows(width)
        with built(small(family), device) as (block, runner), torch.no_grad():
            loaded(block, runner)
            gated_tokens.clear()
            outputs.append(torch.cat([block(x.clone()) for x in batches]))
        assert gated_tokens == ([1, 3] if width == WIDTH else [])
    torch.testing.assert_close(outputs[1], outputs[0], atol=1e-3, rtol=0.02)
    assert "running the gate of 1 of 1 MoE layers; token counts 1,4; table" in logged[-1]
    assert not any("leaving" in line for line in logged)


def test_a_gate_in_compiled_code_leaves_the_graph_and_changes_its_key(device, gated_tokens, rows):
    from vllm.config import get_current_vllm_config

    rows(WIDTH, {1: "paired"})
    with built(small("gpt-oss"), device) as (block, runner), torch.no_grad():
        names = [name for name, _ in block.named_parameters()]
        loaded(block, runner)
        x = normal(device, 1, WIDTH).bfloat16()
        assert torch.compile(block.router, backend="eager", fullgraph=True)(x).equal(x)
        assert get_current_vllm_config().additional_config["moetune_gates"] == [runner.layer_name]
        assert [name for name, _ in block.named_parameters()] == names


def test_reloaded_gate_weights_are_the_ones_used(device, gated_tokens, rows):
    rows(WIDTH, {1: "paired"})
    with built(small("Qwen3"), device) as (block, runner), torch.no_grad():
        x = normal(device, 1, WIDTH).bfloat16()
        before = loaded(block, runner)(x.clone())
        block.gate.weight = torch.nn.Parameter(-block.gate.weight)
        runner.process_weights_after_loading()
        ours, runner.taken_gate = block(x.clone()), None
        assert ours.equal(block(x.clone()))
        assert not ours.equal(before)


def test_vllm_gets_true_logits_when_it_records_the_routes(device, gated_tokens, rows):
    rows(WIDTH, {1: "paired"})
    with built(small("gpt-oss"), device) as (block, runner), torch.no_grad():
        x, recorded = normal(device, 1, WIDTH).bfloat16(), []
        logits = block.router(x)
        loaded(block, runner)
        runner.router.set_capture_fn(recorded.append)
        block(x)
        assert recorded[0].tolist() == logits.topk(TOPK).indices.tolist()


@pytest.mark.parametrize("buckets", [(1, 16), (1, 16, 32)])
def test_vllms_low_latency_gemm_keeps_its_token_counts(device, logged, rows, monkeypatch, buckets):
    from vllm.model_executor.kernels.linear.cute_dsl import ll_bf16

    monkeypatch.setattr(ll_bf16, "ll_bf16_gemm", torch.nn.functional.linear)
    rows(WIDTH, dict.fromkeys(buckets, "paired"))
    with built(small("Qwen3"), device, 32) as (block, runner), torch.no_grad():
        block.gate.allow_ll_bf16_gemm = True
        loaded(block, runner)
    assert tuple(runner.taken_gate.plans if runner.taken_gate else ()) == buckets[2:]
    assert not any("leaving" in line for line in logged)


def scale_the_logits(block, monkeypatch):
    def forward(x):
        return block.experts(hidden_states=x, router_logits=2 * block.router(x))

    block.forward = forward


def widen_the_weights(block, monkeypatch):
    block.router.float()


def lose_the_bias(block, monkeypatch):
    from moetune.kernels.engines.common import gates

    gate = gates.Gate
    block.router.bias.data.fill_(0.25)
    monkeypatch.setattr(gates, "Gate", lambda weight, _, *rest: gate(weight, None, *rest))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (scale_the_logits, "the self-check found other logits"),
        (lose_the_bias, "the self-check found other logits"),
        (widen_the_weights, "its weights are not in the model's 16-bit type"),
    ],
)
def test_a_gate_that_we_would_get_wrong_stays_vllms(
    device, logged, rows, monkeypatch, change, said
):
    rows(WIDTH, {1: "paired"})
    with built(small("gpt-oss"), device) as (block, runner):
        change(block, monkeypatch)
        loaded(block, runner)
    assert (runner.taken_gate, type(block.router).__name__) == (None, "GateLinear")
    assert f"moetune: leaving the gate to vLLM: {said}" in "\n".join(logged)
    assert "serving 1 of 1" in logged[-1]
