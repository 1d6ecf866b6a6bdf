"""Weights and arguments as AITER's `fused_moe` takes them."""

from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moetune.kernels.backends.aiter.installed import Aiter
from moetune.kernels.harness.problems import torch_dtype
from moetune.kernels.quant import E8M0_BIAS
from moetune.kernels.reference import MoeInputs, MoeWeights
from moetune.kernels.shapes import FP4, SITUV2, MoeShape

_LANES = 16
_SCALE_COLUMNS = 8
# AITER's launchers disagree on SiTU's defaults, so every call states them.
SITU = {"beta": 4.0, "linear_beta": 25.0}


def shuffled(aiter: Aiter, shape: MoeShape, weights: MoeWeights) -> MoeWeights:
    """A copy of plain weights in the layout that engines give AITER."""
    shuffle = import_module("aiter.ops.shuffle")
    is_mxfp4 = shape.q_dtype_w == FP4
    interleaved = is_mxfp4 and aiter.interleaves_gate(shape)

    def arrange(weight: Tensor, scale: Tensor | None, gate_up: bool) -> tuple[Tensor, Any]:
        weight = weight.view(torch_dtype(shape.q_dtype_w))
        if interleaved:
            weight = shuffle.shuffle_weight_a16w4(weight, _LANES, gate_up)
        else:
            weight = shuffle.shuffle_weight(weight, (_LANES, _LANES))
        vars(weight).update(is_shuffled=True)
        if scale is None or not is_mxfp4:
            return weight, None if scale is None else scale.clone()
        # AITER would pad the scales with uninitialised bytes, which may read as NaN.
        rows = F.pad(scale.flatten(0, 1), (0, -scale.size(2) % _SCALE_COLUMNS), value=E8M0_BIAS)
        if interleaved:
            rows = shuffle.shuffle_scale_a16w4(rows, shape.expert, gate_up)
        else:
            rows = import_module("aiter.utility.fp4_utils").e8m0_shuffle(rows)
        return weight, rows.view(aiter.root.dtypes.fp8_e8m0)

    w1, w1_scale = arrange(weights.w1, weights.w1_scale, gate_up=True)
    w2, w2_scale = arrange(weights.w2, weights.w2_scale, gate_up=False)
    return MoeWeights(weights.quant, w1, w2, w1_scale, w2_scale)


def hollow_call(shape: MoeShape) -> tuple[MoeWeights, MoeInputs]:
    """Tensors with the shape's sizes and one element each: enough for AITER to choose by."""

    def hollow(dtype: torch.dtype, *size: int) -> Tensor:
        return torch.empty([1] * len(size), dtype=dtype, device="cpu").expand(*size)

    dtype, packing = torch_dtype(shape.q_dtype_w), 2 if shape.q_dtype_w == FP4 else 1
    rows = shape.inter_dim * (1 + shape.use_g1u1)
    w1 = hollow(dtype, shape.expert, rows, shape.model_dim // packing)
    w2 = hollow(dtype, shape.expert, shape.model_dim, shape.inter_dim // packing)
    for weight in (w1, w2):
        vars(weight).update(is_shuffled=True)
    inputs = MoeInputs(
        hollow(torch_dtype(shape.dtype), shape.token, shape.model_dim),
        hollow(torch.float32, shape.token, shape.topk),
        hollow(torch.int32, shape.token, shape.topk),
        hollow(torch.int32, shape.global_experts) if shape.ep > 1 else None,
    )
    return MoeWeights(shape.quant or "", w1, w2), inputs


class LayerCall:
    """Calls `fused_moe` on one shape as an engine does."""

    def __init__(self, aiter: Aiter, shape: MoeShape) -> None:
        self._aiter = aiter
        optional = {"gate_mode": shape.gate_mode, **(SITU if shape.act_type == SITUV2 else {})}
        self._options = {
            "activation": aiter.member(shape.act_type),
            "quant_type": aiter.member(shape.q_type),
            "doweight_stage1": bool(shape.doweight_stage1),
            "hidden_pad": shape.hidden_pad,
            "intermediate_pad": shape.intermediate_pad,
            **{name: value for name, value in optional.items() if name in aiter.call_arguments},
        }

    def __call__(self, weights: MoeWeights, inputs: MoeInputs) -> Tensor:
        return self._aiter.fmoe.fused_moe(
            inputs.x,
            weights.w1,
            weights.w2,
            *self.routes(inputs),
            w1_scale=weights.w1_scale,
            w2_scale=weights.w2_scale,
            **self._options,
        )

    def routes(self, inputs: MoeInputs) -> tuple[Tensor, Tensor, Tensor | None]:
        """The routing weights, the experts and the expert mask."""
        weights, ids = inputs.topk_weights, inputs.topk_ids
        if inputs.expert_map is None:
            return weights, ids, None
        # Kept on the routing's tensor, so that they are made once and never timed.
        if not hasattr(ids, "masked_routes"):
            mask = F.pad((inputs.expert_map >= 0).int(), (0, 1))  # the last is a dummy expert
            slot = (0, int(self._aiter.drops_ep_slot))
            routes = F.pad(weights, slot), F.pad(ids, slot, value=len(mask) - 1), mask
            vars(ids)["masked_routes"] = routes
        return vars(ids)["masked_routes"]
