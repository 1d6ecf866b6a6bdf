"""The rules for which variants a layer and a chip can run."""

from moetune.kernels.errors import InvalidCandidate
from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.families.persistent.program import step_depth
from moetune.kernels.ops.moe.specs import CHUNK, GemmSpec, LayerSpec
from moetune.kernels.ops.moe.variants import GEMV, SCALED, GemmVariant, MoePlan

MAX_KSPLIT = 64
TMA_BOX = 256
# The share by which a tile of arranged weights may overshoot K: gpt-oss has 23 chunks.
MOST_SPARE_CHUNKS = 1 / 10


def require_runnable(plan: MoePlan, layer: LayerSpec, chip: Chip) -> None:
    """Raises InvalidCandidate for a plan that would be wrong, or read out of bounds."""
    if plan.ksplit > MAX_KSPLIT:
        raise InvalidCandidate(f"ksplit {plan.ksplit} is above {MAX_KSPLIT}")
    for tile in (plan.gate_up, plan.down):
        if reason := refusal(tile, layer.gemm(tile.stage, layer.arranges(chip)), chip):
            raise InvalidCandidate(f"{tile.name}: {reason}")


def has_scaled_mma(gemm: GemmSpec, chip: Chip) -> bool:
    """Whether the chip multiplies this GEMM's operands without unpacking them."""
    return chip.arch == "gfx950" and gemm.mx_activations


def refusal(tile: GemmVariant, gemm: GemmSpec, chip: Chip) -> str | None:
    if tile.scaled and not has_scaled_mma(gemm, chip):
        return "scaled kernels need gfx950, and mxfp4 or mxfp4_a8"
    if tile.fp8 and not (tile.persistent and gemm.mx_activations):
        return "only persistent kernels take fp8, and only for mxfp4 or mxfp4_a8"
    if tile.fused and (reason := _fused_refusal(tile, gemm)):
        return reason
    if tile.persistent:
        return _persistent_refusal(tile, gemm, chip)
    least = CHUNK if tile.family in (GEMV, SCALED) else 32
    if tile.block_k < max(least, gemm.chunk, gemm.block):
        return "its depth is below the quantisation's block"
    has_one_scale = gemm.quant == "fp8_block" and (tile.family == GEMV or not gemm.narrow_blocks)
    if has_one_scale and tile.block_n > gemm.block:
        return "its columns would span several scales"
    if tile.tma and not (chip.has_tma and _has_descriptor(tile, gemm)):
        return "TMA needs Hopper or later, and whole 16-byte rows of plain values"
    if tile.family == GEMV:
        is_whole = tile.block_m == 1 and tile.repeat.bit_count() == 1 and not tile.atomic
        return None if is_whole else "gemv takes one token, and sums its experts itself"
    if tile.repeat > 1 and (tile.stage == 1 or tile.block_k < gemm.k):
        return "only a stage 2 whose depth spans K repeats"
    if gemm.chunk and _overshoots(tile, gemm):
        return f"its depth does not divide {gemm.k}"
    is_low = tile.block_m % (16 if tile.scaled else 8) or (tile.tail and tile.block_m < 64)
    if is_low or tile.block_n < (32 if gemm.four_bit else 16):
        return "the tile is too small"
    return None


def has_persistent(gemm: GemmSpec, chip: Chip) -> bool:
    """Whether the chip has `wgmma`, and the GEMM a format and sizes that the family reads."""
    is_readable = gemm.arranged or not (gemm.four_bit or gemm.narrow_blocks)
    return chip.has_wgmma and is_readable and gemm.n % 16 == gemm.k % 16 == 0


def _persistent_refusal(tile: GemmVariant, gemm: GemmSpec, chip: Chip) -> str | None:
    if not has_persistent(gemm, chip):
        return "persistent kernels need sm_90, widths in 16s, prepared weights and blocks of 128"
    if tile.block_k != step_depth(gemm) or gemm.halves * tile.block_n not in (128, 256):
        return f"a persistent tile is {step_depth(gemm)} deep, and 128 or 256 weight rows wide"
    if tile.block_m % 16 or tile.main_band > 256 or tile.warps != 8 or tile.num_stages < 2:
        return "a persistent tile has up to 384 tokens in 16s, 8 warps and 2 stages or more"
    if tile.tma and gemm.four_bit:
        return "TMA needs plain values"
    return "persistent kernels fit their height to each block" if tile.tail else None


def _fused_refusal(tile: GemmVariant, gemm: GemmSpec) -> str | None:
    if gemm.activation_bytes == 1 or gemm.mx_activations:
        return "fused kernels do not quantise activations"
    if tile.tail or tile.tma or tile.repeat > 1 or tile.block_m != tile.main_band:
        return "a fused tile is a power of two high, with no tail, TMA or repeat"
    if tile.stage == 2 and (not tile.atomic or gemm.chunk not in (0, tile.block_k)):
        return f"a fused stage 2 sums atomically, and is {CHUNK} deep on prepared 4-bit weights"
    return None


def _overshoots(tile: GemmVariant, gemm: GemmSpec) -> bool:
    """Whether the last step would multiply too many chunks past K."""
    if gemm.narrow_blocks and (tile.block_k >= gemm.k or tile.block_k <= CHUNK):
        return False  # No depth may divide such a K, and a single step stops at it.
    chunks = -(-gemm.k // gemm.chunk)
    spare = -chunks % (tile.block_k // gemm.chunk)
    return spare > (MOST_SPARE_CHUNKS * chunks if gemm.arranged else 0)


def _has_descriptor(tile: GemmVariant, gemm: GemmSpec) -> bool:
    is_aligned = gemm.k * gemm.weight_bytes % 16 == 0
    is_small = max(tile.block_n, tile.block_k) <= TMA_BOX or gemm.chunk > 0
    return tile.family != GEMV and not gemm.four_bit and is_aligned and is_small
