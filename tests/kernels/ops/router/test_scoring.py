import pytest
import torch

from moetune.kernels.ops.router.launch import new_choices, select
from moetune.kernels.runtime.tensors import chip_of
from moetune.kernels.shapes import MoeShape
from moetune.kernels.specs import Routing
from tests.support.layers import Layer, plan
from tests.support.routers import ROUTERS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def selected(router, scores):
    choices = new_choices(scores.logits, router.topk)
    select(chip_of(scores.logits.device), scores, choices)
    return choices.weights, choices.ids


def assert_routed(router, scores, weights, ids):
    wanted_weights, wanted_ids = router.expected(scores)
    assert ids.equal(wanted_ids)
    torch.testing.assert_close(weights.double(), wanted_weights, rtol=5e-4, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ROUTERS)
def test_each_router_matches_its_torch_twin(device, name, dtype):
    router = ROUTERS[name]
    scores = router.scores(3 if device == "cpu" else 40, device, dtype)
    assert_routed(router, scores, *selected(router, scores))


@pytest.mark.parametrize("name", ["six groups", "biased softmax", "sigmoid of the best"])
def test_the_sort_routes_a_few_experts_in_its_own_launch(device, name):
    router = ROUTERS[name]
    layer = Layer(MoeShape(3, 32, 32, 4, router.topk, ep=router.experts // 4), device)
    scores = router.scores(3, device)
    out = layer.launch(plan("tile_t16x32x32_w4_s2", "tile_t16x32x32_w4_s2_reduce"), scores=scores)
    assert_routed(router, scores, layer.inputs.topk_weights, layer.inputs.topk_ids)
    assert layer.error(out) < 0.006


def test_a_group_whose_two_best_are_equal_counts_both(device):
    router = ROUTERS["six groups"]
    scores = router.scores(1, device)
    scores.terms.bias.zero_()
    scores.logits.fill_(-9)
    scores.logits[0, [0, 4, 20, 21]] = torch.tensor([9.0, 9.0, 1.0, 1.0], device=device)
    assert selected(router, scores)[1].tolist() == [[0, 20, 21]]


@pytest.mark.parametrize("shift", [-30, 100])
def test_softplus_neither_overflows_nor_rounds_to_zero(device, shift):
    router = ROUTERS["hash"]
    scores = router.scores(1, device)
    scores.logits.add_(shift)
    assert_routed(router, scores, *selected(router, scores))


@pytest.mark.parametrize("name", ["groups", "biased softmax", "sqrtsoftplus", "expert scales"])
def test_a_token_of_nans_gets_real_experts_and_passes_nan_on(device, name):
    router = ROUTERS[name]
    scores = router.scores(1, device)
    scores.logits.fill_(torch.nan)
    weights, ids = selected(router, scores)
    assert len({*ids[0].tolist()} & {*range(router.experts)}) == router.topk
    assert weights.isnan().all()


@pytest.mark.parametrize(
    ("routing", "experts", "reason"),
    [
        (Routing(groups=8, topk_groups=3), 160, "power of two"),
        (Routing(scoring="tanh"), 8, "tanh"),
        (Routing(), 2048, "at most 1024"),
    ],
)
def test_what_the_kernels_cannot_route_is_refused(routing, experts, reason):
    assert reason in routing.refusal(experts)
