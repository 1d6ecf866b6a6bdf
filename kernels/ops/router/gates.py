"""The plans for a serving engine's gate: few tokens, and weights that take a few µs to read."""

import math
from itertools import product

from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.launch import cdiv, next_power_of_2
from moetune.kernels.ops.router.enumeration import KSPLITS, shared_bytes, spanning_width
from moetune.kernels.ops.router.variants import (
    LIBRARY,
    PAIRED,
    SPLIT,
    RouterPlan,
    RouterVariant,
    fits_one_program,
)
from moetune.kernels.shapes import RouterShape

# The default. A plug-in leaves such a gate's GEMM to the engine, and routes from its logits.
ENGINES_OWN = RouterPlan(RouterVariant(LIBRARY, 1, warps=1))
# On an H100, deeper or shallower tiles and a lone warp were never faster.
BLOCK_M, BLOCKS_E, BLOCK_K, WARPS = 16, (16, 32), 128, (4, 2, 8)
# The steps along K that a program best takes. With more it waits on memory, and with fewer the
# splits' sums take longer to add.
USUAL_STEPS = 3
MOST_PROGRAMS_PER_CU = 2
MOST_SCORES_PER_THREAD = 32


def all_plans(shape: RouterShape, chip: Chip) -> list[RouterPlan]:
    widths = sorted({min(width, spanning_width(shape, chip)) for width in BLOCKS_E})
    tiles = (
        RouterVariant(family, BLOCK_M, block_e, BLOCK_K, warps, 4 if chip.hopper else 2)
        for block_e, warps in product(widths, WARPS)
        for family in _families(shape, chip, warps)
    )
    plans = (
        RouterPlan(tile, ksplit)
        for tile in tiles
        if shared_bytes(tile, shape, chip) <= chip.shared_bytes
        for ksplit in (0, *KSPLITS)
        if ksplit <= cdiv(shape.model_dim, tile.block_k)
    )
    most = MOST_PROGRAMS_PER_CU * max(chip.cu_num, 1)
    return [plan for plan in plans if not plan.ksplit or plan.programs(shape) <= most]


def distance_from_usual(plan: RouterPlan, shape: RouterShape, chip: Chip) -> float:
    """How far a plan is, in doublings, from narrow tiles that take the usual steps."""
    tile = plan.variant
    steps = shape.model_dim / plan.splits / tile.block_k
    ratios = tile.block_e / BLOCKS_E[0], tile.warps / WARPS[0], steps / USUAL_STEPS
    waves = plan.programs(shape) / max(chip.cu_num, 1)
    return sum(abs(math.log2(ratio)) for ratio in ratios) + waves


def _families(shape: RouterShape, chip: Chip, warps: int) -> tuple[str, ...]:
    scores = next_power_of_2(shape.token) * next_power_of_2(shape.expert)
    if not fits_one_program(shape) or scores > MOST_SCORES_PER_THREAD * warps * chip.warp_size:
        return (SPLIT,)
    return PAIRED, SPLIT
