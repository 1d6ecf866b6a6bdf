"""The `tile`, `swap` and `scaled` kernels: a grouped GEMM with a program for each tile."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product

from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.family import SORTED, Family, StartTable, Workload, starts_in
from moetune.kernels.ops.moe.specs import CHUNK, GemmSpec
from moetune.kernels.ops.moe.tiling import (
    MOST_ACCUMULATORS,
    accumulators,
    in_each_order,
    mma_refusal,
    shared_bytes,
    up_to,
)
from moetune.kernels.ops.moe.variants import SCALED, SWAP, TILE, GemmVariant, Stages

# The rows of Hopper's wgmma instruction.
WARPGROUP_ROWS = 64

# The pairs that did well on an H100, by the bits of a weight.
_MEASURED: dict[int, StartTable] = {
    16: {
        16: (
            ("swap_t{}x32x128_w4_s4", "swap_t{}x128x128_w4_s3_tma"),
            ("swap_t{}x32x256_w4_s4", "swap_t{}x64x128_w4_s4_tma"),
        ),
        # With any larger tile, two programs would not fit in an SM's shared memory.
        48: (("swap_t{}x32x128_w4_s4", "swap_t{}x64x128_w4_s4_tma"),),
        80: (("tile_t{}x64x64_w4_s4_tma", "tile_t{}x128x64_w4_s4_g8_tma"),),
        128: (("tile_t{}x128x64_w8_s4_g8_tail", "tile_t{}x256x64_w8_s4_g8_tma_tail"),),
        160: (("tile_t{}x64x64_w4_s5_g8", "tile_t{}x128x64_w8_s5_g1024"),),
    },
    8: {
        48: (
            ("swap_t{}x64x256_w4_s3_tma", "swap_t{}x128x256_w4_s3_r4"),
            ("swap_t{}x32x256_w4_s5", "swap_t{}x64x256_w4_s3_r4"),
        ),
        80: (("tile_t{}x64x128_w4_s3_tma_tail", "tile_t{}x64x256_w4_s3_g8_r16_tma_tail"),),
        160: (),
    },
    4: {
        8: (
            ("swap_t{}x64x128_w4_s3", "swap_t{}x128x128_w4_s3"),
            ("swap_t{}x32x256_w4_s4", "swap_t{}x64x512_w4_s3_r8"),
            ("swap_t{}x32x128_w4_s4", "swap_t{}x64x128_w4_s4"),
            ("swap_t{}x16x256_w2_s4", "swap_t{}x32x256_w2_s4"),
        ),
        16: (
            ("swap_t{}x32x256_w4_s3", "swap_t{}x64x256_w4_s3_r8"),
            ("swap_t{}x64x128_w4_s3", "swap_t{}x64x256_w4_s3_r8"),
            ("swap_t{}x32x128_w4_s5", "swap_t{}x64x128_w4_s4"),
        ),
        80: (("swap_t{}x64x128_w4_s4", "swap_t{}x64x256_w4_s3_r16"),),
        160: (("swap_t{}x64x128_w8_s4_g8_tail", "swap_t{}x128x128_w8_s3_g8_tail"),),
    },
}
# Not measured: small tiles that fit every chip.
_PORTABLE: StartTable = {
    160: (
        ("tile_t{}x64x64_w4_s2", "tile_t{}x128x64_w4_s2"),
        ("swap_t{}x32x128_w4_s2", "swap_t{}x64x128_w4_s2"),
    ),
}
# Not measured either: the tiles that AITER's own MXFP4 kernels use most.
_SCALED: StartTable = {160: (("scaled_t{}x64x256_w4_s2", "scaled_t{}x128x256_w4_s2"),)}


def _starts(workload: Workload, block_m: int) -> list[Stages]:
    table = _MEASURED[workload.layer.format.bits] if workload.is_measured else _PORTABLE
    starts = []
    for start in starts_in(table, block_m):
        down = start.down
        # Keeping tokens on chip for many tiles pays only where K is short.
        if down.repeat > 4 and workload.layer.inter_dim > down.block_k:
            down = replace(down, block_n=128, block_k=128, repeat=1, tma=False)
        starts.append(Stages(start.gate_up, down))
    return starts


def _scaled_refusal(tile: GemmVariant, gemm: GemmSpec, chip: Chip) -> str | None:
    if not _has_scaled_mma(gemm, chip):
        return "scaled kernels need gfx950, and mxfp4 or mxfp4_a8"
    return mma_refusal(tile, gemm, chip, least_depth=CHUNK, height_step=16)


def _scaled_pair_refusal(gate_up: GemmVariant, down: GemmVariant) -> str | None:
    is_pair = gate_up.family == down.family
    return None if is_pair else "a scaled stage pairs only with another, since they pack rows"


def _has_scaled_mma(gemm: GemmSpec, chip: Chip) -> bool:
    """Whether the chip multiplies this GEMM's operands without unpacking them."""
    return chip.arch == "gfx950" and gemm.format.mx_activations


