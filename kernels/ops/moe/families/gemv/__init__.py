"""The `gemv` family: matrix-vector products for a few tokens."""

from collections.abc import Iterator
from itertools import product

from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.family import Family, Workload, starts_in
from moetune.kernels.ops.moe.specs import CHUNK, GemmSpec
from moetune.kernels.ops.moe.tiling import (
    KNOBS,
    NO_TMA,
    format_refusal,
    gemv_splits,
    has_mma_gemv,
    up_to,
)
from moetune.kernels.ops.moe.variants import GEMV, GemmVariant, Stages

MOST_MMA_SPLITS = 4

# The pairs that did well on an H100, by the bits of a weight.
_MEASURED: dict[int, tuple[tuple[str, str], ...]] = {
    16: (
        ("gemv_t1x2x2048_w4_s1", "gemv_t1x4x256_w4_s3_r8"),
        ("gemv_t1x2x1024_w4_s4", "gemv_t1x16x128_w4_s1_r8"),
    ),
    8: (
        ("gemv_t1x4x1024_w4_s7", "gemv_t1x16x256_w4_s1_r8"),
        ("gemv_t1x8x512_w4_s1", "gemv_t1x16x256_w4_s1_r8"),
    ),
    4: (
        ("gemv_t1x8x1024_w4_s2", "gemv_t1x16x256_w4_s1_r4"),
        ("gemv_t1x2x1024_w4_s1", "gemv_t1x4x256_w4_s1_r4"),
    ),
}
_MEASURED_MMA = (
    ("gemv_t1x8x128_w4_s4_mma", "gemv_t1x8x128_w4_s4_r8_mma"),
    ("gemv_t1x8x256_w1_s4_mma", "gemv_t1x8x128_w4_s6_r8_mma"),
    ("gemv_t1x8x256_w2_s4_mma", "gemv_t1x16x128_w4_s4_r8_mma"),
    ("gemv_t1x32x256_w4_s4_mma", "gemv_t1x16x256_w4_s3_r4_mma"),
)
_PORTABLE = (("gemv_t1x4x1024_w4_s1", "gemv_t1x8x256_w4_s1_r4"),)


def _takes_mma(workload: Workload) -> bool:
    return workload.has_eight_row_mma and has_mma_gemv(workload.layer.gemm(1, prepacked=True))


def _starts(workload: Workload, block_m: int) -> list[Stages]:
    pairs = _MEASURED[workload.layer.format.bits] if workload.is_measured else _PORTABLE
    if workload.is_measured and _takes_mma(workload):
        pairs = _MEASURED_MMA
    return starts_in({1: pairs}, block_m)


def _variants(workload: Workload, stage: int, block_m: int) -> tuple[GemmVariant, ...]:
    """The variants to try. Stage 2 takes `repeat` experts at a time."""
    if block_m != 1:
        return ()
    gemm, chip = workload.layer.gemm(stage, workload.prepacked), workload.chip
    choices = [1] if stage == 1 else up_to((1, 2, 4, 8), workload.layer.topk)
    listed = _mma_variants if _takes_mma(workload) else _fma_variants
    tiles = (tile for repeat in choices for tile in listed(stage, repeat, gemm, chip))
    return tuple(tile for tile in tiles if not _refusal(tile, gemm, chip))


def _fma_variants(stage: int, repeat: int, gemm: GemmSpec, chip: Chip) -> Iterator[GemmVariant]:
    """They have no pipeline, and unroll `num_stages` steps."""
    for block_n, block_k, warps in product(
        (2, 4, 8, 16, 32, 64), up_to((128, 256, 512, 1024, 2048, 4096), gemm.k), (4, 8)
    ):
        values = gemm.halves * repeat * block_n * block_k // (warps * chip.warp_size)
        steps = -(-gemm.k // block_k)
        if 8 <= values <= 256 and (steps <= 32 or block_k >= 2048):
            for unroll in sorted({1, steps if steps <= 8 else 4}):
                yield GemmVariant(stage, GEMV, 1, block_n, block_k, warps, unroll, repeat=repeat)


def _mma_variants(stage: int, repeat: int, gemm: GemmSpec, chip: Chip) -> Iterator[GemmVariant]:
    for block_n, block_k, warps, stages in product(
        (4, 8, 16, 32), up_to((128, 256), gemm.k), (1, 2, 4), (3, 4, 6)
    ):
        tile = GemmVariant(
            stage, GEMV, 1, block_n, block_k, warps, stages, repeat=repeat, mma=True
        )
        if 0.5 <= gemv_splits(tile, gemm) <= min(MOST_MMA_SPLITS, max(gemm.k // block_k, 1)):
            yield tile


def _refusal(tile: GemmVariant, gemm: GemmSpec, chip: Chip) -> str | None:
    if reason := format_refusal(tile, gemm, least_depth=CHUNK, spans_scales=False):
        return reason
    if tile.tma:
        return NO_TMA
    is_whole = tile.block_m == 1 and tile.repeat.bit_count() == 1 and not tile.atomic
    return None if is_whole else "gemv takes one token, and sums its experts itself"


def _pair_refusal(gate_up: GemmVariant, down: GemmVariant) -> str | None:
    is_pair = gate_up.family == down.family
    return None if is_pair else "a gemv stage pairs only with another, since they do not sort"


GEMV_FAMILY = Family(
    names=(GEMV,),
    variants={GEMV: _variants},
    refusal=_refusal,
    starts=_starts,
    launch_module=f"{__name__}.launch",
    pair_refusal=_pair_refusal,
    features=lambda tile, gemm, chip: {f"gemv.{knob}": getattr(tile, knob) for knob in KNOBS},
    compiled=lambda tile: tile,  # Its `repeat` is a compile-time constant.
    is_pipelined=lambda tile: tile.mma,
)
