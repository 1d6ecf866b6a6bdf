"""The torch twins of activations and routers, against vLLM's own torch and Triton code."""

from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace

import pytest
import torch

from moetune.kernels.reference import activate
from moetune.kernels.specs import ACTIVATIONS, Activation, Routing
from tests.support.routers import IMAGE_IDS, ROUTERS, Router

pytestmark = pytest.mark.usefixtures("stock_vllm")

ROUTER_PACKAGE = "vllm.model_executor.layers.fused_moe.router"
TOKENS = 24


@pytest.mark.parametrize(
    ("act", "name", "settings"),
    [
        (
            Activation("swiglu", 1.5, 6.0, 1.0),
            "SiluAndMulWithClamp",
            {"swiglu_limit": 6.0, "alpha": 1.5, "beta": 1.0},
        ),
        (
            Activation("silu", limit=10.0),
            "SiluAndMulWithClamp",
            {"swiglu_limit": 10.0, "alpha": 1.0, "beta": 0.0},
        ),
        (Activation("swiglustep", limit=2.0), "SwigluStepAndMul", {"limit": 2.0}),
        (ACTIVATIONS["gelu_tanh"], "GeluAndMul", {"approximate": "tanh"}),
        (ACTIVATIONS["situv2"], "SituAndMul", {"beta": 4.0, "linear_beta": 25.0}),
        (Activation("situv2", gate_cap=1.0), "SituAndMul", {"beta": 1.0, "linear_beta": None}),
    ],
    ids=lambda value: value.kind if isinstance(value, Activation) else "",
)
def test_an_activation(act, name, settings):
    stock = getattr(import_module("vllm.model_executor.layers.activation"), name)
    x = 12 * torch.randn(4, 256, generator=torch.Generator().manual_seed(0))
    expected = stock.forward_native(SimpleNamespace(**settings), x)
    torch.testing.assert_close(activate(x, act, gated=True), expected)


def assert_same(router, scores, weights, ids):
    def by_expert(weights, ids):
        return torch.zeros_like(scores.logits).scatter(1, ids.long(), weights.float())

    torch.testing.assert_close(by_expert(*router.expected(scores)), by_expert(weights, ids))


@pytest.mark.parametrize("name", ["groups", "six groups", "groups with no bias"])
def test_groups(device, name):
    router = ROUTERS[name]
    scores, routing = router.scores(TOKENS, device), router.routing
    with torch.compiler.set_stance("force_eager"):
        theirs = import_module(f"{ROUTER_PACKAGE}.grouped_topk_router").grouped_topk(
            hidden_states=scores.logits,
            gating_output=scores.logits,
            topk=router.topk,
            renormalize=routing.renormalise,
            num_expert_group=routing.groups,
            topk_group=routing.topk_groups,
            scoring_func=routing.scoring,
            routed_scaling_factor=routing.scale,
            e_score_correction_bias=scores.terms.bias if scores.terms else None,
        )
    assert_same(router, scores, *theirs)


@pytest.mark.parametrize(
    "routing",
    [
        Routing(biased=True),
        Routing(False, "sigmoid", biased=True, scale=2.0),
        Routing(scoring="sigmoid", hashed=True),
        Routing(scoring="sigmoid", hashed=True, image_ids=IMAGE_IDS),
    ],
    ids=["biased softmax", "biased sigmoid", "hash", "hash and images"],
)
def test_biases_and_tables(device, monkeypatch, routing):
    """vLLM has these in torch only for what AITER cannot route, and not with sqrtsoftplus."""
    stock = import_module(f"{ROUTER_PACKAGE}.fused_topk_bias_router")
    aiter = SimpleNamespace(is_fused_moe_enabled=lambda: True, is_topk_gating_enabled=bool)
    monkeypatch.setattr(stock, "rocm_aiter_ops", aiter)
    router = Router(33, 3, routing)
    scores = router.scores(TOKENS, device)
    theirs = stock.fused_topk_bias(
        hidden_states=scores.logits,
        gating_output=scores.logits,
        scoring_func=routing.scoring,
        e_score_correction_bias=scores.terms.bias,
        topk=router.topk,
        renormalize=routing.renormalise,
        input_tokens=scores.token_ids,
        hash_indices_table=scores.terms.expert_table,
        routed_scaling_factor=routing.scale,
        bias_vl=scores.terms.image_bias,
        image_sentinel_lo=IMAGE_IDS[0],
    )
    assert_same(router, scores, *theirs)


@pytest.mark.parametrize("name", ["sqrtsoftplus", "images"])
def test_deepseek_v4s_kernel(device, name):
    # The module defines its kernel only if it is imported on a GPU.
    spec = find_spec(f"{ROUTER_PACKAGE}.dsv4_topk")
    spec.loader.exec_module(stock := module_from_spec(spec))
    router = ROUTERS[name]
    scores = router.scores(8, device)
    theirs = stock.dsv4_topk(
        scores.logits,
        scores.terms.bias,
        torch.int32,
        router.routing.scale,
        input_ids=scores.token_ids,
        bias_vl=scores.terms.image_bias,
        image_sentinel_lo=IMAGE_IDS[0],
    )
    assert_same(router, scores, *theirs)


def test_llama_4(device):
    from vllm.model_executor.models.llama4 import Llama4MoE

    router = ROUTERS["sigmoid of the best"]
    scores = router.scores(TOKENS, device)
    assert_same(router, scores, *Llama4MoE.custom_routing_function(None, scores.logits, 1, False))


def test_gemma_4(device):
    from vllm.model_executor.models.gemma4 import gemma4_routing_function_torch as route

    router = ROUTERS["expert scales"]
    scores = router.scores(TOKENS, device)
    assert_same(router, scores, *route(scores.logits, router.topk, scores.terms.expert_scales))
