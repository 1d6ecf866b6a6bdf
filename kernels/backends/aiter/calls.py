"""Weights and arguments as AITER's `fused_moe` takes them."""

from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moetune.kernels.backends.aiter import callers
from moetune.kernels.backends.aiter.installed import Aiter
from moetune.kernels.errors import InputError
from moetune.kernels.harness.problems import (
    STATIC_ACTIVATION_SCALE,
    MoeProblem,
    saturating_gain,
    torch_dtype,
)
from moetune.kernels.quant import Scales
from moetune.kernels.quant.common import unpack_nibbles
from moetune.kernels.quant.integers import INT4_ZERO
from moetune.kernels.quant.mx import E8M0_BIAS
from moetune.kernels.reference import MoeInputs, MoeWeights
from moetune.kernels.shapes import INT4, PER_1X32, SITUV2, MoeShape

_SHUFFLES = "aiter.ops.shuffle"
_LANES = 16
_SCALE_COLUMNS = 8


def static_scale(shape: MoeShape) -> float | None:
    """The activations' scale, where checkpoints fix it. It spans what a clamp lets through."""
    if "input_scale" not in shape.format.extras:
        return None
    return STATIC_ACTIVATION_SCALE * max(saturating_gain(shape) or 1, 1)


def as_served(problem: MoeProblem, weights: MoeWeights) -> MoeWeights:
    """Plain weights with the biases that the layer has in a server, if any."""
    return problem.with_biases(weights) if callers.has_biases(problem.shape) else weights


def shuffled(aiter: Aiter, shape: MoeShape, weights: MoeWeights) -> MoeWeights:
    """A copy of plain weights in the layout that engines give AITER."""
    arrange = _shuffled_int4 if shape.q_dtype_w == INT4 else _shuffled
    w1, w1_scale = arrange(aiter, shape, weights.w1, weights.w1_scale, gate_up=True)
    w2, w2_scale = arrange(aiter, shape, weights.w2, weights.w2_scale, gate_up=False)
    for weight in (w1, w2):
        vars(weight).update(is_shuffled=True)
    arranged = weights._replace(w1=w1, w2=w2, w1_scale=w1_scale, w2_scale=w2_scale)
    if (scale := static_scale(shape)) is None or w1_scale is None or w2_scale is None:
        return arranged
    fixed = w1_scale.new_full((1,), scale)
    return arranged._replace(
        w1_scale=Scales(w1_scale, input_scale=fixed), w2_scale=Scales(w2_scale, input_scale=fixed)
    )


def _shuffled(
    aiter: Aiter, shape: MoeShape, weight: Tensor, scale: Any, *, gate_up: bool
) -> tuple[Tensor, Tensor | None]:
    shuffle, interleaved = import_module(_SHUFFLES), aiter.interleaves_gate(shape)
    weight = weight.view(torch_dtype(shape.q_dtype_w))
    if interleaved:
        weight = shuffle.shuffle_weight_a16w4(weight, _LANES, gate_up)
    else:
        weight = shuffle.shuffle_weight(weight, (_LANES, _LANES))
    if shape.q_type != PER_1X32:
        return weight, None if scale is None else scale.clone()
    # AITER would pad the scales with uninitialised bytes, which may read as NaN.
    rows = F.pad(scale.flatten(0, 1), (0, -scale.size(2) % _SCALE_COLUMNS), value=E8M0_BIAS)
    if interleaved:
        rows = shuffle.shuffle_scale_a16w4(rows, shape.expert, gate_up)
    else:
        rows = import_module("aiter.utility.fp4_utils").e8m0_shuffle(rows)
    return weight, rows.view(aiter.root.dtypes.fp8_e8m0)


def _shuffled_int4(
    aiter: Aiter, shape: MoeShape, weight: Tensor, scale: Any, *, gate_up: bool
) -> tuple[Tensor, Tensor | None]:
    shuffle, pack, shuffle_scale = (
        aiter.find(_SHUFFLES, name)
        for name in ("shuffle_weight", "pack_int8_to_packed_int4", "shuffle_scale_for_int4")
    )
    packed = torch.empty_like(weight, dtype=torch.int8)
    # One expert at a time, since packing takes many times the weights' memory.
    for source, target in zip(weight, packed, strict=True):
        integers = unpack_nibbles(source).to(torch.int8) - INT4_ZERO
        target.copy_(pack(shuffle(integers, (_LANES, _LANES))).view_as(target))
    by_group = scale.mT.bfloat16().contiguous()
    return packed.view(torch_dtype(INT4)), shuffle_scale(by_group).flatten()


