"""The subclass of vLLM's MoERunner that takes its place, and the summary logged at start-up."""

from collections import Counter
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder

from moetune.kernels.backends.triton.logs import summary_line
from moetune.kernels.engines.vllm import Unsupported, leave_to_vllm, log
from moetune.kernels.engines.vllm.experts import MoetuneExperts
from moetune.kernels.engines.vllm.methods import adopt
from moetune.kernels.engines.vllm.support import served_layer
from moetune.kernels.router.launch import new_choices
from moetune.kernels.router.selection import Scores

# The layers that vLLM has built since the last summary.
_unreported: WeakSet[MoERunner] = WeakSet()


def install() -> None:
    """Has vLLM build a MoetuneRunner wherever a model asks for a plain MoERunner."""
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
        try:
            served = served_layer(self)
        except Unsupported as reason:
            leave_to_vllm(str(reason))
        else:
            adopt(self.routed_experts, served)

    def process_weights_after_loading(self) -> None:
        """vLLM calls this once all the model's layers have built their kernels."""
        super().process_weights_after_loading()
        _log_summary()

    def _apply_quant_method(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        shared_experts_input: Tensor | None,
        shared_experts_overlapping: bool = False,
        **rest: Any,
    ) -> tuple[Tensor | None, Tensor]:
        """The parent's steps, but that the experts route the tokens where they can."""
        experts, router = _our_experts(self), self.router
        if (
            experts is None
            or experts.served.renormalise is None
            or router_logits.shape != (len(hidden_states), experts.served.global_experts)
            # Either of these records the choices as vLLM's router makes them.
            or router.capture_fn is not None
            or router._routing_replay_out is not None
        ):
            return super()._apply_quant_method(
                *(hidden_states, router_logits, shared_experts_input),
                shared_experts_overlapping=shared_experts_overlapping,
                **rest,
            )

        self._maybe_apply_shared_experts(shared_experts_input, SharedExpertsOrder.NO_OVERLAP)
        shared, choices = self.shared_experts, new_choices(router_logits, router.top_k)
        padding = get_moe_padding_mask(len(hidden_states))
        experts.scores = Scores(router_logits.contiguous(), padding, router.renormalize)
        try:
            out = self.routed_experts.forward_modular(
                hidden_states, choices.weights, choices.ids, shared, shared_experts_input
            )
        finally:
            experts.scores = None
        if shared_experts_overlapping:
            shared.wait()
        return None if shared is None else shared.output, out


def _our_experts(runner: MoERunner) -> MoetuneExperts | None:
    experts = getattr(runner.routed_experts.quant_method.moe_kernel, "fused_experts", None)
    return experts if isinstance(experts, MoetuneExperts) else None


def _notice_runner(module: nn.Module, name: str, child: nn.Module | None) -> None:
    """Sees every MoE layer built, the ones with a runner that vLLM will not swap included."""
    if name == "routed_experts" and isinstance(module, MoERunner):
        _unreported.add(module)
        if not isinstance(module, MoetuneRunner):
            leave_to_vllm(f"the model has a MoE runner of its own, {type(module).__name__}")


def _log_summary() -> None:
    runners = list(_unreported)
    _unreported.clear()
    kinds = Counter(experts.served for runner in runners if (experts := _our_experts(runner)))
    if runners and not kinds:
        log.info("moetune: serving none of the %d MoE layers", len(runners))
    for served, count in kinds.items():
        notes = ["routed by " + ("vLLM" if served.renormalise is None else "moetune")]
        notes += ["deterministic"] * served.deterministic
        rows = served.row_sources(torch.device(runners[0].moe_config.device))
        log.info("%s", summary_line(served.shape(1), count, len(runners), rows, notes))
