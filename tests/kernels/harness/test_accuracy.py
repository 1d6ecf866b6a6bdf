import pytest
import torch

from moetune.kernels.errors import WrongResult
from moetune.kernels.harness.accuracy import check_routes, poisoned_allocations
from moetune.kernels.harness.problems import RouterProblem, Routes
from moetune.kernels.reference import route_reference, router_scores
from moetune.kernels.shapes import MoeShape, RouterShape
from tests.support.layers import Layer


@pytest.fixture(params=["bf16", "mxfp4"])
def shape(request):
    return MoeShape(512, 64, 32, 33, 9, shared_experts=1).with_quant(request.param)


def test_a_dropped_token_is_wrong(shape):
    layer = Layer(shape, "cpu", Routes.EQUAL)
    out = layer.run()
    layer.error(out)
    out[77] = 0
    with pytest.raises(WrongResult):
        layer.error(out)


def test_one_expert_dropped_from_one_token_is_wrong(shape):
    layer = Layer(shape, "cpu", Routes.EQUAL)
    weights = layer.inputs.topk_weights.clone()
    weights[77, 3] = 0
    with pytest.raises(WrongResult):
        layer.error(layer.run(topk_weights=weights))


@pytest.mark.parametrize("routing", [Routes.EQUAL, Routes.UNEQUAL])
def test_an_ignored_routing_weight_is_wrong(shape, routing):
    layer = Layer(shape, "cpu", routing)
    with pytest.raises(WrongResult):
        layer.error(layer.run(topk_weights=torch.ones_like(layer.inputs.topk_weights)))


def test_an_unwritten_buffer_is_wrong(shape):
    layer = Layer(shape, "cpu")
    with poisoned_allocations():
        out = torch.empty_like(layer.inputs.x)
    with pytest.raises(WrongResult, match="NaN"):
        layer.error(out)


def test_a_router_passes_in_fp32_and_fails_in_tf32():
    problem = RouterProblem(RouterShape(64, 512, 32), "cpu")
    logits, hidden, ground, alpha = inputs = *problem.inputs(64, Routes.EQUAL), *problem.weights()
    assert check_routes(*route_reference(logits + alpha * hidden @ ground.T, 2), *inputs) < 1e-5
    rounded = router_scores(
        logits, hidden.half(), ground.half(), alpha
    )  # fp16 has as many bits as TF32.
    with pytest.raises(WrongResult):
        check_routes(*route_reference(rounded, 2), *inputs)
