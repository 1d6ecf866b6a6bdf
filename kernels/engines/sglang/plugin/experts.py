"""moetune's kernels as the function that SGLang's MoE runner calls for a layer's experts.

The weights arrive with each call and are never changed or kept. So whatever SGLang does to them,
such as an update or a move by EPLB, holds for us too, and its own function can take any call.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig
from sglang.srt.layers.moe.moe_runner.triton import TritonMoeQuantInfo
from sglang.srt.layers.moe.token_dispatcher.standard import (
    StandardCombineInput,
    StandardDispatchOutput,
)
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from moetune.kernels.engines.common.layer import PluginLayer
from moetune.kernels.ops.moe.layouts import Operand
from moetune.kernels.ops.moe.specs import LayerSpec
from moetune.kernels.reference import MoeInputs

FusedFunction = Callable[
    [StandardDispatchOutput, TritonMoeQuantInfo, MoeRunnerConfig], StandardCombineInput
]


@dataclass(frozen=True, eq=False)
class Experts:
    """Takes the place of `stock` as the `fused_func` of the runner that holds `config`."""

    plugin_layer: PluginLayer
    config: MoeRunnerConfig
    stock: FusedFunction

    def __call__(
        self, tokens: StandardDispatchOutput, weights: TritonMoeQuantInfo, config: MoeRunnerConfig
    ) -> StandardCombineInput:
        if config is not self.config or not self._is_as_checked(tokens):
            return self.stock(tokens, weights, config)
        return StandardCombineInput(self.compute(tokens, weights))

    def compute(self, tokens: StandardDispatchOutput, weights: TritonMoeQuantInfo) -> Tensor:
        """This rank's part of the weighted sum. Ids are local, and -1 for other ranks' experts."""
        x, routes = tokens.hidden_states.contiguous(), tokens.topk_output
        # Never in place, since a shared expert may still read the tokens on another stream.
        with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
            out = torch.empty_like(x)
        # One dtype each, so that no call needs a kernel that the warm-up left out.
        inputs = MoeInputs(
            x, routes.topk_weights.float().contiguous(), routes.topk_ids.int().contiguous()
        )
        self.plugin_layer.run(*operands(self.plugin_layer.spec, weights), inputs, out, None)
        return out

    def _is_as_checked(self, tokens: StandardDispatchOutput) -> bool:
        spec, x = self.plugin_layer.spec, tokens.hidden_states
        return (
            # Where the model has quantised the tokens itself, `x` may not hold them.
            tokens.hidden_states_pre_quant is None
            and tokens.hidden_states_scale is None
            and x.dtype == self.config.params_dtype
            and x.shape[1:] == (spec.model_dim,)
            and tokens.topk_output.topk_ids.shape == (len(x), spec.topk)
        )


def operands(spec: LayerSpec, weights: TritonMoeQuantInfo) -> tuple[Operand, Operand]:
    """The weights and their scales as SGLang holds them, with no copy."""
    return (
        _operand(spec, weights.w13_weight, weights.w13_scale, weights.a13_scale, weights.b13),
        _operand(spec, weights.w2_weight, weights.w2_scale, weights.a2_scale, weights.b2),
    )


def _operand(
    spec: LayerSpec,
    weight: Tensor,
    scale: Tensor | None,
    input_scale: Tensor | None,
    bias: Tensor | None,
) -> Operand:
    if scale is None or spec.quant == "fp8_block":
        return Operand(weight, scale, bias=bias)
    row_scales = scale.view(len(weight), -1, 1)
    return Operand(weight, row_scales=row_scales, bias=bias, input_scale=input_scale)
