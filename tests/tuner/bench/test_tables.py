"""How each kind of table reaches a server, and what its log must show."""

import gzip
import logging
import re
from contextlib import closing
from unittest import mock

import pytest

from moetune.api.schema.benches import parse_bench
from moetune.api.service.benching import TableFinder
from moetune.api.service.connecting import connect
from moetune.db import Selection
from moetune.kernels.backends.formats import COPIES, list_of_copies
from moetune.kernels.engines import ENGINES
from moetune.kernels.errors import MoetuneError
from moetune.kernels.shapes import BF16, GATE, RouterShape
from moetune.kernels.table import read_rows
from moetune.tuner.bench.results import Verdict
from tests.api.servers import client_for, served
from tests.kernels.backends.aiter.machine import needs_aiter
from tests.kernels.backends.aiter.tables import CK1, CK2, row, table
from tests.tuner import stock
from tests.tuner.bench.rig import CONFIG, CONFIG_FILE, serving_line

# What AITER's dispatcher logs for `row()`. The last test holds these to the real one.
KEY = (
    "('gfx950', 256, 16, 7168, 256, 257, 9, <ActivationType.Silu: 0>, 'torch.bfloat16', "
    "'torch.bfloat16', 'torch.bfloat16', 'QuantType.No', True, False)"
)
HIT = f"[fused_moe] using 2stage (kernelName1='{CK1}', kernelName2='{CK2}') for {KEY} "
MISS = f"[fused_moe] using 2stage default for {KEY} "
OTHER_HIT = HIT.replace("256x32x64", "256x64x64")


@pytest.fixture
def find(servers):
    """Finds a table as the command does, and starts nothing."""

    def opened():
        return closing(connect(None, "moetune.db"))

    def find(reference, engine="vllm"):
        finder = TableFinder(ENGINES[engine], opened, Selection(), servers.folder, print)
        return finder.find(reference)

    return find


@pytest.mark.parametrize(
    ("log", "stock_log", "is_used", "said"),
    [
        (HIT, MISS, True, "rows for 16 tokens"),
        (HIT, OTHER_HIT, True, "rows for 16 tokens"),
        (HIT, HIT, False, "stock ran the same"),
        (MISS, MISS, False, "no row for any key"),
        (OTHER_HIT, MISS, False, "no row for any key"),
        ("", "", False, "VLLM_ROCM_USE_AITER=1"),
    ],
)
def test_aiter_must_run_a_row_that_stock_does_not(servers, find, log, stock_log, is_used, said):
    (servers.folder / "tuned.csv").write_bytes(table(row()))
    found = find("tuned.csv")
    use = found.use(f"(Worker pid=7) [aiter] {log}\n", f"[aiter] {stock_log}\n")
    assert found.variables == {"AITER_CONFIG_FMOE": str(servers.folder / "tuned.csv")}
    assert (use.is_used, said in use.evidence[0]) == (is_used, True)


def test_a_bench_of_an_aiter_table_reads_both_servers_logs(servers):
    (servers.folder / "tuned.csv").write_bytes(table(row()))
    ran = servers.bench("tuned.csv", engine="sglang", stock={"log": HIT}, table={"log": HIT})
    assert ran.bench.verdict == Verdict.NOT_USED
    assert {each["variables"]["AITER_LOG_LEVEL"] for each in servers.journal("started")} == {
        "INFO"
    }


def test_the_plugin_must_serve_a_row_of_this_very_file(find, database):
    stock.store_sweep(database)
    found = find("sweep:1", "sglang")
    path = found.variables["MOETUNE_CONFIG_FMOE"]
    use = found.use(serving_line(path, tuned=[16]), "")
    assert (found.variables["MOETUNE_SGLANG"], use.is_used) == ("1", True)
    assert "table tuned_fmoe.csv sha256=" in use.evidence[0]
    for log in (serving_line(path), serving_line(tuned=[16]), ""):
        assert not found.use(log, "").is_used


def test_the_plugin_gets_the_rows_for_the_gate_if_a_sweep_has_any(find, database):
    stock.store_sweep(database)
    stock.store_sweep(database, (stock.SHAPE, RouterShape(16, 256, 8, 2, BF16, GATE)))
    assert "MOETUNE_CONFIG_ROUTER" not in find("sweep:1").variables
    variables = find("sweep:2").variables
    [row] = read_rows(variables["MOETUNE_CONFIG_ROUTER"])
    assert row.shape.is_gate
    assert find(variables["MOETUNE_CONFIG_FMOE"]).variables == variables


