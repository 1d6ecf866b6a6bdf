"""Decides whether moetune serves a layer: first as vLLM builds it, then as its weights arrive.

Until the second verdict, the layer is vLLM's own. So falling back is to do nothing.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.distributed import get_ep_group, get_tp_group
from vllm.model_executor.layers.fused_moe import MoERunner, RoutedExperts
from vllm.model_executor.utils import is_weights_pre_processed

from moetune.kernels.engines.common import ranks
from moetune.kernels.engines.common.layer import PluginLayer
from moetune.kernels.engines.common.plugin import Unsupported, error_of
from moetune.kernels.engines.vllm.plugin import PLUGIN, self_check
from moetune.kernels.engines.vllm.plugin.experts import our_experts
from moetune.kernels.engines.vllm.plugin.methods import adopt
from moetune.kernels.engines.vllm.plugin.support import describe_layer
from moetune.kernels.specs import FORMATS


@dataclass
class Kind:
    """Layers that run the same code on both sides, so that one self-check speaks for them all.

    `name` is that of the first one built, which is the same on every rank.
    """

    name: str
    plugin_layer: PluginLayer
    has_stock_layout: bool
    is_checked: bool = False
    objection: Exception | None = None


# The kinds of the model that is being loaded.
kinds: dict[tuple[object, ...], Kind] = {}


def consider(runner: MoERunner) -> None:
    """Arranges for a new layer to be checked once it is loaded, unless a rank objects now."""
    objection = error_of(partial(_await_weights, runner))
    objection = agreed(runner, "built", objection, ranks.BUILD_PATIENCE_S)
    if objection is not None:
        with suppress(Exception):  # Stop awaiting the weights, if this rank had begun to.
            vars(runner.routed_experts.quant_method).pop("process_weights_after_loading", None)
        PLUGIN.decline(objection)


def _await_weights(runner: MoERunner) -> None:
    server, layer = get_current_vllm_config(), runner.routed_experts
    plugin_layer, method = describe_layer(runner, server), layer.quant_method
    key = (
        plugin_layer,
        type(method),
        method.experts_cls,
        type(runner.router),
        layer.activation,
        layer.apply_router_weight_on_input,
        tuple((name, each.shape, each.dtype) for name, each in layer.named_parameters()),
    )
    has_stock_layout = (
        method.experts_cls.__name__ == "TritonExperts"
        and not FORMATS[plugin_layer.spec.quant].four_bit
    )
    kind = kinds.setdefault(key, Kind(runner.layer_name, plugin_layer, has_stock_layout))
    # vLLM then refuses to hand the layer's weights to a process that may run other kernels.
    if method.supports_pre_processed_weights:
        method.supports_pre_processed_weights = False
    method.process_weights_after_loading = partial(_decide, runner, method, kind, server)


def _decide(
    runner: MoERunner, method: Any, kind: Kind, server: VllmConfig, layer: RoutedExperts
) -> None:
    """Gives the second verdict, in place of the method's first layout of the loaded weights."""
    del vars(method)["process_weights_after_loading"]
    objection = error_of(partial(_require_unchanged, runner, method, kind, server))
    if objection is None and not kind.is_checked:
        found = error_of(partial(self_check.require_agreement, runner, kind.plugin_layer, server))
        kind.objection = agreed(runner, "checked", found, ranks.LOAD_PATIENCE_S, kind.name)
        kind.is_checked = True
    if objection := objection or kind.objection:
        PLUGIN.decline(objection)
        method.process_weights_after_loading(layer)
        return
    adopt(layer, kind.plugin_layer)
    layer.moetune_has_stock_layout = kind.has_stock_layout
    if experts := our_experts(layer):
        experts.warm_up(runner.router)
    # vLLM keys its compiled graphs and its plan of memory by this, and knows nothing else of us.
    marks = server.additional_config
    marks["moetune_layers"] = marks.get("moetune_layers", 0) + 1


def _require_unchanged(runner: MoERunner, method: Any, kind: Kind, server: VllmConfig) -> None:
    """Refuses a layer that the model altered after building it. All ranks see the same."""
    if is_weights_pre_processed():
        raise Unsupported("the weights came in another kernel's layout")
    if runner.routed_experts.quant_method is not method:
        raise Unsupported("the model replaced the layer's quantisation method")
    if describe_layer(runner, server) != kind.plugin_layer:
        raise Unsupported("the model changed the layer after building it")


def agreed(
    runner: MoERunner,
    step: str,
    objection: Exception | None,
    patience_s: float,
    name: str = "",
    terms: str = "",
) -> Exception | None:
    """The objection of any rank that shares the layer, or None if all can serve it."""
    try:
        config, subject = runner.moe_config, f"{name or runner.layer_name}/{step}"
        if config.tp_size * config.ep_size == 1 or not torch.distributed.is_initialized():
            return objection
        group = get_ep_group() if config.dp_size * config.pcp_size > 1 else get_tp_group()
        voters = ranks.Voters(group.cpu_group.get_group_store(), group.rank, group.world_size)
        return ranks.agree(PLUGIN, voters, subject, objection, patience_s, terms)
    except Exception as error:  # The other ranks then time out, and so decline too.
        return objection or error
