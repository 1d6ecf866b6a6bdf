"""The default plan, which runs where no table has a row, and the ranking behind it."""

import math
from dataclasses import replace

from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.launch import next_power_of_2
from moetune.kernels.ops.router import enumeration
from moetune.kernels.ops.router.cost_model import estimate_us
from moetune.kernels.ops.router.variants import FUSED, LIBRARY, SPLIT, RouterPlan, RouterVariant
from moetune.kernels.shapes import FP32, RouterShape

# The cost model ranks only what it was fitted on: these tiles for fp32, narrowed to a router's
# experts. Each is (block_m, block_e, block_k, warps, num_stages).
TILES = (
    (16, 32, 32, 4, 4),
    (16, 32, 64, 2, 4),
    (16, 64, 32, 1, 3),
    (32, 32, 64, 2, 3),
    (32, 64, 32, 2, 4),
    (64, 32, 64, 4, 4),
    (64, 64, 32, 4, 4),
    (128, 64, 32, 8, 4),
    (128, 64, 64, 8, 4),
    (128, 128, 32, 8, 4),
)
# Short tiles read the ground too often to serve more scores than this.
MOST_SCORES = {16: 2**17, 32: 2**19}
FEWEST_PROGRAMS_PER_CU = 0.45
MOST_WARPS_PER_CU = 16
# A router this narrow may be done by a few programs before a second kernel could start.
SHORT_WIDTH = 1024


def default_plan(shape: RouterShape, chip: Chip) -> RouterPlan:
    """On Hopper, the plan that the cost model ranks first. Elsewhere, one of modest size.

    It is never the library's GEMM, whose accuracy depends on torch's TF32 setting.
    """
    return next(plan for plan in promising_plans(shape, chip) if plan.variant.family != LIBRARY)


def promising_plans(shape: RouterShape, chip: Chip) -> list[RouterPlan]:
    """The plans that could be the default, best first."""
    if chip.hopper:
        return sorted(shortlist(shape, chip), key=lambda plan: estimate_us(plan, shape, chip))
    plans = enumeration.all_plans(shape, chip)
    return sorted(plans, key=lambda plan: _distance_from_modest(plan, shape, chip))


def shortlist(shape: RouterShape, chip: Chip) -> list[RouterPlan]:
    if not shape.grounded:
        return enumeration.selecting_plans(shape)
    plans = []
    for tile in dict.fromkeys(_adapted(sizes, shape, chip) for sizes in TILES):
        too_short = shape.token * shape.expert > MOST_SCORES.get(tile.block_m, math.inf)
        if too_short or not enumeration.is_practical(tile, shape, chip):
            continue
        plans += filling_plans(tile, shape, chip)
        fused = RouterPlan(replace(tile, family=FUSED))
        is_spread = fused.programs(shape) >= FEWEST_PROGRAMS_PER_CU * chip.cu_num
        if tile.block_e >= shape.expert and (is_spread or shape.model_dim <= SHORT_WIDTH):
            plans.append(fused)
    return plans


def filling_plans(tile: RouterVariant, shape: RouterShape, chip: Chip) -> list[RouterPlan]:
    """A tile with each split of K that about fills the chip, or else with the nearest one."""
    plans = [RouterPlan(tile, ksplit) for ksplit in enumeration.ksplits(tile, shape, chip)]
    fewest = FEWEST_PROGRAMS_PER_CU * chip.cu_num
    most = MOST_WARPS_PER_CU * chip.cu_num / tile.warps
    enough = [plan for plan in plans if plan.programs(shape) >= fewest] or plans[-2:]
    return [plan for plan in enough if plan.programs(shape) <= most] or enough[:1]


def _adapted(sizes: tuple[int, ...], shape: RouterShape, chip: Chip) -> RouterVariant:
    block_m, block_e, block_k, warps, stages = sizes
    block_e = min(block_e, enumeration.spanning_width(shape, chip))
    busy_warps = block_m * block_e // (enumeration.FEWEST_ACCUMULATORS * chip.warp_size)
    # 16-bit values take as many bytes a step as fp32's do.
    block_k *= 1 if shape.dtype == FP32 else 2
    return RouterVariant(SPLIT, block_m, block_e, block_k, min(warps, busy_warps), stages)


def _distance_from_modest(plan: RouterPlan, shape: RouterShape, chip: Chip) -> float:
    """How far a plan is, in doublings, from mid-sized tiles that give a CU about seven warps."""
    tile = plan.variant
    if not tile.multiplies:
        scores = tile.block_m * next_power_of_2(shape.expert)
        return 4 + abs(math.log2(scores / 512)) + (tile.warps != 4)
    tallest = 128 if shape.token * shape.expert >= 2**19 else 64
    ratios = (
        plan.programs(shape) * tile.warps / max(7 * chip.cu_num, 1),
        tile.block_m / min(max(shape.token / 2, 16), tallest),
        tile.block_e / min(max(shape.expert, 8), 64),
        tile.block_k / 64,
        tile.warps / max(tile.block_m / 16, 2),
        tile.num_stages / 2,
    )
    extras = plan.non_temporal + (tile.family == SPLIT) / 2
    return sum(abs(math.log2(ratio)) for ratio in ratios) + extras
