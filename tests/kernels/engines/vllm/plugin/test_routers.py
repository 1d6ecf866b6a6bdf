"""Each of vLLM's routers, as the plug-in reads, checks and replaces it."""

from dataclasses import replace

import pytest
import torch

from moetune.kernels.engines.common.agreement import ROUTING_LIMIT
from moetune.kernels.ops.moe.layer import MoeLaunch
from moetune.kernels.shapes import MoeShape
from moetune.kernels.specs import Routing, routing
from tests.kernels.engines.vllm.layers import RoutedLayer, VllmLayer
from tests.support.routers import IMAGE_IDS, Router

SHAPE = MoeShape(4, 64, 32, 8, 2)
ROUTINGS = {
    "groups": Routing(True, "sigmoid", 4, 2, biased=True, scale=2.5),
    "biased softmax": Routing(biased=True),
    "sigmoid": Routing(False, "sigmoid"),
    "sqrtsoftplus": Routing(scoring="sqrtsoftplus", biased=True, scale=1.5),
    "hash and images": Routing(scoring="sqrtsoftplus", hashed=True, image_ids=IMAGE_IDS),
    "gemma 4": Routing(expert_scales=True),
    "llama 4": Routing(False, "sigmoid", weighs_input=True),
}


def options_for(scores):
    """The arguments with which a model asks vLLM for this routing."""
    wanted, (bias, expert_scales, table, image_bias) = scores.routing, scores.terms or [None] * 4
    if wanted.weighs_input:
        from vllm.model_executor.models.llama4 import Llama4MoE

        function = Llama4MoE.custom_routing_function
        return {"custom_routing_function": function, "apply_router_weight_on_input": True}
    if wanted.expert_scales:
        from vllm.model_executor.models.gemma4 import Gemma4Router

        torch.nn.Module.__init__(gate := object.__new__(Gemma4Router))
        gate.per_expert_scale = torch.nn.Parameter(expert_scales)
        return {"custom_routing_function": gate.routing_function}
    return {
        "renormalize": wanted.renormalise,
        "scoring_func": wanted.scoring,
        "use_grouped_topk": wanted.is_grouped,
        "num_expert_group": wanted.groups,
        "topk_group": wanted.topk_groups,
        "routed_scaling_factor": wanted.scale,
        "e_score_correction_bias": None if bias is None else torch.nn.Parameter(bias),
        "hash_indices_table": table,
        "bias_vl": image_bias,
        "image_sentinel_lo": IMAGE_IDS[0] if wanted.has_images else 0,
    }


class Model:
    """A loaded layer with one of ROUTINGS, and a call whose right routes the layer holds."""

    def __init__(self, name, device):
        early = ROUTINGS[name].weighs_input
        shape = replace(SHAPE, topk=1, doweight_stage1=1) if early else SHAPE
        router, self.layer = (
            Router(shape.expert, shape.topk, ROUTINGS[name]),
            RoutedLayer(shape, device),
        )
        self.scores = router.scores(shape.token, device)
        self.layer.route(*router.expected(self.scores))
        self.built = VllmLayer(shape, device, **options_for(self.scores)).load(self.layer.weights)

    def gap(self, routing):
        """What the self-check finds, if it takes vLLM's router for `routing`."""
        from moetune.kernels.engines.vllm.plugin.routers import routing_gap

        return routing_gap(self.built.runner, routing, self.layer.x)

    def error(self):
        out = self.built(self.layer.x, self.scores.logits, input_ids=self.scores.token_ids)
        return self.layer.error(out)


@pytest.fixture
def routed_by_us(monkeypatch):
    seen, run = [], MoeLaunch.run
    monkeypatch.setattr(MoeLaunch, "run", lambda call: seen.append(bool(call.scores)) or run(call))
    return seen


@pytest.mark.parametrize("name", ROUTINGS)
def test_a_router_agrees_with_vllms_and_is_replaced(device, strict, routed_by_us, name):
    model = Model(name, device)
    assert model.built.runner.routed_experts.moetune.routing == ROUTINGS[name]
    assert model.gap(ROUTINGS[name]) < ROUTING_LIMIT
    assert model.error() < 0.01
    assert routed_by_us[-1]


@pytest.mark.parametrize("name", ["groups", "llama 4"])
def test_vllm_routes_a_long_batch(device, strict, routed_by_us, monkeypatch, name):
    model = Model(name, device)
    monkeypatch.setattr(routing, "MOST_SCORED_TOKENS", SHAPE.token - 1)
    # vLLM compiles its grouped router, and the compiler cannot trace poisoned allocations.
    with torch.compiler.set_stance("force_eager"):
        assert model.error() < 0.01
    assert not routed_by_us[-1]


@pytest.mark.parametrize(
    ("name", "fault"),
    [("groups", {"topk_groups": 4}), ("sqrtsoftplus", {"scale": 1.4})],
    ids=["no groups", "another scale"],
)
def test_a_router_that_is_read_wrongly_is_caught(device, strict, name, fault):
    assert Model(name, device).gap(replace(ROUTINGS[name], **fault)) > ROUTING_LIMIT


def test_groups_that_our_kernels_lack_are_left_to_vllm(device, strict):
    shape = replace(SHAPE, expert=6)
    built = VllmLayer(shape, device, use_grouped_topk=True, num_expert_group=2, topk_group=1)
    built.load(RoutedLayer(shape, device).weights)
    assert built.runner.routed_experts.moetune.routing is None
