"""vLLM's routers in moetune's terms, and the check that ours choose as they do."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import MoERunner

from moetune.kernels.engines.common import router_check
from moetune.kernels.engines.vllm.plugin.twins import copied
from moetune.kernels.reference import RouterTerms
from moetune.kernels.shapes import MAX_ROUTER_TOPK
from moetune.kernels.specs import Routing

# The settings of the routing functions that models bring, by their qualified names.
OWN_FUNCTIONS: dict[str, dict[str, Any]] = {
    "Llama4MoE.custom_routing_function": {"scoring": "sigmoid", "renormalise": False},
    "Gemma4Router.routing_function": {"expert_scales": True},
}
# How many token ids, from `image_sentinel_lo` on, stand for parts of an image.
IMAGE_IDS = 5
# The attribute of a router that holds each of its terms. Gemma keeps its scales elsewhere.
ATTRIBUTES = {
    "bias": "e_score_correction_bias",
    "expert_table": "_hash_indices_table",
    "image_bias": "bias_vl",
}


def routing_of(runner: MoERunner, quant: str) -> Routing | None:
    """How the layer routes, if our kernels can, and only this rank's experts read the result."""
    router, config = runner.router, runner.moe_config
    weighs_input = runner.routed_experts.apply_router_weight_on_input
    settings = _settings(router, config.num_experts)
    if (
        settings is None
        or router.eplb_state is not None
        or not router.top_k == config.experts_per_token <= MAX_ROUTER_TOPK
        or config.dp_size != 1
        or config.moe_parallel_config.use_all2all_kernels
        # A static scale was calibrated on the weighted tokens, and we quantise them unweighted.
        or (weighs_input and quant == "fp8_tensor")
    ):
        return None
    routing = Routing(**settings, weighs_input=weighs_input)
    return None if routing.refusal(config.num_experts) else routing


def _settings(router: Any, experts: int) -> dict[str, Any] | None:
    """The fields of a known router's `Routing`. A subclass may compute anything."""
    name = type(router).__name__
    if name == "CustomRoutingRouter":
        return OWN_FUNCTIONS.get(getattr(router.custom_routing_function, "__qualname__", ""))
    if name not in ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter"):
        return None
    settings = {"scoring": router.scoring_func, "renormalise": bool(router.renormalize)}
    if name == "FusedTopKRouter":
        return settings
    if router.num_fused_shared_experts:
        return None
    settings["biased"] = router.e_score_correction_bias is not None
    settings["scale"] = float(router.routed_scaling_factor)
    if name == "GroupedTopKRouter":
        groups = router.num_expert_group
        # With groups of one or of unequal sizes, vLLM drops the groups and some other settings.
        is_valid = experts > groups and experts % groups == 0
        return (
            {**settings, "groups": groups, "topk_groups": router.topk_group} if is_valid else None
        )
    if router._hash_indices_table is not None:
        settings.update(hashed=True, biased=False)
    if router.bias_vl is not None and (first := router.image_sentinel_lo) > 0:
        settings["image_ids"] = first, first + IMAGE_IDS - 1
    return settings


def terms_of(router: Any, routing: Routing) -> RouterTerms | None:
    """The tensors that `routing` reads, anew on each call, since a reload may replace them."""
    if routing.expert_scales:
        return RouterTerms(expert_scales=router.custom_routing_function.__self__.per_expert_scale)
    if not (routing.biased or routing.reads_token_ids):
        return None
    return RouterTerms(
        bias=router.e_score_correction_bias if routing.biased else None,
        expert_table=router._hash_indices_table if routing.hashed else None,
        image_bias=router.bias_vl if routing.has_images else None,
    )


def routing_gap(runner: MoERunner, routing: Routing, x: Tensor) -> float:
    """How far our routing weights are from vLLM's, for as many tokens as `x` has."""
    config = runner.moe_config
    topk = config.experts_per_token
    scores = router_check.seeded_scores(routing, len(x), config.num_experts, topk, x.device)
    # One of vLLM's routers would be compiled, for logits of a dtype that it may never meet again.
    with torch.compiler.set_stance("force_eager"):
        weights, ids = _with_terms(runner.router, scores.terms).select_experts(
            hidden_states=x,
            router_logits=scores.logits,
            topk_indices_dtype=torch.int32,
            input_ids=scores.token_ids,
        )
    return router_check.gap_from(scores, weights, ids)


def _with_terms(router: Any, terms: RouterTerms | None) -> Any:
    """A copy of a router that reads other tensors, which shadow its parameters."""
    if terms is None:
        return router
    router = copied(router)
    for term, attribute in ATTRIBUTES.items():
        if (tensor := getattr(terms, term)) is not None:
            vars(router)[attribute] = tensor
    if terms.expert_scales is not None:
        function = router.custom_routing_function
        owner = copied(function.__self__)
        vars(owner)["per_expert_scale"] = terms.expert_scales
        router.custom_routing_function = MethodType(function.__func__, owner)
    return router
