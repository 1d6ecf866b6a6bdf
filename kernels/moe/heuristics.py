"""Heuristics: the default plan, which runs with no tuned row, and a search's warm starts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from moetune.kernels.chips import Chip
from moetune.kernels.moe.enumeration import (
    fused_variants,
    gemv_variants,
    persistent_variants,
    sorted_variants,
)
from moetune.kernels.moe.specs import LayerSpec
from moetune.kernels.moe.variants import FUSED, SCALED, GemmVariant, MoePlan

SORTED, FP8 = "sorted", "fp8"

# Pairs of kernels that did well on an H100, best first, by kind of weights and largest block_m.
# They come from the layers of the shipped table. A layer takes the nearest variants that it has.
Starts = dict[int, tuple[tuple[str, str], ...]]
_SIXTEEN_BIT: Starts = {
    1: (
        ("gemv_t{}x2x2048_w4_s1", "gemv_t{}x4x256_w4_s3_r8"),
        ("gemv_t{}x2x4096_w4_s1", "gemv_t{}x4x1024_w4_s1_r2"),
    ),
    48: (
        ("swap_t{}x32x128_w4_s4", "swap_t{}x64x128_w4_s4_tma"),
        ("swap_t{}x64x128_w4_s3_tma", "swap_t{}x128x128_w4_s3_tma"),
    ),
    80: (
        ("tile_t{}x64x64_w4_s4_tma", "tile_t{}x128x64_w4_s4_tma"),
        ("swap_t{}x64x128_w4_s3", "swap_t{}x64x128_w4_s3_tma"),
    ),
    128: (
        ("tile_t{}x128x64_w8_s4_g8_tail", "tile_t{}x256x64_w8_s4_g8_tma_tail"),
        ("tile_t{}x128x64_w8_s4_tma_tail", "tile_t{}x256x64_w8_s4_tma"),
    ),
    160: (("swap_t{}x64x64_w8_s5_g8_tma", "tile_t{}x256x64_w8_s4_g8_tma"),),
}
_FP8: Starts = {
    1: (
        ("gemv_t{}x4x1024_w4_s7", "gemv_t{}x16x256_w4_s1_r8"),
        ("gemv_t{}x8x1024_w8_s7", "gemv_t{}x64x256_w8_s1_r8"),
    ),
    48: (
        ("swap_t{}x64x256_w4_s3_tma", "swap_t{}x64x256_w4_s3_g1024_r4"),
        ("swap_t{}x128x128_w8_s4_tma", "swap_t{}x128x256_w4_s3_r4"),
    ),
    160: (
        ("tile_t{}x128x128_w8_s5_tma", "tile_t{}x64x256_w4_s3_g1024_r16_tma_tail"),
        ("tile_t{}x64x128_w4_s4_tma", "tile_t{}x128x256_w8_s3_g1024_r8_tma_tail"),
    ),
}
_ARRANGED: Starts = {
    1: (("gemv_t{}x4x2048_w4_s1", "gemv_t{}x16x256_w4_s1_r4"),),
    32: (
        ("swap_t{}x32x256_w4_s3", "swap_t{}x64x512_w4_s3_r8"),
        ("swap_t{}x64x128_w4_s3", "swap_t{}x128x128_w4_s3"),
        ("swap_t{}x128x128_w4_s3", "swap_t{}x64x512_w4_s3_r16"),
    ),
    80: (
        ("swap_t{}x32x128_w4_s3", "swap_t{}x64x512_w4_s3_r16"),
        ("swap_t{}x64x128_w8_s4", "swap_t{}x128x128_w4_s3"),
    ),
    160: (
        ("swap_t{}x64x128_w8_s4_tail", "swap_t{}x128x128_w4_s3_g8_tail"),
        ("swap_t{}x64x128_w4_s3_tail", "swap_t{}x128x512_w8_s3_r8_tail"),
    ),
    256: (("swap_t{}x64x128_w8_s4_g8_tail", "swap_t{}x128x128_w8_s4_g8_tail"),),
}
# Not measured: small tiles that fit every chip.
_PORTABLE: Starts = {
    1: (("gemv_t{}x4x1024_w4_s1", "gemv_t{}x8x256_w4_s1_r4"),),
    160: (
        ("tile_t{}x64x64_w4_s2", "tile_t{}x128x64_w4_s2"),
        ("swap_t{}x32x128_w4_s2", "swap_t{}x64x128_w4_s2"),
    ),
}
# Not measured either: the tiles that AITER's own MXFP4 kernels use most.
_SCALED: Starts = {160: (("scaled_t{}x64x256_w4_s2", "scaled_t{}x128x256_w4_s2"),)}


@dataclass(frozen=True)
class Workload:
    """One call's work: a layer on a chip, with its weights `arranged` or plain.

    `family` names kernels that pair only with each other. Those of SORTED mix freely.
    """

    layer: LayerSpec
    chip: Chip
    arranged: bool
    tokens: int
    global_experts: int
    family: str = SORTED

    @property
    def tokens_per_expert(self) -> float:
        return self.tokens * self.layer.topk / self.global_experts

    def variants(self, stage: int, block_m: int) -> tuple[GemmVariant, ...]:
        gemm = self.layer.gemm(stage, self.arranged)
        if block_m == 1:
            return gemv_variants(stage, self.layer.topk, gemm, self.chip)
        place = stage, block_m, self.layer, self.chip, self.arranged
        if self.family == FUSED:
            return fused_variants(*place)
        if self.family == FP8:
            return persistent_variants(*place, fp8=True)
        tiles = sorted_variants(stage, block_m, gemm, self.chip, self.family == SCALED)
        return tiles + persistent_variants(*place) * (self.family == SORTED)


def default_plan(workload: Workload) -> MoePlan:
    """The plan that runs with no tuned row. It sums in a fixed order."""
    return starting_plans(workload, default_block_m(workload), atomic=False)[0]


def default_block_m(workload: Workload) -> int:
    # The interpreter is slow at gemv's tiny programs.
    if workload.tokens == 1 and workload.chip.arch != "cpu":
        return 1
    largest = 128 if workload.chip.hopper and workload.layer.quant != "fp8_block" else 64
    roomy = (block_m for block_m in (16, 32, 64) if block_m >= 1.5 * workload.tokens_per_expert)
    return next(roomy, largest)


def starting_plans(workload: Workload, block_m: int, *, atomic: bool) -> list[MoePlan]:
    gemm = workload.layer.gemm(1, workload.arranged)
    if workload.family == SCALED:
        starts = _SCALED
    elif not workload.chip.hopper or (gemm.four_bit and not gemm.arranged):
        starts = _PORTABLE
    else:
        starts = {2: _SIXTEEN_BIT, 1: _FP8}.get(int(gemm.weight_bytes), _ARRANGED)
    atomic = atomic and block_m > 1
    firsts = workload.variants(1, block_m)
    seconds = [tile for tile in workload.variants(2, block_m) if tile.atomic == atomic]
    return [
        MoePlan(
            _nearest(firsts, GemmVariant.parse(f"moetune_moe1_{first.format(block_m)}")),
            _nearest(seconds, _down_target(second.format(block_m), workload)),
        )
        for first, second in starts[min(size for size in starts if size >= block_m)]
    ]


def _down_target(name: str, workload: Workload) -> GemmVariant:
    target = GemmVariant.parse(f"moetune_moe2_{name}_reduce")
    # A very deep tile of arranged weights pays only where it spans K, and keeps its tokens.
    if workload.arranged and workload.layer.inter_dim > target.block_k > 256:
        return replace(target, block_n=128, block_k=128, repeat=1)
    return target


def _nearest(variants: Sequence[GemmVariant], target: GemmVariant) -> GemmVariant:
    def place(tile: GemmVariant) -> list[float]:
        sizes = tile.block_n, tile.block_k, tile.warps, tile.num_stages, tile.repeat
        flags = tile.family == target.family, tile.tma, tile.tail, tile.group > 1, tile.group > 8
        return [*map(math.log2, sizes), *flags]

    wanted = place(target)
    return min(variants, key=lambda tile: math.dist(place(tile), wanted))
