"""The `gemv` family: matrix-vector products for a few tokens."""

from itertools import product

from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.family import Family, Workload, starts_in
from moetune.kernels.ops.moe.specs import CHUNK, GemmSpec
from moetune.kernels.ops.moe.tiling import KNOBS, NO_TMA, format_refusal, up_to
from moetune.kernels.ops.moe.variants import GEMV, GemmVariant, Stages

# The pairs that did well on an H100, by the bits of a weight.
_MEASURED = {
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
_PORTABLE = (("gemv_t1x4x1024_w4_s1", "gemv_t1x8x256_w4_s1_r4"),)


def _starts(workload: Workload, block_m: int) -> list[Stages]:
    pairs = _MEASURED[workload.layer.format.bits] if workload.is_measured else _PORTABLE
    return starts_in({1: pairs}, block_m)


def _variants(workload: Workload, stage: int, block_m: int) -> tuple[GemmVariant, ...]:
    """The variants to try. They unroll `num_stages` steps, and stage 2 takes `repeat` experts."""
    if block_m != 1:
        return ()
    gemm, chip = workload.layer.gemm(stage, workload.prepacked), workload.chip
    choices = [1] if stage == 1 else up_to((1, 2, 4, 8), workload.layer.topk)
    variants = []
    for block_n, block_k, warps, repeat in product(
        (2, 4, 8, 16, 32, 64), up_to((128, 256, 512, 1024, 2048, 4096), gemm.k), (4, 8), choices
    ):
        values = gemm.halves * repeat * block_n * block_k // (warps * chip.warp_size)
        steps = -(-gemm.k // block_k)
        if 8 <= values <= 256 and (steps <= 32 or block_k >= 2048):
            for unroll in sorted({1, steps if steps <= 8 else 4}):
                tile = GemmVariant(stage, GEMV, 1, block_n, block_k, warps, unroll, repeat=repeat)
                variants.append(tile)
    return tuple(tile for tile in variants if not _refusal(tile, gemm, chip))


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
    is_pipelined=False,
)
