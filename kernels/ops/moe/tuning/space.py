"""The search space of one MoE shape: every candidate that a sweep may try."""

import math
from dataclasses import replace
from functools import lru_cache
from itertools import product

from moetune.kernels.candidates import Group, Option, Space
from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.specs import GemmSpec, LayerSpec
from moetune.kernels.ops.moe.tuning.enumeration import accumulators, shared_bytes
from moetune.kernels.ops.moe.tuning.heuristics import default_plan
from moetune.kernels.ops.moe.tuning.starts import starting_plans
from moetune.kernels.ops.moe.tuning.workload import FP8, SORTED, Workload
from moetune.kernels.ops.moe.variants import FUSED, GEMV, SCALED, SWAP, TILE, GemmVariant
from moetune.kernels.shapes import MoeShape

BLOCKS_M = (16, 32, 48, 64, 80, 128, 144, 160)
KSPLITS = (2, 4, 8)
MOST_GEMV_TOKENS = 8
# Programs for each compute unit. With more, the chip is full without a split of K.
FULL_CHIP = 8


def moe_space(shape: MoeShape, chip: Chip, *, deterministic: bool = False) -> Space:
    """The space of a shape. A `deterministic` one holds no atomic sum."""
    layer = LayerSpec.of(shape)
    workload = Workload(layer, chip, layer.arranges(chip), shape.token, shape.global_experts)
    blocks_m = _blocks_m(workload)
    default = default_plan(workload)
    # Tuning often finds a block that just holds an expert, where the default allows for skew.
    usual = max(default.gate_up.block_m, min(math.ceil(1.1 * workload.tokens_per_expert), 128))
    nearby = sorted(blocks_m, key=lambda block_m: max(block_m / usual, usual / block_m))
    groups = [
        group
        for block_m in blocks_m
        for each in _families(workload, block_m, deterministic)
        for group in _groups(each, block_m, deterministic)
    ]
    starts = [
        plan
        for block_m in nearby[:3]
        for each in _families(workload, block_m, deterministic)
        for plan in starting_plans(each, block_m, atomic=not deterministic)
    ]
    return Space(
        tuple(groups),
        default.candidate(),
        starts=tuple(dict.fromkeys(plan.candidate() for plan in starts)),
    )


def _blocks_m(workload: Workload) -> list[int]:
    """The block_m values to try: from an eighth of an expert's tokens up to all the tokens."""
    covering = next((block_m for block_m in BLOCKS_M if block_m >= workload.tokens), BLOCKS_M[-1])
    least = min(workload.tokens_per_expert / 8, 64)
    blocks_m = [block_m for block_m in BLOCKS_M if least <= block_m <= covering]
    return [1] * (workload.tokens <= MOST_GEMV_TOKENS) + blocks_m


def _families(workload: Workload, block_m: int, deterministic: bool) -> list[Workload]:
    """The workload for each family that can serve it."""
    others = [] if block_m == 1 else [SCALED, FP8, *[FUSED] * (not deterministic)]
    offered = [replace(workload, family=family) for family in others]
    return [*(w for w in offered if w.variants(1, block_m) and w.variants(2, block_m)), workload]


def _groups(workload: Workload, block_m: int, deterministic: bool) -> list[Group]:
    is_gemv, layer = block_m == 1, workload.layer
    # NVIDIA's pipelined copies take no eviction policy, and only gemv loads without them.
    non_temporals = (False, True) if is_gemv or workload.chip.amd else (False,)
    blocks = min(
        workload.tokens * layer.topk, layer.experts * -(-workload.tokens_per_expert // block_m)
    )
    has_idle_units = blocks * -(-layer.inter_dim // 64) < FULL_CHIP * workload.chip.cu_num
    ksplits = [0]
    if has_idle_units and not is_gemv and workload.family in (SORTED, SCALED):
        ksplits += [ksplit for ksplit in KSPLITS if ksplit * 256 <= layer.model_dim]
    groups = []
    for ksplit, non_temporal in product(ksplits, non_temporals):
        stages = tuple(
            _options(
                workload.variants(stage, block_m),
                layer.gemm(stage, workload.arranged, non_temporal),
                workload.chip,
                splits=stage == 1 and ksplit > 0,
                deterministic=deterministic,
            )
            for stage in (1, 2)
        )
        family = GEMV if is_gemv else workload.family
        groups.append(Group(family, block_m, stages, ksplit, non_temporal))
    return groups


@lru_cache(256)
def _options(
    variants: tuple[GemmVariant, ...],
    gemm: GemmSpec,
    chip: Chip,
    *,
    splits: bool,
    deterministic: bool,
) -> tuple[Option, ...]:
    suffix = "_split" * splits + "_nt" * gemm.non_temporal
    return tuple(
        Option(tile.name, _features(tile, gemm, chip), _compile_name(tile) + suffix)
        for tile in variants
        if not (deterministic and tile.atomic) and not (splits and tile.persistent)
    )


def _compile_name(tile: GemmVariant) -> str:
    return tile.name if tile.family == GEMV else tile.compiled().name


def _features(tile: GemmVariant, gemm: GemmSpec, chip: Chip) -> dict[str, float]:
    knobs = ("block_n", "block_k", "warps", "num_stages", "repeat")
    if tile.family == GEMV:
        return {f"gemv.{knob}": getattr(tile, knob) for knob in knobs}
    return {
        **{
            knob: float(getattr(tile, knob)) for knob in (*knobs, "group", "tma", "tail", "atomic")
        },
        "swap": float(tile.family == SWAP),
        **({tile.family: 1.0} if tile.family not in (TILE, SWAP) else {}),
        **({"fp8": 1.0} if tile.fp8 else {}),
        "accumulators": accumulators(tile, gemm, chip),
        "shared_bytes": shared_bytes(tile, gemm, chip),
    }
