from dataclasses import replace

import pytest

from moetune.kernels.backends import dialect, dialect_of
from moetune.kernels.errors import BackendUnavailable, MoetuneError
from moetune.kernels.table import read_table
from moetune.tuner.verify.tables import Setup, verify
from tests.tuner.simulated.workbench import layer

HEADER = "gfx,cu_num,token,model_dim,inter_dim,expert,topk,block_m,kernelName1"


def table(*rows):
    return read_table("\n".join([HEADER, *rows]), "table.csv")


def row(token, kernel, device="sim,8", model_dim=64):
    return f"{device},{token},{model_dim},32,8,2,16,{kernel}"


@pytest.fixture
def simulated(rig, monkeypatch):
    monkeypatch.setattr("moetune.tuner.verify.tables.dialect_of", lambda _: dialect("simulated"))


@pytest.mark.usefixtures("simulated")
def test_each_row_gets_its_verdict(pool, monkeypatch):
    faults = '{"k1": "wrong as a winner", "k2": "invalid", "k3": "crash"}'
    monkeypatch.setenv("MOETUNE_SIMULATED", f'{{"faults": {faults}}}')
    expected = {
        row(1, "k0"): "ok",
        row(2, "default"): "ok",
        row(4, "k1"): "wrong",
        row(8, "k2"): "ignored",
        row(16, "k3"): "failed",
        row(32, "k20"): "slower",
        row(1, "k4"): "ignored",
        row(48, "k0"): "ignored",
        row(1, "k0", model_dim=2**30): "failed",
        row(1, "k0", device="gfx950,256"): "skipped",
        row("many", "k0"): "damaged",
    }
    verdicts = verify(table(*expected), Setup(pool, print))

    assert [each.verdict.value for each in verdicts] == list(expected.values())
    assert [each.line for each in verdicts if not each.is_fault] == [2, 3, 11]
    assert (verdicts[0].us, verdicts[0].default_us) == (101, 151)
    assert [each.reason for each in verdicts[5:8]] == [
        "27% slower than the default",
        "line 2 has the same key",
        "no lookup reaches it: token 48 is looked up as 64",
    ]


@pytest.mark.usefixtures("simulated")
def test_a_row_is_timed_on_the_workload_that_it_was_tuned_on(pool):
    shared = replace(layer(1)[0], shared_experts=1)
    (verdict,) = verify(
        table(row(1, "k0")), Setup(pool, print, tuned=lambda _: [*layer(2), shared, *layer(1)])
    )
    assert verdict.shape == shared


@pytest.mark.usefixtures("simulated")
def test_a_table_that_cannot_be_tested_here_does_not_pass(machine, monkeypatch):
    with pytest.raises(MoetuneError, match="every row would be ignored: it is for gfx950"):
        verify(table(row(1, "k0", device="gfx950,256")), Setup(machine(1), print))
    with pytest.raises(BackendUnavailable, match="no GPU is visible"):
        verify(table(row(1, "k0")), Setup(machine(0), print))
    monkeypatch.setenv("MOETUNE_SIMULATED", '{"busy_gpus": ["0"]}')
    with pytest.raises(MoetuneError, match="no device is idle: GPU 0: another process"):
        verify(table(row(1, "k0")), Setup(machine(1), print))


def test_a_row_names_its_backend():
    rows, _ = table(
        row(1, "anything", "cpu,0"),
        row(1, "anything", "sm_90,132"),
        row(1, "moetune_moe1", "gfx950,256"),
        row(1, "flydsl_moe1", "gfx950,256"),
    ).tuned_rows()
    assert [dialect_of(each).name for each in rows] == ["cpu", "triton", "triton", "aiter"]
