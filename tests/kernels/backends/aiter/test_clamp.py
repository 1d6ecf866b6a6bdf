"""Layers that clamp, have biases or are spread over ranks, on the real AITER in AITER_DIR."""

import csv
import io
import logging
import os
from dataclasses import replace
from unittest import mock

import pytest

from moetune.kernels.backends.aiter import calls, dispatch, limits, logs, rows
from moetune.kernels.backends.aiter.files import AiterFormat
from moetune.kernels.backends.formats import ExportRequest, Measured
from moetune.kernels.backends.logs import Log
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError, InvalidCandidate, WrongResult
from moetune.kernels.harness.problems import MoeProblem, Routes
from moetune.kernels.shapes import SWIGLU
from tests.kernels.backends.aiter import later
from tests.kernels.backends.aiter.cpu_runner import CpuAiterRunner, pretend_gpu, small
from tests.kernels.backends.aiter.machine import GFX, is_august, is_later, needs_aiter
from tests.kernels.backends.aiter.test_runner import first_of, one_of_each_group

pytestmark = [needs_aiter, pytest.mark.skipif(not is_august(), reason="856b644b cannot clamp")]
later_only = pytest.mark.skipif(not is_later(), reason="needs the copy that later.py makes")
on_gfx950 = pytest.mark.skipif(GFX != "gfx950", reason="needs PRETEND_CU_NUM=256")


@pytest.fixture(scope="module")
def launches():
    with pretend_gpu() as log:
        yield log


@pytest.fixture(scope="module")
def runner(launches):
    return CpuAiterRunner({})


def clamped(quant, **changes):
    return small(quant, **{"token": 32, "swiglu_limit": 10.0, **changes})


def families(space):
    return {group.family for group in space.groups}


def serve(runner, shape, files, folder):
    """Calls `fused_moe` as a server does, under these tables. Gives the error and the launch."""
    for name, content in files.items():
        (folder / name).write_bytes(content)
    problem = MoeProblem(shape, "cpu")
    plain, inputs = problem.weights(), problem.inputs(shape.token, Routes.SATURATED)
    with runner.aiter.table(*(folder / name for name in files)):
        launch = dispatch.ask(runner.aiter, shape)
        with runner.aiter.keyed_as(shape):
            call = dispatch.layer_call(runner.aiter, shape)
            out = call(calls.shuffled(runner.aiter, shape, plain), inputs)
    return problem.judge(plain, inputs, runner.numerics(shape, launch.candidate))(out), launch


@on_gfx950
def test_mxfp4_is_offered_only_the_kernels_that_clamp(runner):
    shape = clamped("mxfp4")
    space = runner.space(shape)
    assert families(space) == {"flydsl+flydsl", "flydsl+flydsl_v2", "flydsl+ck"}
    for candidate in (space.default, *(member for _, member in one_of_each_group(space))):
        runner.check(shape, candidate)
    plain = replace(shape, swiglu_limit=0.0)
    one_stage = first_of(runner.space(plain), "asm_1stage")
    # A later AITER raises for it, where e4048607 drops the clamp.
    with pytest.raises(InvalidCandidate if is_later() else WrongResult, match="clamp"):
        runner.check(shape, one_stage)
    unsure = CpuAiterRunner({"may_be_clamped": True})
    assert families(unsure.space(plain)) == families(space)
    assert unsure.check(plain, next(iter(space))) < 0.05
    with pytest.raises(InvalidCandidate, match="--swiglu-limit"):  # It may be an earlier winner.
        unsure.check(plain, one_stage)


@pytest.mark.skipif(is_later(), reason="needs an AITER whose CK does not clamp")
@pytest.mark.parametrize("quant", ["fp8_block", "fp8_token", "bf16"])
def test_a_layer_that_this_aiter_cannot_clamp_is_refused(runner, quant):
    with pytest.raises(InputError, match="cannot apply swiglu_limit=10"):
        runner.space(clamped(quant))


@later_only
@pytest.mark.parametrize(
    "quant", ["fp8_block", "fp8_token", "fp8_tensor", "bf16", "mxfp4", "mxfp4_a8"]
)
def test_aiter_launches_the_exported_row_of_a_clamped_layer(runner, quant, tmp_path):
    if quant.startswith("mxfp4") and GFX != "gfx950":
        pytest.skip("needs PRETEND_CU_NUM=256")
    # For block FP8, AITER ships a row for this shape, which would outrank an ordinary one.
    shape = clamped(quant, expert=later.CLAMPED_SHAPE.expert)
    space = runner.space(shape)
    if limits.has_own_table(shape):
        assert {(group.family, group.ksplit) for group in space.groups} == {("ck+ck", 0)}
    elif quant == "bf16":
        assert families(space) == {"flydsl+flydsl"}
    if shape == later.CLAMPED_SHAPE:
        assert space.shipped.kernel_name1 == later.CLAMPED_ROW["kernelName1"]
    winner = one_of_each_group(space)[-1][1]
    assert winner != space.shipped
    runner.check(shape, winner, thorough=True)

    request = ExportRequest([Measured(shape, winner, runner.device(), 1.0)])
    written = AiterFormat().write(replace(request, shipped_table=runner.shipped_table()))
    assert (limits.FILE_NAME in written.files) == quant.startswith("fp8")
    error, launch = serve(runner, shape, written.files, tmp_path)
    assert launch.differs_from(winner) is None
    assert error < 0.05


