"""Device code: MX activations, and their product with MXFP4 weights on scaled matrix units.

Most chips multiply MX values in 16 bits, which hold them exactly, so they are only rounded.
gfx950's `v_mfma_scale` instructions take packed values and E8M0 scales as they lie in memory.
The `scaled` kernels use those through `tl.dot_scaled`, on weights in the plain layout.
"""

import triton
import triton.language as tl

from moetune.kernels.ops.launch import below, load_streamed


@triton.jit
def round_to_mx(values: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The twin of `quant.round_activations`, on fp32 `[rows, columns]`."""
    blocks, _ = _rounded_blocks(values, FORMAT)
    return blocks.reshape(values.shape)


@triton.jit
def store_mx(
    TARGET: tl.tuple,
    values: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """Quantises fp32 `values` into the columns from `first`. `rows` and `live` are `[rows, 1]`."""
    HEIGHT: tl.constexpr = values.shape[0]
    STEP: tl.constexpr = values.shape[1]
    blocks, exponents = _rounded_blocks(values, FORMAT)
    elements = blocks * (254 - exponents << 23).to(tl.float32, bitcast=True)
    if FORMAT.activations == "fp4":
        size = tl.abs(elements)  # E2M1 steps by 0.5 below 2, by 1 below 4, and by 2 from there.
        codes = tl.minimum(tl.minimum(2 * size, size + 2), 0.5 * size + 4).to(tl.int32)
        low, high = tl.split((codes | tl.where(elements < 0, 8, 0)).reshape(HEIGHT, STEP // 2, 2))
        _store(TARGET.data, (low | high << 4).to(tl.uint8), rows, live, first // 2, WIDTH // 2)
    else:
        _store(TARGET.data, elements.reshape(HEIGHT, STEP), rows, live, first, WIDTH)
    scales = exponents.reshape(HEIGHT, STEP // 32).to(tl.uint8)
    _store(TARGET.scales, scales, rows, live, first // 32, WIDTH // 32)


@triton.jit
def load_mx(
    DATA: tl.tensor,
    SCALES: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    k: tl.tensor,
    DEPTH: tl.constexpr,
    K: tl.constexpr,
    NON_TEMPORAL: tl.constexpr,
    CHIP: tl.constexpr,
) -> tl.tuple:
    """DEPTH columns of `rows` from column `k`, as stored, and their scales. Past K they are 0."""
    PER_BYTE: tl.constexpr = 2 if DATA.dtype.element_ty == tl.uint8 else 1
    columns = k // PER_BYTE + tl.arange(0, DEPTH // PER_BYTE)[None, :]
    mask = live & below(columns, K // PER_BYTE, DEPTH // PER_BYTE)
    values = load_streamed(DATA + rows * (K // PER_BYTE) + columns, mask, NON_TEMPORAL, CHIP)
    blocks = k // 32 + tl.arange(0, DEPTH // 32)[None, :]
    mask = live & below(blocks, K // 32, DEPTH // 32)
    return values, tl.load(SCALES + rows * (K // 32) + blocks, mask, 0)


@triton.jit
def scaled_dot(inputs: tl.tuple, weights: tl.tuple, acc: tl.tensor) -> tl.tensor:
    """`acc` plus the inputs times the transposed weights, each as `load_mx` gives it."""
    x, x_scales = inputs
    w, w_scales = weights
    ELEMENT: tl.constexpr = "e2m1" if x.dtype == tl.uint8 else "e4m3"
    return tl.dot_scaled(x, x_scales, ELEMENT, w.T, w_scales, "e2m1", acc)


@triton.jit
def _rounded_blocks(values: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    """`[rows, blocks, 32]` rounded to E2M1 or to E4M3, and their E8M0 scales."""
    blocks = values.reshape(values.shape[0], values.shape[1] // 32, 32)
    amax = tl.max(tl.abs(blocks), 2, keep_dims=True).to(tl.int32, bitcast=True)
    if FORMAT.activations == "fp4":
        exponent = tl.maximum((amax + 0x3FFFFF >> 23) - 2, 1)  # of amax / 6, rounded up
        least_normal = exponent
    else:
        exponent = tl.maximum((amax + 0x1FFFFF >> 23) - 8, 1)  # of amax / 448, rounded up
        least_normal = exponent - 6
    # Adding 1.5 * 2^23 steps rounds to a whole step, ties to even. A step is the value's power of
    # two over 2^MANTISSA, and stays the same below the least normal value.
    MANTISSA: tl.constexpr = 1 if FORMAT.activations == "fp4" else 3
    power = tl.maximum(blocks.to(tl.int32, bitcast=True) >> 23 & 0xFF, least_normal)
    shifter = tl.minimum(power + (23 - MANTISSA), 254) << 23 | 0x400000
    shifter = shifter.to(tl.float32, bitcast=True)
    return blocks + shifter - shifter, exponent


@triton.jit
def _store(
    TARGET: tl.tensor,
    tile: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    columns = first + tl.arange(0, tile.shape[1])[None, :]
    mask = live & below(columns, WIDTH, tile.shape[1])
    tl.store(TARGET + rows * WIDTH + columns, tile.to(TARGET.dtype.element_ty), mask)
