"""The weekly routine: nothing that is deployed changes, or is lost, without good cause."""

import json
from pathlib import Path

import pytest

from moetune.db import Database
from moetune.kernels.table import read_rows
from tests.api.servers import served
from tests.tuner.simulated.workbench import PLUGIN_FOLDER, environment
from tests.tuner.stock import AITER_TABLE, store_sweep

SWEEP = "sweep shapes.csv --backend simulated --sampler random"
HEADER = "gfx,cu_num,token,model_dim,inter_dim,expert,topk,block_m,ksplit,kernelName1,us\n"


@pytest.fixture(autouse=True)
def gpu(moetune, tmp_path, monkeypatch):
    """Sets the script of the pretended GPU, whose `k0` is 5% faster than its `k1`."""
    monkeypatch.syspath_prepend(PLUGIN_FOLDER)
    for name, value in environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    Path("shapes.csv").write_text("token,model_dim,inter_dim,expert,topk\n1,64,32,8,2\n")

    def run_as(**script):
        monkeypatch.setenv("MOETUNE_SIMULATED", json.dumps({"kernels": 2, **script}))

    run_as()
    return run_as


def table(name, kernels):
    rows = (f"sim,8,{token},64,32,8,2,16,0,{kernel},1\n" for token, kernel in kernels.items())
    Path(name).write_text(HEADER + "".join(rows))


def kernels_in(name):
    return {row.shape.token: row.candidate.kernel_name1 for row in read_rows(name)}


def kernels_of(moetune, label):
    assert moetune(f"export --label {label} -o exported.csv").status == 0
    return kernels_in("exported.csv")


def deploy(moetune, kernels):
    table("deployed.csv", kernels)
    assert moetune("import deployed.csv").status == 0
    assert moetune("promote import:1 --to prod").status == 0


def test_the_least_gain_counts_from_the_deployed_row_and_not_from_an_experiment(moetune):
    deploy(moetune, {1: "k1"})
    assert moetune(f"{SWEEP} --json").json()["winners"][0]["kernelName1"] == "k0"

    for baseline in ("deployed.csv", "label:prod"):
        kept = moetune(f"{SWEEP} --baseline {baseline} --min-gain 6")
        assert "no gain  the deployed table" in kept.out
        assert "k1 block_m=16 (the baseline stays)" in kept.out
    beaten = moetune(f"{SWEEP} --baseline label:prod --min-gain 4")
    assert "1.05x over the deployed table" in beaten.err
    assert moetune(f"{SWEEP} --baseline label:prdo").status == 2


def test_a_label_is_the_baseline_as_it_was_at_launch(moetune):
    deploy(moetune, {1: "k1"})
    assert moetune(f"{SWEEP} --baseline label:prod --min-gain 6 --no-wait").status == 0
    assert moetune("rollback prod").status == 0
    assert "k1 block_m=16 (the baseline stays)" in moetune("resume 1").out


def test_a_sweep_defends_the_row_of_its_own_label(moetune, gpu):
    gpu(faults={"k0": "invalid"})
    assert moetune(f"{SWEEP} --label nightly").status == 0
    gpu()
    moetune(f"{SWEEP} --fresh")
    assert moetune(f"{SWEEP} --label nightly --min-gain 6").status == 0
    assert kernels_of(moetune, "nightly") == {1: "k1"}


def test_no_sweep_deploys_to_a_reviewed_label(moetune):
    assert moetune(f"{SWEEP} --label prod --no-wait").status == 0
    deploy(moetune, {1: "k1"})

    for more in ("", " --dry-run", " --no-wait"):
        refused = moetune(f"{SWEEP} --label prod{more}")
        assert (refused.status, "promote" in refused.err) == (2, True)
    overtaken = moetune("resume 1 --json")
    assert (overtaken.status, overtaken.json()["status"]) == (1, "done")
    assert kernels_of(moetune, "prod") == {1: "k1"}
    assert len(moetune("sweeps --json").json()) == 1


def test_a_baseline_that_cannot_run_is_refused_before_the_sweep(moetune):
    row = "cpu,0,1,64,32,8,2,8,moetune_cpu_moe1_lop_n128,moetune_cpu_moe2_loop_n128_reduce\n"
    header = HEADER.replace("ksplit,kernelName1,us", "kernelName1,kernelName2")
    Path("typo.csv").write_text(header + row)
    refused = moetune("sweep shapes.csv --backend cpu --baseline typo.csv")
    assert refused.status == 2
    assert "typo.csv: line 2: baseline: cannot run" in refused.err
    assert not Path("moetune.db").exists()


