"""The plans that a search begins with, and the default, which runs where no table has a row."""

from collections.abc import Sequence
from dataclasses import replace
from math import dist, inf, log2

from moetune.kernels.ops.moe.families import FAMILIES
from moetune.kernels.ops.moe.family import SORTED, Workload
from moetune.kernels.ops.moe.plans import MoePlan
from moetune.kernels.ops.moe.tuning.cost_model import estimate_us
from moetune.kernels.ops.moe.variants import GEMV, GemmVariant

# The cost model ranks only what it was fitted on: these heights for each number of bits in a
# weight, and these tokens an expert for each height.
BLOCKS_M = {16: (16, 32, 80, 128), 8: (16, 32, 64, 128), 4: (8, 16, 32, 48, 80, 128)}
LOADS = {
    8: (0, 4),
    16: (0, 24),
    32: (3, 48),
    48: (8, 72),
    64: (8, inf),
    80: (12, 160),
    128: (30, inf),
}
MOST_GEMV_TOKENS = 4
KSPLIT = 4
# On 16-bit experts this narrow, blocks of 32 lose in a way that the cost model does not see: by
# 9% or more at a width of 192, and by about 6% at 256.
NARROW_INTER_DIM = 256


def default_plan(workload: Workload) -> MoePlan:
    """A plan that sums in a fixed order. On Hopper, the start that the cost model ranks first.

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
    blocks_m = [
        size for size in BLOCKS_M[gemm.format.bits] if size > 8 or workload.has_eight_row_mma
    ]
    if gemm.format.bits == 16 and workload.layer.inter_dim <= NARROW_INTER_DIM:
        blocks_m.remove(32)
    for block_m in blocks_m:
        least, most = LOADS[block_m]
        is_filled = block_m == blocks_m[0] or 2 * workload.tokens > block_m
        if is_filled and least <= workload.tokens_per_expert <= most:
            starts = starting_plans(workload, block_m)
            # In taller blocks of 4-bit weights, `swap` only stands in for a persistent kernel.
            plans += starts[:1] if gemm.format.four_bit and block_m > 16 else starts
    lowest = [plan for plan in plans if plan.gate_up.block_m == blocks_m[0]]
    return plans + [replace(plan, ksplit=KSPLIT) for plan in lowest if gemm.k >= 256 * KSPLIT]


def group_variants(
    workload: Workload, group: str, stage: int, block_m: int
) -> tuple[GemmVariant, ...]:
    """One stage's variants from every family in a group of the search space."""
    listers = (family.variants[group] for family in FAMILIES if group in family.variants)
    return tuple(tile for variants in listers for tile in variants(workload, stage, block_m))


def starting_plans(
    workload: Workload, block_m: int, group: str = SORTED, *, atomic: bool = False
) -> list[MoePlan]:
    """The layer's nearest variants to each of the families' starts, best first.

    With `atomic`, stage 2 sums atomically in the families that can.
    """
    families = (family for family in FAMILIES if group in family.variants)
    plans = []
    for family in sorted(families, key=lambda family: not family.leads(workload, block_m)):
        firsts, seconds = (family.variants[group](workload, stage, block_m) for stage in (1, 2))
        is_atomic = atomic and any(tile.atomic for tile in seconds)
        seconds = tuple(tile for tile in seconds if tile.atomic == is_atomic)
        for start in family.starts(workload, block_m) if firsts and seconds else ():
            plans.append(MoePlan(_nearest(firsts, start.gate_up), _nearest(seconds, start.down)))
    return plans


def _nearest(variants: Sequence[GemmVariant], target: GemmVariant) -> GemmVariant:
    def place(tile: GemmVariant) -> list[float]:
        sizes = tile.block_n, tile.block_k, tile.warps, tile.num_stages, tile.repeat
        flags = tile.family == target.family, tile.tma, tile.tail, tile.group > 1, tile.group > 8
        return [*map(log2, sizes), *flags]

    wanted = place(target)
    return min(variants, key=lambda tile: dist(place(tile), wanted))
