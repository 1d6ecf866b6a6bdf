"""The rules, sizes and schedules of a GEMM's tile that several families share."""

from dataclasses import replace
from itertools import product

from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.specs import CHUNK, GemmSpec
from moetune.kernels.ops.moe.variants import GEMV, SWAP, TILE, GemmVariant

# The registers of a thread that may hold sums.
MOST_ACCUMULATORS = 160
# A group this large is the whole column, so the sums that it adds to stay in L2.
WHOLE_COLUMN = 1024
TMA_BOX = 256
# The share by which a tile of prepacked weights may overshoot K: gpt-oss has 23 chunks.
MOST_SPARE_CHUNKS = 1 / 10
KNOBS = ("block_n", "block_k", "warps", "num_stages", "repeat")
NO_FP8 = "only persistent kernels take fp8, and only for mxfp4 or mxfp4_a8"
NO_MMA = "only gemv kernels take mma, and only for prepared 4-bit weights with 16-bit inputs"
NO_TMA = "TMA needs Hopper or later, and whole 16-byte rows of plain values"


def format_refusal(
    tile: GemmVariant, gemm: GemmSpec, *, least_depth: int, spans_scales: bool
) -> str | None:
    """Why a tile does not fit the weights' blocks. With `spans_scales` it may span several."""
    if tile.fp8:
        return NO_FP8
    if tile.mma and not (tile.family == GEMV and has_mma_gemv(gemm)):
        return NO_MMA
    if tile.block_k < max(least_depth, gemm.chunk, gemm.block):
        return "its depth is below the quantisation's block"
    if gemm.block_fp8 and not spans_scales and tile.block_n > gemm.block:
        return "its columns would span several scales"
    return None


def has_mma_gemv(gemm: GemmSpec) -> bool:
    return gemm.prepacked and not gemm.format.quantises_activations


def gemv_splits(tile: GemmVariant, gemm: GemmSpec) -> float:
    """The splits of K that give each warp of an `mma` gemv its 16 rows. Below 1, it has more."""
    return 16 * tile.warps / (gemm.halves * tile.repeat * tile.block_n)


def mma_refusal(
    tile: GemmVariant, gemm: GemmSpec, chip: Chip, *, least_depth: int = 32, height_step: int = 8
) -> str | None:
    """Why the matrix product of `device.tiles` cannot run a tile."""
    if why := format_refusal(tile, gemm, least_depth=least_depth, spans_scales=gemm.narrow_blocks):
        return why
    if tile.tma and not (chip.has_tma and _has_descriptor(tile, gemm)):
        return NO_TMA
    if tile.repeat > 1 and (tile.stage == 1 or tile.block_k < gemm.k):
        return "only a stage 2 whose depth spans K repeats"
    if gemm.chunk and _overshoots(tile, gemm):
        return f"its depth does not divide {gemm.k}"
    is_low = tile.block_m % height_step or (tile.tail and tile.block_m < 64)
    spans_block = gemm.format.mx_activations or (gemm.format.four_bit and not gemm.prepacked)
    if is_low or tile.block_n < (32 if spans_block else 16):
        return "the tile is too small"
    return None


def _overshoots(tile: GemmVariant, gemm: GemmSpec) -> bool:
    """Whether the last step would multiply too many chunks past K."""
    if gemm.narrow_blocks and (tile.block_k >= gemm.k or tile.block_k <= CHUNK):
        return False  # Such a K may have no depth that divides it, and a single step stops at it.
    chunks = -(-gemm.k // gemm.chunk)
    spare = -chunks % (tile.block_k // gemm.chunk)
    return spare > (MOST_SPARE_CHUNKS * chunks if gemm.prepacked else 0)


def _has_descriptor(tile: GemmVariant, gemm: GemmSpec) -> bool:
    is_aligned = gemm.k * gemm.weight_bytes % 16 == 0
    is_small = max(tile.block_n, tile.block_k) <= TMA_BOX or gemm.chunk > 0
    return not gemm.format.four_bit and is_aligned and is_small


def accumulators(tile: GemmVariant, gemm: GemmSpec, chip: Chip) -> float:
    """The registers that each thread's sums take. Block FP8 needs them twice."""
    copies = 2 if gemm.block_fp8 else 1
    return copies * tile.block_m * gemm.halves * tile.block_n / (tile.warps * chip.warp_size)


def shared_bytes(tile: GemmVariant, gemm: GemmSpec, chip: Chip) -> float:
    """The shared memory of the pipeline's buffers. The compiler may want a little more."""
    rows = tile.block_m * tile.block_k * gemm.activation_bytes
    weights = gemm.halves * tile.block_n * tile.block_k
    # Hopper's tensor cores still read one buffer while the next fills.
    buffers = tile.num_stages if chip.has_wgmma else max(tile.num_stages - 1, 1)
    if tile.scaled:
        rows //= 4 if gemm.format.activations == "fp4" else 2
    if gemm.format.four_bit and not gemm.prepacked and not tile.scaled:
        weights_total = weights * (2 + tile.num_stages * gemm.weight_bytes)
    else:
        weights_total = weights * gemm.weight_bytes * (buffers - gemm.prepacked)
    return weights_total + rows * (1 if gemm.k <= tile.block_k else buffers)


def tile_features(tile: GemmVariant, gemm: GemmSpec, chip: Chip) -> dict[str, float]:
    knobs = (*KNOBS, "group", "tma", "tail", "atomic")
    features = {knob: float(getattr(tile, knob)) for knob in knobs}
    features["swap"] = float(tile.family == SWAP)
    if tile.family not in (TILE, SWAP):
        features[tile.family] = 1.0
    if tile.fp8:
        features["fp8"] = 1.0
    features["accumulators"] = accumulators(tile, gemm, chip)
    features["shared_bytes"] = shared_bytes(tile, gemm, chip)
    return features


def in_each_order(tile: GemmVariant) -> list[GemmVariant]:
    """The tile with each way to sum and each L2 swizzle that is worth trying."""
    is_tall = tile.block_m >= 64  # Only then do several blocks often share weights.
    if tile.stage == 1:
        return [tile, replace(tile, group=8)] if is_tall else [tile]
    orders = product((False, True), (8 if is_tall else 1, WHOLE_COLUMN))
    return [replace(tile, atomic=atomic, group=group) for atomic, group in orders]


def up_to(sizes: tuple[int, ...], covered: int) -> list[int]:
    """The powers of two up to the first that covers, since a larger one only adds padding."""
    return [size for size in sizes if size < 2 * covered] or [sizes[0]]