def test_a_copy_of_sglangs_own_file_is_no_use_of_the_table(servers, find):
    copy, own = (f"configs/triton_3_8_0/{CONFIG_FILE.replace('E=8', e)}" for e in ("E=8", "E=9"))
    folder = servers.folder / "tuned"
    (folder / own).parent.mkdir(parents=True)
    for name in (copy, own):
        (folder / name).write_text(CONFIG)
    (folder / COPIES).write_bytes(list_of_copies({copy: CONFIG.encode()}))
    found = find("tuned", "sglang")
    assert not found.use(f"Using MoE kernel config from {folder / copy}.", "").is_used
    fallback = f"Fallback to triton version 3.8.0 and use MoE kernel config from {folder / own}. P"
    assert found.use(fallback, "").is_used


def test_a_bench_is_stored_on_the_teams_server_and_promote_reads_it(
    servers, database, monkeypatch
):
    stock.store_vllm_sweep(database)
    monkeypatch.setenv("STAND_IN_CONFIG", stock.VLLM_FILE)
    with served(database.path) as url, client_for(url) as http:
        ran = servers.bench("sweep:1", "--server", url, table={"step_s": 0.005})
        assert (ran.status, ran.bench.verdict) == (1, Verdict.SLOWER)
        again = http.post("/v1/sweeps/1/benches", content=ran.out)
        assert http.get("/v1/sweeps/1/benches").json() == [again.json()]
        assert again.json() == {**ran.bench.model_dump(mode="json"), "id": 1, "sweep_id": 1}
        assert http.post("/v1/sweeps/2/benches", content=ran.out).status_code == 404
        assert http.post("/v1/sweeps/1/benches", json={"verdict": "faster"}).status_code == 422
    refused = servers.command("promote", "1", "--to", "prod")
    assert refused.status != 0
    assert "slower" in refused.err + refused.out
    assert "Server benchmark: slower" in servers.command("report", "1").out


def test_a_bench_that_cannot_be_stored_is_printed_and_saved(servers, database, monkeypatch):
    def refuse(*_):
        raise MoetuneError("the disk is full")

    stock.store_vllm_sweep(database)
    monkeypatch.setattr("moetune.db.benches.Benches.add", refuse)
    ran = servers.bench("sweep:1")
    (saved,) = servers.folder.glob("moetune-bench-*.json")
    assert (ran.status, f"full. To store it, POST {saved}" in ran.err) == (1, True)
    assert parse_bench(saved.read_bytes()) == ran.bench


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["missing.csv"], "cannot be read"),
        (["packed.csv"], "is compressed"),
        (["prompts.txt"], "prompts.txt"),
        (["sglang_folder"], "is for the sglang backend, which vLLM does not run"),
        (["sweep:7"], "there is no sweep 7"),
        (["--batch", "1,0"], "batch: must be numbers from 1"),
        (["--engine", "other"], "is not one of vllm, sglang"),
        (["--against", "'open"], "against: no closing quotation"),
        (["--against", "humming"], "start with an option"),
        (["--prompts", "empty.txt"], "empty.txt: holds no prompt"),
        (["--logs", "prompts.txt"], "cannot be a folder"),
        (["--", "--uds=/tmp/socket"], "leave out --uds"),
        (["--", "--nnodes", "2"], "this machine only"),
    ],
)
def test_bad_input_is_refused_before_any_server_starts(servers, database, arguments, said):
    (servers.folder / "packed.csv").write_bytes(gzip.compress(table(row())))
    (servers.folder / "empty.txt").write_text("\n \n")
    (folder := servers.folder / "sglang_folder/configs/triton_3_8_0").mkdir(parents=True)
    (folder / CONFIG_FILE).write_text(CONFIG)
    ran = servers.bench(*arguments)
    assert (ran.status, said in ran.err, servers.journal("started")) == (2, True, []), ran.err


@needs_aiter
def test_these_are_the_real_dispatchers_lines():
    from moetune.kernels.backends.aiter import dispatch
    from moetune.kernels.candidates import Candidate
    from tests.kernels.backends.aiter.cpu_runner import CpuAiterRunner, pretend_gpu
    from tests.kernels.backends.aiter.tables import SHAPE

    lines, handler, log = [], logging.Handler(), logging.getLogger("aiter")
    handler.emit = lambda record: lines.append(record.getMessage())
    with pretend_gpu():
        aiter = CpuAiterRunner({}).aiter
        with mock.patch.multiple(log, filters=[], handlers=[handler], isEnabledFor=lambda _: True):
            for candidate in (Candidate(CK1, CK2, 32), None):
                dispatch.ask_row(aiter, SHAPE, candidate)
    # Earlier AITERs name no architecture.
    logged = [line.replace("(256, ", "('gfx950', 256, ") for line in lines if "] using " in line]
    # The compiled enum is stood in for, and prints otherwise.
    assert [re.sub("<.*>", "<ActivationType.Silu: 0>", line) for line in logged] == [HIT, MISS]
