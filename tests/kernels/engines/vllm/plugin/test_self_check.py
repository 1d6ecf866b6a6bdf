"""The self-check passes sound layers, and keeps a layer with a planted fault on vLLM's kernels."""

import gc
import re
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch

from moetune.kernels.engines.common.plugin import Unsupported
from moetune.kernels.engines.vllm import plugin
from moetune.kernels.reference import moe_reference
from moetune.kernels.shapes import RELU2, SWIGLU, MoeShape
from moetune.kernels.specs import ACTIVATIONS, Activation
from tests.kernels.engines.vllm.layers import RoutedLayer, VllmLayer

SHAPE = MoeShape(3, 256, 128, 4, 2)
FP8, GPT_OSS = SHAPE.with_quant("fp8_block"), replace(SHAPE, act_type=SWIGLU)
# vLLM's own kernels for 4-bit weights do not run on a CPU.
FOUR_BITS = [
    pytest.param(shape, marks=pytest.mark.gpu)
    for shape in (GPT_OSS.with_quant("mxfp4_w"), SHAPE.with_quant("int4_w"))
]


def each(*shapes):
    return pytest.mark.parametrize("shape", shapes, ids=lambda s: f"{s.quant} {s.activation}")


def seeded(shape, device, gain=1.0):
    """`gain` scales both GEMMs' weights."""
    layer = RoutedLayer(shape, device, biased=shape.act_type == SWIGLU)
    if gain != 1:
        names = ("w1", "w2") if shape.quant == "bf16" else ("w1_scale", "w2_scale")
        scaled = {name: getattr(layer.weights, name) * gain for name in names}
        layer.weights = layer.weights._replace(**scaled)
    return layer


def loaded(layer, device, **options):
    return VllmLayer(layer.shape, device, **options).load(layer.weights)


def require_caught(built, lines):
    print(*lines, sep="\n")
    assert not built.is_served
    assert type(built.method).__module__.startswith("vllm.")
    assert "leaving MoE layers to vLLM's own kernels: the self-check disagrees" in lines[-2]


@pytest.fixture
def swapped_gate_and_up(checked, monkeypatch):
    from moetune.kernels.engines.vllm.plugin import self_check

    def swap_and_adopt(layer, served):
        for name, rows in layer.named_parameters():
            if name.startswith("w13") and not name.endswith("shape"):
                pairs = (-1, 2) if served.spec.act.kind == "swiglu" else (2, -1)
                halves = rows.data.view(*rows.shape[:2], -1).view(torch.uint8).unflatten(1, pairs)
                halves.copy_(halves.flip(1 + pairs.index(2)))
        adopt(layer, served)

    adopt = self_check.adopt
    monkeypatch.setattr(self_check, "adopt", swap_and_adopt)


@each(SHAPE, FP8, GPT_OSS, replace(SHAPE, act_type=RELU2, use_g1u1=0), *FOUR_BITS)
def test_a_sound_layer_passes_and_its_weights_are_unharmed(device, checked, shape):
    layer = seeded(shape, device)
    built = loaded(layer, device)
    print(*checked, sep="\n")
    assert built.is_served
    assert re.match(r"moetune: self-check of experts beside \w+ passed: mean error", checked[0])
    assert layer.error(built(layer.x, layer.logits)) < 0.02


@pytest.mark.parametrize(
    "act",
    [
        Activation("silu", limit=10.0),
        Activation("swiglu", 1.5, 6.0, 1.0),
        Activation("swiglustep", limit=4.0),
        ACTIVATIONS["gelu_tanh"],
        ACTIVATIONS["situv2"],
    ],
    ids=lambda act: act.kind,
)
def test_an_activation_reaches_both_sides_with_its_constants(device, checked, act):
    layer = RoutedLayer(MoeShape(2, 128, 64, 2, 1).with_act(act), device)
    built = loaded(layer, device)
    print(*checked, sep="\n")
    assert built.runner.routed_experts.moetune.spec.act == act
    layer.x.mul_(16)  # reaches the clamps
    assert layer.error(built(layer.x, layer.logits)) < 0.02


def test_a_layer_with_grouped_routing_and_a_shared_expert_passes(device, checked):
    bias = torch.nn.Parameter(torch.zeros(SHAPE.expert, device=device))
    built = loaded(
        seeded(FP8, device),
        device,
        use_grouped_topk=True,
        num_expert_group=2,
        topk_group=1,
        scoring_func="sigmoid",
        e_score_correction_bias=bias,
        shared_experts=torch.nn.Tanh(),
    )
    print(*checked, sep="\n")
    assert built.is_served
    assert "routed by moetune" in checked[-1]


