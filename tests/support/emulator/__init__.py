"""Executes gfx950 and gfx942 machine code on CPU tensors. It gives results, never times.

    with triton_on_emulator():
        kernel[grid](x, y, n)                                       # compiled, then emulated
    Kernel(hsaco).launch(grid, block, [x, y, ctypes.c_int32(n)])    # any other code object

tinygrad decodes every instruction, and executes the scalar and vector ALU. Memory, matrix,
cross-lane and FP8/FP4 instructions are written here in NumPy, from our reading of the ISA.
Waves run one after another from barrier to barrier, and every instruction completes at once,
so races, a missing `s_waitcnt` and pipeline hazards go unseen. Registers and LDS start as NaN.

It needs `tinygrad==0.14.0`, `clang` on PATH, and TINYGRAD_CHECKOUT naming a checkout of tinygrad
at a9069c177a9d, since no package of tinygrad has its folder `test/mockgpu`.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

needs_emulator = pytest.mark.skipif(
    not os.environ.get("TINYGRAD_CHECKOUT"), reason="TINYGRAD_CHECKOUT names no tinygrad checkout"
)


def new_child():
    """A process in which Triton compiles, where the tests' own process interprets."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
