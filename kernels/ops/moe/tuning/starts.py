"""Pairs of kernels that did well on an H100. They start a search, and the default is one."""

import math
from collections.abc import Sequence
from dataclasses import replace

from moetune.kernels.ops.moe.tuning.workload import Workload
from moetune.kernels.ops.moe.variants import SCALED, GemmVariant, MoePlan

# By kind of weights and largest block_m, best first. A layer takes the nearest variants that it
# has, and leaves out a persistent pair that it cannot run.
Starts = dict[int, tuple[tuple[str, str], ...]]
_WIDE_PERSISTENT = "persistent_t{}x128x128_w8_s4_g8", "persistent_t{}x256x128_w8_s4_g8_r4"
_NARROW_PERSISTENT = "persistent_t{}x64x128_w8_s4_g8", _WIDE_PERSISTENT[1]
_SIXTEEN_BIT: Starts = {
    1: (
        ("gemv_t{}x2x2048_w4_s1", "gemv_t{}x4x256_w4_s3_r8"),
        ("gemv_t{}x2x1024_w4_s4", "gemv_t{}x16x128_w4_s1_r8"),
    ),
    48: (
        ("swap_t{}x32x128_w4_s4", "swap_t{}x128x128_w4_s3_tma"),
        ("swap_t{}x32x256_w4_s4", "swap_t{}x64x128_w4_s4_tma"),
    ),
    80: (("tile_t{}x64x64_w4_s4_tma", "tile_t{}x128x64_w4_s4_g8_tma"), _NARROW_PERSISTENT),
    128: (
        ("tile_t{}x128x64_w8_s4_g8_tail", "tile_t{}x256x64_w8_s4_g8_tma_tail"),
        _WIDE_PERSISTENT,
    ),
    160: (
        _WIDE_PERSISTENT,
        _NARROW_PERSISTENT,
        ("tile_t{}x64x64_w4_s5_g8", "tile_t{}x128x64_w8_s5_g1024"),
    ),
}
_FP8: Starts = {
    1: (
        ("gemv_t{}x4x1024_w4_s7", "gemv_t{}x16x256_w4_s1_r8"),
        ("gemv_t{}x8x512_w4_s1", "gemv_t{}x16x256_w4_s1_r8"),
    ),
    48: (
        ("swap_t{}x64x256_w4_s3_tma", "swap_t{}x128x256_w4_s3_r4"),
        ("swap_t{}x32x256_w4_s5", "swap_t{}x64x256_w4_s3_r4"),
    ),
    80: (("tile_t{}x64x128_w4_s3_tma_tail", "tile_t{}x64x256_w4_s3_g8_r16_tma_tail"),),
    160: (_WIDE_PERSISTENT,),
}
_ARRANGED: Starts = {
    1: (
        ("gemv_t{}x8x1024_w4_s2", "gemv_t{}x16x256_w4_s1_r4"),
        ("gemv_t{}x2x1024_w4_s1", "gemv_t{}x4x256_w4_s1_r4"),
    ),
    16: (
        ("swap_t{}x32x256_w4_s3", "swap_t{}x64x256_w4_s3_r8"),
        ("swap_t{}x64x128_w4_s3", "swap_t{}x64x256_w4_s3_r8"),
        ("swap_t{}x32x128_w4_s5", "swap_t{}x64x128_w4_s4"),
    ),
    80: (_WIDE_PERSISTENT, ("swap_t{}x64x128_w4_s4", "swap_t{}x64x256_w4_s3_r16")),
    160: (
        _WIDE_PERSISTENT,
        ("swap_t{}x64x128_w8_s4_g8_tail", "swap_t{}x128x128_w8_s3_g8_tail"),
    ),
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


def has_measured_starts(workload: Workload) -> bool:
    return workload.chip.hopper and workload.arranged == workload.layer.gemm(1).four_bit


def starting_plans(workload: Workload, block_m: int, *, atomic: bool) -> list[MoePlan]:
    gemm = workload.layer.gemm(1, workload.arranged)
    if workload.family == SCALED:
        starts = _SCALED
    elif not has_measured_starts(workload):
        starts = _PORTABLE
    else:
        starts = {2: _SIXTEEN_BIT, 1: _FP8}.get(int(gemm.weight_bytes), _ARRANGED)
    atomic = atomic and block_m > 1
    firsts = workload.variants(1, block_m)
    seconds = [tile for tile in workload.variants(2, block_m) if tile.atomic == atomic]
    plans = []
    for first, second in starts[min(size for size in starts if size >= block_m)]:
        gate_up = _nearest(firsts, GemmVariant.parse(f"moetune_moe1_{first.format(block_m)}"))
        down = _nearest(seconds, _down_target(second.format(block_m), workload))
        if gate_up and down:
            plans.append(MoePlan(gate_up, down))
    return plans


def _down_target(name: str, workload: Workload) -> GemmVariant:
    """Keeping tokens on chip for several tiles pays only where K is short."""
    target = GemmVariant.parse(f"moetune_moe2_{name}_reduce")
    if target.block_m > 1 and target.repeat > 4 and workload.layer.inter_dim > target.block_k:
        return replace(target, block_n=128, block_k=128, repeat=1, tma=False)
    return target


def _nearest(variants: Sequence[GemmVariant], target: GemmVariant) -> GemmVariant | None:
    def place(tile: GemmVariant) -> list[float]:
        sizes = tile.block_n, tile.block_k, tile.warps, tile.num_stages, tile.repeat
        flags = tile.family == target.family, tile.tma, tile.tail, tile.group > 1, tile.group > 8
        return [*map(math.log2, sizes), *flags]

    wanted, alike = place(target), (t for t in variants if t.persistent == target.persistent)
    return min(alike, key=lambda tile: math.dist(place(tile), wanted), default=None)
