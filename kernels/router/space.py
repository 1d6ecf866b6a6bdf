"""The search space of one router size, and the heuristic that picks its default."""

import math
from itertools import product

from triton import cdiv, next_power_of_2

from moetune.kernels.candidates import Group, Option, Space
from moetune.kernels.chips import Chip
from moetune.kernels.router.launch import selection_for
from moetune.kernels.router.variants import (
    FUSED,
    LIBRARY,
    SELECT,
    SPLIT,
    RouterPlan,
    RouterVariant,
)
from moetune.kernels.shapes import FP32, RouterShape

BLOCKS_M = (16, 32, 64, 128)
SELECT_BLOCKS_M = (1, 4, 16, 64)
KSPLITS = (2, 4, 8, 16, 32, 64)
MOST_ACCUMULATORS = 64
MOST_SCORES = 2**14


def router_space(shape: RouterShape, chip: Chip) -> Space:
    groups: dict[tuple[str, int, int, bool], list[Option]] = {}
    plans = _plans(shape, chip)
    for plan in plans:
        settings = plan.variant.family, plan.variant.block_m, plan.ksplit, plan.non_temporal
        groups.setdefault(settings, []).append(_option(plan, shape))
    starts = [
        min(kind, key=lambda plan: _distance_from_ideal(plan, shape, chip))
        for kind in _by_family_and_block(plans)
    ]
    starts.sort(key=lambda plan: _distance_from_ideal(plan, shape, chip))
    return Space(
        tuple(
            Group(family, block_m, (tuple(options),), ksplit, non_temporal)
            for (family, block_m, ksplit, non_temporal), options in groups.items()
        ),
        default_plan(shape, chip).candidate(),
        starts=tuple(plan.candidate() for plan in starts),
    )


def default_plan(shape: RouterShape, chip: Chip) -> RouterPlan:
    """The plan that runs with no tuned row.

    It is never the library's GEMM, whose accuracy depends on torch's TF32 setting.
    """
    plans = (plan for plan in _plans(shape, chip) if plan.variant.family != LIBRARY)
    return min(plans, key=lambda plan: _distance_from_ideal(plan, shape, chip))


def _plans(shape: RouterShape, chip: Chip) -> list[RouterPlan]:
    family = LIBRARY if shape.grounded else SELECT
    plans = [
        RouterPlan(RouterVariant(family, block_m, warps=warps))
        for block_m, warps in product(SELECT_BLOCKS_M, (1, 4))
        if block_m * next_power_of_2(shape.expert) <= MOST_SCORES // 8 * warps
        and (shape.dtype == FP32 or not shape.grounded)
    ]
    for tile in _tiles(shape, chip) if shape.grounded else ():
        programs = cdiv(shape.token, tile.block_m) * cdiv(shape.expert, tile.block_e)
        most = min(cdiv(shape.model_dim, tile.block_k), 8 * max(chip.cu_num, 1) // programs)
        ksplits = [0, *(ksplit for ksplit in KSPLITS if ksplit <= most and tile.family == SPLIT)]
        # NVIDIA's pipelined copies take no eviction policy.
        non_temporals = (False, True) if chip.amd or tile.num_stages == 1 else (False,)
        plans += [RouterPlan(tile, *settings) for settings in product(ksplits, non_temporals)]
    return plans


def _tiles(shape: RouterShape, chip: Chip) -> list[RouterVariant]:
    all_experts = max(next_power_of_2(shape.expert), 8 if chip.hopper else 16)
    widths = [
        (SPLIT, width) for width in sorted({min(all_experts, most) for most in (32, 64, 128)})
    ]
    tiles = []
    for (family, block_e), block_m, block_k, warps, stages in product(
        [(FUSED, all_experts), *widths],
        BLOCKS_M,
        (32, 64, 128),
        (1, 2, 4, 8),
        (1, 3, 4) if chip.hopper else (1, 2),
    ):
        sums = block_m * block_e / (warps * chip.warp_size)
        # fp32 keeps two more copies of the ground's tile, split in two parts.
        rows = max(stages - 1, 1) * (block_m + block_e) + 2 * block_e
        if (
            block_m <= max(next_power_of_2(shape.token), 16)
            and 4 <= sums <= MOST_ACCUMULATORS
            and (block_m + block_e) * block_k <= 128 * warps * chip.warp_size
            and 4 * rows * block_k <= chip.shared_bytes
        ):
            tiles.append(RouterVariant(family, block_m, block_e, block_k, warps, stages))
    return tiles


def _by_family_and_block(plans: list[RouterPlan]) -> list[list[RouterPlan]]:
    """The plans in groups that each give the search one start. The library's form one group."""
    kinds: dict[tuple[str, int], list[RouterPlan]] = {}
    for plan in plans:
        tile = plan.variant
        kinds.setdefault((tile.family, tile.block_m * tile.multiplies), []).append(plan)
    return list(kinds.values())


def _distance_from_ideal(plan: RouterPlan, shape: RouterShape, chip: Chip) -> float:
    """How far a plan's settings are from those that did well on an H100, in doublings."""
    tile = plan.variant
    if not tile.multiplies:
        scores = tile.block_m * next_power_of_2(shape.expert)
        return 4 + abs(math.log2(scores / 512)) + (tile.warps != 4)
    programs = cdiv(shape.token, tile.block_m) * cdiv(shape.expert, tile.block_e)
    ratios = (
        programs * max(plan.ksplit, 1) * tile.warps / max(7 * chip.cu_num, 1),
        tile.block_m
        / min(max(shape.token / 2, 16), 128 if shape.token * shape.expert >= 2**19 else 64),
        tile.block_e / min(max(shape.expert, 8), 64),
        tile.block_k / 64,
        tile.warps / max(tile.block_m / 16, 2),
        tile.num_stages / (4 if chip.hopper else 2),
    )
    extras = plan.non_temporal + (tile.family == SPLIT) / 2
    return sum(abs(math.log2(ratio)) for ratio in ratios) + extras


def _option(plan: RouterPlan, shape: RouterShape) -> Option:
    tile = plan.variant
    key = tile.name + "_nt" * plan.non_temporal
    if tile.family == SPLIT:
        selection = selection_for(shape.token, shape.expert, max(plan.ksplit, 1))
        key += f"_{plan.ksplit}_{selection.block_m}"
    knobs = ("block_e", "block_k", "warps", "num_stages") if tile.multiplies else ("warps",)
    return Option(tile.name, {knob: getattr(tile, knob) for knob in knobs}, key)
