"""Enumerates the variants of one GEMM that fit a chip's registers and shared memory."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product

from triton import next_power_of_2

from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.families.persistent.program import (
    MOST_ACCUMULATORS,
    Program,
    step_depth,
)
from moetune.kernels.ops.moe.rules import has_scaled_mma, refusal
from moetune.kernels.ops.moe.specs import CHUNK, GemmSpec, LayerSpec
from moetune.kernels.ops.moe.variants import (
    FUSED,
    GEMV,
    PERSISTENT,
    SCALED,
    SWAP,
    TILE,
    GemmVariant,
)

# A group this large is the whole column, so the sums that it adds to stay in L2.
WHOLE_COLUMN = 1024
# The rows of Hopper's wgmma instruction.
WARPGROUP_ROWS = 64
# With lower blocks, the many small programs of the other families stream the weights faster.
LEAST_PERSISTENT_BLOCK_M = 32
# With lower blocks, decoding the weights takes longer than multiplying them in 16 bits.
LEAST_FP8_BLOCK_M = 80
# A token's bytes in stage 2, up to which a persistent program gains by taking several tiles.
MOST_REPEATED_BYTES = 1536
# A fused kernel adds to the whole output row once for each slice of the expert's width.
MOST_FUSED_WIDTH, MOST_FUSED_BLOCK_M = 512, 16


@lru_cache(256)
def sorted_variants(
    stage: int, block_m: int, gemm: GemmSpec, chip: Chip, scaled: bool = False
) -> tuple[GemmVariant, ...]:
    """The `tile` and `swap` variants, or else the `scaled` ones."""
    if scaled and not has_scaled_mma(gemm, chip):
        return ()
    tiles = (t for t in _tiles(stage, block_m, gemm, chip, scaled) if _fits(t, gemm, chip))
    variants = (variant for tile in tiles for variant in _schedules(tile, gemm, chip))
    return tuple(variant for variant in variants if refusal(variant, gemm, chip) is None)


@lru_cache(256)
def persistent_variants(
    stage: int, block_m: int, layer: LayerSpec, chip: Chip, arranged: bool, fp8: bool = False
) -> tuple[GemmVariant, ...]:
    """The persistent variants. They compile slowly, so only the kinds that have won are here."""
    if block_m < (LEAST_FP8_BLOCK_M if fp8 else LEAST_PERSISTENT_BLOCK_M):
        return ()
    gemm = layer.gemm(stage, arranged, scale_words=layer.most_scale_words)
    is_short = stage == 2 and gemm.k * gemm.activation_bytes <= MOST_REPEATED_BYTES
    variants: list[GemmVariant] = []
    for width in (256, 128):
        if variants and stage == 2 and block_m <= 128:
            break
        sizes = block_m, width // gemm.halves, step_depth(gemm)
        tile = GemmVariant(stage, PERSISTENT, *sizes, warps=8, tma=not arranged, fp8=fp8)
        if refusal(tile, gemm, chip):
            continue
        for repeat in _up_to((2, 4, 8, 16), gemm.n // tile.block_n) if is_short else [1]:
            if ring := _best_ring(Program(layer, gemm, replace(tile, repeat=repeat), chip)):
                variants += [replace(ring, atomic=a, group=group) for a, group in _orders(ring)]
    return tuple(variants)


def _best_ring(program: Program) -> GemmVariant | None:
    """The deepest that fits, or a shallower one if that keeps its tokens between tiles."""
    rings = (replace(program, tile=replace(program.tile, num_stages=s)) for s in (6, 5, 4, 3))
    fitting = [ring for ring in rings if ring.fits]
    return max(fitting, key=lambda ring: ring.keeps_tokens).tile if fitting else None


def fused_variants(
    stage: int, block_m: int, layer: LayerSpec, chip: Chip, arranged: bool
) -> tuple[GemmVariant, ...]:
    """The fused variants. A pair is one compile, so only stage 2 offers a choice."""
    if not arranged or layer.inter_dim > MOST_FUSED_WIDTH or block_m > MOST_FUSED_BLOCK_M:
        return ()
    variants = [GemmVariant(1, FUSED, block_m, CHUNK, CHUNK)]
    if stage == 2:
        variants = [
            GemmVariant(2, FUSED, block_m, block_n, CHUNK, num_stages=stages, atomic=True)
            for block_n, stages in product((128, 256), (3, 4))
        ]
    return tuple(tile for tile in variants if not refusal(tile, layer.gemm(stage, True), chip))


def gemv_variants(stage: int, topk: int, gemm: GemmSpec, chip: Chip) -> tuple[GemmVariant, ...]:
    """The gemv variants. `num_stages` steps are unrolled, and a step takes `repeat` experts."""
    choices = [1] if stage == 1 else _up_to((1, 2, 4, 8), topk)
    variants = []
    for block_n, block_k, warps, repeat in product(
        (2, 4, 8, 16, 32, 64), _up_to((128, 256, 512, 1024, 2048, 4096), gemm.k), (4, 8), choices
    ):
        values = gemm.halves * repeat * block_n * block_k // (warps * chip.warp_size)
        steps = -(-gemm.k // block_k)
        if 8 <= values <= 256 and (steps <= 32 or block_k >= 2048):
            for unroll in sorted({1, steps if steps <= 8 else 4}):
                tile = GemmVariant(stage, GEMV, 1, block_n, block_k, warps, unroll, repeat=repeat)
                variants.append(tile)
    return tuple(variant for variant in variants if refusal(variant, gemm, chip) is None)


def accumulators(tile: GemmVariant, gemm: GemmSpec, chip: Chip) -> float:
    """The registers that each thread's sums take. Block FP8 needs them twice."""
    copies = 2 if gemm.quant == "fp8_block" else 1
    return copies * tile.block_m * gemm.halves * tile.block_n / (tile.warps * chip.warp_size)


