import random
from statistics import geometric_mean

import pytest

from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InvalidCandidate
from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.family import Workload
from moetune.kernels.ops.moe.plans import MoePlan, require_runnable
from moetune.kernels.ops.moe.specs import LayerSpec
from moetune.kernels.ops.moe.tuning.heuristics import default_plan, shortlist
from moetune.kernels.ops.moe.tuning.space import moe_space
from moetune.kernels.ops.moe.variants import GemmVariant
from moetune.kernels.runtime.dispatch import MoeKey, plan_for
from moetune.kernels.runtime.tables import SHIPPED
from moetune.kernels.shapes import SWIGLU, MoeShape
from tests.bench.cost_model import recorded_cases
from tests.support.layers import QUANTS, in_quant, in_whole_blocks, plan

H100, MI355X = Chip("sm_90", 132), Chip("gfx950", 256)
CHIPS = [H100, Chip("sm_89", 128), Chip("gfx942", 304), MI355X, Chip("cpu", 0)]
R1 = MoeShape(16, 7168, 256, 257, 9).with_quant("mxfp4")


@pytest.mark.parametrize("seed", range(65))
def test_any_shape_has_a_runnable_default_and_starts(seed):
    chance, chip, quant = (
        random.Random(seed),
        CHIPS[seed % 5],
        (*QUANTS, "fp8_block/32")[seed % 13],
    )
    widths = (chance.choice([1, 24, 160, 192, 2880, 7168]) for _ in range(2))
    token, expert = 2 ** chance.randrange(16), chance.choice([1, 8, 257])
    shape = MoeShape(token, *widths, expert, min(expert, 9), use_g1u1=chance.randrange(2))
    shape = in_whole_blocks(in_quant(shape, quant))
    space = moe_space(shape, chip)
    drawn = [group.candidate(*map(chance.choice, group.stages)) for group in space.groups]
    for candidate in [space.default, *space.starts, *drawn]:
        assert MoePlan.of(candidate).candidate() == candidate
        require_runnable(MoePlan.of(candidate), LayerSpec.of(shape), chip)
    assert not MoePlan.of(space.default).down.atomic


@pytest.mark.parametrize("token", [4, 4096])
def test_a_deterministic_space_holds_no_atomic_sum(token):
    space = moe_space(R1.with_token(token), H100, deterministic=True)
    names = [option.name for group in space.groups for option in group.stages[1]]
    names += [candidate.kernel_name2 for candidate in (space.default, *space.starts)]
    assert all(map(len, space.groups))
    assert {name.rpartition("_")[2] for name in names} == {"reduce"}


def test_all_four_knobs_are_swept():
    groups = moe_space(R1.with_token(32), MI355X).groups
    assert {group.block_m for group in groups} == {16, 32}
    assert {group.ksplit for group in groups} == {0, 2, 4, 8}
    assert {group.use_non_temporal_load for group in groups} == {False, True}
    assert {GemmVariant.parse(option.name).atomic for option in groups[0].stages[1]} == {
        False,
        True,
    }


@pytest.mark.parametrize(
    ("quant", "token", "chip", "special"),
    [
        ("mxfp4_w", 16, H100, {"fused"}),
        ("mxfp4_w", 4096, H100, {"persistent"}),
        ("mxfp4", 4096, H100, {"persistent", "fp8"}),
        ("mxfp4", 4096, Chip("sm_100", 148), set()),
        ("mxfp4", 4096, MI355X, {"scaled"}),
    ],
)
def test_a_family_is_offered_only_where_it_can_run(quant, token, chip, special):
    space = moe_space(R1.with_token(token).with_quant(quant), chip)
    parts = {part for g in space.groups for o in g.stages[0] for part in o.name.split("_")}
    assert parts & {"fused", "persistent", "fp8", "scaled"} == special


@pytest.mark.parametrize("arch", ["sm_100", "sm_120"])
def test_chips_after_hopper_start_from_the_portable_tiles_and_not_the_h100s(arch):
    shape = MoeShape(4096, 2048, 768, 128, 8)
    later, ada = (moe_space(shape, Chip(each, 148)).default for each in (arch, "sm_89"))
    assert later == ada != moe_space(shape, H100).default


def test_a_fused_row_runs_as_two_kernels_in_a_fixed_order():
    fused = plan("fused_t16x128x128_w4_s3", "fused_t16x256x128_w4_s3_atomic")
    assert fused.in_fixed_order() == plan(
        "swap_t16x128x128_w4_s3", "swap_t16x256x128_w4_s3_reduce"
    )


@pytest.mark.parametrize(("quant", "families"), [("mxfp4", {"gemv"}), ("mxfp4_w", set())])
def test_nvidia_offers_non_temporal_loads_only_without_a_pipeline(quant, families):
    groups = moe_space(R1.with_token(4).with_quant(quant), H100).groups
    assert {group.family for group in groups if group.use_non_temporal_load} == families


