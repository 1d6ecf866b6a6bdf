"""The persistent kernels' rules, the variants to try, and the pairs that a search begins with."""

from dataclasses import replace
from functools import lru_cache

from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.families.persistent.program import Program, step_depth
from moetune.kernels.ops.moe.family import Start, StartTable, starts_in
from moetune.kernels.ops.moe.specs import CHUNK, GemmSpec, LayerSpec
from moetune.kernels.ops.moe.tiling import NO_FP8, in_each_order, up_to
from moetune.kernels.ops.moe.variants import PERSISTENT, GemmVariant
from moetune.kernels.ops.moe.workload import Workload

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


def starts(workload: Workload, block_m: int) -> list[Start]:
    """The measured pairs. They lead on 4-bit weights, and on blocks of over 128 tokens."""
    if not workload.is_measured:
        return []
    table = _MEASURED[workload.layer.format.bits]
    return starts_in(table, block_m, leads=workload.prepacked or block_m > 128)


def refusal(tile: GemmVariant, gemm: GemmSpec, chip: Chip) -> str | None:
    if tile.fp8 and not gemm.format.mx_activations:
        return NO_FP8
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


def list_variants(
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
        if refusal(tile, gemm, chip):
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
