"""Estimates a router plan's time on an H100, well enough to rank the default's shortlist.

The GEMM is bound by reading its inputs, by an SM's work, or by one program's chain of steps.
`tests.bench.router_fit` fits the rates to the timings of `tests.bench.router_survey`.
"""

import math
from collections.abc import Mapping

from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.launch import next_power_of_2
from moetune.kernels.ops.router.enumeration import shared_bytes
from moetune.kernels.ops.router.launch import selection_for
from moetune.kernels.ops.router.variants import SPLIT, RouterPlan, RouterVariant
from moetune.kernels.shapes import FP32, RouterShape

# One SM's time, by instruction and bits of a value. `value_ps` loads and prepares a value of a
# tile, `product_ps` is a multiply-add, and `step_us` is the least that a step takes. A program
# that runs alone overlaps none of these, and takes `alone` times as long.
RATES: Mapping[str, float] = {
    "memory.byte_ps": 0.34,
    "memory.latency_us": 0.66,
    "mma.32.value_ps": 56,
    "mma.32.product_ps": 1.1,
    "mma.32.step_us": 0.16,
    "mma.32.alone": 0.78,
    "mma.16.value_ps": 22,
    "mma.16.product_ps": 0.067,
    "mma.16.step_us": 0.02,
    "mma.16.alone": 0.9,
    "wgmma.32.value_ps": 58,
    "wgmma.32.product_ps": 1.5,
    "wgmma.32.step_us": 0.2,
    "wgmma.32.alone": 0.64,
    "wgmma.16.value_ps": 20,
    "wgmma.16.product_ps": 0.079,
    "wgmma.16.step_us": 0.089,
    "wgmma.16.alone": 0.79,
    "gemm.program_us": 0.11,
    "gemm.start_us": 1.6,
    "fused.round_us": 0.18,
    "fused.score_ns": 2.3,
    "split.partial_ps": 2.1,
    "split.chained_partial_ns": 0.15,
    "select.start_us": 1.1,
    "select.program_us": 0.073,
    "select.round_us": 0.055,
    "select.barrier_us": 0.086,
    "select.score_ns": 8.4,
    "select.warp_round_ns": 3.5,
}
SCHEDULERS = 4
MOST_RESIDENT_PROGRAMS = 32
REGISTERS = 2**16


def estimate_us(
    plan: RouterPlan, shape: RouterShape, chip: Chip, rates: Mapping[str, float] = RATES
) -> float:
    tile, splits = plan.variant, plan.splits
    if not tile.multiplies:
        return _select_us(tile, shape, chip, rates)
    total = _gemm_us(plan, shape, chip, rates)
    if tile.family == SPLIT:
        selection = selection_for(shape.token, shape.expert, splits)
        partials = splits * shape.expert
        total += _select_us(selection, shape, chip, rates)
        total += shape.token * partials * rates["split.partial_ps"] * 1e-6
        total += selection.block_m * partials * rates["split.chained_partial_ns"] * 1e-3
    return total


def _gemm_us(
    plan: RouterPlan, shape: RouterShape, chip: Chip, rates: Mapping[str, float]
) -> float:
    tile, bits = plan.variant, 32 if shape.dtype == FP32 else 16
    kind = f"{'wgmma' if tile.block_m >= 64 and tile.warps >= 4 else 'mma'}.{bits}"
    steps = math.ceil(math.ceil(shape.model_dim / tile.block_k) / plan.splits)
    values, sums = (tile.block_m + tile.block_e) * tile.block_k, tile.block_m * tile.block_e
    work_us = 1e-6 * (
        values * rates[f"{kind}.value_ps"] + sums * tile.block_k * rates[f"{kind}.product_ps"]
    )
    lone_step_us = max(
        rates[f"{kind}.step_us"] + work_us * rates[f"{kind}.alone"] * _idleness(tile),
        rates["memory.latency_us"] / max(tile.num_stages - 1, 1),
    )
    program_us = rates["gemm.program_us"] + steps * lone_step_us
    if tile.family != SPLIT:
        scores_us = sums / (32 * tile.warps) * rates["fused.score_ns"] * 1e-3
        program_us += shape.topk * (rates["fused.round_us"] + scores_us)

    per_sm = math.ceil(plan.programs(shape) / chip.cu_num)
    read_bytes = (shape.token + shape.expert) * shape.model_dim * bits / 8
    return rates["gemm.start_us"] + _overlapped(
        read_bytes * rates["memory.byte_ps"] * 1e-6,
        per_sm * steps * work_us,
        math.ceil(per_sm / _resident_programs(tile, shape, chip)) * program_us,
    )


def _select_us(
    tile: RouterVariant, shape: RouterShape, chip: Chip, rates: Mapping[str, float]
) -> float:
    width = next_power_of_2(shape.expert)
    per_thread = max(tile.block_m * width / (32 * tile.warps), 1)
    # A thread holds up to four neighbouring scores. A row that spans warps needs barriers.
    spans_warps = tile.warps > 1 and width > 32 * min(per_thread, 4)
    rows_per_thread = max(per_thread / max(width / 32, 4), 1)
    scores_us = per_thread * rates["select.score_ns"] * 1e-3
    round_us = rates["select.round_us"] + spans_warps * rates["select.barrier_us"] + scores_us
    shuffles_us = rows_per_thread * (1 + spans_warps) * rates["select.warp_round_ns"] * 1e-3
    warp_round_us = scores_us / SCHEDULERS + shuffles_us
    # The softmax costs about as much as one more round.
    rounds = shape.topk + 1
    per_sm = math.ceil(math.ceil(shape.token / tile.block_m) / chip.cu_num)
    return rates["select.start_us"] + _overlapped(
        rounds * round_us,
        per_sm * rounds * tile.warps * warp_round_us,
        per_sm * rates["select.program_us"],
    )


def _idleness(tile: RouterVariant) -> float:
    """How much slower a program is than an SM, for having too few warps."""
    return max(SCHEDULERS / tile.warps, 1)


def _resident_programs(tile: RouterVariant, shape: RouterShape, chip: Chip) -> int:
    threads, registers = 32 * tile.warps, tile.block_m * tile.block_e
    if shape.dtype == FP32:  # It holds each sum twice, and both parts of the tokens' tile.
        registers = 2 * (registers + tile.block_m * tile.block_k)
    registers = min(32 * threads + registers, 255 * threads)
    by_memory = chip.shared_bytes // shared_bytes(tile, shape, chip)
    return max(min(REGISTERS // registers, by_memory, MOST_RESIDENT_PROGRAMS), 1)


def _overlapped(*bounds: float) -> float:
    """The bounds overlap imperfectly, so one that is near the largest adds to it."""
    return math.pow(sum(bound**4 for bound in bounds), 1 / 4)
