"""Estimates a plan's time on an H100, well enough to rank the default's shortlist.

A GEMM is bound by reading its experts, by its programs' work, or by one program's chain of
loads. `tests.bench.cost_model` fits the rates to recorded timings.
"""

import math
from collections.abc import Mapping

from moetune.kernels.ops.moe.family import Workload
from moetune.kernels.ops.moe.plans import MoePlan
from moetune.kernels.ops.moe.variants import GEMV, PERSISTENT, GemmVariant

BYTES_PER_US = 3e6
# Experts get unequal shares, and a block's height is rounded up to one that its kernel has.
HEIGHT_OVER_MEAN = 1.4
# One SM's time, by family and bits of a weight. `weight_ps` loads and decodes a weight, and
# `product_ps` multiplies it by one token. The last `tail` programs of an SM run with none beside.
RATES: Mapping[str, float] = {
    "gemv.4.weight_ps": 24,
    "gemv.8.weight_ps": 15,
    "gemv.16.weight_ps": 42,
    "gemv.program_us": 0.043,
    "gemv.tail": 6.5,
    "tiled.4.weight_ps": 11,
    "tiled.8.weight_ps": 8.9,
    "tiled.16.weight_ps": 34,
    "tiled.4.product_ps": 0.17,
    "tiled.8.product_ps": 0.36,
    "tiled.16.product_ps": 0.13,
    "tiled.program_us": 0.27,
    "tiled.tail": 0.37,
    "tiled.step_us": 0.74,
    "tiled.start_us": 3,
    "tiled.split_us": 3,
    "persistent.4.weight_ps": 5.6,
    "persistent.8.weight_ps": 1.7,
    "persistent.16.weight_ps": 14,
    "persistent.4.product_ps": 0.27,
    "persistent.8.product_ps": 0.3,
    "persistent.16.product_ps": 0.26,
    "persistent.program_us": 1.4,
    "persistent.tail": 0.55,
    "persistent.start_us": 6.9,
}


def estimate_us(plan: MoePlan, workload: Workload, rates: Mapping[str, float] = RATES) -> float:
    splits = max(plan.ksplit, 1)
    total = _gemm_us(plan.gate_up, splits, workload, rates)
    total += _gemm_us(plan.down, 1, workload, rates)
    return total + rates["tiled.split_us"] if splits > 1 else total


def _gemm_us(
    tile: GemmVariant, splits: int, workload: Workload, rates: Mapping[str, float]
) -> float:
    layer, gemm = workload.layer, workload.layer.gemm(tile.stage)
    family = tile.family if tile.family in (GEMV, PERSISTENT) else "tiled"

    def rate(name: str) -> float:
        by_bits = rates.get(f"{family}.{gemm.format.bits}.{name}")
        return by_bits or rates.get(f"{family}.{name}", 0.0)

    slots = layer.experts * workload.tokens_per_expert
    active = layer.experts * -math.expm1(-workload.tokens_per_expert)
    blocks = active + max(slots / tile.block_m - active / 2, 0)
    if family == GEMV:  # It also works through the slots that belong to other ranks.
        blocks = workload.tokens * layer.topk
    height: float = tile.block_m
    if family == PERSISTENT or tile.tail:
        height = min(max(HEIGHT_OVER_MEAN * slots / blocks, 16), height)

    steps = math.ceil(gemm.k / tile.block_k) / splits
    weights = gemm.halves * tile.block_n * tile.block_k * steps
    tile_us = weights * (rate("weight_ps") + rate("product_ps") * height) * 1e-6
    tile_us += rate("program_us")
    tiles = blocks * math.ceil(gemm.n / tile.block_n) * splits
    bounds = (
        active * gemm.rows * gemm.k * gemm.weight_bytes / BYTES_PER_US,
        tile_us * (tiles / workload.chip.cu_num + rate("tail")),
        steps * rate("step_us"),
    )
    # The bounds overlap imperfectly, so one that is near the largest adds to it.
    return rate("start_us") + math.pow(sum(bound**3 for bound in bounds), 1 / 3)
