"""The plans for a serving engine's gate: few tokens, and weights that take a few µs to read."""

import math
from itertools import product

from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.launch import cdiv, next_power_of_2
from moetune.kernels.ops.router.enumeration import KSPLITS, shared_bytes, spanning_width
from moetune.kernels.ops.router.variants import (
    JOINED,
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
BLOCK_M, BLOCKS_E, BLOCKS_K = 16, (16, 32, 64), (128, 256)
# A lone warp loads least at once, but chooses the experts with no barrier.
WARPS = (4, 8, 1)
MOST_PROGRAMS_PER_CU = 2
MOST_SCORES_PER_THREAD = 32


def all_plans(shape: RouterShape, chip: Chip) -> list[RouterPlan]:
    widths = sorted({min(width, spanning_width(shape, chip)) for width in BLOCKS_E})
    tiles = (
        RouterVariant(family, BLOCK_M, block_e, block_k, warps, 4 if chip.hopper else 2)
        for block_e, block_k, warps in product(widths, BLOCKS_K, WARPS)
        for family in _families(shape, chip, warps)
    )
    plans = (
        RouterPlan(tile, ksplit)
        for tile in tiles
        if shared_bytes(tile, shape, chip) <= chip.shared_bytes
        and (tile.warps > 1 or tile.block_e == widths[0])
        for ksplit in (0, *KSPLITS)
        if ksplit <= cdiv(shape.model_dim, tile.block_k)
    )
    most = MOST_PROGRAMS_PER_CU * max(chip.cu_num, 1)
    return [plan for plan in plans if not plan.ksplit or plan.programs(shape) <= most]


def distance_from_usual(plan: RouterPlan, shape: RouterShape, chip: Chip) -> float:
    """How far a plan is, in doublings, from narrow tiles that have their whole split in flight."""
    tile = plan.variant
    depth = shape.model_dim / plan.splits
    ratios = tile.block_e / BLOCKS_E[0], depth / (tile.block_k * tile.num_stages)
    waves = plan.programs(shape) / max(chip.cu_num, 1)
    return sum(abs(math.log2(ratio)) for ratio in ratios) + waves


def _families(shape: RouterShape, chip: Chip, warps: int) -> tuple[str, ...]:
    scores = next_power_of_2(shape.token) * next_power_of_2(shape.expert)
    if not fits_one_program(shape) or scores > MOST_SCORES_PER_THREAD * warps * chip.warp_size:
        return (SPLIT,)
    return JOINED, PAIRED, SPLIT
