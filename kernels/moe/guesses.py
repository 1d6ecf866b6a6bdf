"""Plans that need no tuning: the default, and good places for a search to start."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from moetune.kernels.chips import Chip
from moetune.kernels.moe.menu import gemv_variants, sorted_variants
from moetune.kernels.moe.specs import LayerSpec
from moetune.kernels.moe.variants import Plan, Variant

# Kernels that did well on an H100, best first, by kind of weights and largest block_m. Each is
# an ideal: a layer takes the nearest variant that it has.
Ideals = dict[int, tuple[tuple[str, str], ...]]
_WIDE: Ideals = {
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
_FP8: Ideals = {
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
_ARRANGED: Ideals = {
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
}
# Not measured: small tiles that fit every chip.
_PORTABLE: Ideals = {
    1: (("gemv_t{}x4x1024_w4_s1", "gemv_t{}x8x256_w4_s1_r4"),),
    160: (
        ("tile_t{}x64x64_w4_s2", "tile_t{}x128x64_w4_s2"),
        ("swap_t{}x32x128_w4_s2", "swap_t{}x64x128_w4_s2"),
    ),
}


@dataclass(frozen=True)
class Load:
    """One call's work: a layer on a chip, with its weights `arranged` or plain."""

    layer: LayerSpec
    chip: Chip
    arranged: bool
    tokens: int
    global_experts: int

    @property
    def tokens_per_expert(self) -> float:
        return self.tokens * self.layer.topk / self.global_experts

    def variants(self, stage: int, block_m: int) -> tuple[Variant, ...]:
        gemm = self.layer.gemm(stage, self.arranged)
        if block_m == 1:
            return gemv_variants(stage, self.layer.topk, gemm, self.chip)
        return sorted_variants(stage, block_m, gemm, self.chip)


def default_plan(load: Load) -> Plan:
    """By tokens per expert. It sums in a fixed order, so its output is the same every time."""
    return guesses(load, default_block_m(load), atomic=False)[0]


def default_block_m(load: Load) -> int:
    if load.tokens == 1 and load.chip.arch != "cpu":  # an interpreter is slow at tiny programs
        return 1
    largest = 128 if load.chip.hopper and load.layer.quant != "fp8_block" else 64
    roomy = (block_m for block_m in (16, 32, 64) if block_m >= 1.5 * load.tokens_per_expert)
    return next(roomy, largest)


def guesses(load: Load, block_m: int, *, atomic: bool) -> list[Plan]:
    gemm = load.layer.gemm(1, load.arranged)
    if not load.chip.hopper or (gemm.mxfp4 and not gemm.arranged):
        ideals = _PORTABLE
    else:
        ideals = {2: _WIDE, 1: _FP8}.get(int(gemm.weight_bytes), _ARRANGED)
    atomic = atomic and block_m > 1
    firsts = load.variants(1, block_m)
    seconds = [tile for tile in load.variants(2, block_m) if tile.atomic == atomic]
    return [
        Plan(
            _nearest(firsts, Variant.parse(f"moetune_moe1_{first.format(block_m)}")),
            _nearest(seconds, Variant.parse(f"moetune_moe2_{second.format(block_m)}_reduce")),
        )
        for first, second in ideals[min(size for size in ideals if size >= block_m)]
    ]


def _nearest(variants: Sequence[Variant], ideal: Variant) -> Variant:
    def place(tile: Variant) -> list[float]:
        sizes = tile.block_n, tile.block_k, tile.warps, tile.stages, tile.repeat
        flags = tile.family == ideal.family, tile.tma, tile.tail, tile.group > 1, tile.group > 8
        return [*map(math.log2, sizes), *flags]

    wanted = place(ideal)
    return min(variants, key=lambda tile: math.dist(place(tile), wanted))
