"""What the router's survey times, most valuable first."""

from itertools import zip_longest
from typing import NamedTuple

from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.router.cost_model import estimate_us
from moetune.kernels.ops.router.enumeration import all_plans
from moetune.kernels.ops.router.heuristics import filling_plans, promising_plans, shortlist
from moetune.kernels.ops.router.variants import RouterPlan
from moetune.kernels.runtime import tables
from moetune.kernels.shapes import RouterShape
from tests.bench.router_sizes import SHIPPED, TRAINING

H100 = Chip("sm_90", 132)
OURS, TORCH = "moetune", "torch"
TILES_PER_SHIPPED_SIZE = 100
TILES_BEFORE_TRAINING = 12
PLANS_PER_TILE = 3
MOST_ESTIMATED_LOSS = 1.8


class Trial(NamedTuple):
    """`entrant` is OURS, TORCH, which has no plan, or the name of a rival to `run_router`."""

    shape: RouterShape
    plan: RouterPlan | None
    entrant: str = OURS


def batches(rivals=()):
    """Lists of trials. Those of one list share a GEMM kernel, whatever their token counts."""
    wider = [wider_candidates(shape) for shape in SHIPPED]
    in_turns = [plans for turn in zip_longest(*wider) for plans in turn if plans]
    early = TILES_BEFORE_TRAINING * len(SHIPPED)
    trials = [
        *(Trial(shape, plan) for shape in SHIPPED for plan in shipped_plan(shape)),
        *(Trial(shape, plan) for shape in SHIPPED for plan in shortlist(shape, H100)),
        *(Trial(shape, None, TORCH) for shape in SHIPPED + TRAINING),
        *(trial for tile in in_turns[:early] for trial in tile),
        *(Trial(shape, plan) for shape in TRAINING for plan in shortlist(shape, H100)),
        *(
            Trial(shape, plan, rival)
            for rival in rivals
            for shape in SHIPPED
            for plan in shipped_plan(shape) + promising_plans(shape, H100)[:1]
        ),
        *(trial for tile in in_turns[early:] for trial in tile),
    ]
    by_kernel = {}
    for trial in dict.fromkeys(trials):
        kernel = trial.shape.layer(), trial.plan and trial.plan.variant, trial.entrant
        by_kernel.setdefault(kernel, []).append(trial)
    return list(by_kernel.values())


def shipped_plan(shape):
    """A list of the plan that the shipped table has for a size, if it has one."""
    row, _ = tables.find_row(str(tables.SHIPPED["router"]), H100, shape)
    return [RouterPlan.of(row.candidate, shape)] if row else []


def wider_candidates(shape):
    """For each of the space's most promising tiles, the trials of its best splits.

    The heights take turns, so that the cost model's errors cannot shut one out.
    """

    def estimate(plan):
        return estimate_us(plan, shape, H100)

    tiles = dict.fromkeys(plan.variant for plan in all_plans(shape, H100))
    pipelined = (tile for tile in tiles if tile.num_stages > 1)
    ranked = sorted(
        (sorted(filling_plans(tile, shape, H100), key=estimate) for tile in pipelined),
        key=lambda plans: estimate(plans[0]),
    )
    by_height = {}
    for plans in ranked:
        if estimate(plans[0]) <= MOST_ESTIMATED_LOSS * estimate(ranked[0][0]):
            by_height.setdefault(plans[0].variant.block_m, []).append(plans[:PLANS_PER_TILE])
    in_turns = [plans for turn in zip_longest(*by_height.values()) for plans in turn if plans]
    return [[Trial(shape, plan) for plan in plans] for plans in in_turns[:TILES_PER_SHIPPED_SIZE]]
