import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import pytest
import triton

from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.router.heuristics import TILES, default_plan
from moetune.kernels.ops.router.variants import RouterPlan, RouterVariant
from moetune.kernels.shapes import BF16, RouterShape
from tests.kernels.ops.machine_code import compiled

H100 = Chip("sm_90", 132)
SHAPE = RouterShape(4096, 2048, 128)


@pytest.fixture(scope="module")
def build():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda chip, shape, plan: pool.submit(
            compiled, chip, shape, plan.candidate()
        ).result()


def main_loop(ptx):
    [loop] = (block for block in re.split(r"\n\$L__BB\w+:", ptx) if "tf32.tf32" in block)
    return loop


@pytest.mark.parametrize("sizes", TILES, ids=str)
def test_fp32_tiles_pass_through_shared_memory_once(build, sizes):
    """Only a warpgroup's MMA needs a computed operand stored: the ground's low part."""
    tile = RouterVariant("split", *sizes)
    ptx, shared_bytes = build(H100, SHAPE, RouterPlan(tile, 2))["grounding_kernel"]
    loop = main_loop(ptx)
    low_part_bytes = 4 * tile.block_e * tile.block_k * ("wgmma" in loop)
    stores = len(re.findall(r"st\.shared|stmatrix", loop))
    assert stores * 16 * 32 * tile.warps == low_part_bytes
    stage_bytes = 4 * (tile.block_m + tile.block_e) * tile.block_k
    assert shared_bytes <= (tile.num_stages - 1) * stage_bytes + low_part_bytes
    # The parts add up to the value only if the tensor cores get it unrounded.
    assert not re.search(r"cvt\.\S*tf32", ptx)


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_100", "sm_120"])
@pytest.mark.parametrize("shape", [SHAPE, RouterShape(16, 7168, 256, 8, BF16)], ids=str)
def test_the_portable_default_fits_other_nvidia_chips(build, arch, shape):
    chip = Chip(arch, 128)
    kernels = build(chip, shape, default_plan(shape, chip))
    assert max(shared for _, shared in kernels.values()) <= chip.shared_bytes


def compiled_as_under_sglang(shape, plan):
    triton.next_power_of_2 = lambda count: 1 << (count - 1).bit_length()
    triton.knobs.compilation.always_compile = True
    return compiled(H100, shape, plan.candidate())


def test_the_kernels_compile_with_next_power_of_2_replaced():
    plan = RouterPlan(RouterVariant("split", 16, 16, 32), 2)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        kernels = pool.submit(compiled_as_under_sglang, RouterShape(5, 64, 12, 3), plan).result()
    assert list(kernels) == ["grounding_kernel", "select_kernel"]
