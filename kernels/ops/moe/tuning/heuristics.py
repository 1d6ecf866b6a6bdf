"""The default plan, which runs where no table has a row. It sums in a fixed order."""

from dataclasses import replace
from math import inf

from moetune.kernels.ops.moe.plans import MoePlan
from moetune.kernels.ops.moe.tuning.cost_model import estimate_us
from moetune.kernels.ops.moe.tuning.starts import starting_plans
from moetune.kernels.ops.moe.variants import GEMV
from moetune.kernels.ops.moe.workload import Workload

# The cost model ranks only what it was fitted on: these heights for each number of bits in a
# weight, and these tokens an expert for each height.
BLOCKS_M = {16: (16, 32, 80, 128), 8: (16, 32, 64, 128), 4: (16, 32, 48, 80, 128)}
LOADS = {16: (0, 24), 32: (3, 48), 48: (8, 72), 64: (8, inf), 80: (12, 160), 128: (30, inf)}
MOST_GEMV_TOKENS = 4
KSPLIT = 4


def default_plan(workload: Workload) -> MoePlan:
    """On Hopper, the start that the cost model ranks first.

    Elsewhere, the first start of the lowest block with ample room for an expert's tokens.
    """
    if workload.is_measured and (plans := shortlist(workload)):
        return min(plans, key=lambda plan: estimate_us(plan, workload))
    # The interpreter is slow at gemv's tiny programs.
    if workload.tokens == 1 and workload.chip.arch != "cpu":
        return starting_plans(workload, 1, GEMV)[0]
    roomy = (block_m for block_m in (16, 32) if block_m >= 1.5 * workload.tokens_per_expert)
    return starting_plans(workload, next(roomy, 64))[0]


def shortlist(workload: Workload) -> list[MoePlan]:
    """The plans among which the cost model chooses the default."""
    gemm = workload.layer.gemm(1)
    plans = starting_plans(workload, 1, GEMV) if workload.tokens <= MOST_GEMV_TOKENS else []
    for block_m in BLOCKS_M[gemm.format.bits]:
        least, most = LOADS[block_m]
        is_filled = block_m == 16 or 2 * workload.tokens > block_m
        if is_filled and least <= workload.tokens_per_expert <= most:
            starts = starting_plans(workload, block_m)
            # In taller blocks of 4-bit weights, `swap` only stands in for a persistent kernel.
            plans += starts[:1] if gemm.format.four_bit and block_m > 16 else starts
    can_split = [plan for plan in plans if plan.gate_up.block_m == 16 and gemm.k >= 256 * KSPLIT]
    return plans + [replace(plan, ksplit=KSPLIT) for plan in can_split]