@pytest.mark.parametrize(
    ("quant", "chip", "heights", "has_mma"),
    [
        ("int4_w", H100, {1, 8}, True),
        ("mxfp4", H100, {1, 8}, False),
        ("bf16", H100, {1, 16}, False),
        ("int4_w", MI355X, {1, 16}, False),
    ],
)
def test_few_tokens_have_their_own_kernels_for_prepacked_weights(quant, chip, heights, has_mma):
    groups = moe_space(R1.with_token(4).with_quant(quant), chip).groups
    assert {group.block_m for group in groups} == heights
    assert {option.name.endswith("_mma") for option in groups[0].stages[0]} == {has_mma}


@pytest.mark.parametrize("token", [1, 8])
@pytest.mark.parametrize(("version", "is_offered"), [("3.7.1", False), ("3.10.0+git", True)])
def test_older_tritons_keep_to_the_older_kernels(monkeypatch, token, version, is_offered):
    monkeypatch.setattr("triton.__version__", version)
    monkeypatch.setattr("moetune.kernels.runtime.dispatch.chip_of", lambda _: H100)
    shape = MoeShape(token, 2880, 2880, 32, 4, SWIGLU).with_quant("mxfp4_w")
    key = MoeKey(str(SHIPPED["moe"]), None, True, True, token, LayerSpec.of(shape), 32, True)
    space = moe_space(shape, H100, deterministic=True)
    plans = [plan_for.__wrapped__(key), *map(MoePlan.of, (space.default, *space.starts))]
    assert {each.multiplies_eight_rows for each in plans} == {is_offered}


@pytest.mark.parametrize(
    ("first", "second", "block_m", "message"),
    [
        ("moe1_tile_t16x48x64_w4_s2", "moe2_tile_t16x64x64_w4_s2_reduce", 16, "power of two"),
        ("moe1_tile_t16x64x64_w4_s2", "moe2_tile_t16x64x64_w4_s2", 16, "misspelt"),
        ("moe1_tile_t16x64x64_w4_s2", "moe2_tile_t16x64x64_w4_s2_reduce", 32, "contradicts"),
        ("moe2_tile_t16x64x64_w4_s2_reduce", "moe1_tile_t16x64x64_w4_s2", 16, "stage 1"),
        ("moe1_gemv_t1x8x128_w4_s1", "moe2_tile_t1x64x64_w4_s2_reduce", 1, "pairs only"),
        ("moe1_fused_t16x128x128_w4_s3", "moe2_swap_t16x64x128_w4_s3_atomic", 16, "pair up"),
        ("moe1_fused_t16x64x128_w4_s3", "moe2_fused_t16x64x128_w4_s3_atomic", 16, "as deep as"),
        ("moe1_persistent_t16x64x128_w8_s3_fp8", "moe2_swap_t16x64x128_w4_s3_atomic", 16, "fp8"),
        ("ck2stages_gemm1", "", 16, "not one of"),
    ],
)
def test_names_that_spell_no_plan_are_refused(first, second, block_m, message):
    with pytest.raises(InvalidCandidate, match=message):
        MoePlan.of(Candidate(f"moetune_{first}", f"moetune_{second}", block_m))


@pytest.mark.parametrize(
    ("quant", "first", "message"),
    [
        ("mxfp4_w", "swap_t16x64x256_w4_s3", "does not divide 384"),
        ("mxfp4_w", "swap_t16x64x128_w4_s3_tma", "TMA"),
        ("fp8_block", "swap_t16x256x128_w4_s3", "several scales"),
        ("fp8_block", "swap_t16x64x64_w4_s3", "below"),
        ("fp8_block", "fused_t16x128x128_w4_s3", "do not quantise"),
        ("mxfp4_w", "persistent_t16x64x128_w8_s3_fp8", "only for mxfp4 or"),
        ("mxfp4_w", "swap_t16x64x128_w4_s3_mma", "only gemv kernels take mma"),
        ("mxfp4_w", "persistent_t16x64x128_w8_s3_mma", "only gemv kernels take mma"),
        ("mxfp4", "gemv_t1x8x128_w4_s3_mma", "with 16-bit inputs"),
        ("bf16", "gemv_t1x8x128_w4_s3_mma", "prepared 4-bit weights"),
        ("mxfp4", "swap_t8x16x128_w2_s3", "too small"),
        ("bf16", "persistent_t16x64x128_w8_s3", "is 64 deep"),
    ],
)
def test_plans_that_would_misread_the_weights_are_refused(quant, first, message):
    chosen = plan(first, "swap_t16x64x128_w4_s3_reduce")
    with pytest.raises(InvalidCandidate, match=message):
        require_runnable(chosen, LayerSpec(384, 256, 8, 2, quant), H100)


def test_the_default_is_near_the_best_plan_in_the_recording_that_shaped_it():
    losses = [
        times[default_plan(workload)] / min(times.values())
        for workload, times in recorded_cases().items()
    ]
    assert geometric_mean(losses) < 1.02
    assert max(losses) < 1.2


@pytest.mark.parametrize(("inter_dim", "has_32"), [(192, False), (256, False), (512, True)])
def test_narrow_16_bit_experts_take_no_default_with_blocks_of_32(inter_dim, has_32):
    layer = LayerSpec(2048, inter_dim, 512, 10, "bf16")
    plans = shortlist(Workload(layer, H100, False, 512, layer.experts))
    assert {plan.gate_up.block_m for plan in plans} == ({16, 32} if has_32 else {16})
