"""moetune's kernels as an experts class of vLLM's modular MoE kernel."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import RoutedExperts, modular_kernel
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.utils import replace_parameter

from moetune.kernels.engines.common.layer import PluginLayer
from moetune.kernels.engines.common.plugin import Unsupported
from moetune.kernels.engines.vllm.plugin import PLUGIN
from moetune.kernels.engines.vllm.plugin.routers import terms_of
from moetune.kernels.ops.moe.layouts import Operand, plain_operand
from moetune.kernels.ops.router.launch import new_choices
from moetune.kernels.ops.router.selection import Scores
from moetune.kernels.reference import MoeInputs
from moetune.kernels.specs import FORMATS

_warmed_up: set[tuple[PluginLayer, torch.device, tuple[torch.dtype | None, ...]]] = set()


class MoetuneExperts(modular_kernel.FusedMoEExpertsModular):
    """Computes a layer's routed experts and their weighted sum."""

    expects_unquantized_inputs = True

    # vLLM's oracles never choose this class. `support` decides, and so these are never asked.
    _supports_current_device = _supports_parallel_config = staticmethod(lambda *_: True)
    _supports_activation = _supports_no_act_and_mul = staticmethod(lambda *_: True)
    _supports_quant_scheme = staticmethod(lambda *_: True)

    @staticmethod
    def activation_format() -> modular_kernel.FusedMoEActivationFormat:
        return modular_kernel.FusedMoEActivationFormat.PaddedStandard

    def finalize_weight_and_reduce_impl(self) -> TopKWeightAndReduceNoOP:
        return TopKWeightAndReduceNoOP()

    def moe_problem_size(
        self, a1: Tensor, w1: Tensor, w2: Tensor, topk_ids: Tensor
    ) -> tuple[int, ...]:
        """The call's sizes. vLLM's version reads them off w1, whose shape prepacking changes."""
        spec = self.plugin_layer.spec
        return spec.experts, a1.shape[0], spec.gemm(1).rows, spec.model_dim, spec.topk

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        """No scratch memory, since the kernels take theirs from torch's allocator."""
        return (0,), (0,), (M, K)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        self.layer, self.plugin_layer = layer, layer.moetune
        if self.plugin_layer.spec.quant == "fp8_tensor":
            for prefix in ("w13", "w2"):
                weight, scale = (getattr(layer, f"{prefix}_weight{end}") for end in ("", "_scale"))
                operand = plain_operand(weight, scale.data.reshape(-1, 1, 1), "fp8_tensor")
                replace_parameter(layer, f"{prefix}_row_scale", operand.row_scales)

    def warm_up(self, router: Any) -> None:
        """Compiles and loads every kernel that a call can launch, unless an equal layer has."""
        w1, w2 = self._operands(self.layer.w13_weight, self.layer.w2_weight)
        routing = self.plugin_layer.routing
        terms = terms_of(router, routing) if routing else None
        dtypes = tuple(getattr(t, "dtype", None) for t in (*w1, *w2, *(terms or ())))
        kind = self.plugin_layer, w1.data.device, dtypes
        if w1.data.is_cuda and kind not in _warmed_up:
            self.plugin_layer.warm_up(w1, w2, self.layer.expert_map, terms)
            _warmed_up.add(kind)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        if apply_router_weight_on_input:  # vLLM has multiplied the tokens by them already
            topk_weights = torch.ones_like(topk_weights)
        # One dtype each, so that no call needs a kernel that the warm-up left out.
        routes = topk_weights.float().contiguous(), topk_ids.int().contiguous()
        self._run(w1, w2, MoeInputs(hidden_states.contiguous(), *routes, expert_map), output)

    def route_and_apply(self, hidden_states: Tensor, scores: Scores) -> Tensor:
        """Routes the tokens and computes the layer. Only for ranks that exchange no tokens."""
        layer, x = self.layer, hidden_states.contiguous()
        choices = new_choices(scores.logits, self.plugin_layer.spec.topk)
        output = torch.empty_like(x)
        inputs = MoeInputs(x, choices.weights, choices.ids, layer.expert_map)
        self._run(layer.w13_weight, layer.w2_weight, inputs, output, scores)
        return output

    def _run(
        self, w1: Tensor, w2: Tensor, inputs: MoeInputs, out: Tensor, scores: Scores | None = None
    ) -> None:
        spec = self.plugin_layer.spec
        if inputs.x.shape[1] != spec.model_dim or inputs.topk_ids.shape[1] != spec.topk:
            sizes = f"{list(inputs.x.shape)} and ids of {list(inputs.topk_ids.shape)}"
            raise ValueError(f"moetune was set up for {spec}, but got tokens of {sizes}")
        # A model sets this after its weights are laid out, when it is too late to fall back.
        if self.post_gemm2_hook is not None:
            reason = "the model replaces the experts' weighted sum"
            raise Unsupported(f"{reason}, so unset {PLUGIN.variable}")
        self.plugin_layer.run(*self._operands(w1, w2), inputs, out, scores)

    def _operands(self, w1: Tensor, w2: Tensor) -> tuple[Operand, Operand]:
        return self._operand("w13", w1), self._operand("w2", w2)

    def _operand(self, prefix: str, weight: Tensor) -> Operand:
        """A weight with its scales, read anew on each call: reloads and offloads replace them."""
        held, quant = self.layer._parameters, self.plugin_layer.spec.quant
        scale = held.get(f"{prefix}_weight_scale_inv", held.get(f"{prefix}_weight_scale"))
        bias, row_scales = held.get(f"{prefix}_bias"), held.get(f"{prefix}_row_scale")
        if FORMATS[quant].four_bit:
            return Operand(weight, scale, row_scales, bias, held.get(f"{prefix}_zero_point"))
        if quant == "fp8_tensor":
            return Operand(weight, None, row_scales, bias, None, held.get(f"{prefix}_input_scale"))
        return plain_operand(weight, scale, quant)._replace(bias=bias)


def our_experts(layer: RoutedExperts) -> MoetuneExperts | None:
    """The layer's experts, if they are ours."""
    kernel = getattr(layer.quant_method, "moe_kernel", None)
    experts = getattr(kernel, "fused_experts", None)
    return experts if isinstance(experts, MoetuneExperts) else None
