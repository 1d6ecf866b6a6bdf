"""SGLang's real layers, served by the plug-in, against the fp32 reference."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from moetune.kernels.shapes import GELU, GELU_TANH, RELU2, SITUV2, SWIGLU, SWIGLUSTEP, MoeShape
from tests.kernels.engines.sglang.layers import CHECKPOINTS, SglangLayer, serve
from tests.support.layers import in_quant

SHAPE = MoeShape(3, 128, 128, 4, 2)


@pytest.mark.parametrize("quant", ["bf16", "fp16", "fp8_block", "fp8_token", "fp8_tensor"])
def test_each_format_is_served(log, device, quant):
    layer = SglangLayer(in_quant(SHAPE, quant), device)
    serve(layer)
    assert layer.is_served, log()
    layer.error(layer())
    assert "serving 1 of 1 MoE layers (model_dim=128 inter_dim=128 expert=4 topk=2 ep=1" in log()
    assert f" quant={quant} " in log()
    assert torch.equal(layer(), layer())


def test_per_tensor_fp8_may_scale_its_tokens_as_they_come(log, device):
    dynamic = {**CHECKPOINTS["fp8_tensor"], "activation_scheme": "dynamic"}
    layer = SglangLayer(in_quant(SHAPE, "fp8_tensor"), device, checkpoint=dynamic)
    stock = layer().float()
    serve(layer)
    assert layer.is_served, log()
    assert (layer() - stock).norm() < 0.1 * stock.norm()


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"swiglu_limit": 10.0}, {"swiglu_limit": 10}),
        ({"act_type": SWIGLUSTEP, "swiglu_limit": 3.0}, {"gemm1_clamp_limit": 3.0}),
        (
            {"act_type": SWIGLU},
            {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0, "gate_up_interleaved": False},
        ),
        ({"act_type": SITUV2}, {"activation": "situ", "gemm1_clamp_limit": 25.0}),
        ({"act_type": GELU}, {"activation": "gelu"}),
        ({"act_type": GELU_TANH}, {"activation": "gelu_tanh"}),
        ({"act_type": RELU2, "use_g1u1": 0}, {"activation": "relu2"}),
        ({"doweight_stage1": 1, "topk": 1}, {}),
    ],
    ids=lambda value: "-".join(map(str, value.values())),
)
def test_each_activation_is_served_with_its_constants(log, device, columns, options):
    layer = SglangLayer(replace(SHAPE, model_dim=32, inter_dim=32, **columns), device, **options)
    serve(layer)
    assert layer.is_served, log()
    assert layer.experts.runner.fused_func.plugin_layer.shape(3) == layer.shape
    layer.error(layer())


def test_a_fused_shared_expert_and_routed_scaling_are_served(log, device):
    shape = replace(SHAPE, expert=5, topk=3, shared_experts=1)
    layer = SglangLayer(shape, device, biased=True, routed_scaling_factor=2.5)
    serve(layer)
    assert "expert=5 topk=3 ep=1" in log()
    assert "shared_experts=1" in log()
    layer.error(layer() / 2.5)


def on_each_rank(shape, device, **sizes):
    """The sum of two ranks' outputs, and the last rank's layer."""
    from sglang.srt.runtime_context import get_parallel

    total = 0
    for rank in range(2):
        place = {f"moe_{kind}_rank": rank * (size > 1) for kind, size in sizes.items()}
        place |= {f"moe_{kind}_size": size for kind, size in sizes.items()}
        group = SimpleNamespace(world_size=2)
        with get_parallel().override(tp_size=2, attn_tp_size=2, tp_group=group, **place):
            layer = SglangLayer(shape, device)
            serve(layer)
            assert layer.is_served
            total += layer().float()
    return total, layer


def test_expert_parallel_ranks_add_up_to_the_layer(log, device):
    total, layer = on_each_rank(SHAPE, device, ep=2, tp=1)
    layer.error(total)
    assert "expert=2 topk=2 ep=2" in log()


def test_ranks_that_split_an_fp8_block_add_up_to_the_layer(log, device):
    from sglang.srt.layers.moe.moe_runner.triton import TritonMoeQuantInfo

    if not hasattr(TritonMoeQuantInfo, "w2_block_shape"):
        pytest.skip("this SGLang refuses such a split")
    total, layer = on_each_rank(in_quant(SHAPE, "fp8_block"), device, ep=1, tp=2)
    exact = layer.run().float()
    assert (total - exact).norm() < 0.08 * exact.norm()
    assert "inter_dim=64 " in log()
    assert "block=64" in log()


@pytest.mark.parametrize("quant", ["bf16", "fp8_block"])
def test_weights_that_are_updated_in_place_are_the_ones_used(log, device, quant):
    layer = SglangLayer(in_quant(SHAPE, quant), device)
    serve(layer)
    tensors = {
        name: each for name, each in layer.weights._asdict().items() if torch.is_tensor(each)
    }
    layer.weights = layer.weights._replace(**{n: t[[1, 2, 3, 0]] for n, t in tensors.items()})
    layer.load(layer.weights)
    layer.error(layer())


def test_empty_batches_and_rows_that_pad_a_graph(log, device):
    layer = SglangLayer(SHAPE, device)
    serve(layer)
    x, weights, ids, _ = layer.inputs
    assert layer((x[:0], weights[:0], ids[:0], None)).shape == (0, SHAPE.model_dim)
    padded = ids.clone()
    padded[-1] = -1
    out = layer((x, weights, padded, None))
    assert torch.equal(out[:-1], layer()[:-1])
    assert not out[-1].any()


def test_a_call_that_is_not_as_checked_runs_on_sglang(log, device):
    layer = SglangLayer(SHAPE, device)
    x, weights, ids, _ = layer.inputs
    narrow = x, weights[:, :1].contiguous(), ids[:, :1].contiguous(), None
    stock = layer(narrow)
    serve(layer)
    assert torch.equal(layer(narrow), stock)
