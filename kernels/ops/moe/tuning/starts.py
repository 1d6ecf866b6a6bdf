"""A group's variants, and the plans among them that a search begins with."""

import math
from collections.abc import Sequence

from moetune.kernels.ops.moe.families import FAMILIES
from moetune.kernels.ops.moe.family import SORTED
from moetune.kernels.ops.moe.plans import MoePlan
from moetune.kernels.ops.moe.variants import GemmVariant
from moetune.kernels.ops.moe.workload import Workload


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
    leading: list[MoePlan] = []
    others: list[MoePlan] = []
    for family in (family for family in FAMILIES if group in family.variants):
        firsts, seconds = (family.variants[group](workload, stage, block_m) for stage in (1, 2))
        is_atomic = atomic and any(tile.atomic for tile in seconds)
        seconds = tuple(tile for tile in seconds if tile.atomic == is_atomic)
        for start in family.starts(workload, block_m) if firsts and seconds else ():
            plan = MoePlan(_nearest(firsts, start.gate_up), _nearest(seconds, start.down))
            (leading if start.leads else others).append(plan)
    return leading + others


def _nearest(variants: Sequence[GemmVariant], target: GemmVariant) -> GemmVariant:
    def place(tile: GemmVariant) -> list[float]:
        sizes = tile.block_n, tile.block_k, tile.warps, tile.num_stages, tile.repeat
        flags = tile.family == target.family, tile.tma, tile.tail, tile.group > 1, tile.group > 8
        return [*map(math.log2, sizes), *flags]

    wanted = place(target)
    return min(variants, key=lambda tile: math.dist(place(tile), wanted))