def shared_bytes(tile: GemmVariant, gemm: GemmSpec, chip: Chip) -> float:
    """The shared memory of the pipeline's buffers. The compiler may want a little more."""
    rows = tile.block_m * tile.block_k * gemm.activation_bytes
    weights = gemm.halves * tile.block_n * tile.block_k
    # Hopper's tensor cores still read one buffer while the next fills.
    buffers = tile.num_stages if chip.has_wgmma else max(tile.num_stages - 1, 1)
    if tile.scaled:
        rows //= 4 if gemm.quant == "mxfp4" else 2
    if gemm.four_bit and not gemm.arranged and not tile.scaled:
        weights_total = weights * (2 + tile.num_stages * gemm.weight_bytes)
    else:
        weights_total = weights * gemm.weight_bytes * (buffers - gemm.arranged)
    return weights_total + rows * (1 if gemm.k <= tile.block_k else buffers)


def _tiles(
    stage: int, block_m: int, gemm: GemmSpec, chip: Chip, scaled: bool
) -> Iterator[GemmVariant]:
    widths = _up_to((32, 64, 128) if gemm.gated else (64, 128, 256), gemm.n)
    depths = (64, 128, 256) if gemm.weight_bytes == 2 else (128, 256, 512)
    for family, block_n, block_k, warps, stages in product(
        (SCALED,) if scaled else (TILE, SWAP),
        widths,
        _up_to(depths if chip.has_wgmma or scaled else (64, 128, 256), max(gemm.k, 128)),
        (4, 8),
        (2, 3, 4, 5) if chip.has_wgmma else (2, 3),
    ):
        yield GemmVariant(stage, family, block_m, block_n, block_k, warps, stages)


def _fits(tile: GemmVariant, gemm: GemmSpec, chip: Chip) -> bool:
    width = gemm.halves * tile.block_n
    if chip.has_wgmma and gemm.arranged:  # only the swapped operand can come from registers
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
    orders, tails = _orders(tile), [False]
    if tile.block_m >= 64 and tile.block_m == tile.main_band:
        tails = [False, True] if tile.stage == 1 else [True]
    repeats = [1] if tile.num_stages > 2 or not chip.has_wgmma else []
    if tile.stage == 2 and gemm.k <= tile.block_k:
        repeats = _up_to((1, 4, 8, 16), -(-gemm.n // tile.block_n))
        repeats = repeats[tile.num_stages > 2 :]  # one step alone has no pipeline to deepen
    for (atomic, group), repeat, tma, tail in product(orders, repeats, (False, True), tails):
        yield replace(tile, atomic=atomic, group=group, repeat=repeat, tma=tma, tail=tail)


def _orders(tile: GemmVariant) -> list[tuple[bool, int]]:
    """The pairs of `atomic` and `group` to try."""
    is_tall = tile.block_m >= 64  # only then do several blocks often share weights
    if tile.stage == 1:
        return [(False, 1), (False, 8)] if is_tall else [(False, 1)]
    return list(product((False, True), (8 if is_tall else 1, WHOLE_COLUMN)))


def _up_to(sizes: tuple[int, ...], covered: int) -> list[int]:
    """The sizes up to the first that covers: a larger one would only add padding."""
    return [size for size in sizes if size <= next_power_of_2(covered)] or [sizes[0]]