def _list_variants(
    workload: Workload, stage: int, block_m: int, *, scaled: bool
) -> tuple[GemmVariant, ...]:
    """The `tile` and `swap` variants, or else the `scaled` ones."""
    gemm = workload.layer.gemm(stage, workload.prepacked)
    if block_m == 1 or (scaled and not _has_scaled_mma(gemm, workload.chip)):
        return ()
    return _variants(stage, block_m, gemm, workload.chip, scaled)


@lru_cache(256)
def _variants(
    stage: int, block_m: int, gemm: GemmSpec, chip: Chip, scaled: bool
) -> tuple[GemmVariant, ...]:
    depths = (64, 128, 256) if gemm.weight_bytes == 2 else (128, 256, 512)
    widths, warp_counts = (32, 64, 128) if gemm.gated else (64, 128, 256), [4, 8]
    if block_m < 16:  # Narrow tiles of two warps spread a few experts more evenly over the chip.
        widths, warp_counts = (widths[0] // 2, *widths[:2]), [2, 4]
    tiles = (
        GemmVariant(stage, family, block_m, block_n, block_k, warps, stages)
        for family, block_n, block_k, warps, stages in product(
            (SCALED,) if scaled else (TILE, SWAP),
            up_to(widths, gemm.n),
            up_to(depths if chip.has_wgmma or scaled else (64, 128, 256), max(gemm.k, 128)),
            warp_counts,
            (2, 3, 4, 5) if chip.has_wgmma else (2, 3),
        )
    )
    fitting = (tile for tile in tiles if _fits(tile, gemm, chip))
    variants = (variant for tile in fitting for variant in _schedules(tile, gemm, chip))
    refusal = _scaled_refusal if scaled else mma_refusal
    return tuple(variant for variant in variants if not refusal(variant, gemm, chip))


def _fits(tile: GemmVariant, gemm: GemmSpec, chip: Chip) -> bool:
    width = gemm.halves * tile.block_n
    if chip.has_wgmma and gemm.prepacked:  # Only the swapped operand can come from registers.
        fills_warps = tile.family == SWAP and width >= 16 * tile.warps
    elif chip.has_wgmma:
        height = width if tile.family == SWAP else tile.main_band
        fills_warps = height >= WARPGROUP_ROWS and (tile.warps == 4 or width >= 128)
    else:
        fills_warps = tile.main_band * width >= 128 * tile.warps
    return (
        (fills_warps or (tile.family == SWAP and tile.warps == 4 and gemm.n < WARPGROUP_ROWS))
        and accumulators(tile, gemm, chip) <= MOST_ACCUMULATORS
        and shared_bytes(tile, gemm, chip) <= chip.shared_bytes
    )


def _schedules(tile: GemmVariant, gemm: GemmSpec, chip: Chip) -> Iterator[GemmVariant]:
    """One tile's ways to load, to order its programs and to sum."""
    tails = [False]
    if tile.block_m >= 64 and tile.block_m == tile.main_band:
        tails = [False, True] if tile.stage == 1 else [True]
    repeats = [1] if tile.num_stages > 2 or not chip.has_wgmma else []
    if tile.stage == 2 and gemm.k <= tile.block_k:
        repeats = up_to((1, 4, 8, 16), -(-gemm.n // tile.block_n))
        if tile.num_stages > 2:  # A single step has no pipeline to deepen.
            repeats = repeats[1:]
    for ordered, repeat, tma, tail in product(in_each_order(tile), repeats, (False, True), tails):
        yield replace(ordered, repeat=repeat, tma=tma, tail=tail)


TILED_FAMILY = Family(
    names=(TILE, SWAP),
    variants={SORTED: partial(_list_variants, scaled=False)},
    refusal=mma_refusal,
    starts=_starts,
    launch_module=f"{__name__}.launch",
    takes_ksplit=True,
)
SCALED_FAMILY = Family(
    names=(SCALED,),
    variants={SCALED: partial(_list_variants, scaled=True)},
    refusal=_scaled_refusal,
    starts=lambda workload, block_m: starts_in(_SCALED, block_m),
    launch_module=f"{__name__}.launch",
    pair_refusal=_scaled_pair_refusal,
    takes_ksplit=True,
)
