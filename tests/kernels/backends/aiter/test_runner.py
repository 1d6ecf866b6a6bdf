"""The runner against the real AITER of the checkout in AITER_DIR."""

import gc
import os
import random
import subprocess
import sys
import weakref
from collections import defaultdict
from dataclasses import replace
from unittest import mock

import pytest

from moetune.kernels.backends.aiter import dispatch, installed, names, rows
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import BackendUnavailable, InputError, InvalidCandidate, WrongResult
from moetune.kernels.shapes import GELU, SITUV2, SWIGLU
from tests.kernels.backends.aiter.cpu_runner import CpuAiterRunner, pretend_gpu, r1_shapes, small
from tests.kernels.backends.aiter.machine import aiter_variables, is_august, is_later, needs_aiter
from tests.kernels.backends.aiter.probe import ROOT
from tests.kernels.backends.contract import BackendContract

pytestmark = needs_aiter
newer_only = pytest.mark.skipif(not is_august(), reason="needs AITER at e4048607")
older_only = pytest.mark.skipif(is_august(), reason="needs AITER at 856b644b")

SCALED = {"asm_1stage", "asm+ck", "ck+ck"}
FLYDSL = {"flydsl+flydsl", "flydsl+flydsl_v2"}
A4W4 = {"asm_1stage", "ck+flydsl"}
A4W4 |= {*FLYDSL, "flydsl+ck"} if is_august() else {"ck+ck", "cktile"}
MXMOE = {"mxmoe+mxmoe", "mxmoe+flydsl_v2"} if is_august() else set()
A8W4 = {*FLYDSL, "flydsl+cktile", "flydsl+opus", "opus+opus", "opus+flydsl", "opus+flydsl_v2"}
OTHER_SITU = {"act_type": SITUV2, "situ_beta": 2.0, "situ_linear_beta": 10.0}

FAMILIES = {
    "bf16": (small("bf16"), {"ck+ck", "flydsl+flydsl"} if is_later() else {"ck+ck"}),
    "fp16 gelu": (small("fp16", act_type=GELU), {"ck+ck"}),
    "fp8_tensor": (small("fp8_tensor"), {"ck+ck", "asm+ck"}),
    "fp8_token": (small("fp8_token"), SCALED),
    "fp8_token weighted early": (small("fp8_token", doweight_stage1=1), SCALED),
    "fp8_token ep": (small("fp8_token", ep=2, shared_experts=1, topk=3), SCALED),
    "int8_token": (small("int8_token"), SCALED),
    "int8_tensor": (small("int8_tensor"), {"ck+ck", "asm+ck"}),
    "fp8_block": (small("fp8_block"), SCALED),
    "a4w4": (small("mxfp4", model_dim=1024), A4W4 | MXMOE),
    "a4w4 ep": (small("mxfp4", model_dim=1024, ep=4), A4W4),
}
if is_august():
    FAMILIES |= {
        "a8w4": (small("mxfp4_a8", model_dim=1024, token=32), A8W4),
        "a16w4": (small("mxfp4_w", act_type=SWIGLU), {"flydsl+flydsl", "cktile"}),
        "a16w4 situ": (small("mxfp4_w", act_type=SITUV2), {"flydsl+flydsl"}),
        "int4": (small("int4_w"), {"flydsl+flydsl"}),
        "mxfp8": (small("mxfp8"), FLYDSL),
        "mxfp8 swiglu": (small("mxfp8", act_type=SWIGLU), FLYDSL),
        "a16w4 with biases": (
            small("mxfp4_w", act_type=SWIGLU, model_dim=448),
            {"flydsl+flydsl", "cktile"},
        ),
        "a8w4 situ": (small("mxfp4_a8", **OTHER_SITU, model_dim=1024, token=32), A8W4),
        "a4w4 padded": (small("mxfp4", act_type=SWIGLU, model_dim=448), {"flydsl+flydsl"}),
    }
