"""Estimates a plan's time on an H100, well enough to rank the default's shortlist.

A GEMM is bound by reading its experts, by its programs' work, or by one program's chain of
loads. `tests.bench.cost_model` fits the rates to recorded timings.
"""

import math
from collections.abc import Mapping

from moetune.kernels.ops.moe.family import Workload
from moetune.kernels.ops.moe.plans import MoePlan
from moetune.kernels.ops.moe.tiling import gemv_splits
from moetune.kernels.ops.moe.variants import GEMV, PERSISTENT, GemmVariant

BYTES_PER_US = 3e6
# Experts get unequal shares, and a block's height is rounded up to one that its kernel has.
HEIGHT_OVER_MEAN = 1.4
# One SM's time, by family and bits of a weight. `weight_ps` loads and decodes a weight, and
# `product_ps` multiplies it by one token. The last `tail` programs of an SM run with none beside.
# `scan_ps` reads a column of the input once more, to find a token's FP8 scale. Where tokens
# share an expert, a gemv reads the share `reread` of its weights from memory again. A family
# that cannot keep memory busy reads more slowly, by `lag`.
RATES: Mapping[str, float] = {
    "gemv.4.weight_ps": 24,
    "gemv.8.weight_ps": 9.5,
    "gemv.16.weight_ps": 24,
    "gemv.program_us": 0.073,
    "gemv.tail": 12,
    "gemv.8.lag": 0.14,
    "gemv.16.lag": 0.033,
    "gemv.reread": 0.33,
    "gemv.scan_ps": 27,
    "mma.reread": 0.31,
    "mma.weight_ps": 17,
    "mma.program_us": 0.073,
    "mma.tail": 0.75,
    "mma.step_us": 0.37,
    "mma.start_us": 2.3,
    "tiled.4.weight_ps": 14,
    "tiled.8.weight_ps": 18,
    "tiled.16.weight_ps": 35,
    "tiled.4.product_ps": 0.063,
    "tiled.8.product_ps": 0.17,
    "tiled.16.product_ps": 0.12,
    "tiled.program_us": 0.23,
    "tiled.tail": 0.58,
    "tiled.step_us": 0.37,
    "tiled.start_us": 3,
    "tiled.split_us": 4.8,
    "persistent.4.weight_ps": 5.8,
    "persistent.8.weight_ps": 1.3,
    "persistent.16.weight_ps": 12,
    "persistent.4.product_ps": 0.26,
    "persistent.8.product_ps": 0.27,
    "persistent.16.product_ps": 0.29,
    "persistent.program_us": 1.3,
    "persistent.tail": 0.65,
    "persistent.lag": 0.034,
    "persistent.start_us": 5.5,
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
    family = "mma" if tile.mma else tile.family if tile.family in (GEMV, PERSISTENT) else "tiled"

    def rate(name: str) -> float:
        by_bits = rates.get(f"{family}.{gemm.format.bits}.{name}")
        return by_bits or rates.get(f"{family}.{name}", 0.0)

    slots = layer.experts * workload.tokens_per_expert
    active = layer.experts * -math.expm1(-workload.tokens_per_expert)
    blocks = active + max(slots / tile.block_m - active / 2, 0)
    if tile.family == GEMV:  # It also works through the slots that belong to other ranks.
        blocks = workload.tokens * layer.topk
    height: float = tile.block_m
    if family == PERSISTENT or tile.tail:
        height = min(max(HEIGHT_OVER_MEAN * slots / blocks, 16), height)

    steps = math.ceil(gemm.k / tile.block_k) / splits
    weights = gemm.halves * tile.block_n * tile.block_k * steps
    tile_us = weights * (rate("weight_ps") + rate("product_ps") * height) * 1e-6
    tile_us += rate("program_us")
    if gemm.format.fp8_scaling == "row":
        tile_us += tile.repeat * gemm.k * rate("scan_ps") * 1e-6
    if tile.mma:  # Its warps split K between them.
        steps /= max(gemv_splits(tile, gemm), 1)
    tiles = blocks * math.ceil(gemm.n / tile.block_n) * splits
    read = (active + rate("reread") * (slots - active)) * (1 + rate("lag"))
    bounds = (
        read * gemm.rows * gemm.k * gemm.weight_bytes / BYTES_PER_US,
        tile_us * (tiles / workload.chip.cu_num + rate("tail")),
        steps * rate("step_us"),
    )
    # The bounds overlap imperfectly, so one that is near the largest adds to it.
    return rate("start_us") + math.pow(sum(bound**3 for bound in bounds), 1 / 3)
