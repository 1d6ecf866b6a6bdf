"""`fused_moe`: checks a call, finds its kernels and launches them."""

from collections.abc import Callable
from functools import lru_cache
from typing import Sequence  # noqa: UP035 (older torch infers a schema only from this one)

import torch
from torch import Tensor

from moetune.kernels.buckets import round_up
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError
from moetune.kernels.ops.cpu import moe as cpu_moe
from moetune.kernels.ops.moe.layouts import Operand
from moetune.kernels.ops.moe.specs import LayerSpec
from moetune.kernels.quant import Scales
from moetune.kernels.reference import MoeInputs, MoeWeights
from moetune.kernels.runtime import tensors
from moetune.kernels.runtime.dispatch import MoeKey, plan_for, wants_fixed_order
from moetune.kernels.runtime.tables import TablePath, table_path
from moetune.kernels.runtime.tensors import FLOATS, HALVES, INTEGERS, require, require_contiguous
from moetune.kernels.runtime.weights import PreparedWeight, checked_weights
from moetune.kernels.shapes import (
    ACTIVATION_COLUMNS,
    activation_columns,
    activation_of,
    require_choice,
)
from moetune.kernels.specs import ACTIVATIONS, Activation

MOST_SLOTS = 2**31 - 2**16


def fused_moe(
    x: Tensor,
    w1: Tensor | PreparedWeight,
    w2: Tensor | PreparedWeight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    quant: str | None = None,
    w1_scale: Tensor | Scales | None = None,
    w2_scale: Tensor | Scales | None = None,
    activation: str | Activation = "silu",
    doweight_stage1: bool = False,
    expert_map: Tensor | None = None,
    table: TablePath = None,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    out: Tensor | None = None,
    deterministic: bool | None = None,
    routed_scaling_factor: float = 1.0,
) -> Tensor:
    """One MoE layer: `x` is `[tokens, K]`, and so is the result.

    Plain weights are w1 `[E, 2N, K]`, gate rows first (or `[E, N, K]`, ungated), and w2
    `[E, K, N]`. `expert_map` gives each global expert's index here, or -1. `table` is a
    `tuned_fmoe.csv`, by default MOETUNE_CONFIG_FMOE; a key that it lacks takes the shipped row.
    `activation` is a name, or an `Activation` with a model's own constants.
    The result is multiplied by `routed_scaling_factor`, and written to `out` if that is given.
    A batch gives the same bits in every run, unless `deterministic=False` or
    MOETUNE_DETERMINISTIC=0 admits sums in any order.
    """
    first, second = checked_weights(w1, w2, quant, w1_scale, w2_scale)
    data = first.operand.data
    dtypes = (data.dtype,) if data.dtype in HALVES else HALVES
    require_contiguous("x", require("x", x, dtypes, ("tokens", first.columns), data))
    require("topk_ids", topk_ids, INTEGERS, (x.shape[0], "topk"), x)
    require("topk_weights", topk_weights, FLOATS, topk_ids.shape, x)
    for name, tensor, allowed, size in (
        ("expert_map", expert_map, INTEGERS, ("global experts",)),
        ("w1_bias", w1_bias, FLOATS, (data.shape[0], first.rows)),
        ("w2_bias", w2_bias, FLOATS, (data.shape[0], second.rows)),
        ("out", out, (x.dtype,), x.shape),
    ):
        if tensor is not None:
            require_contiguous(name, require(name, tensor, allowed, size, x))
    if expert_map is not None and not expert_map.shape[0]:
        raise InputError("is empty; it needs an entry for each global expert", "expert_map")
    if not topk_ids.shape[1]:
        raise InputError("must hold at least one expert for each token", "topk_ids")
    if not isinstance(routed_scaling_factor, int | float):
        kind = type(routed_scaling_factor).__name__
        raise InputError(f"must be a number, not {kind}", "routed_scaling_factor")
    if isinstance(activation, Activation):
        act_type, *constants = activation_columns(activation).values()
    else:
        usual = ACTIVATIONS[require_choice("activation", activation, ACTIVATIONS)]
        act_type, constants = usual.act_type, []

    # An operator keeps the launches out of a traced graph, but slows an eager call.
    run: Callable[..., None] = _operator if torch.compiler.is_compiling() else _run
    out = torch.empty_like(x) if out is None else out
    run(
        out,
        [x, topk_weights.contiguous(), topk_ids.contiguous(), expert_map],
        list(first.operand._replace(bias=w1_bias)),
        list(second.operand._replace(bias=w2_bias)),
        quant=first.quant,
        block=first.block,
        inter_dim=second.columns,
        gated=first.rows != second.columns,
        act_type=act_type,
        constants=constants,
        doweight_stage1=bool(doweight_stage1),
        table=None if table is None else str(table),
        deterministic=None if deterministic is None else bool(deterministic),
        scale=float(routed_scaling_factor),
    )
    return out


