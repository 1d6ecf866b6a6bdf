"""The search space of one router size."""

from moetune.kernels.candidates import Group, Option, Space
from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.router import gates
from moetune.kernels.ops.router.enumeration import all_plans, selecting_plans
from moetune.kernels.ops.router.heuristics import default_plan, promising_plans
from moetune.kernels.ops.router.launch import selection_for
from moetune.kernels.ops.router.variants import PAIRED, SPLIT, RouterPlan
from moetune.kernels.shapes import RouterShape


def router_space(shape: RouterShape, chip: Chip) -> Space:
    if shape.is_gate:
        plans, default = gates.all_plans(shape, chip), gates.ENGINES_OWN
        promising = sorted(plans, key=lambda plan: gates.distance_from_usual(plan, shape, chip))
    else:
        plans, default = all_plans(shape, chip), default_plan(shape, chip)
        promising = promising_plans(shape, chip) + selecting_plans(shape)
    groups: dict[tuple[str, int, int, bool], list[Option]] = {}
    for plan in plans:
        settings = plan.variant.family, plan.variant.block_m, plan.ksplit, plan.non_temporal
        groups.setdefault(settings, []).append(_option(plan, shape))
    return Space(
        tuple(
            Group(family, block_m, (tuple(options),), ksplit, non_temporal)
            for (family, block_m, ksplit, non_temporal), options in groups.items()
        ),
        default.candidate(),
        starts=tuple(plan.candidate() for plan in _starts(promising)),
    )


def _starts(promising: list[RouterPlan]) -> list[RouterPlan]:
    """The most promising plan of each family and height. The library's GEMM gets only one."""
    starts: dict[tuple[str, int], RouterPlan] = {}
    for plan in promising:
        tile = plan.variant
        starts.setdefault((tile.family, tile.block_m if tile.multiplies else 0), plan)
    return list(starts.values())


def _option(plan: RouterPlan, shape: RouterShape) -> Option:
    tile = plan.variant
    key = f"{tile.name}_nt" if plan.non_temporal else tile.name
    if tile.family == SPLIT:
        selection = selection_for(shape.token, shape.expert, plan.splits)
        key += f"_{plan.ksplit}_{selection.block_m}"
    elif tile.family == PAIRED:
        key += f"_{plan.ksplit}_{shape.token}"
    knobs = ("block_e", "block_k", "warps", "num_stages") if tile.multiplies else ("warps",)
    return Option(tile.name, {knob: getattr(tile, knob) for knob in knobs}, key)
