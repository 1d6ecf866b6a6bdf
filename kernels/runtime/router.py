"""`route` and `grounded_top2`: check a call, find its kernels and launch them."""

from functools import lru_cache

import torch
from torch import Tensor

from moetune.kernels.buckets import round_up
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError
from moetune.kernels.ops.cpu import variants as cpu_variants
from moetune.kernels.ops.cpu.router import route as cpu_route
from moetune.kernels.ops.router.variants import LIBRARY, RouterPlan
from moetune.kernels.runtime import tensors
from moetune.kernels.runtime.tables import TablePath, blaming, find_row, table_path
from moetune.kernels.runtime.tensors import FLOATS, require
from moetune.kernels.shapes import MAX_ROUTER_EXPERTS, MAX_ROUTER_TOPK, RouterShape


def route(
    router_logits: Tensor,
    topk: int,
    *,
    hidden: Tensor | None = None,
    expert_ground: Tensor | None = None,
    alpha: float = 1.0,
    table: TablePath = None,
) -> tuple[Tensor, Tensor]:
    """`topk_weights` and `topk_ids` for `fused_moe`, best first; the lower index wins a tie.

    Scores are `router_logits + alpha * hidden @ expert_ground.T`, or the logits alone. The
    weights are the softmax over the chosen scores. `table` is a `tuned_router.csv`; it
    defaults to MOETUNE_CONFIG_ROUTER, and then to the shipped table.
    """
    _check(router_logits, topk, hidden, expert_ground)
    size = router_logits.size(0), topk
    weights = router_logits.new_empty(size, dtype=torch.float32)
    ids = router_logits.new_empty(size, dtype=torch.int32)
    run = _route_operator if torch.compiler.is_compiling() else _route
    path = None if table is None else str(table)
    run(router_logits, hidden, expert_ground, _number(alpha), path, weights, ids)
    return weights, ids


def grounded_top2(
    hidden: Tensor,
    router_logits: Tensor,
    expert_ground: Tensor,
    alpha: float,
    *,
    table: TablePath = None,
) -> Tensor:
    """`route`'s top two as fp32 `[tokens, 2, 2]`: a token's experts, then their weights."""
    _check(router_logits, 2, hidden, expert_ground)
    out = router_logits.new_empty((router_logits.size(0), 2, 2), dtype=torch.float32)
    run = _top2_operator if torch.compiler.is_compiling() else _top2
    path = None if table is None else str(table)
    run(router_logits, hidden, expert_ground, _number(alpha), path, out)
    return out


def _check(logits: Tensor, topk: int, hidden: Tensor | None, ground: Tensor | None) -> None:
    tokens, experts = require("router_logits", logits, FLOATS, ("tokens", "experts")).shape
    if not 2 <= experts <= MAX_ROUTER_EXPERTS:
        reason = f"must score 2 to {MAX_ROUTER_EXPERTS} experts, not {experts}"
        raise InputError(reason, "router_logits")
    most = min(experts, MAX_ROUTER_TOPK)
    if isinstance(topk, bool) or not isinstance(topk, int) or not 1 <= topk <= most:
        raise InputError(f"must be a whole number from 1 to {most}, not {topk!r:.40}", "topk")
    if hidden is not None or ground is not None:
        hidden = require("hidden", hidden, FLOATS, (tokens, "model_dim"), logits)
        require("expert_ground", ground, (hidden.dtype,), (experts, hidden.size(1)), logits)


def _number(alpha: float) -> float:
    try:
        return float(alpha)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"must be a number, not {alpha!r:.40}", "alpha") from None


def _route(
    logits: Tensor,
    hidden: Tensor | None,
    ground: Tensor | None,
    alpha: float,
    table: str | None,
    weights: Tensor,
    ids: Tensor,
) -> None:
    if hidden is None or ground is None or not hidden.size(1):
        hidden, ground, model_dim, dtype = None, None, 0, logits.dtype
    else:
        hidden, ground = hidden.contiguous(), ground.contiguous()
        model_dim, dtype = hidden.size(1), hidden.dtype
    tokens, experts = logits.shape
    sizes = round_up(tokens), model_dim, experts, ids.size(1)
    path, triton = table_path("router", table), tensors.runs_triton(logits)
    plans = plans_for(path, logits.device, triton, sizes, dtype)
    if not tokens:
        return
    logits = logits.contiguous()
    if isinstance(plans, Candidate):
        with tensors.like_a_kernel():
            weights[:], ids[:] = cpu_route(logits, ids.size(1), plans, hidden, ground, alpha)
        return
    from moetune.kernels.ops.router.launch import Choices, library_gemm_is_exact, run_router

    tuned, own = plans
    chip, out = tensors.chip_of(logits.device), Choices(weights, ids, ids.stride(0))
    with tensors.on_device_of(logits):
        plan = tuned if tuned is not own and library_gemm_is_exact() else own
        run_router(plan, chip, logits, hidden, ground, alpha, out)


def _top2(
    logits: Tensor, hidden: Tensor, ground: Tensor, alpha: float, table: str | None, out: Tensor
) -> None:
    _route(logits, hidden, ground, alpha, table, out[:, 1], out[:, 0])


_route_operator = torch.library.custom_op(
    "moetune::route", _route, mutates_args=("weights", "ids")
)
_top2_operator = torch.library.custom_op("moetune::grounded_top2", _top2, mutates_args=("out",))


@lru_cache(4096)
def plans_for(
    table: str, device: torch.device, triton: bool, sizes: tuple[int, ...], dtype: torch.dtype
) -> tuple[RouterPlan, RouterPlan] | Candidate:
    """A plan and the one to run where torch's GEMM is inexact, or else a `cpu` candidate.

    `sizes` are the bucket, `model_dim` (0 with no grounding), the experts and `topk`.
    """
    bucket, model_dim, experts, topk = sizes
    shape = RouterShape(bucket, max(model_dim, 1), experts, topk, str(dtype), int(model_dim > 0))
    chip, tuned = tensors.chip_of(device), None
    row, path = find_row(table, chip, shape)
    if row is not None:
        with blaming(path, row):
            is_cpu_kernel = row.candidate.kernel_name1.startswith(cpu_variants.PREFIX)
            if chip.arch == "cpu" and (is_cpu_kernel or not triton):
                cpu_variants.parse_router(row.candidate)
                return row.candidate
            tuned = RouterPlan.of(row.candidate, shape)
    elif not triton:
        return cpu_variants.default_router(shape)
    from moetune.kernels.ops.router.heuristics import default_plan

    own = tuned if tuned and tuned.variant.family != LIBRARY else default_plan(shape, chip)
    return tuned or own, own
