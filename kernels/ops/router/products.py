"""Device code: one step of the grounding GEMM, at fp32 accuracy whatever the inputs' type."""

import triton
import triton.language as tl


@triton.jit
def exact_dot(x: tl.tensor, ground: tl.tensor, acc: tl.tensor, CHIP: tl.constexpr) -> tl.tensor:
    """`acc + x @ ground.T`. NVIDIA's tensor cores lack fp32, so there it is three TF32 products.

    Each value is the sum of a high part, which TF32 holds exactly, and a low part. The product of
    the two low parts is left out. Triton's own `tf32x3` takes over twice the instructions.
    """
    if x.dtype == tl.float32 and not CHIP.amd:
        # Hopper truncates TF32 operands itself, so it multiplies the tile where it was loaded.
        ground_high = ground if CHIP.has_wgmma else _high_by_mask(ground)
        ground_low = ground - _high_by_shifts(ground)
        product = tl.dot(_high_by_mask(x), ground_low.T, input_precision="tf32")
        product = tl.dot(x - _high_by_shifts(x), ground.T, product, input_precision="tf32")
        # Summed outside the tensor cores, whose own sums truncate.
        return acc + tl.dot(_high_by_xor(x), ground_high.T, product, input_precision="tf32")
    else:
        return tl.dot(x, ground.T, acc, input_precision="ieee")


# The three functions below give the same value, and LLVM merges them. They are spelled apart
# because Triton 3.8 keeps a computed operand in registers only if no earlier product has used it.
# Otherwise the operand takes a second trip through shared memory, and the loaded tile loses the
# swizzle that spares it bank conflicts.


@triton.jit
def _high_by_mask(values: tl.tensor) -> tl.tensor:
    return (values.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def _high_by_shifts(values: tl.tensor) -> tl.tensor:
    return (values.to(tl.int32, bitcast=True) >> 13 << 13).to(tl.float32, bitcast=True)


@triton.jit
def _high_by_xor(values: tl.tensor) -> tl.tensor:
    bits = values.to(tl.int32, bitcast=True)
    return (bits ^ (bits & 0x1FFF)).to(tl.float32, bitcast=True)
