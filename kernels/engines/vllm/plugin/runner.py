"""The subclass of vLLM's MoERunner that takes its place, and the summary logged at start-up."""

from functools import cache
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

from moetune.kernels.engines.common.gates import PluginGate
from moetune.kernels.engines.common.layer import PluginLayer, summary_lines
from moetune.kernels.engines.common.plugin import Unsupported
from moetune.kernels.engines.vllm.allow_list import OWN_RUNNERS
from moetune.kernels.engines.vllm.plugin import PLUGIN, gates, verdicts
from moetune.kernels.engines.vllm.plugin.experts import our_experts
from moetune.kernels.engines.vllm.plugin.routers import terms_of
from moetune.kernels.ops.router.selection import Scores
from moetune.kernels.runtime.tensors import INTEGERS

# The attributes of vLLM that MoetuneRunner uses on paths that the self-check does not run.
RUNNER_NEEDS = ("process_weights_after_loading", "shared_experts")
SHARED_EXPERTS_NEEDS = ("SharedExperts.wait", "SharedExperts.output")
ARGUMENTS = ["self", "hidden_states", "router_logits", "shared_experts_input"]
# The steps that the self-check runs, or that we replace. A model's runner must leave them alone.
CORE_STEPS = ("_forward_impl", "_apply_quant_method")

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

    calling_block: gates.CallingBlock | None = None
    # If this is set, the logits that the runner is given are only a placeholder.
    taken_gate: PluginGate | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        verdicts.consider(self)

    def process_weights_after_loading(self) -> None:
        """Finishes the model. vLLM calls this once all layers have built their kernels."""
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
        # Ranks vote on each gate, so all must go in the same order.
        runners = sorted(_unreported, key=attrgetter("layer_name"))
        _unreported.clear()
        verdicts.kinds.clear()
        for runner in runners:
            if experts := our_experts(runner.routed_experts):
                runner.taken_gate = gates.take(runner, experts, runner.calling_block)
        try:
            _log_summary(runners)
        except Exception:
            PLUGIN.log.warning("moetune: cannot say which layers it serves", exc_info=True)

    def _forward_impl(self, *args: Any, **named: Any) -> Any:
        if self.taken_gate is None or self.gate is None:
            return super()._forward_impl(*args, **named)
        self.__dict__["gate"] = None  # This hides the submodule, which the parent would call.
        try:
            return super()._forward_impl(*args, **named)
        finally:
            del self.__dict__["gate"]

    def _apply_quant_method(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        shared_experts_input: Tensor | None,
        *more: Any,
        **named: Any,
    ) -> tuple[Tensor | None, Tensor]:
        """Does as the parent does, except that our experts route the tokens where they can."""
        experts, scores, gate = our_experts(self.routed_experts), None, self.taken_gate
        tokens = len(hidden_states)
        if gate is not None:
            size = tokens, self.moe_config.num_experts
            router_logits = hidden_states.new_empty(size, dtype=gate.dtype)
        if experts is not None and not more and not _has_unknown_argument(**named):
            token_ids = named.get("input_ids")
            scores = self._scores(experts.plugin_layer, tokens, router_logits, token_ids)
        if gate is not None and (ours := gate.for_call(tokens)) and scores:
            scores = scores._replace(gate=ours)
        elif gate is not None:
            router_logits = gates.stock_logits(gate.linear, hidden_states)
            scores = scores and scores._replace(logits=router_logits.contiguous())
        if experts is None or scores is None:
            return super()._apply_quant_method(
                hidden_states, router_logits, shared_experts_input, *more, **named
            )

        order = shared_experts.SharedExpertsOrder.NO_OVERLAP
        self._maybe_apply_shared_experts(shared_experts_input, order)
        out, shared = experts.route_and_apply(hidden_states, scores), self.shared_experts
        if named.get("shared_experts_overlapping"):
            shared.wait()
        return None if shared is None else shared.output, out

    def _scores(
        self, layer: PluginLayer, tokens: int, logits: Tensor, token_ids: Tensor | None
    ) -> Scores | None:
        """What our kernels route a call by, or None if vLLM should route it."""
        routing = layer.routing
        if (
            routing is None
            or not routing.suits(tokens)
            or logits.shape != (tokens, layer.global_experts)
            # Either of these records the choices as vLLM's router makes them.
            or self.router.capture_fn is not None
            or self.router._routing_replay_out is not None
        ):
            return None
        if not routing.reads_token_ids:
            token_ids = None
        elif (
            token_ids is not None and token_ids.shape == (tokens,) and token_ids.dtype in INTEGERS
        ):
            token_ids = token_ids.contiguous()
        else:
            return None
        terms, padding = terms_of(self.router, routing), get_moe_padding_mask(tokens)
        return Scores(logits.contiguous(), padding, routing, terms, token_ids)


def _has_unknown_argument(
    input_ids: Tensor | None = None, shared_experts_overlapping: bool = False, **others: Any
) -> bool:
    return any(value is not None for value in others.values())


def _notice_runner(module: nn.Module, name: str, child: nn.Module | None) -> None:
    """Notes every MoE layer as it is built, and sees to those whose runner vLLM will not swap."""
    # The self-check's twins have their experts already, and replace them.
    if name == "routed_experts" and isinstance(module, MoERunner) and name not in module._modules:
        _unreported.add(module)
        if not isinstance(module, MoetuneRunner) and not _is_known(type(module)):
            own = type(module).__name__
            PLUGIN.decline(Unsupported(f"the model has a MoE runner of its own, {own}"))
    # A runner is complete by the time that its model takes it in.
    elif isinstance(child, MoERunner) and _is_known(type(child)):
        child.__class__ = _joined_with(child.__class__)
        verdicts.consider(child)
    elif isinstance(child, MoetuneRunner) and name == "experts" and child.gate is None:
        child.calling_block = gates.calling_block(module)


def _is_known(runner: type) -> bool:
    is_plain = all(getattr(runner, step) is getattr(MoERunner, step) for step in CORE_STEPS)
    return is_plain and runner.__name__ in OWN_RUNNERS


@cache
def _joined_with(runner: type) -> type:
    return type(f"Moetune{runner.__name__}", (MoetuneRunner, runner), {"__module__": __name__})


def _log_summary(runners: list[MoERunner]) -> None:
    if runners:
        ours = (our_experts(runner.routed_experts) for runner in runners)
        layers = [experts.plugin_layer if experts else None for experts in ours]
        device = torch.device(runners[0].moe_config.device)
        taken = [getattr(runner, "taken_gate", None) for runner in runners]
        for line in (*summary_lines(PLUGIN.title, layers, device), *gates.summary_lines(taken)):
            PLUGIN.log.info("%s", line)
