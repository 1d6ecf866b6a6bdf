"""Decides which kernels run a MoE call: a table's row, or else the default."""

from functools import lru_cache
from typing import NamedTuple

import torch

from moetune.kernels.candidates import Candidate
from moetune.kernels.env import setting_of
from moetune.kernels.ops.cpu import variants as cpu_variants
from moetune.kernels.ops.moe.family import Workload
from moetune.kernels.ops.moe.plans import MoePlan, require_runnable
from moetune.kernels.ops.moe.specs import LayerSpec
from moetune.kernels.runtime.tables import blaming, find_row, log
from moetune.kernels.runtime.tensors import chip_of


class MoeKey(NamedTuple):
    """Everything that decides which kernels run a call: the key of the plan cache."""

    table: str
    device: torch.device
    triton: bool
    deterministic: bool
    bucket: int
    layer: LayerSpec
    global_experts: int
    prepacked: bool


def wants_fixed_order(deterministic: bool | None = None) -> bool:
    """Whether to sum in a fixed order. That is the default, and any request for it wins.

    `deterministic` is the call's argument. MOETUNE_DETERMINISTIC and torch's setting count too.
    """
    wishes = deterministic, setting_of("MOETUNE_DETERMINISTIC")
    return True in wishes or False not in wishes or torch.are_deterministic_algorithms_enabled()


@lru_cache(4096)
def plan_for(key: MoeKey) -> MoePlan | Candidate:
    """A plan of Triton kernels, or else a candidate of the `cpu` backend."""
    chip, shape = chip_of(key.device), key.layer.shape(key.bucket, key.global_experts)
    workload = Workload(key.layer, chip, key.prepacked, key.bucket, key.global_experts)
    row, path = find_row(key.table, chip, shape)
    if key.layer.prepacks(chip) and not key.prepacked:
        log.warning("%s: pass the weights through prepare() to reach the tuned kernels", shape)
        row = None
    if row is None:
        if not key.triton:
            return cpu_variants.default_moe(shape, deterministic=key.deterministic)
        return _default(workload)
    with blaming(path, row):
        is_cpu_kernel = row.candidate.kernel_name1.startswith(cpu_variants.PREFIX)
        if chip.arch == "cpu" and (is_cpu_kernel or not key.triton):
            fixed = cpu_variants.without_atomics(row.candidate)
            return fixed if key.deterministic else row.candidate
        plan = MoePlan.of(row.candidate)
        require_runnable(plan, key.layer, chip)
    # Under an older Triton than the row's, the default is faster.
    if plan.multiplies_eight_rows and key.prepacked and not workload.has_eight_row_mma:
        return _default(workload)
    return plan.in_fixed_order() if key.deterministic else plan


def _default(workload: Workload) -> MoePlan:
    from moetune.kernels.ops.moe.tuning.heuristics import default_plan

    return default_plan(workload)
