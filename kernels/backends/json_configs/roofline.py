"""A roofline estimate of the engines' kernel, which tells the search where to look first.

The constants are round figures for an H100, and none is fitted to a landscape. Only ratios
between configs are used, and the search learns from its trials how far to trust them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from heapq import nsmallest
from itertools import product
from math import ceil, floor, sqrt

import numpy as np
from numpy.typing import NDArray

from moetune.kernels.backends.json_configs.configs import (
    WARP_GROUP_ROWS,
    activation_bytes,
    is_grouped,
    least_shared_memory,
)
from moetune.kernels.candidates import Candidate, Group, Option
from moetune.kernels.shapes import MoeShape

Floats = NDArray[np.floating]
Gemms = Sequence[tuple[int, int]]  # the depth and the columns of each

SMS = 132
HBM_BYTES_PER_US = 3e6
SM_FLOPS_PER_US = 8e8 / SMS  # at 16 bits, and twice that at 8
SM_LOAD_BYTES_PER_US = 64 * 1750  # from L2: 64 bytes a cycle
LOAD_LATENCY_US = 0.7
SM_SHARED_BYTES = 228 * 1024
RESERVED_SHARED_BYTES = 1024  # for each resident block
SM_REGISTERS = 65536
SM_WARPS = 64
THREAD_REGISTERS = 255
OTHER_REGISTERS = 64  # a thread's pointers and operands, beside its accumulators
OLDER_MMA_RATE = 0.6
# The grouped kernel loads a scale for each weight, and widens the weight in about 16 instructions.
REGISTERS_PER_WEIGHT = 2
SM_DEQUANTISED_PER_US = 128 * 1750 / 16

_AXES = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_warps", "num_stages")
STARTS = 2


def with_estimates(shape: MoeShape, groups: Iterable[Group]) -> tuple[Group, ...]:
    """The groups, with the feature `estimate_us` added to options whose features are a config."""
    gemms = (
        (shape.model_dim, shape.inter_dim * (1 + shape.use_g1u1)),
        (shape.inter_dim, shape.model_dim),
    )

    def estimated(group: Group) -> Group:
        own_gemms = [gemms] if len(group.stages) == 1 else [gemms[:1], gemms[1:]]
        return replace(
            group, stages=tuple(map(partial(_estimated, shape), group.stages, own_gemms))
        )

    return tuple(map(estimated, filter(len, groups)))


def fastest(groups: Iterable[Group], count: int = STARTS) -> tuple[Candidate, ...]:
    """The candidates with the lowest estimates, as starts for a search."""
    choices = (
        (group, options)
        for group in groups
        for options in product(*(nsmallest(count, stage, _estimate) for stage in group.stages))
    )
    best = nsmallest(count, choices, key=lambda choice: sum(map(_estimate, choice[1])))
    return tuple(group.candidate(*options) for group, options in best)


def _estimate(option: Option) -> float:
    return option.features["estimate_us"]


def _estimated(shape: MoeShape, options: tuple[Option, ...], gemms: Gemms) -> tuple[Option, ...]:
    axes = np.array([[option.features[name] for name in _AXES] for option in options], float)
    return tuple(
        Option(each.name, {**each.features, "estimate_us": us}, each.compile_key, each.params)
        for each, us in zip(options, _gemms_us(shape, axes, gemms).tolist(), strict=True)
    )


def _gemms_us(shape: MoeShape, axes: Floats, gemms: Gemms) -> Floats:
    m, n, k, warps, stages = axes.T
    width, weight_width = activation_bytes(shape), shape.format.bits / 8
    rows, chance = _rows_per_expert(shape)
    busy_experts = shape.expert * chance[rows > 0].sum()
    row_blocks = shape.expert * np.ceil(rows / m[:, None]) @ chance
    # Scaled products are summed apart before they join the accumulator.
    held = m * n * (1 + (width == 1)) + n * k * REGISTERS_PER_WEIGHT * is_grouped(shape)
    registers = held / (32 * warps) + OTHER_REGISTERS
    config = dict(zip(_AXES, axes.T, strict=True))
    shared = least_shared_memory(config, shape, "sm_90") + RESERVED_SHARED_BYTES
    by_registers = SM_REGISTERS // (32 * warps * np.minimum(registers, THREAD_REGISTERS))
    resident = np.minimum.reduce([SM_SHARED_BYTES // shared, by_registers, SM_WARPS // warps])
    flops_per_us = SM_FLOPS_PER_US * 2 / width * np.where(m < WARP_GROUP_ROWS, OLDER_MMA_RATE, 1)

    def gemm_us(depth: int, columns: int) -> Floats:
        per_sm = row_blocks * np.ceil(columns / n) / SMS
        round_trips = depth / k / np.maximum(stages - 1, 1) + 2
        bounds = (
            busy_experts * depth * columns * weight_width / HBM_BYTES_PER_US,
            _waves(per_sm) * 2 * m * n * depth / flops_per_us,
            _waves(per_sm) * (m * width + n * weight_width) * depth / SM_LOAD_BYTES_PER_US,
            _waves(per_sm) * n * depth * is_grouped(shape) / SM_DEQUANTISED_PER_US,
            _waves(per_sm / np.maximum(resident, 1)) * round_trips * LOAD_LATENCY_US,
        )
        # A soft maximum, since no two limits overlap perfectly.
        return np.cbrt(sum(bound**3 for bound in bounds))

    spilling = np.maximum(registers / THREAD_REGISTERS, 1) ** 4
    return sum(gemm_us(*gemm) for gemm in gemms) * spilling


def _waves(mean: Floats) -> Floats:
    """The expected number of waves. On average, the last one is half empty."""
    return np.maximum(mean + 0.5, 1)


def _rows_per_expert(shape: MoeShape) -> tuple[Floats, Floats]:
    """The row counts that uniform routing is likely to give an expert, and their chances."""
    share = min(shape.topk / shape.global_experts, 1 - 1e-9)
    mean = shape.token * share
    reach = 5 * sqrt(mean) + 2
    rows = np.arange(max(floor(mean - reach), 0), min(ceil(mean + reach), shape.token) + 1.0)
    steps = np.log((shape.token - rows[:-1]) / rows[1:] * share / (1 - share))
    log_chance = np.concatenate([[0.0], steps.cumsum()])
    chance = np.exp(log_chance - log_chance.max())
    return rows, chance / chance.sum()
