"""`fused_moe`: checks a call, finds its kernels and launches them."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from moetune.kernels.backends.cpu import moe as cpu_moe
from moetune.kernels.backends.cpu import variants as cpu_variants
from moetune.kernels.buckets import round_up
from moetune.kernels.candidates import Candidate
from moetune.kernels.chips import Chip
from moetune.kernels.errors import InputError
from moetune.kernels.moe.layouts import Operand
from moetune.kernels.moe.rules import require_runnable
from moetune.kernels.moe.specs import LayerSpec
from moetune.kernels.moe.variants import MoePlan
from moetune.kernels.reference import MoeInputs, MoeWeights
from moetune.kernels.runtime import tensors
from moetune.kernels.runtime.tables import TablePath, blaming, find_row, log, table_path
from moetune.kernels.runtime.tensors import FLOATS, HALVES, INTEGERS, require, require_contiguous
from moetune.kernels.runtime.weights import PreparedWeight, checked_weights
from moetune.kernels.shapes import ACTIVATIONS, MoeShape, quant_columns

ACT_TYPES = {name: act_type for act_type, name in ACTIVATIONS.items() if name != "situv2"}
MOST_SLOTS = 2**31 - 2**16

Kernels = Callable[[Operand, Operand, MoeInputs], Tensor]


class MoeKey(NamedTuple):
    """All that decides which kernels serve a call."""

    table: str
    device: torch.device
    triton: bool
    bucket: int
    model_dim: int
    inter_dim: int
    experts: int
    global_experts: int
    topk: int
    quant: str
    dtype: torch.dtype
    arranged: bool
    activation: str
    gated: bool
    doweight_stage1: bool


def fused_moe(
    x: Tensor,
    w1: Tensor | PreparedWeight,
    w2: Tensor | PreparedWeight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    quant: str | None = None,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    activation: str = "silu",
    doweight_stage1: bool = False,
    expert_map: Tensor | None = None,
    table: TablePath = None,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
) -> Tensor:
    """One MoE layer: `x` is `[tokens, K]`, and so is the result.

    Plain weights are w1 `[E, 2N, K]`, gate rows first (or `[E, N, K]`, ungated), and w2
    `[E, K, N]`. `expert_map` gives each global expert's index here, or -1. `table` is a
    `tuned_fmoe.csv`; it defaults to MOETUNE_CONFIG_FMOE, and then to the shipped table.
    """
    first, second = checked_weights(w1, w2, quant, w1_scale, w2_scale)
    experts = first.data.shape[0]
    dtypes = (first.data.dtype,) if first.data.dtype in HALVES else HALVES
    require_contiguous("x", require("x", x, dtypes, ("tokens", first.columns), first.data))
    require("topk_ids", topk_ids, INTEGERS, (x.shape[0], "topk"), x)
    require("topk_weights", topk_weights, FLOATS, topk_ids.shape, x)
    for name, tensor, allowed, size in (
        ("expert_map", expert_map, INTEGERS, ("global experts",)),
        ("w1_bias", w1_bias, FLOATS, (experts, first.rows)),
        ("w2_bias", w2_bias, FLOATS, (experts, second.rows)),
    ):
        if tensor is not None:
            require_contiguous(name, require(name, tensor, allowed, size, x))
    if activation not in ACT_TYPES:
        raise InputError(f"{activation!r} is not one of {', '.join(ACT_TYPES)}", "activation")

    # An operator keeps the launches out of a traced graph, but slows an eager call.
    run: Callable[..., Tensor] = _operator if torch.compiler.is_compiling() else _run
    return run(
        *(x, topk_weights.contiguous(), topk_ids.contiguous(), expert_map),
        *first.operand(w1_bias),
        *second.operand(w2_bias),
        *(first.quant, first.rows, second.columns, activation, bool(doweight_stage1)),
        None if table is None else str(table),
    )


def _run(
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    w1: Tensor,
    w1_block_scales: Tensor | None,
    w1_row_scales: Tensor | None,
    w1_bias: Tensor | None,
    w2: Tensor,
    w2_block_scales: Tensor | None,
    w2_row_scales: Tensor | None,
    w2_bias: Tensor | None,
    quant: str,
    w1_rows: int,
    inter_dim: int,
    activation: str,
    doweight_stage1: bool,
    table: str | None,
) -> Tensor:
    (tokens, model_dim), experts = x.shape, w1.shape[0]
    if topk_ids.numel() > MOST_SLOTS:
        raise InputError(f"has more than {MOST_SLOTS} elements", "topk_ids")
    key = MoeKey(
        *(table_path("moe", table), x.device, tensors.runs_triton(x), round_up(tokens)),
        *(model_dim, inter_dim, experts, experts if expert_map is None else expert_map.shape[0]),
        *(topk_ids.shape[1], quant, x.dtype, w1.dtype == torch.int32),
        *(activation, w1_rows != inter_dim, doweight_stage1),
    )
    with tensors.on_device_of(x):
        return kernels_for(key)(
            Operand(w1, w1_block_scales, w1_row_scales, w1_bias),
            Operand(w2, w2_block_scales, w2_row_scales, w2_bias),
            MoeInputs(x, topk_weights, topk_ids, expert_map),
        )


_operator = torch.library.custom_op("moetune::fused_moe", _run, mutates_args=())
_operator.register_fake(lambda x, *_: torch.empty_like(x))


@lru_cache(4096)
def kernels_for(key: MoeKey) -> Kernels:
    chip, shape = tensors.chip_of(key.device), _shape(key)
    layer, row = LayerSpec.of(shape), find_row(key.table, chip, shape)
    if layer.arranges(chip) and not key.arranged:
        log.warning("%s: pass the weights through prepare() to reach the tuned kernels", shape)
        row = None
    if row is None:
        if not key.triton:
            return partial(_on_cpu, layer, cpu_variants.default_moe(shape))
        from moetune.kernels.moe.heuristics import Workload, default_plan

        workload = Workload(layer, chip, key.arranged, key.bucket, key.global_experts)
        return _on_triton(layer, default_plan(workload), chip)
    with blaming(key.table, row):
        is_cpu_kernel = row.candidate.kernel_name1.startswith(cpu_variants.PREFIX)
        if chip.arch == "cpu" and (is_cpu_kernel or not key.triton):
            cpu_variants.parse_moe(row.candidate)
            return partial(_on_cpu, layer, row.candidate)
        plan = MoePlan.of(row.candidate)
        require_runnable(plan, layer, chip)
    return _on_triton(layer, plan, chip)


def _shape(key: MoeKey) -> MoeShape:
    return MoeShape(
        *(key.bucket, key.model_dim, key.inter_dim, key.experts, key.topk),
        act_type=ACT_TYPES[key.activation],
        use_g1u1=int(key.gated),
        doweight_stage1=int(key.doweight_stage1),
        ep=max(-(-key.global_experts // key.experts), 1),
        **quant_columns(key.quant, str(key.dtype)),  # type: ignore[arg-type]
    )


def _on_triton(layer: LayerSpec, plan: MoePlan, chip: Chip) -> Kernels:
    from moetune.kernels.moe.layer import MoeLaunch

    return lambda w1, w2, inputs: MoeLaunch(layer, plan, chip, w1, w2, inputs).run()


def _on_cpu(
    layer: LayerSpec, candidate: Candidate, w1: Operand, w2: Operand, inputs: MoeInputs
) -> Tensor:
    scales = (w.row_scales if w.block_scales is None else w.block_scales for w in (w1, w2))
    weights = MoeWeights(
        layer.quant, w1.data, w2.data, next(scales), next(scales), w1.bias, w2.bias
    )
    return cpu_moe.fused_moe(
        weights,
        inputs,
        candidate,
        activation=layer.activation,
        doweight_stage1=layer.doweight_stage1,
    )
