"""The contract of `--server`: every command prints and exits as it does on a database."""

import json
import re
import socket
from pathlib import Path

import httpx
import pytest

from moetune.api.http.examples import SWEEP_EXAMPLES
from moetune.db import Database
from moetune.tuner.formats.manifest import MANIFEST
from moetune.tuner.sources import documents
from moetune.tuner.sources.logs import read_log
from tests.api.servers import served
from tests.tuner import stock
from tests.tuner.simulated.workbench import PLUGIN_FOLDER, environment
from tests.tuner.sources.samples import aiter_miss
from tests.tuner.stock import AITER_TABLE, MI355, ROUTER, SHAPE, store_sweep

TOKEN = "secret"
BEST = "best --token 9 --model-dim 256 --expert 8"
BEST_MOE = f"{BEST} --inter-dim 128 --topk 2"
# In order, each with its exit status.
RESULTS = {
    f"{BEST_MOE} --sweep 1 --json": 0,
    f"{BEST_MOE} --device gfx950 --act-type silu": 0,
    f"{BEST} --router --json": 0,
    BEST_MOE: 2,
    f"{BEST_MOE} --label absent": 1,
    f"{BEST_MOE} --quant int3": 2,
    "export --backend triton": 0,
    "export": 2,
    "export --format xml": 2,
    "export --sweep 1 -o old.csv": 0,
    "export --sweep 2 --merge old.csv": 0,
    "export --sweep 2 --merge aiter.csv": 2,
    "export --sweep 2 -o old.csv": 0,
    "export --format vllm -o configs": 0,
    "export --format trials --backend vllm": 0,
    "export --format router --label absent": 1,
    "import aiter.csv notes.csv": 2,
    "import aiter.csv": 0,
    "import away.jsonl away.jsonl": 0,
    "import cut.jsonl": 2,
    "withdraw import:1": 0,
    "imports": 0,
    "restore import:1": 0,
    "withdraw import:9": 2,
    "promote 1 --to prod": 0,
    "promote 9 --to prod": 2,
    "diff label:prod sweep:2": 0,
    "diff old.csv label:prod --json": 0,
    "diff old.csv label:absent": 2,
    "diff sweep:1 sweep:9": 2,
    "withdraw 1": 0,
    "promote 1 --to canary": 2,
    "restore 1": 0,
    "history --json": 0,
}
SWEEP = "sweep --backend simulated"
SWEEPS = {
    f"{SWEEP} shapes.csv --dry-run": 0,
    f"{SWEEP} shapes.csv --budget 1 --label first -o first.csv": 0,
    f"{SWEEP} shapes.csv model --tokens 2,4 --baseline first.csv --merge first.csv -o next.csv": 1,
    f"{SWEEP} bad.csv": 2,
    f"{SWEEP} absent.csv": 2,
    f"{SWEEP} shapes.csv --merge aiter.csv -o tuned_router.csv": 2,
    f"{SWEEP} shapes.csv --no-wait -o table.csv": 2,
    "sweeps": 0,
    "sweeps --label first": 0,
    "show 2": 0,
    "show 9": 2,
    "report 2": 0,
    "resume 1 -o again.csv": 0,
    "cancel 1": 0,
}


def stock_folder(folder, bundle):
    folder.mkdir()
    with Database(folder / "moetune.db") as database:
        store_sweep(database, [SHAPE, SHAPE.with_token(64), ROUTER], label="café & co")
        store_sweep(database, target=MI355, us=25.0)
        stock.store_vllm_sweep(database)
    files = {"aiter.csv": AITER_TABLE + stock.DAMAGED_ROW, "notes.csv": "nothing here"}
    for name, text in {**files, "away.jsonl": bundle, "cut.jsonl": bundle[:-9]}.items():
        (folder / name).write_text(text)
    return folder


def transcript(moetune, commands, folder):
    """What each command printed and what it left in the folder, less times and paths."""

    def general(text):
        return re.sub(r"\d{4}-\d\d-\d\d[T ][\d:.]+Z?", "TIME", text.replace(str(folder), ""))

    ran = {command: moetune(command) for command in commands}
    assert {command: each.status for command, each in ran.items()} == commands
    # A manifest names its database, and the two sides have one each.
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != MANIFEST]
    files = [path for path in files if "moetune.db" not in str(path)]
    written = {path.relative_to(folder): path.read_bytes() for path in files}
    return {command: (general(r.out), general(r.err)) for command, r in ran.items()}, written


def test_results_are_the_same_on_a_server(moetune, database, tmp_path, monkeypatch):
    store_sweep(database, [SHAPE.with_token(512)])
    bundle = moetune("export --format bundle").out
    monkeypatch.chdir(here := stock_folder(tmp_path / "here", bundle))
    local = transcript(moetune, RESULTS, here)

    monkeypatch.chdir(laptop := stock_folder(tmp_path / "laptop", bundle))
    with served(Path("moetune.db").rename(tmp_path / "server.db"), token=TOKEN) as url:
        monkeypatch.setenv("MOETUNE_URL", url)
        monkeypatch.setenv("MOETUNE_TOKEN", TOKEN)
        assert transcript(moetune, RESULTS, laptop) == local
    assert not Path("moetune.db").exists()


