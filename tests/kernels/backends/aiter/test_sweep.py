"""The commands, from a sweep to a table that AITER uses. Only compiled launches are replaced."""

import json
import os
import re
import subprocess
import sys
from functools import partial

import pytest

from moetune.kernels.shapes import SILU, SITUV2
from tests.kernels.backends.aiter.machine import CHECKOUT, is_august, needs_aiter
from tests.kernels.backends.aiter.probe import ROOT, is_used_as_written, probe, read_cells

pytestmark = needs_aiter

SITE = """
from moetune.kernels.backends.aiter import AiterDialect

AiterDialect.runner_path = "tests.kernels.backends.aiter.cpu_runner:ScriptedAiterRunner"
"""
# R1's own sizes are too large for the twins, so mxmoe's sample is a small one.
SITE += """
from moetune.kernels.backends import aiter
from moetune.kernels.shapes import MoeShape

aiter.MXMOE_SAMPLE = MoeShape(16, 1024, 256, 4, 2).with_quant("mxfp4")
"""
EIGHT_CORES = """
from moetune.tuner.pools import local

local.usable_cores = lambda: 8
"""
# ScriptedAiterRunner lets the heuristic win at 4 tokens, and nowhere else.
TOKENS = (4, 100)
QUANTS = {256: ("bf16", "fp8_block", "fp8_token", "int8_token", "mxfp4"), 304: ("fp8_token",)}
QUANTS[256] += ("mxfp4_a8", "mxfp4_w", "mxfp8", "int4_w") * is_august()


def moetune(folder, cu_num, *arguments, status=0, **variables):
    variables |= {
        "PYTHONPATH": os.pathsep.join(map(str, (folder, ROOT / ".dev", ROOT, CHECKOUT))),
        "PYTHONDONTWRITEBYTECODE": "1",
        "OMP_NUM_THREADS": "1",
        "HIP_VISIBLE_DEVICES": "0",
        "CUDA_VISIBLE_DEVICES": "0",
        "PRETEND_CU_NUM": str(cu_num),
        # Otherwise a run beside this one holds the lock, and lends this one its pretend device.
        "MOETUNE_LOCK_DIR": str(folder),
    }
    command = [sys.executable, "-m", "moetune.api.cli", *arguments]
    done = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == status, done.stderr
    return done


@pytest.fixture(scope="module", params=QUANTS)
def swept(request, tmp_path_factory):
    """The folder of a finished sweep, its CU count, its summary, and a way to run more."""
    folder, cu_num = tmp_path_factory.mktemp("sweep"), request.param
    (folder / "sitecustomize.py").write_text(SITE)
    # Each has its own number of experts, so that no two share a key. Under SiLU, AITER's own
    # heuristic is wrong for mxfp4_w.
    shapes = [
        f"{token},1024,256,{4 + index},2,{quant},{SITUV2 if quant == 'mxfp4_w' else SILU}"
        for index, quant in enumerate(QUANTS[cu_num])
        for token in TOKENS
    ]
    header = "token,model_dim,inter_dim,expert,topk,quant,act_type"
    (folder / "shapes.csv").write_text("\n".join([header, *shapes]))
    run = partial(moetune, folder, cu_num)
    sweep = run(
        "sweep", "shapes.csv", "--backend", "aiter", "--budget", "6", "--patched", "--json"
    )
    return folder, cu_num, json.loads(sweep.stdout), run


def test_every_shape_gets_a_winner(swept):
    _, cu_num, summary, _ = swept
    assert (summary["status"], summary["failed_shapes"]) == ("done", 0)
    assert len(summary["winners"]) == len(TOKENS) * len(QUANTS[cu_num])


def test_aiter_uses_every_exported_row_as_written(swept):
    folder, cu_num, _, run = swept
    advice = run("export", "--no-shipped", "-o", "own.csv").stderr
    rows = read_cells(folder / "own.csv")
    assert len({row["expert"] for row in rows if row["token"] == "128"}) == len(QUANTS[cu_num])
    assert "dispatch_policy" not in rows[0]

    variables = dict(re.findall(r"(AITER_\w+)=(\d+)", advice))
    (launches,) = probe([(folder / "own.csv",) * 2], cu_num, **variables)
    assert all(map(is_used_as_written, rows, launches))
    assert len(launches) == len(rows)
    assert ("AITER_BF16_FP8_MOE_BOUND" in advice) == ("mxfp4_a8" in QUANTS[cu_num])
    run("check", "own.csv")


