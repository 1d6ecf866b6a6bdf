"""Importing this lets a transformers model take `experts_implementation="moetune"`.

It serves inference on 16-bit experts. Anything else runs transformers' own `grouped_mm`.
"""

import logging
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import activations
from transformers.integrations import moe
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS

from moetune.kernels.runtime import fused_moe
from moetune.kernels.runtime.tensors import HALVES

NAME = "moetune"
# Our name for each activation, by its module's class or by the function itself.
ACTIVATIONS: dict[object, str] = {
    activations.SiLUActivation: "silu",
    nn.SiLU: "silu",
    F.silu: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.ReLUSquaredActivation: "relu2",
}

log = logging.getLogger("moetune")


def experts_forward(
    module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The forward pass of a transformers experts module. An id past the last adds nothing."""
    reason = _refusal(module, hidden_states, top_k_weights)
    if reason is not None:
        _say_why(module, reason)
        return moe.grouped_mm_experts_forward(module, hidden_states, top_k_index, top_k_weights)
    w1, w2 = _parameters(module)
    w1_bias, w2_bias = _parameters(module, "_bias") if module.has_bias else (None, None)
    return fused_moe(
        hidden_states.contiguous(),
        w1,
        w2,
        topk_weights=top_k_weights,
        topk_ids=top_k_index,
        activation=ACTIVATIONS[_activation_key(module)],
        w1_bias=w1_bias,
        w2_bias=w2_bias,
    )


def _fp8_experts_forward(module: nn.Module, *arguments: Tensor, **named: Tensor) -> Tensor:
    _say_why(module, "the weights are quantised")
    return ALL_FP8_EXPERTS_FUNCTIONS["grouped_mm"](module, *arguments, **named)


def _refusal(module: nn.Module, x: Tensor, routing: Tensor) -> str | None:
    """Why moetune's kernels cannot run this call, if they cannot."""
    if torch.is_grad_enabled() and any(
        t.requires_grad for t in (x, routing, *module.parameters())
    ):
        return "gradients are enabled"
    if module.is_transposed or not module.is_concatenated:
        return "the weights are transposed or interleaved"
    has_own_gate = getattr(module._apply_gate, "__func__", None) is not moe._default_apply_gate
    if has_own_gate or _activation_key(module) not in ACTIVATIONS:
        return "the kernels lack its activation"
    if getattr(module, "has_post_expert_norm", False):
        return "it normalises each expert's output"
    for weight in _parameters(module):
        if type(weight) not in (Tensor, nn.Parameter) or not weight.is_contiguous():
            return "the weights are not plain, contiguous tensors"
        if weight.dtype not in HALVES or weight.dtype != x.dtype:
            return "tokens and weights are not both bfloat16 or both float16"
    return None if x.device.type in ("cuda", "cpu") else f"it is on {x.device.type}"


def _parameters(module: nn.Module, suffix: str = "") -> tuple[Tensor, Tensor]:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    return getattr(module, first + suffix), getattr(module, "down_proj" + suffix)


def _activation_key(module: nn.Module) -> object:
    function = getattr(module, "act_fn", None)
    return type(function) if isinstance(function, nn.Module) else function


def _say_why(module: nn.Module, reason: str) -> None:
    if not torch.compiler.is_compiling():
        _warn_once(type(module).__name__, reason)


@cache
def _warn_once(name: str, reason: str) -> None:
    log.warning("moetune: %s runs on transformers' grouped_mm, since %s", name, reason)


moe.ExpertsInterface.register(NAME, experts_forward)
ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, _fp8_experts_forward)
