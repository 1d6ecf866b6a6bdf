"""The subclass of vLLM's MoERunner that takes its place, and the summary logged at start-up."""

from inspect import signature
from operator import attrgetter
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.runner import shared_experts
from vllm.model_executor.utils import is_weights_pre_processed

from moetune.kernels.engines.common.layer import summary_lines
from moetune.kernels.engines.common.plugin import Unsupported
from moetune.kernels.engines.vllm.plugin import PLUGIN, verdicts
from moetune.kernels.engines.vllm.plugin.experts import our_experts
from moetune.kernels.ops.router.selection import Scores

# The attributes of vLLM that MoetuneRunner uses on paths that the self-check does not run.
RUNNER_NEEDS = ("process_weights_after_loading", "shared_experts")
SHARED_EXPERTS_NEEDS = ("SharedExperts.wait", "SharedExperts.output")
ARGUMENTS = ["self", "hidden_states", "router_logits", "shared_experts_input"]

# The layers that vLLM has built since the last summary.
_unreported: WeakSet[MoERunner] = WeakSet()


def install() -> None:
    """Has vLLM build a MoetuneRunner wherever a model asks for a plain MoERunner."""
    attrgetter(*RUNNER_NEEDS)(MoERunner)
    attrgetter(*SHARED_EXPERTS_NEEDS)(shared_experts)
    arguments = list(signature(MoERunner._apply_quant_method).parameters)
    if arguments[: len(ARGUMENTS)] != ARGUMENTS:
        raise Unsupported(f"this vLLM's MoERunner._apply_quant_method takes {arguments[1:]}")
    holder = op_registry_oot.get(MoERunner.__name__)
    if holder is None:
        PluggableLayer.register_oot(MoetuneRunner, name=MoERunner.__name__)
        nn.modules.module.register_module_module_registration_hook(_notice_runner)
    elif holder is not MoetuneRunner:
        raise Unsupported(f"another plug-in has replaced vLLM's MoERunner with {holder.__name__}")


class MoetuneRunner(MoERunner):
    """Runs a layer on moetune's kernels if it can, and else exactly as its parent does."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        verdicts.consider(self)

    def process_weights_after_loading(self) -> None:
        """Logs the summary. vLLM calls this once all layers have built their kernels."""
        super().process_weights_after_loading()
        layer = self.routed_experts
        # A reload in kernel format copies into the parameters, and runs no quantisation method.
        if is_weights_pre_processed() and (experts := our_experts(layer)):
            if not layer.moetune_has_stock_layout:
                raise Unsupported(
                    "these weights are laid out for vLLM's own kernels, and the layer runs "
                    f"moetune's: reload them in checkpoint format, or unset {PLUGIN.variable}"
                )
            experts.process_weights_after_loading(layer)
        try:
            _log_summary()
        except Exception:
            PLUGIN.log.warning("moetune: cannot say which layers it serves", exc_info=True)

    def _apply_quant_method(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        shared_experts_input: Tensor | None,
        *more: Any,
        **named: Any,
    ) -> tuple[Tensor | None, Tensor]:
        """Does as the parent does, except that our experts route the tokens where they can."""
        experts = our_experts(self.routed_experts)
        if (
            experts is None
            or experts.plugin_layer.routing is None
            or router_logits.shape != (len(hidden_states), experts.plugin_layer.global_experts)
            # Either of these records the choices as vLLM's router makes them.
            or self.router.capture_fn is not None
            or self.router._routing_replay_out is not None
            or more
            or _has_unknown_argument(**named)
        ):
            return super()._apply_quant_method(
                hidden_states, router_logits, shared_experts_input, *more, **named
            )

        order = shared_experts.SharedExpertsOrder.NO_OVERLAP
        self._maybe_apply_shared_experts(shared_experts_input, order)
        padding = get_moe_padding_mask(len(hidden_states))
        scores = Scores(router_logits.contiguous(), padding, experts.plugin_layer.routing)
        out, shared = experts.route_and_apply(hidden_states, scores), self.shared_experts
        if named.get("shared_experts_overlapping"):
            shared.wait()
        return None if shared is None else shared.output, out


def _has_unknown_argument(
    input_ids: Tensor | None = None, shared_experts_overlapping: bool = False, **others: Any
) -> bool:
    return any(value is not None for value in others.values())


def _notice_runner(module: nn.Module, name: str, child: nn.Module | None) -> None:
    """Notes every MoE layer as it is built, even one whose runner vLLM will not swap."""
    # The self-check's twins have their experts already, and replace them.
    if name == "routed_experts" and isinstance(module, MoERunner) and name not in module._modules:
        _unreported.add(module)
        if not isinstance(module, MoetuneRunner):
            own = type(module).__name__
            PLUGIN.decline(Unsupported(f"the model has a MoE runner of its own, {own}"))


def _log_summary() -> None:
    runners = list(_unreported)
    _unreported.clear()
    verdicts.kinds.clear()
    if runners:
        ours = (our_experts(runner.routed_experts) for runner in runners)
        layers = [experts.plugin_layer if experts else None for experts in ours]
        device = torch.device(runners[0].moe_config.device)
        for line in summary_lines(PLUGIN.title, layers, device):
            PLUGIN.log.info("%s", line)
