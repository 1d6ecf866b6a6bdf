"""Device code: the operands of the steps along K, as they lie in shared memory.

Gate and up rows alternate in eights, so that a thread holds both sums of an output column.
Tokens lie in bands, as in `tiles`, and each band in panels that are one swizzle wide.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moetune.kernels.ops.moe.device.activations import Rows
from moetune.kernels.ops.moe.families.persistent.pipeline import (
    Pipeline,
    PipelineState,
    new_pipeline,
    unswizzled,
)


class SmemBuffers(NamedTuple):
    """The pipeline's buffers. `tokens` and `token_scales` have a buffer for each band."""

    pipeline: Pipeline
    weights: Any
    weight_scales: Any
    tokens: Any
    token_scales: Any


@gluon.constexpr_function
def band_heights(height: int) -> gl.tuple:
    main = 1 << height.bit_length() - 1
    return gl.tuple([gl.constexpr(band) for band in (main, height - main) if band])


@gluon.jit
def new_buffers(X: Rows, P: gl.constexpr) -> SmemBuffers:
    COUNT: gl.constexpr = P.tile.num_stages
    DTYPE: gl.constexpr = X.data.dtype.element_ty
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, DTYPE.primitive_bitwidth)
    if P.gemm.prepacked:
        weights = gl.allocate_shared_memory(gl.int32, [COUNT, P.width, 16], unswizzled(2))
    else:
        weights = gl.allocate_shared_memory(DTYPE, [COUNT, P.width, P.panel_depth], SWIZZLED)
    weight_scales = gl.allocate_shared_memory(gl.int32, [COUNT, P.scale_count], unswizzled())
    BANDS: gl.constexpr = band_heights(P.tile.block_m)
    tokens, token_scales = (), ()
    for band in gl.static_range(len(BANDS)):
        tokens += (
            gl.allocate_shared_memory(
                DTYPE, [COUNT * P.panels, BANDS[band], P.panel_depth], SWIZZLED
            ),
        )
        token_scales += (gl.allocate_shared_memory(gl.int32, [COUNT, BANDS[band]], unswizzled()),)
    # Each of the producer's threads arrives as its copies land, and one more for the TMA.
    pipeline = new_pipeline(COUNT, 128 + P.tile.tma)
    return SmemBuffers(pipeline, weights, weight_scales, tokens, token_scales)


@gluon.jit
def weight_rows(places: gl.tensor, tile: gl.tensor, P: gl.constexpr) -> gl.tensor:
    """Each place's weight row, from the tile's first. Columns past the end repeat the last."""
    columns = places // (8 * P.gemm.halves) * 8 + places % 8
    if P.gemm.n % P.tile.block_n != 0:
        columns = gl.minimum(columns, P.gemm.n - 1 - tile * P.tile.block_n)
    if P.gemm.interleaved:  # The tile's first gate row lies twice as far in.
        return tile * P.tile.block_n + 2 * columns + places // 8 % 2
    else:
        return places // 8 % P.gemm.halves * P.gemm.n + columns


@gluon.jit
def for_fitting_height(
    WORK: gl.constexpr, tokens: gl.tensor, state: PipelineState, args: gl.tuple, P: gl.constexpr
) -> PipelineState:
    """Calls WORK with the lowest bands that hold so many tokens, and returns its next state."""
    HEIGHTS: gl.constexpr = P.heights
    for nth in gl.static_range(1, len(HEIGHTS)):
        if (tokens > HEIGHTS[nth - 1]) & (tokens <= HEIGHTS[nth]):
            state = WORK(state, args, band_heights(HEIGHTS[nth]), P)
    return state