else:  # it overrides every SwiGLU row, so only the heuristic is left
    FAMILIES |= {
        "a8w4": (small("mxfp4_a8", act_type=SWIGLU, token=512), set()),
        "a16w4": (small("mxfp4_w", act_type=SWIGLU), set()),
    }


@pytest.fixture(scope="module")
def launches():
    with pretend_gpu() as log:
        yield log


@pytest.fixture(scope="module")
def runner(launches):
    runner = CpuAiterRunner({})
    # mxmoe's sorter is built for a list of large shapes. Its twin takes any.
    sorter = runner.aiter.source_module("kernels/mxfp4_moe/moe_aux/codegen/gen_instances.py")
    if hasattr(sorter, "SHAPES"):
        sorter.SHAPES.append((4, 1024, 256, 2))
    return runner


def one_of_each_group(space):
    chance = random.Random(0)
    return [(group, group.candidate(*map(chance.choice, group.stages))) for group in space.groups]


def first_of(space, family):
    return next(iter(next(group for group in space.groups if group.family == family)))


class TestContract(BackendContract):
    backend = "aiter"

    @pytest.fixture
    def shape(self):
        return small("fp8_token")


@pytest.mark.parametrize("shape", r1_shapes(), ids=str)
def test_the_r1_shapes_have_candidates_that_dispatch_as_named(runner, shape):
    space = runner.space(shape)
    assert {group.family for group in space.groups} == A4W4 | (
        MXMOE if shape.expert > 33 else set()
    )
    assert len(space) > (20_000 if is_august() else 40)
    assert (
        len({option.name for g in space.groups for stage in g.stages for option in stage}) < 2000
    )
    for _, candidate in one_of_each_group(space):
        with (
            dispatch.one_row_table(runner.aiter, shape, candidate) as table,
            runner.aiter.table(table),
        ):
            assert dispatch.ask(runner.aiter, shape).differs_from(candidate) is None


def test_the_baselines_are_the_heuristic_and_the_shipped_row(runner):
    spaces = [runner.space(shape) for shape in r1_shapes()]
    assert all(rows.is_heuristic(space.default) for space in spaces)
    block_ms = [32] * 7 if is_august() else [32, 32, 64, 32, 64, 64, 128]
    assert [space.default.block_m for space in spaces] == block_ms
    has_row = [is_august(), True, True, False, False, False, False]
    assert [space.shipped is not None for space in spaces] == has_row
    assert all(set(space.starts) & set(space) for space in spaces[2:4])


@pytest.mark.parametrize(("shape", "families"), FAMILIES.values(), ids=FAMILIES)
def test_every_group_computes_the_layer_through_aiters_own_python(runner, shape, families):
    space = runner.space(shape)
    assert {group.family for group in space.groups} == families
    assert bool(space.warnings) == (not families), space.warnings
    for candidate in (space.default, *(member for _, member in one_of_each_group(space))):
        # Sums of bf16 flip some of the codes that stage 1 then rounds to.
        flips_codes = "_kb" in candidate.kernel_name1
        assert runner.check(shape, candidate) < (0.1 if flips_codes else 0.03), candidate
    runner.check(shape, space.default, thorough=True)


def test_the_kernel_that_a_name_stands_for_is_the_one_launched(runner, launches):
    shape = small("mxfp4")
    for group, candidate in one_of_each_group(runner.space(shape)):
        launches.clear()
        runner.check(shape, candidate)
        given = defaultdict(list)
        for call in launches:
            for argument, value in vars(call).items():
                given[argument].append(value)
        for name in (candidate.kernel_name1, candidate.kernel_name2)[: len(group.stages)]:
            parsed = names.parse(name)
            if parsed.family is names.Family.CKTILE:
                assert candidate.ksplit in given["split_k"]
            elif parsed.family is names.Family.FLYDSL:
                assert parsed.tile in zip(*(given[f"tile_{axis}"] for axis in "mnk"), strict=True)
            elif parsed.family is names.Family.FLYDSL_V2:
                assert parsed.tile == (*given["BM"], *given["BN"], *given["BK"])
            else:
                assert name in given["kernelName"]