def _run(
    out: Tensor,
    input_tensors: Sequence[Tensor | None],
    w1_tensors: Sequence[Tensor | None],
    w2_tensors: Sequence[Tensor | None],
    *,
    quant: str,
    block: int,
    inter_dim: int,
    gated: bool,
    act_type: str,
    constants: Sequence[float],
    doweight_stage1: bool,
    table: str | None,
    deterministic: bool | None,
    scale: float,
) -> None:
    """The body of the custom operator, which can take no records, and so takes lists."""
    inputs = MoeInputs._make(input_tensors)
    w1, w2 = Operand._make(w1_tensors), Operand._make(w2_tensors)
    x, _, topk_ids, expert_map = inputs
    if topk_ids.numel() > MOST_SLOTS:
        raise InputError(f"has more than {MOST_SLOTS} elements", "topk_ids")
    if tensors.overlap(out, x):
        raise InputError("must not share memory with x", "out")
    layer = LayerSpec(
        model_dim=x.shape[1],
        inter_dim=inter_dim,
        experts=w1.data.shape[0],
        topk=topk_ids.shape[1],
        quant=quant,
        act=_activation(act_type, *constants),
        gated=gated,
        doweight_stage1=doweight_stage1,
        fp16=x.dtype == torch.float16,
        block=block,
    )
    key = MoeKey(
        table=table_path("moe", table),
        device=x.device,
        triton=tensors.runs_triton(x),
        deterministic=wants_fixed_order(deterministic),
        bucket=round_up(x.shape[0]),
        layer=layer,
        global_experts=layer.experts if expert_map is None else expert_map.shape[0],
        prepacked=w1.prepacked,
    )
    plan = plan_for(key)
    if isinstance(plan, Candidate):
        with tensors.like_a_kernel():
            out.copy_(_on_cpu(layer, plan, w1, w2, inputs, scale))
        return
    from moetune.kernels.ops.moe.layer import MoeLaunch

    with tensors.on_device_of(x):
        MoeLaunch(layer, plan, tensors.chip_of(x.device), w1, w2, inputs, out, scale=scale).run()


_operator = torch.library.custom_op("moetune::fused_moe", _run, mutates_args=("out",))


@lru_cache(64)
def _activation(act_type: str, *constants: float) -> Activation:
    return activation_of(dict(zip(ACTIVATION_COLUMNS, constants, strict=False), act_type=act_type))


def _on_cpu(
    layer: LayerSpec,
    candidate: Candidate,
    w1: Operand,
    w2: Operand,
    inputs: MoeInputs,
    scale: float,
) -> Tensor:
    weights = MoeWeights(layer.quant, w1.data, w2.data, _scales(w1), _scales(w2), w1.bias, w2.bias)
    return cpu_moe.fused_moe(
        weights,
        inputs,
        candidate,
        activation=layer.act,
        doweight_stage1=layer.doweight_stage1,
        block=layer.block,
        output_scale=scale,
    )


def _scales(plain: Operand) -> Scales | None:
    """The inverse of `plain_operand`, for the CPU kernels."""
    if plain.block_scales is not None:
        return Scales(plain.block_scales, plain.zero_points, plain.row_scales)
    if plain.row_scales is not None:
        return Scales(plain.row_scales, input_scale=plain.input_scale)
    return None