def test_the_shipped_rows_launch_what_they_did(swept):
    folder, cu_num, _, run = swept
    run("export", "-o", "whole.csv")
    run("export", "--no-shipped", "-o", "own.csv")
    own, whole = read_cells(folder / "own.csv"), read_cells(folder / "whole.csv")
    assert [row["kernelName1"] for row in whole[: len(own)]] == [row["kernelName1"] for row in own]
    assert len(whole) > 1500

    name = "dsv3_fp4_tuned_fmoe.csv" if cu_num == 256 else "a8w8_blockscale_tuned_fmoe_ds_v3.csv"
    shipped = CHECKOUT / "aiter/configs/model_configs" / name
    if shipped.exists():
        before, after = probe([(shipped, shipped), (folder / "whole.csv", shipped)], cu_num)
        assert before
        assert after == before


def test_doctor_runs_a_shape_through_aiter(swept):
    assert "aiter: works" in swept[-1]("doctor").stdout


def test_the_patched_export_holds_the_other_decision(swept):
    folder, _, _, run = swept
    advice = run("export", "--no-shipped", "--patched", "-o", "patched.csv").stderr
    rows = read_cells(folder / "patched.csv")
    extras = ("use_non_temporal_load", "dispatch_policy", "extra_tile")
    assert any(row[column] != "0" for row in rows for column in extras)
    assert "aiter_patch.apply" in advice
    run("verify", "patched.csv", "--patched")


def test_doctor_takes_each_family_and_quantisation_through_aiter(swept):
    _, cu_num, _, run = swept
    done = run("doctor", "--full")
    report = done.stdout.partition("aiter: ")[2].partition("\nvllm: ")[0]
    assert report.startswith("works")
    timed = set(re.findall(r"^    (.*?): [\d.]+ us", report, re.MULTILINE))
    assert timed >= {"default", "asm_1stage", "asm+ck", "ck+ck", "ck+ck, split K"}
    if cu_num == 256 and is_august():
        assert timed >= {"flydsl+flydsl", "flydsl+flydsl_v2", "opus+opus", "cktile, split K"}
        assert all(f"{quant}: " in report for quant in QUANTS[cu_num])
    assert ("but gfx942 has no matrix instruction for mxfp4" in report) == (cu_num == 304)
    assert "aiter: shape 1 of " in done.stderr


def test_mxfp4_on_gfx942_is_refused_before_the_sweep_begins(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITE)
    done = moetune(tmp_path, 304, "sweep", "r1-mxfp4", "--backend", "aiter", status=2)
    assert "only on gfx950" in done.stderr
    assert moetune(tmp_path, 304, "sweeps", "--json").stdout.strip() == "[]"


@pytest.mark.skipif(not is_august(), reason="856b644b has few FlyDSL kernels")
def test_a_sweep_runs_eight_flydsl_compiles_at_once_off_the_gpu(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITE + EIGHT_CORES)
    (tmp_path / "shapes.csv").write_text("token,model_dim,inter_dim,expert,topk\n16,1024,256,4,2")
    arguments = ("sweep", "shapes.csv", "--quant", "mxfp4", "--backend", "aiter", "--budget", "16")
    done = moetune(tmp_path, 256, *arguments, COMPILE_LOG=str(tmp_path / "log"))
    compiles = [line.split() for line in (tmp_path / "log").read_text().splitlines()]
    spans = [(float(start), float(end)) for start, end, _ in compiles]
    assert max(sum(start <= at < end for start, end in spans) for at, _ in spans) == 8
    assert {visible for *_, visible in compiles} == {"none"}
    assert re.search(r"[\d,]+ flydsl\+flydsl", done.stderr)
    assert "compile for itself" not in done.stderr


@pytest.mark.skipif(not is_august(), reason="856b644b cannot clamp")
def test_a_clamped_layers_export_passes_check_and_is_the_next_sweeps_baseline(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITE)
    (tmp_path / "shapes.csv").write_text("token,model_dim,inter_dim,expert,topk\n16,512,256,4,2")
    run = partial(moetune, tmp_path, 256)
    sweep = ("sweep", "shapes.csv", "--quant", "mxfp4", "--swiglu-limit", "10", "--budget", "3")
    first = run(*sweep, "--backend", "aiter", "-o", "first.csv")
    assert ": error:" not in first.stderr
    run("check", "first.csv")
    (ours,) = (row for row in read_cells(tmp_path / "first.csv") if "limit" in row["_tag"])
    again = ("--backend", "aiter", "--db", "other.db", "--baseline", "first.csv", "--seed", "1")
    second = run(*sweep, *again, "--min-gain", "500", "-o", "second.csv")
    assert "has no row" not in second.stderr
    (kept,) = (row for row in read_cells(tmp_path / "second.csv") if "limit" in row["_tag"])
    assert all(kept[name] == ours[name] for name in ("kernelName1", "kernelName2", "_tag"))