def test_a_block_m_that_contradicts_the_tile_is_caught(runner):
    shape = small("bf16")
    candidate = first_of(runner.space(shape), "ck+ck")
    with pytest.raises(WrongResult):
        runner.check(shape, replace(candidate, block_m=candidate.block_m * 4))


def test_two_stages_are_timed_apart(runner):
    shape = small("bf16")
    (timing,) = runner.time(shape, first_of(runner.space(shape), "ck+ck"), 1)
    assert sum(timing.stage_us) == pytest.approx(timing.us)
    assert len(timing.stage_us) == 2


def test_a_ck_name_that_aiter_lacks_is_invalid(runner):
    shape = small("bf16")
    real = first_of(runner.space(shape), "ck+ck")
    unknown = replace(real, kernel_name1=real.kernel_name1.replace("_v1_", "_v9_"))
    with pytest.raises(InvalidCandidate, match="has no kernel"):
        runner.check(shape, unknown)


def test_what_needs_the_patch_is_invalid_without_it(runner):
    shape = small("fp8_block")
    candidate = replace(first_of(runner.space(shape), "ck+ck"), use_non_temporal_load=True)
    if is_later():  # It reads that flag from a row.
        candidate = replace(candidate, params=((rows.DISPATCH_POLICY, 1),))
    with pytest.raises(InvalidCandidate, match="--patched"):
        runner.check(shape, candidate)
    assert CpuAiterRunner({"patched": True}).check(shape, candidate) < 0.01


def test_patched_groups_come_beside_the_stock_ones_and_run(runner):
    patched = CpuAiterRunner({"patched": True})
    for shape, extra in (
        (small("fp8_block"), rows.NON_TEMPORAL),
        (small("mxfp4"), rows.EXTRA_TILE),
    ):
        space = patched.space(shape)
        assert tuple(group for group in space.groups if group.stock) == runner.space(shape).groups
        members = [member for group, member in one_of_each_group(space) if not group.stock]
        assert all(map(rows.needs_patch, members))
        cells = [rows.dispatch_cells(shape, member, "gfx950", 256) for member in members]
        assert {row[rows.DISPATCH_POLICY] for row in cells} >= {"1", "2"}
        # The newer registry has every tile that the patch could add.
        assert any(row[extra] == "1" for row in cells) != (
            is_august() and extra == rows.EXTRA_TILE
        )
        assert all(patched.check(shape, member) < 0.1 for member in members)


@newer_only
def test_a_row_that_the_heuristic_swallows_is_invalid_until_a_variable_restores_it(runner):
    shape = small("mxfp4")
    with mock.patch.dict(os.environ, AITER_FLYDSL_FORCE="0"):
        space, software = runner.space(shape), runner.device().software
        assert runner.check(shape, first_of(space, "ck+ck")) < 0.01
        # AITER's own fault: it takes any MXFP4 weights for interleaved after a split of K.
        with pytest.raises(WrongResult):
            runner.check(shape, first_of(space, "cktile"))
    assert "cktile" in {group.family for group in space.groups}
    assert software == f"{runner.device().software} AITER_FLYDSL_FORCE=0"
    with pytest.raises(InvalidCandidate, match="launches flydsl_moe1"):
        runner.check(shape, first_of(space, "ck+ck"))


@newer_only
def test_the_rule_for_overridden_rows_agrees_with_the_dispatcher(runner):
    ck = first_of(runner.space(small("bf16")), "ck+ck")
    flydsl = first_of(runner.space(small("mxfp4")), "flydsl+flydsl")
    cktile = Candidate(*names.CKTILE_LABELS, block_m=16, ksplit=2)
    shapes = [small("mxfp4"), small("mxfp4_a8"), small("mxfp4", doweight_stage1=1)]
    shapes += [small(quant, act_type=SWIGLU) for quant in ("mxfp4", "mxfp4_w")]
    for shape in shapes:
        for candidate in (ck, flydsl, cktile):
            with (
                dispatch.one_row_table(runner.aiter, shape, candidate) as table,
                runner.aiter.table(table),
            ):
                difference = dispatch.ask(runner.aiter, shape).differs_from(candidate)
            assert bool(names.overridden(shape, candidate, run_1stage=False)) == bool(difference)


