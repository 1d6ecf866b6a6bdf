"""Our kernels' AMD machine code, executed on the emulator."""

import random
from dataclasses import replace

import pytest

from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.tuning.space import moe_space
from moetune.kernels.ops.router.space import router_space
from moetune.kernels.shapes import FP16, GELU, SWIGLU, MoeShape, RouterShape
from tests.kernels.ops.moe.emulated import checked
from tests.support.emulator import needs_emulator, new_child, self_check
from tests.support.layers import QUANTS, in_quant, plan

pytestmark = needs_emulator

SHAPE = MoeShape(5, 256, 128, 3, 2)
MX_QUANTS = ("mxfp4", "mxfp4_a8")
FAMILIES = {
    "tile": plan("tile_t16x128x128_w4_s2", "tile_t16x128x128_w4_s2_reduce"),
    "swap": plan("swap_t16x64x128_w4_s2", "swap_t16x64x128_w4_s2_r4_atomic", non_temporal=True),
    "split": plan("swap_t16x128x128_w4_s2", "swap_t16x128x128_w4_s2_atomic", ksplit=2),
    "gemv": plan("gemv_t1x32x256_w4_s1", "gemv_t1x64x128_w4_s1_r2_reduce"),
}
SCALED = plan("scaled_t16x64x128_w4_s2", "scaled_t16x128x128_w4_s2_reduce")
SCALED_CASES = {
    "plain": (SHAPE, SCALED),
    "ragged": (replace(SHAPE, model_dim=160, inter_dim=96), SCALED),
    "split": (SHAPE, replace(SCALED, ksplit=2, non_temporal=True)),
    "swiglu ep": (replace(SHAPE, act_type=SWIGLU, ep=2), SCALED),
    "ungated fp16": (replace(SHAPE, act_type=GELU, use_g1u1=0, dtype=FP16), SCALED),
    "two bands": (
        replace(SHAPE, token=64, doweight_stage1=1),
        plan("scaled_t48x32x256_w4_s2", "scaled_t48x64x128_w4_s2_r4_atomic"),
    ),
    "tail": (
        replace(SHAPE, token=104),
        plan("scaled_t64x64x128_w8_s3_g8_tail", "scaled_t64x128x128_w4_s2_g8_tail_atomic"),
    ),
}


@pytest.fixture(scope="module")
def child():
    with new_child() as pool:
        yield lambda *call: pool.submit(*call).result()


def test_the_emulator_computes_known_results(child):
    assert max(child(self_check.errors).values()) < 1e-6


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("quant", QUANTS)
def test_every_family_and_quantisation_is_right_on_gfx950(child, quant, family):
    shape = in_quant(SHAPE, quant).with_token(1 if family == "gemv" else SHAPE.token)
    error, instructions = child(checked, "gfx950", shape, FAMILIES[family].candidate())
    assert error < 0.02
    assert bool(instructions) == (family != "gemv")


@pytest.mark.parametrize("quant", ["bf16", "mxfp4", "mxfp4_a8", "mxfp4_w"])
def test_the_default_is_right_on_gfx942(child, quant):
    shape = SHAPE.with_quant(quant)
    error, _ = child(checked, "gfx942", shape, moe_space(shape, Chip("gfx942", 304)).default)
    assert error < 0.02


def test_a_long_batch_is_sorted_in_runs_on_gfx950(child):
    shape = MoeShape(260, 32, 32, 9, 8).with_quant("fp8_token")
    tall = plan("tile_t128x32x32_w4_s2", "tile_t128x32x32_w4_s2_atomic")
    assert child(checked, "gfx950", shape, tall.candidate())[0] < 0.02


@pytest.mark.parametrize("case", SCALED_CASES)
@pytest.mark.parametrize("quant", MX_QUANTS)
def test_the_scaled_kernels_are_right_and_use_only_scaled_instructions(child, quant, case):
    shape, chosen = SCALED_CASES[case]
    arguments = (shape.with_quant(quant), chosen.candidate(), case == "plain")
    error, instructions = child(checked, "gfx950", *arguments)
    assert error < 0.02
    assert {name.startswith("V_MFMA_SCALE") for name in instructions} == {True}


@pytest.mark.parametrize("seed", range(8))
def test_drawn_scaled_candidates_are_right(child, seed):
    chance = random.Random(seed)
    shape = MoeShape(chance.choice([4, 64, 128]), 512, 256, 2, 2).with_quant(MX_QUANTS[seed % 2])
    groups = [g for g in moe_space(shape, Chip("gfx950", 256)).groups if g.family == "scaled"]
    group = chance.choice(groups)
    candidate = group.candidate(*map(chance.choice, group.stages))
    error, instructions = child(checked, "gfx950", shape, candidate)
    assert error < 0.02, candidate
    assert {name.startswith("V_MFMA_SCALE") for name in instructions} == {True}


def test_the_router_is_right_on_gfx950(child):
    shape = RouterShape(5, 256, 16)
    default = router_space(shape, Chip("gfx950", 256)).default
    assert child(checked, "gfx950", shape, default, True)[0] < 1e-5
