import json
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from filelock import FileLock
from prometheus_client.parser import text_string_to_metric_families

from moetune.db import SweepStatus
from tests.api.servers import client_for, serve_command, served, until
from tests.tuner.simulated.workbench import environment
from tests.tuner.stock import AITER_TABLE, store_sweep

TINY = {"token": 4, "model_dim": 64, "inter_dim": 32, "expert": 4, "topk": 2}


def test_a_sweep_outlives_sigterm_and_ends_as_a_download(tmp_path):
    path, secret = tmp_path / "moetune.db", {"Authorization": "Bearer secret"}
    with serve_command(path, MOETUNE_TOKEN="secret") as (process, url), client_for(url) as client:
        body = {"shapes": [TINY], "backend": "cpu", "budget": 3}
        assert client.post("/v1/sweeps", json=body).status_code == 401
        assert client.post("/v1/sweeps", json=body, headers=secret).status_code == 202
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 0
        assert "Traceback" not in process.stderr.read()

    with serve_command(path) as (_, url), client_for(url) as client:
        until(lambda: client.get("/v1/sweeps/1").json()["status"] == "done")
        winner = client.get("/v1/best", params=TINY).json()
        _, row = client.get("/v1/export/tuned_fmoe.csv").text.splitlines()
    assert row.startswith("cpu,0,4,64,32,4,2,")
    assert winner["kernelName1"] in row


def test_metrics_count_what_is_stored_and_requests_by_route(client, database):
    store_sweep(database)
    client.get("/v1/sweeps/1")
    client.get("/made-up")
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(client.get("/metrics").text)
        for sample in family.samples
    }
    assert samples["moetune_sweeps", "done"] == samples["moetune_trials", "failed"] == 1
    assert samples["moetune_http_request_seconds_count", "/v1/sweeps/{id}", "200"] == 1
    assert samples["moetune_http_request_seconds_count", "other", "404"] == 1


def test_a_server_that_has_lost_its_database_is_unhealthy_and_takes_no_sweep(client, database):
    assert client.get("/healthz").status_code == 200
    database.path.unlink()
    health = client.get("/healthz")
    assert (health.status_code, str(database.path) in health.text) == (503, False)
    refusal = client.post("/v1/sweeps", json={"preset": "demo"})
    assert (refusal.status_code, "was deleted while in use" in refusal.text) == (507, True)


def test_sigterm_during_an_import_is_a_quiet_stop_that_stores_nothing(database):
    with (
        serve_command(database.path) as (process, url),
        client_for(url) as client,
        ThreadPoolExecutor(1) as thread,
        closing(sqlite3.connect(database.path)) as writer,
    ):
        writer.execute("BEGIN IMMEDIATE")
        answer = thread.submit(client.post, "/v1/imports", content=AITER_TABLE)
        until(database.path.with_name("moetune.db-locks").joinpath("import").exists)
        process.send_signal(signal.SIGTERM)
        assert (answer.result().status_code, process.wait()) == (503, 0)
        assert "Traceback" not in process.stderr.read()
    assert database.imports.newest_first() == []


def test_sigterm_refuses_every_waiting_write_and_leaves_a_waiting_sweep_queued(database, tmp_path):
    done = store_sweep(database)
    slow = {**environment(tmp_path), "MOETUNE_SIMULATED": json.dumps({"trial_s": 0.2})}
    launch = {"shapes": [TINY], "backend": "simulated", "budget": "all"}
    requests = {
        "/v1/imports": {"content": AITER_TABLE},
        "/v1/sweeps": {"json": launch},
        f"/v1/sweeps/{done}/promote": {"json": {"to": "prod"}},
        f"/v1/sweeps/{done}/withdraw": {},
        f"/v1/sweeps/{done}/resume": {},
        f"/v1/sweeps/{done + 1}/cancel": {},
    }
    with (
        serve_command(database.path, **slow) as (process, url),
        client_for(url) as client,
        ThreadPoolExecutor(len(requests)) as threads,
        closing(sqlite3.connect(database.path)) as writer,
    ):
        running = client.post("/v1/sweeps", json=launch).json()["id"]
        until(lambda: database.sweeps.get(running).trials)
        writer.execute("BEGIN IMMEDIATE")
        with FileLock(database.path.with_name("moetune.db-locks") / "import"):
            answers = [threads.submit(client.post, at, **body) for at, body in requests.items()]
            time.sleep(1)  # Nothing shows from outside that a request has begun to wait.
            process.send_signal(signal.SIGTERM)
            assert [answer.result().status_code for answer in answers] == [503] * len(requests)
        writer.rollback()
        assert process.wait() == 0
        assert "Traceback" not in process.stderr.read()

    statuses = [sweep.status for sweep in database.sweeps.newest_first()]
    assert statuses == [SweepStatus.QUEUED, SweepStatus.DONE]
    assert not database.sweeps.cancel_requested(running)
    assert database.imports.newest_first() == database.history.entries() == []


def test_a_queue_that_cannot_start_sweeps_turns_the_server_unhealthy(database, monkeypatch):
    monkeypatch.setattr("moetune.db.sweeps.Sweeps.unfinished", lambda _: 1 / 0)
    with served(database.path, measuring=True) as url, client_for(url) as client:
        assert until(lambda: client.get("/healthz").status_code == 503)
