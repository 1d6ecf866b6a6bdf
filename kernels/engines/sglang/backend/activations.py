"""How SGLang's Triton MoE is told a layer's activation. Imports no torch."""

from typing import Any

from moetune.kernels.shapes import MoeShape
from moetune.kernels.specs import ACTIVATIONS

_PLAIN_GATED = ("silu", "gelu", "gelu_tanh")
_PLAIN_UNGATED = ("silu", "gelu", "relu2")
_ONLY_SILU_LIMIT = 10.0  # DeepSeek-V4's


def activation_arguments(shape: MoeShape) -> dict[str, Any] | None:
    """The arguments of `fused_experts_impl`, or None if it cannot compute the activation."""
    act, is_gated = shape.act, bool(shape.use_g1u1)
    if act == ACTIVATIONS[act.kind] and act.kind in (_PLAIN_GATED if is_gated else _PLAIN_UNGATED):
        return {"activation": act.kind, "is_gated": is_gated}
    if not is_gated:
        return None
    if act.kind == "swiglustep":
        return {"gemm1_limit": act.limit}
    if act.kind == "situv2" and act.limit is None:
        return {"activation": "situ", "gemm1_alpha": act.gate_cap, "gemm1_limit": act.up_cap}
    if act.kind in ("silu", "swiglu") and act.limit is not None and act.up_offset == 1:
        return {"gemm1_alpha": act.alpha, "gemm1_limit": act.limit, "gate_up_interleaved": False}
    if (act.kind, act.limit, act.alpha, act.up_offset) == ("silu", _ONLY_SILU_LIMIT, 1, 0):
        return {"swiglu_limit": act.limit}
    return None