def test_a_baseline_that_the_engine_will_not_launch_is_named_and_not_said_to_stay(moetune, gpu):
    table("deployed.csv", {1: "k1"})
    gpu(faults={"k0": "invalid", "k1": "invalid"})
    ran = moetune(f"{SWEEP} --baseline deployed.csv")
    assert "(the default stays)" in ran.out
    (warning,) = moetune("show 1 --json").json()["warnings"]
    assert "table baseline of 1 token" in warning
    assert "out of shared memory" in warning


def test_a_sweep_leads_with_its_gain_over_the_stock_engine(moetune, gpu):
    gpu(peer=True)
    ran = moetune(SWEEP)
    assert " 1.20x  stock " in ran.out
    assert "1.20x over stock " in ran.err


@pytest.mark.parametrize(("output", "file"), [("t.csv", "t.csv"), ("./", "tuned_fmoe.csv")])
def test_a_sweep_keeps_its_files_other_rows(moetune, output, file):
    table(file, {1: "k1", 2: "k1"})
    assert moetune(f"{SWEEP} -o {output}").status == 0
    assert kernels_in(file) == {1: "k0", 2: "k1"}
    assert not list(Path().glob("*.kept-*"))


@pytest.mark.parametrize("content", ["my notes", f"{HEADER}sim,8,many", AITER_TABLE])
def test_a_file_whose_rows_cannot_be_kept_is_refused_before_the_sweep(moetune, content):
    Path("live.csv").write_text(content)
    backend = "cpu" if content == AITER_TABLE else "simulated"
    refused = moetune(f"sweep shapes.csv --backend {backend} -o live.csv")
    assert (refused.status, "cannot keep the rows" in refused.err) == (2, True)
    assert Path("live.csv").read_text() == content
    assert not Path("moetune.db").exists()


@pytest.mark.parametrize("on_a_server", [False, True])
def test_verify_bars_a_wrong_row_until_it_passes(moetune, gpu, monkeypatch, on_a_server):
    deploy(moetune, {1: "k0", 2: "k1"})
    with served("moetune.db") as url:
        if on_a_server:
            monkeypatch.setenv("MOETUNE_URL", url)
            monkeypatch.setenv("MOETUNE_DB", "elsewhere.db")
        gpu(faults={"k0": "wrong"})
        failed = moetune("verify deployed.csv")
        assert (failed.status, "moetune withdraw verify:1" in failed.err) == (1, True)
        assert kernels_of(moetune, "prod") == {2: "k1"}
        gpu()
        assert moetune("verify deployed.csv").status == 0
        assert kernels_of(moetune, "prod") == {1: "k0", 2: "k1"}
    assert not Path("elsewhere.db").exists()


def test_a_row_that_failed_under_older_software_never_wins_or_stays_in_a_file(moetune, gpu):
    table("live.csv", {1: "k0", 2: "k0", 4: "k1"})
    gpu(faults={"k0": "wrong"})
    assert moetune("verify live.csv").status == 1
    gpu(software="simulator=2")
    ran = moetune(f"{SWEEP} -o live.csv")
    assert kernels_in("live.csv") == {1: "k1", 4: "k1"}
    assert "k0 block_m=16 cannot win" in ran.err


def test_a_backup_is_the_servers_and_replaces_no_other_database(moetune, monkeypatch):
    for name in ("moetune.db", "server.db", "server.db"):
        with Database(name) as database:
            store_sweep(database)
    with served("server.db", token="full", read_token="read") as url:
        monkeypatch.setenv("MOETUNE_URL", url)
        monkeypatch.setenv("MOETUNE_READ_TOKEN", "read")
        assert [moetune(each).status for each in ("export", "backup monday.db")] == [0, 2]
        monkeypatch.setenv("MOETUNE_TOKEN", "full")
        targets = ("monday.db", "monday.db", "moetune.db")
        assert [moetune("backup", target).status for target in targets] == [0, 0, 2]
    assert moetune("backup monday.db --db moetune.db").status == 2
    assert len(moetune("sweeps --json --db monday.db").json()) == 2
    assert Path("monday.db").stat().st_mode & 0o777 == 0o600
