"""Looks for races in the `persistent` kernels, by editing their barriers. It needs an H100.

    [compute-sanitizer --tool racecheck --kernel-name kns=moetune_moe_persistent] \
        python -m tests.bench.races [EDIT ...] [--repeats N]

It prints how many launches gave other bits than the first, or a wrong output.
docs/contributing/testing.md says what each edit shows. Triton's cache is not used, since its key
does not cover the edits.
"""

import argparse
import os
import re
import tempfile

from triton.backends.nvidia.compiler import CUDABackend
from triton.experimental import gluon

from moetune.kernels.errors import WrongResult
from moetune.kernels.harness.problems import Routes
from moetune.kernels.ops.launch import compiling_only
from moetune.kernels.ops.moe.families.persistent import products
from moetune.kernels.ops.moe.families.persistent.pipeline import await_full, signal
from moetune.kernels.shapes import MoeShape
from tests.support.layers import Layer, in_quant, plan

# Each pipeline is shorter than a tile's steps, so every slot is filled again.
CASES = (
    ("mxfp4_w", MoeShape(70, 1024, 512, 5, 2), "t48x64x128_w8_s3", "t48x256x128_w8_s3"),
    ("int4_w/32z", MoeShape(40, 3200, 1664, 3, 2), "t32x128x128_w8_s4", "t32x128x128_w8_s4"),
    ("nvfp4_w", MoeShape(300, 1152, 256, 4, 2), "t128x64x128_w8_s4", "t128x128x128_w8_s4_r4"),
    ("fp8_block", MoeShape(70, 1024, 512, 5, 2), "t32x64x128_w8_s3_tma", "t32x128x128_w8_s3_tma"),
)
# Sleeps for up to 2 µs, which is longer than a step, and for another time in each warp.
SLEEP = """{ .reg .u32 t; mov.u32 t, %clock; mul.lo.u32 t, t, 2654435761; shr.u32 t, t, 21;
nanosleep.u32 t; bar.warp.sync -1; }
"""
PTX_EDITS = {
    "delays": [
        (
            r"(?m)^(?=\s*(fence\.proxy|bar\.sync|cp\.async\.mbarrier|ld\.shared\.v4|stmatrix))",
            SLEEP,
        )
    ],
    "every-thread-arrives": [
        (r"@%p\d+ (mbarrier\.arrive\.shared)", r"\1"),
        (r"(mbarrier\.init.*\]), 2;", r"\1, 256;"),
        (r"(mbarrier\.init.*\]), 1;", r"\1, 128;"),
    ],
    "late-exit": [(r"\bret;", "barrier.sync 1; ret;")],
    "doubled": [(r"barrier\.sync\s+1;", "barrier.sync 1; barrier.sync 1;")],
}
PLANTED = "planted-race"


def edit_ptx(names):
    make_ptx = CUDABackend.make_ptx

    def edited(*arguments):
        ptx = make_ptx(*arguments)
        if "setmaxnreg" in ptx:
            for pattern, replacement in (edit for name in names for edit in PTX_EDITS[name]):
                ptx, count = re.subn(pattern, replacement, ptx)
                assert count, f"this Triton's code has no {pattern}"
        return ptx

    CUDABackend.make_ptx = edited


@gluon.jit
def _free_before_reading(pipeline, state):
    await_full(pipeline, state)
    signal(pipeline.empty, state.index)


@gluon.jit
def _no_signal(barriers, slot):
    pass


def faults(layer, chosen, repeats):
    outputs = [layer.launch(chosen) for _ in range(repeats)]
    try:
        layer.error(outputs[0])
    except WrongResult:
        return repeats
    return sum(not out.equal(outputs[0]) for out in outputs)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("edits", nargs="*", help=f"of {', '.join([*PTX_EDITS, PLANTED])}")
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    edit_ptx([name for name in arguments.edits if name != PLANTED])
    if PLANTED in arguments.edits:
        products.await_full, products.signal = _free_before_reading, _no_signal
    cases = {
        quant: (
            Layer(in_quant(shape, quant), "cuda", Routes.LOPSIDED, biased=True),
            plan(f"persistent_{first}", f"persistent_{second}_reduce"),
        )
        for quant, shape, first, second in CASES
    }
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        with compiling_only():
            for layer, chosen in cases.values():
                layer.launch(chosen)
        for quant, case in cases.items():
            count = faults(*case, arguments.repeats)
            print(
                f"{quant}: {count} of {arguments.repeats} calls were wrong or differed", flush=True
            )


if __name__ == "__main__":
    main()