def test_activation_scales_that_are_powers_of_two_pass(device, checked, monkeypatch):
    """vLLM rounds them so where DeepGEMM is installed."""

    def quantise(x, values, scales, group, *_):
        groups = x.float().unflatten(1, (-1, group))
        scales.copy_((groups.abs().amax(2).clamp(min=1e-10) / 448).log2().ceil().exp2())
        values.copy_((groups / scales[..., None]).flatten(1))

    if device != "cpu":
        pytest.skip("a GPU runs vLLM's real quantiser")
    monkeypatch.setattr(torch.ops._C, "per_token_group_fp8_quant", quantise)
    monkeypatch.setattr("tests.kernels.engines.vllm.fake_gpu._quantise_groups", quantise)
    assert loaded(seeded(FP8, device), device).is_served
    print(*checked, sep="\n")


@each(SHAPE, FP8, *FOUR_BITS)
def test_gate_and_up_swapped(device, checked, swapped_gate_and_up, shape):
    layer = seeded(shape, device)
    built = loaded(layer, device)
    require_caught(built, checked)
    expected = moe_reference(
        layer.weights, layer.inputs, activation=shape.act, block=shape.quant_block
    )
    assert (built(layer.x, layer.logits) - expected).norm() < 0.1 * expected.norm()


@each(SHAPE, FP8)
def test_gate_and_up_swapped_in_small_weights(device, checked, swapped_gate_and_up, shape):
    """On ordinary tokens their activation is all but linear, and then the swap changes nothing."""
    require_caught(loaded(seeded(shape, device, gain=2**-10), device), checked)


@each(SHAPE, FP8)
def test_a_clamp_dropped_in_small_weights(device, checked, monkeypatch, shape):
    monkeypatch.setattr(f"{plugin.__name__}.support._activation", lambda _: ACTIVATIONS["silu"])
    require_caught(loaded(seeded(shape, device, gain=2**-10), device, swiglu_limit=10.0), checked)


@pytest.mark.gpu
def test_gpt_oss_loses_its_clamp_in_vllm(device, checked, monkeypatch):
    from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as stock

    # This backend takes its limit from the function's default, whatever the layer's config says.
    unclamped = partial(stock.triton_kernel_fused_experts, swiglu_limit=1e9)
    monkeypatch.setattr(stock, "triton_kernel_fused_experts", unclamped)
    require_caught(loaded(seeded(GPT_OSS.with_quant("mxfp4_w"), device), device), checked)


@pytest.mark.parametrize(
    "change",
    [lambda weights, ids: (weights * 1.02, ids), lambda weights, ids: (weights, (ids + 1) % 4)],
    ids=["weights that FP8's rounding would hide", "other experts"],
)
def test_routing_changed(device, checked, monkeypatch, change):
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter

    route = FusedTopKRouter._compute_routing
    monkeypatch.setattr(
        FusedTopKRouter, "_compute_routing", lambda *args, **named: change(*route(*args, **named))
    )
    require_caught(loaded(seeded(FP8, device), device), checked)


def test_a_fault_stops_a_strict_start(device, swapped_gate_and_up, monkeypatch):
    monkeypatch.setenv("MOETUNE_VLLM", "strict")
    with pytest.raises(Unsupported, match=r"is strict.* the self-check disagrees"):
        loaded(seeded(SHAPE, device), device)


def test_weights_that_show_nothing_stay_stock(device, checked):
    assert not loaded(seeded(SHAPE, device, gain=0), device).is_served
    assert "the self-check cannot tell" in checked[0]


def test_one_check_speaks_for_equal_layers_and_keeps_no_memory(device, checked, monkeypatch):
    from vllm.v1.worker.workspace import current_workspace_manager

    from moetune.kernels.engines.vllm.plugin import twins

    def clone(parameter):
        # The first twin has gone by the time that the second is made.
        assert sum(each() is not None for each in clones) < 2
        clones.append(weakref.ref(made := cloned(parameter)))
        return made

    layer, clones, cloned = seeded(SHAPE, device), [], twins._cloned
    monkeypatch.setattr(twins, "_cloned", clone)
    model = [VllmLayer(SHAPE, device) for _ in range(2)]
    gc.disable()
    try:
        assert all(built.load(layer.weights, finish=False).is_served for built in model)
        assert [each() for each in clones] == [None] * 4
    finally:
        gc.enable()
    assert current_workspace_manager()._current_workspaces == [None]
