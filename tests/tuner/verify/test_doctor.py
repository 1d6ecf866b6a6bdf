import hashlib
import json
import platform
import re

import pytest

from moetune.kernels.backends import dialect
from moetune.kernels.engines import ENGINES
from moetune.kernels.runtime.tables import SHIPPED
from moetune.tuner.verify.doctor import Diagnosis, doctor, examine_plug_in


def test_a_working_backend_is_shown_with_its_devices_and_a_time(machine):
    system, simulated = doctor(machine(2), ["simulated"])

    assert "2 GPUs visible" in system.summary
    assert "CUDA_VISIBLE_DEVICES=0,1" in system.details
    assert simulated.works
    assert "GPU 1: Simulated GPU (sim), 1 GiB free, simulator=1" in str(simulated)
    assert "166.0 us" in str(simulated)


def test_a_broken_backend_differs_from_an_absent_one(machine, monkeypatch):
    monkeypatch.setenv("MOETUNE_SIMULATED", '{"faults": {"default": "wrong"}}')
    _, broken = doctor(machine(1), ["simulated"])
    _, absent = doctor(machine(0), ["simulated"])

    assert (broken.works, absent.works) == (False, None)
    assert "is wrong: relative error 100%" in str(broken)
    assert str(absent) == "simulated: not available: no GPU is visible"


def test_the_full_report_runs_every_quantisation_and_family_with_progress(machine):
    steps = []
    _, report = doctor(machine(1), ["simulated"], full=True, progress=steps.append)

    assert report.works
    quants = dialect("simulated").quants
    assert all(f"top 2 of 8, {quant}: " in str(report) for quant in quants)
    timed = [line for line in report.details if " us" in line]
    assert len(timed) == len(steps) > len(quants)
    assert re.match(r"simulated: shape 1 of \d+, 8 tokens, .*: default", steps[0])


def test_a_family_that_fails_is_reported_with_its_kernel_and_whole_shape(machine, monkeypatch):
    pool = machine(1)
    monkeypatch.setattr(type(dialect("simulated")), "quants", ("bf16",))
    _, sound = doctor(pool, ["simulated"], full=True)
    kernel = re.search(r"us.*: (\S+)", sound.details[-1])[1]
    monkeypatch.setenv("MOETUNE_SIMULATED", json.dumps({"faults": {kernel: "wrong"}}))
    _, broken = doctor(machine(1), ["simulated"], full=True)

    assert broken.works is False
    assert re.search(rf"{kernel} .* is wrong: relative error", str(broken))
    assert "token=8 model_dim=512 inter_dim=256 expert=8 topk=2 act_type=" in str(broken)


@pytest.mark.parametrize(("setting", "works"), [("", None), ("strict", False)])
def test_a_plug_in_that_would_not_serve_fails_only_if_it_is_asked_for(
    machine, monkeypatch, setting, works
):
    monkeypatch.setattr(ENGINES["vllm"], "is_installed", lambda: False)
    monkeypatch.setenv("MOETUNE_VLLM", setting)
    report = examine_plug_in(ENGINES["vllm"], machine(0), print)

    assert (report.summary, report.works) == ("would not serve: vLLM is not installed", works)


def test_the_plug_ins_table_is_named_even_without_a_gpu(machine, monkeypatch, tmp_path):
    table = tmp_path / "tuned.csv"
    table.write_text("".join(SHIPPED["moe"].read_text().splitlines(keepends=True)[:3]))
    monkeypatch.setattr(ENGINES["vllm"], "is_installed", lambda: True)
    monkeypatch.setenv("MOETUNE_CONFIG_FMOE", str(table))
    report = examine_plug_in(ENGINES["vllm"], machine(0), print)

    digest = hashlib.sha256(table.read_bytes()).hexdigest()[:12]
    assert report.summary == "would not serve: no GPU is visible"
    assert report.details[0] == f"table {table} sha256={digest} (from MOETUNE_CONFIG_FMOE): 2 rows"


def test_the_report_names_no_host_or_user(monkeypatch):
    monkeypatch.setattr(platform, "node", lambda: "node7.corp.example")
    monkeypatch.setenv("LOGNAME", "ada")
    monkeypatch.setenv("HOME", "/nfs/ada")
    said = "ada@node7 on node7.corp.example: /nfs/ada/t.csv /home/bob/x /tmp/jit_ada/adapter"

    assert str(Diagnosis("aiter", said)) == (
        "aiter: USER@HOST on HOST: ~/t.csv ~/x /tmp/jit_USER/adapter"
    )