def test_sweeps_are_the_same_on_a_server(moetune, tmp_path, monkeypatch):
    """Every kernel is wrong at 4 tokens, so those shapes fail."""
    monkeypatch.syspath_prepend(PLUGIN_FOLDER)
    script = {"MOETUNE_SIMULATED": '{"kernels": 2, "faults": {"4": "wrong"}}'}
    for name, value in (environment(tmp_path) | script).items():
        monkeypatch.setenv(name, value)

    def sweeps_in(folder):
        (folder / "model").mkdir(parents=True)
        monkeypatch.chdir(folder)
        Path("model/config.json").write_text(json.dumps(SWEEP_EXAMPLES["model"]["model"]))
        Path("aiter.csv").write_text(AITER_TABLE)
        for name, topk in (("shapes.csv", 2), ("bad.csv", 9)):
            Path(name).write_text(
                f"token;model_dim;inter_dim;expert;topk\n1;64;32;8;{topk}", "utf-16"
            )
        return transcript(moetune, SWEEPS, folder)

    local, local_files = sweeps_in(tmp_path / "here")
    with served(tmp_path / "server.db", measuring=True) as url:
        monkeypatch.setenv("MOETUNE_URL", url)
        remote, remote_files = sweeps_in(tmp_path / "laptop")
    assert remote_files == local_files
    for command, (out, err) in remote.items():
        assert out == local[command][0], command
        # What workers say as they measure stays in the server's log.
        assert set(err.splitlines()) <= set(local[command][1].splitlines()), command
        assert err.splitlines()[-1:] == local[command][1].splitlines()[-1:], command


def test_ctrl_c_cancels_a_servers_sweep_and_no_wait_prints_its_id(
    moetune, database, pool, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("moetune.api.service.remote.POLL_S", 0)
    monkeypatch.setattr("moetune.api.cli.terminal._progress_lines", lambda: interrupt)
    with served(database.path, pool=pool) as url:
        assert moetune("sweep demo --backend cpu --no-wait --server", url).out == "1\n"
        ran = moetune("resume 1 --server", url)
    assert (ran.status, database.sweeps.get(1).status) == (1, "cancelled")


def test_a_long_log_is_sent_as_its_moe_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MAX_DOCUMENT_BYTES", 2**16)
    monkeypatch.setattr(documents, "_KEPT_HEAD_BYTES", 2**13)
    noise = "INFO nothing of note\n" * 5000
    (log := tmp_path / "server.log").write_text(noise.join(aiter_miss(2**n) for n in range(4)))
    name, content = documents.as_document(str(log))
    assert len(content) < 2**16
    assert [shape.token for _, shape in read_log([content], name).misses] == [1, 2, 4, 8]


def test_a_missing_token_or_server_is_named_and_db_outranks_the_variable(
    moetune, database, monkeypatch
):
    with served(database.path, token=TOKEN) as url:
        monkeypatch.setenv("MOETUNE_URL", url)
        refused = moetune("imports")
        assert (refused.status, "set MOETUNE_TOKEN" in refused.err) == (2, True)
        assert moetune("imports --db moetune.db").status == 0
        assert moetune("imports --db moetune.db --server", url).status == 2
    monkeypatch.setattr("moetune.api.service.remote.RETRY_PAUSES_S", ())
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        ran = moetune(f"imports --server http://127.0.0.1:{unheard.getsockname()[1]}")
    assert (ran.status, "does not answer" in ran.err) == (1, True)


@pytest.mark.parametrize("url", ["localhost:8000", "ftp://127.0.0.1", "http://", "http://[::1"])
def test_what_is_no_url_is_bad_input(moetune, url):
    ran = moetune("imports --server", url)
    assert (ran.status, "must be a URL" in ran.err) == (2, True)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("htp://me:hunter2@127.0.0.1", "must be a URL"),
        ("http://me:hunter2/@@127.0.0.1", "must be a URL"),
        ("http://me:hunter2@127.0.0.1", "in place of the token"),
    ],
)
def test_a_password_in_the_url_is_never_shown(moetune, monkeypatch, url, cause):
    monkeypatch.setenv("MOETUNE_TOKEN", TOKEN)
    ran = moetune("imports --server", url)
    assert (ran.status, cause in ran.err, "hunter2" in ran.err) == (2, True, False)


@pytest.mark.parametrize("command", ["export", "imports"])
def test_a_proxys_page_in_place_of_an_answer_is_one_sentence(moetune, monkeypatch, command):
    page = httpx.Response(200, html="<h1>Please sign in</h1>")
    monkeypatch.setattr(httpx.Client, "request", lambda *_, **__: page)
    ran = moetune(f"{command} --server http://127.0.0.1")
    assert (ran.status, "is not what this version of moetune expects" in ran.err) == (1, True)
