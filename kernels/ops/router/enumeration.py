"""Every plan that a chip can run for one router size."""

from itertools import product

from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.launch import cdiv, next_power_of_2
from moetune.kernels.ops.router.variants import (
    FUSED,
    LIBRARY,
    SELECT,
    SPLIT,
    RouterPlan,
    RouterVariant,
)
from moetune.kernels.shapes import FP32, RouterShape

BLOCKS_M = (16, 32, 64, 128)
BLOCKS_K = (32, 64, 128)
SELECT_BLOCKS_M = (1, 4, 16, 64)
KSPLITS = (2, 4, 8, 16, 32, 64)
FEWEST_ACCUMULATORS, MOST_ACCUMULATORS = 4, 64
MOST_SCORES_PER_WARP = 2048
MOST_PROGRAMS_PER_CU = 8


def all_plans(shape: RouterShape, chip: Chip) -> list[RouterPlan]:
    plans = selecting_plans(shape)
    for tile in _tiles(shape, chip) if shape.grounded else ():
        # NVIDIA's pipelined copies take no eviction policy.
        non_temporals = (False, True) if chip.amd or tile.num_stages == 1 else (False,)
        plans += [
            RouterPlan(tile, ksplit, non_temporal)
            for ksplit, non_temporal in product(ksplits(tile, shape, chip), non_temporals)
        ]
    return plans


def selecting_plans(shape: RouterShape) -> list[RouterPlan]:
    """The plans in which our only kernel is the top-k."""
    family = LIBRARY if shape.grounded else SELECT
    return [
        RouterPlan(RouterVariant(family, block_m, warps=warps))
        for block_m, warps in product(SELECT_BLOCKS_M, (1, 4))
        if block_m * next_power_of_2(shape.expert) <= MOST_SCORES_PER_WARP * warps
        and (shape.dtype == FP32 or not shape.grounded)
    ]


def ksplits(tile: RouterVariant, shape: RouterShape, chip: Chip) -> list[int]:
    if tile.family != SPLIT:
        return [0]
    room = MOST_PROGRAMS_PER_CU * max(chip.cu_num, 1) // RouterPlan(tile).programs(shape)
    most = min(cdiv(shape.model_dim, tile.block_k), room)
    return [0, *(ksplit for ksplit in KSPLITS if ksplit <= most)]


def spanning_width(shape: RouterShape, chip: Chip) -> int:
    """The narrowest `block_e` that holds all the experts."""
    return max(next_power_of_2(shape.expert), 8 if chip.hopper else 16)


def is_practical(tile: RouterVariant, shape: RouterShape, chip: Chip) -> bool:
    """Whether a GEMM's tile gives each thread some work, and fits registers and shared memory."""
    threads, loaded_rows = tile.warps * chip.warp_size, tile.block_m + tile.block_e
    return (
        tile.block_m <= max(next_power_of_2(shape.token), 16)
        and FEWEST_ACCUMULATORS <= tile.block_m * tile.block_e / threads <= MOST_ACCUMULATORS
        and loaded_rows * tile.block_k <= 128 * threads
        and shared_bytes(tile, shape, chip) <= chip.shared_bytes
    )


def shared_bytes(tile: RouterVariant, shape: RouterShape, chip: Chip) -> int:
    """About the most shared memory that a GEMM's program takes."""
    loaded_rows = tile.block_m + tile.block_e
    if chip.has_wgmma and shape.dtype != FP32:
        return 2 * tile.num_stages * loaded_rows * tile.block_k
    # fp32 keeps the low part of the ground's tile too, and off Hopper also its high part.
    part_rows = (1 if chip.has_wgmma else 2) * tile.block_e
    return 4 * (max(tile.num_stages - 1, 1) * loaded_rows + part_rows) * tile.block_k


def _tiles(shape: RouterShape, chip: Chip) -> list[RouterVariant]:
    all_experts = spanning_width(shape, chip)
    split_widths = sorted({min(all_experts, most) for most in (32, 64, 128)})
    tiles = (
        RouterVariant(family, block_m, block_e, block_k, warps, stages)
        for (family, block_e), block_m, block_k, warps, stages in product(
            [(FUSED, all_experts), *((SPLIT, width) for width in split_widths)],
            BLOCKS_M,
            BLOCKS_K,
            (1, 2, 4, 8),
            (1, 3, 4, 6) if chip.hopper else (1, 2),
        )
    )
    return [tile for tile in tiles if is_practical(tile, shape, chip)]
