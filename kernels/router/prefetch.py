"""Device code: asks for a tensor to be brought into L2, without waiting for it."""

import triton
import triton.language as tl


@triton.jit
def prefetch(TENSOR: tl.tensor, count: tl.tensor, CHIP: tl.constexpr) -> None:
    """The programs of a grid share out the first `count` values of a contiguous tensor.

    L2 is coherent, so this is safe even while the previous kernel still writes the tensor.
    """
    if CHIP.hopper:
        PIECE_BYTES: tl.constexpr = 8192
        # Any more would start to evict itself before it is read.
        MOST_BYTES: tl.constexpr = 16 * 2**20
        ITEM_BYTES: tl.constexpr = TENSOR.dtype.element_ty.primitive_bitwidth // 8
        # The instruction takes addresses and sizes that are multiples of 16.
        address = TENSOR.to(tl.int64) & -16
        size = (tl.minimum(count, MOST_BYTES // ITEM_BYTES).to(tl.int32) * ITEM_BYTES) & -16
        program = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        programs = tl.num_programs(0) * tl.num_programs(1)
        for piece in range(program, tl.cdiv(size, PIECE_BYTES), programs):
            start = piece * PIECE_BYTES
            tl.inline_asm_elementwise(
                """{
                .reg .pred first;
                mov.u32 $0, %tid.x;
                setp.eq.u32 first, $0, 0;
                @first cp.async.bulk.prefetch.L2.global [$1], $2;
                }""",
                "=&r,l,r",
                [address + start, tl.minimum(size - start, PIECE_BYTES)],
                dtype=tl.int32,
                is_pure=False,
                pack=1,
            )
