"""The search space of one MoE shape: every candidate that a sweep may try."""

import math
from functools import lru_cache
from itertools import product

from moetune.kernels.candidates import Group, Option, Space
from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.families import FAMILIES, family_of
from moetune.kernels.ops.moe.family import SORTED, Workload
from moetune.kernels.ops.moe.specs import GemmSpec, LayerSpec
from moetune.kernels.ops.moe.tuning.heuristics import default_plan, group_variants, starting_plans
from moetune.kernels.ops.moe.variants import GemmVariant
from moetune.kernels.shapes import MoeShape

BLOCKS_M = (8, 16, 32, 48, 64, 80, 128, 144, 160)
KSPLITS = (2, 4, 8)
MOST_GEMV_TOKENS = 8
# Programs for each compute unit. With more, the chip is full without a split of K.
FULL_CHIP = 8
# The groups of a block_m, in the order in which a space lists them.
GROUPS = (*(group for family in FAMILIES for group in family.variants if group != SORTED), SORTED)


def moe_space(shape: MoeShape, chip: Chip, *, deterministic: bool = False) -> Space:
    """The space of a shape. A `deterministic` one holds no atomic sum."""
    layer = LayerSpec.of(shape)
    workload = Workload(layer, chip, layer.prepacks(chip), shape.token, shape.global_experts)
    default = default_plan(workload)
    groups = [
        group
        for block_m, name in product(_blocks_m(workload), GROUPS)
        for group in _groups(workload, name, block_m, deterministic)
    ]
    # Tuning often finds a block that just holds an expert, where the default allows for skew.
    usual = max(default.gate_up.block_m, min(math.ceil(1.1 * workload.tokens_per_expert), 128))
    nearby = sorted(_blocks_m(workload), key=lambda block_m: max(block_m / usual, usual / block_m))
    starts = [
        plan.candidate()
        for block_m, name in product(nearby[:3], GROUPS)
        for plan in starting_plans(workload, block_m, name, atomic=not deterministic)
    ]
    return Space(tuple(groups), default.candidate(), starts=tuple(dict.fromkeys(starts)))


def _blocks_m(workload: Workload) -> list[int]:
    """The block_m values to try: from an eighth of an expert's tokens up to all the tokens."""
    # A block of 8 spares the tensor cores' time, which matters only beside decoding weights.
    offered = BLOCKS_M if workload.has_eight_row_mma else BLOCKS_M[1:]
    covering = next((block_m for block_m in offered if block_m >= workload.tokens), offered[-1])
    least = min(workload.tokens_per_expert / 8, 64)
    blocks_m = [block_m for block_m in offered if least <= block_m <= covering]
    return [1, *blocks_m] if workload.tokens <= MOST_GEMV_TOKENS else blocks_m


def _groups(workload: Workload, name: str, block_m: int, deterministic: bool) -> list[Group]:
    """One group's kernels under each split of K and kind of load. Empty if they cannot run."""
    layer, chip = workload.layer, workload.chip
    firsts, seconds = (group_variants(workload, name, stage, block_m) for stage in (1, 2))
    if deterministic:
        seconds = tuple(tile for tile in seconds if not tile.atomic)
    if not (firsts and seconds):
        return []
    splittable = tuple(tile for tile in firsts if family_of(tile).takes_ksplit)
    ksplits = [0, *_ksplits(workload, block_m)] if splittable else [0]
    # NVIDIA's pipelined copies take no eviction policy.
    can_stream = chip.amd or not family_of(firsts[0]).is_pipelined(firsts[0])
    groups = []
    for ksplit, non_temporal in product(ksplits, (False, True) if can_stream else (False,)):
        gate_up, down = (layer.gemm(stage, workload.prepacked, non_temporal) for stage in (1, 2))
        stages = (
            _options(splittable if ksplit else firsts, gate_up, chip, splits=ksplit > 0),
            _options(seconds, down, chip, splits=False),
        )
        groups.append(Group(name, block_m, stages, ksplit, non_temporal))
    return groups


def _ksplits(workload: Workload, block_m: int) -> list[int]:
    """The splits of K to try. There are none if stage 1 fills the chip without."""
    layer = workload.layer
    blocks = min(
        workload.tokens * layer.topk, layer.experts * -(-workload.tokens_per_expert // block_m)
    )
    if blocks * -(-layer.inter_dim // 64) >= FULL_CHIP * workload.chip.cu_num:
        return []
    return [ksplit for ksplit in KSPLITS if ksplit * 256 <= layer.model_dim]


@lru_cache(256)
def _options(
    variants: tuple[GemmVariant, ...], gemm: GemmSpec, chip: Chip, *, splits: bool
) -> tuple[Option, ...]:
    suffix = ("_split" if splits else "") + ("_nt" if gemm.non_temporal else "")
    options = []
    for tile in variants:
        family = family_of(tile)
        compile_key = family.compiled(tile).name + suffix
        options.append(Option(tile.name, family.features(tile, gemm, chip), compile_key))
    return tuple(options)