def hollow_call(aiter: Aiter, shape: MoeShape) -> tuple[MoeWeights, MoeInputs]:
    """Tensors with the shape's sizes and one element each: enough for AITER to choose by."""

    def hollow(dtype: torch.dtype, *size: int) -> Tensor:
        return torch.empty([1] * len(size), dtype=dtype, device="cpu").expand(*size)

    dtype, packing = torch_dtype(shape.q_dtype_w), 2 if shape.format.four_bit else 1
    rows = 2 * shape.inter_dim if shape.use_g1u1 else shape.inter_dim
    w1 = hollow(dtype, shape.expert, rows, shape.model_dim // packing)
    w2 = hollow(dtype, shape.expert, shape.model_dim, shape.inter_dim // packing)
    for weight in (w1, w2):
        vars(weight).update(is_shuffled=True)
    if aiter.interleaves_gate(shape):  # Newer versions' shuffles leave this tag, and read it.
        vars(w1).update(gate_up_interleave=True)
    inputs = MoeInputs(
        hollow(torch_dtype(shape.dtype), shape.token, shape.model_dim),
        hollow(torch.float32, shape.token, shape.routes),
        hollow(torch.int32, shape.token, shape.routes),
        hollow(torch.int32, shape.global_experts) if shape.ep > 1 else None,
    )
    one = hollow(torch.float32, 1)
    scale = Scales(one, input_scale=one) if static_scale(shape) else None
    sizes = (rows, shape.model_dim) if callers.has_biases(shape) else ()
    biases = (hollow(torch.float32, shape.expert, size) for size in sizes)
    return MoeWeights(shape.quant or "", w1, w2, scale, scale, *biases), inputs


class LayerCall:
    """Calls `fused_moe` on one shape as an engine does.

    Under expert parallelism, each token gets `dummy_slots` more routes to a masked expert.
    """

    def __init__(
        self, aiter: Aiter, shape: MoeShape, dummy_slots: int = 0, sorting_policy: int = 0
    ) -> None:
        self._aiter, self._dummy_slots = aiter, dummy_slots
        if shape.swiglu_limit and "swiglu_limit" not in aiter.call_arguments:
            raise InputError("this AITER's fused_moe takes no swiglu_limit, so it cannot clamp")
        act = shape.act
        optional: dict[str, Any] = {"gate_mode": shape.gate_mode, "swiglu_limit": act.limit}
        if shape.act_type == SITUV2:  # AITER's launchers disagree on their defaults.
            optional |= {"beta": act.gate_cap, "linear_beta": act.up_cap}
        self._options = {
            "activation": aiter.member(shape.act_type),
            "quant_type": aiter.member(shape.q_type),
            "doweight_stage1": bool(shape.doweight_stage1),
            "moe_sorting_dispatch_policy": sorting_policy,
            "hidden_pad": shape.hidden_pad,
            "intermediate_pad": shape.intermediate_pad,
            **{name: value for name, value in optional.items() if name in aiter.call_arguments},
        }

    def __call__(self, weights: MoeWeights, inputs: MoeInputs) -> Tensor:
        scales: dict[str, Tensor | None] = {}
        for stage, scale in enumerate((weights.w1_scale, weights.w2_scale), 1):
            if scale is not None:
                blocks, *_, static = Scales.of(scale)
                scales |= {f"w{stage}_scale": blocks, f"a{stage}_scale": static}
        return self._aiter.fmoe.fused_moe(
            inputs.x,
            weights.w1,
            weights.w2,
            *self.routes(inputs),
            bias1=weights.w1_bias,
            bias2=weights.w2_bias,
            **scales,
            **self._options,
        )

    def routes(self, inputs: MoeInputs) -> tuple[Tensor, Tensor, Tensor | None]:
        """The routing weights, the experts and the expert mask."""
        weights, ids = inputs.topk_weights, inputs.topk_ids
        if inputs.expert_map is None:
            return weights, ids, None
        # Kept on the routing's tensor, so that they are made once and never timed.
        if not hasattr(ids, "masked_routes"):
            mask = F.pad((inputs.expert_map >= 0).int(), (0, 1))  # The last is a dummy.
            slot = (0, self._dummy_slots)
            routes = F.pad(weights, slot), F.pad(ids, slot, value=len(mask) - 1), mask
            vars(ids)["masked_routes"] = routes
        return vars(ids)["masked_routes"]
