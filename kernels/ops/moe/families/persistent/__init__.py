"""The `persistent` family: warp-specialised GEMMs for Hopper, in Gluon.

One program stays on each SM and takes work from a queue. Its producer warps copy weights and
gathered tokens into a pipeline of buffers in shared memory. Two consumer warpgroups multiply them,
each with half of the tile's weight rows on the MMA's M axis. The two are never in step, so one
dequantises, scales or stores while the other keeps the tensor cores busy.
"""

from dataclasses import replace
from functools import lru_cache, partial

from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.families.persistent.program import Program, step_depth
from moetune.kernels.ops.moe.family import SORTED, Family, StartTable, Workload, starts_in
from moetune.kernels.ops.moe.specs import CHUNK, GemmSpec, LayerSpec
from moetune.kernels.ops.moe.tiling import NO_FP8, NO_MMA, in_each_order, up_to
from moetune.kernels.ops.moe.variants import PERSISTENT, GemmVariant, Stages

# The group of the kernels that multiply MX values on the FP8 tensor cores.
FP8 = "fp8"
# With lower blocks, the many small programs of the other families stream the weights faster.
LEAST_BLOCK_M = 32
# With lower blocks, decoding the weights takes longer than multiplying them in 16 bits.
LEAST_FP8_BLOCK_M = 80
# A token's bytes in stage 2, up to which a program gains by taking several tiles.
MOST_REPEATED_BYTES = 1536

_WIDE = "persistent_t{}x128x128_w8_s4_g8", "persistent_t{}x256x128_w8_s4_g8_r4"
_NARROW = "persistent_t{}x64x128_w8_s4_g8", "persistent_t{}x256x128_w8_s4_g8_r4"
# The pairs that did well on an H100, by the bits of a weight.
_MEASURED: dict[int, StartTable] = {
    16: {48: (), 80: (_NARROW,), 128: (_WIDE,), 160: (_WIDE, _NARROW)},
    8: {80: (), 160: (_WIDE,)},
    4: {16: (), 160: (_WIDE,)},
}


def _starts(workload: Workload, block_m: int) -> list[Stages]:
    table = _MEASURED[workload.layer.format.bits]
    return starts_in(table, block_m) if workload.is_measured else []


def _refusal(tile: GemmVariant, gemm: GemmSpec, chip: Chip) -> str | None:
    if tile.fp8 and not gemm.format.mx_activations:
        return NO_FP8
    if tile.mma:
        return NO_MMA
    is_readable = gemm.prepacked or not (gemm.format.four_bit or gemm.narrow_blocks)
    if not (chip.has_wgmma and is_readable and gemm.n % 16 == gemm.k % 16 == 0):
        return "persistent kernels need sm_90, widths in 16s, prepared weights and blocks of 128"
    if tile.block_k != step_depth(gemm) or gemm.halves * tile.block_n not in (128, 256):
        return f"a persistent tile is {step_depth(gemm)} deep, and 128 or 256 weight rows wide"
    if tile.block_m % 16 or tile.main_band > 256 or tile.warps != 8 or tile.num_stages < 2:
        return "a persistent tile has up to 384 tokens in 16s, 8 warps and 2 stages or more"
    if tile.tma and gemm.format.four_bit:
        return "TMA needs plain values"
    return "persistent kernels fit their height to each block" if tile.tail else None


def _list_variants(
    workload: Workload, stage: int, block_m: int, *, fp8: bool
) -> tuple[GemmVariant, ...]:
    """Lists only the kinds of variant that have won, since these kernels compile slowly."""
    if block_m < (LEAST_FP8_BLOCK_M if fp8 else LEAST_BLOCK_M):
        return ()
    return _variants(stage, block_m, workload.layer, workload.chip, workload.prepacked, fp8)


@lru_cache(256)
def _variants(
    stage: int, block_m: int, layer: LayerSpec, chip: Chip, prepacked: bool, fp8: bool
) -> tuple[GemmVariant, ...]:
    gemm = layer.gemm(stage, prepacked, scale_words=_most_scale_words(layer))
    is_short = stage == 2 and gemm.k * gemm.activation_bytes <= MOST_REPEATED_BYTES
    variants: list[GemmVariant] = []
    for width in (256, 128):
        if variants and stage == 2 and block_m <= 128:
            break
        sizes = block_m, width // gemm.halves, step_depth(gemm)
        tile = GemmVariant(stage, PERSISTENT, *sizes, warps=8, tma=not prepacked, fp8=fp8)
        if _refusal(tile, gemm, chip):
            continue
        for repeat in up_to((2, 4, 8, 16), gemm.n // tile.block_n) if is_short else [1]:
            if best := _best_pipeline(Program(layer, gemm, replace(tile, repeat=repeat), chip)):
                variants += in_each_order(best)
    return tuple(variants)


def _most_scale_words(layer: LayerSpec) -> int:
    """A bound on `GemmSpec.scale_words`, since a table's row serves INT4 with zero points too."""
    if not layer.format.four_bit:
        return 1
    return CHUNK // layer.block // (1 if layer.format.weights == "int4" else 4)


def _best_pipeline(program: Program) -> GemmVariant | None:
    """The tile with the most stages that fit, or with fewer if it then keeps its tokens."""
    depths = (replace(program, tile=replace(program.tile, num_stages=s)) for s in (6, 5, 4, 3))
    fitting = [each for each in depths if each.fits]
    return max(fitting, key=lambda each: each.keeps_tokens).tile if fitting else None


PERSISTENT_FAMILY = Family(
    names=(PERSISTENT,),
    variants={SORTED: partial(_list_variants, fp8=False), FP8: partial(_list_variants, fp8=True)},
    refusal=_refusal,
    starts=_starts,
    launch_module=f"{__name__}.launch",
    leads=lambda workload, block_m: workload.prepacked or block_m > 128,
)