@older_only
@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        (small("mxfp4_a8"), "never torch.float8"),
        (small("mxfp4_w", act_type=SITUV2), "has no ActivationType.Situv2"),
        (small("bf16", token=131072), "from the row for 32768"),
    ],
)
def test_a_key_that_this_aiter_never_looks_up_is_refused(runner, shape, reason):
    with pytest.raises(InputError, match=reason):
        runner.space(shape)


@older_only
def test_a_shape_that_skips_the_table_has_only_the_heuristic(runner):
    assert not runner.space(small("fp8_block", token=64)).groups


@older_only
def test_the_reference_rounds_as_the_real_triton_quantiser_does():
    script = """
import torch
import triton.language as tl
from moetune.kernels.backends.aiter.rounding import mxfp4_by_triton
from moetune.kernels.quant import dequantize_mxfp4
from tests.kernels.backends.aiter.machine import rocm_machine

tl.tensor.floor = lambda values: tl.floor(values)  # the interpreter lacks the method
with rocm_machine() as fmoe:
    x = torch.randn(32, 256, generator=torch.manual_seed(0)).bfloat16().float()
    ids, count = torch.arange(32, dtype=torch.int32), torch.tensor([32, 32], dtype=torch.int32)
    packed, _ = fmoe.fused_dynamic_mxfp4_quant_moe_sort(x, ids, count, 32, 1)
codes = dequantize_mxfp4(packed, torch.full((32, 8), 127, dtype=torch.uint8)).view(-1, 32)
ours = mxfp4_by_triton(x).view(-1, 32)
scales = ours.abs().amax(1, keepdim=True) / codes.abs().amax(1, keepdim=True)
assert torch.equal(ours, codes * scales)
"""
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, check=True)


def test_a_layer_with_no_kernels_to_choose_from_is_refused(runner, monkeypatch):
    with pytest.raises(InputError, match="ungated"):
        runner.space(small("bf16", use_g1u1=0))
    monkeypatch.setattr(runner.aiter, "gfx", "gfx942")
    with pytest.raises(InputError, match="no matrix instruction"):
        runner.space(small("mxfp4"))


def test_an_aiter_that_lacks_something_is_told_what(runner, monkeypatch):
    monkeypatch.delattr(runner.aiter.fmoe, "cfg_2stages")
    with pytest.raises(BackendUnavailable, match=r"lacks aiter\.fused_moe\.cfg_2stages"):
        installed.installed_aiter.__wrapped__()


@newer_only
def test_a_winner_that_splits_k_passes_at_decode_sizes(runner):
    for token in (1, 4, 16):
        shape = small("mxfp4", model_dim=3584, token=token)
        group = next(g for g in runner.space(shape).groups if g.family == "flydsl+flydsl")
        for split in ("_kb2_", "_kb7_", "_kb14_"):
            first = next(option for option in group.stages[0] if split in option.name)
            runner.check(shape, group.candidate(first, group.stages[1][0]), thorough=True)


@newer_only
def test_aiter_keeps_no_tensor_of_a_finished_launch(runner, launches):
    shape = small("mxfp4")
    runner.check(shape, first_of(runner.space(shape), "flydsl+flydsl_v2"))
    intermediate = weakref.ref(launches[-1].inter_sorted_quant.untyped_storage())
    launches.clear()
    gc.collect()
    assert intermediate() is None


def test_measuring_leaves_the_environment_as_it_was(runner):
    before, shape = aiter_variables(), small("mxfp4_w", act_type=SWIGLU)
    runner.check(shape, runner.space(shape).default)
    assert aiter_variables() == before