@on_gfx950
def test_deepseek_v4s_16_bit_activations_are_refused_with_the_variable_that_helps(runner):
    with pytest.raises(InputError, match="AITER_BF16_FP8_MOE_BOUND=0"):
        runner.space(clamped("mxfp4_w", gate_mode="interleave"))


@later_only
def test_a_clamped_layer_is_tuned_under_expert_parallelism(runner):
    shape = clamped("fp8_block", ep=2)
    space = runner.space(shape)
    assert not space.warnings
    assert runner.check(shape, next(iter(space))) < 0.05


@later_only
def test_the_shipped_rows_of_both_tables_are_exported_each_to_its_own(runner):
    written = AiterFormat().write(ExportRequest((), shipped_table=runner.shipped_table()))
    (row,) = csv.DictReader(io.StringIO(written.spare_files[limits.FILE_NAME]))
    assert row["_tag"] == "swiglu_limit=10"
    assert b"swiglu_limit" not in written.files["tuned_fmoe.csv"]


@later_only
def test_a_row_that_would_crash_a_clamped_server_is_invalid(runner):
    one_stage = first_of(runner.space(small("fp8_block")), "asm_1stage")
    with pytest.raises(InvalidCandidate, match="without split-K"):
        runner.check(clamped("fp8_block"), one_stage)


def test_the_dispatchers_own_lines_give_the_miss_and_the_row(runner, caplog):
    shape, lines, handler = small("bf16"), [], logging.Handler()
    candidate = next(iter(runner.space(shape)))
    caplog.set_level(logging.INFO, "aiter")
    handler.emit = lambda record: lines.append(record.getMessage())
    with mock.patch.multiple(logging.getLogger("aiter"), filters=[], handlers=[handler]):
        dispatch.ask_row(runner.aiter, shape, candidate)
        dispatch.ask_row(runner.aiter, shape.with_token(4), None)
    text, log = "\n".join(lines).encode(), Log("server.log")
    logs.AiterLines().read(log, text, len(text), 0)
    assert [missed for _, missed in log.misses] == [shape.with_token(4)]
    assert logs.served_rows(text) == {shape: (candidate.kernel_name1, candidate.kernel_name2)}


@on_gfx950
def test_a_kernel_without_an_expert_mask_never_runs_under_one(runner):
    shape = small("mxfp4", token=4)
    maskless = [each for each in runner.space(shape) if rows.sorts_itself(each)]
    assert maskless
    with pytest.raises(InvalidCandidate, match="takes no expert mask"):
        runner.check(replace(shape, ep=2), maskless[0])
    unsure = CpuAiterRunner({"may_be_masked": True})
    with pytest.raises(InvalidCandidate, match="--ep"):
        unsure.check(shape, maskless[0])
    for space in (unsure.space(shape), runner.space(replace(shape, ep=2))):
        assert not any(map(rows.sorts_itself, (*space, *space.starts)))


@on_gfx950
def test_every_group_for_gpt_oss_on_fp8_activations_adds_its_biases(runner):
    shape = small("mxfp4_a8", act_type=SWIGLU, model_dim=960)
    space = runner.space(shape)
    assert families(space) == {"flydsl+flydsl", "flydsl+cktile", "opus+flydsl"}
    for candidate in (space.default, *(member for _, member in one_of_each_group(space))):
        assert runner.check(shape, candidate) < 0.03, candidate


@on_gfx950
def test_a_second_stage_that_drops_gpt_osss_bias_is_wrong_and_not_offered(runner):
    shape = small("mxfp4", act_type=SWIGLU, hidden_pad=128)
    v2 = Candidate(
        "flydsl_moe1_afp4_wfp4_bf16_t32x128x256_fp4",
        "flydsl_moe2_layout_afp4_wfp4_bf16_t32x128x128_atomic_sbm32",
        32,
    )
    assert runner.check(replace(shape, hidden_pad=0), v2) < 0.05
    with pytest.raises(WrongResult):
        runner.check(shape, v2)
    assert "flydsl+flydsl_v2" not in families(runner.space(shape))


@pytest.mark.parametrize(
    ("engine", "variables", "policy"),
    [
        ("vllm", {}, 0),
        ("sglang", {}, 2),
        ("sglang", {"SGLANG_AITER_MOE_SORTING_DISPATCH_POLICY": "1"}, 1),
    ],
)
def test_tokens_are_sorted_as_the_engine_sorts_them(launches, engine, variables, policy):
    runner, shape = CpuAiterRunner({"engine": engine, "patched": True}), small("bf16", token=4)
    with mock.patch.dict(os.environ, variables):
        space = runner.space(shape)
        launches.clear()
        runner.check(shape, space.default)
        assert ("sorting_policy" in runner.device().software) == bool(policy)
    (sort,) = (call for call in launches if call.name.endswith("_fwd") and "sorting" in call.name)
    assert sort.dispatch_policy == policy
    # The patch cannot change a policy that the engine asks for.
    assert all(group.stock for group in space.groups) == bool(policy)


@later_only
@pytest.mark.skipif(GFX != "gfx942", reason="needs PRETEND_CU_NUM=304")
def test_static_scales_rule_out_whole_layer_kernels(runner):
    space = runner.space(small("fp8_tensor"))
    assert "whole_layer" not in families(space)
    assert "static activation scales" in space.warnings[0]


@later_only
def test_no_kernel_finds_anothers_results_in_aiters_scratch(runner):
    shape, scratch = small("bf16", token=4), runner.aiter.fmoe._STAGE2_SCRATCH
    scratch["target"] = "an earlier kernel's results"
    runner.check(shape, runner.space(shape).default)
    assert not scratch
