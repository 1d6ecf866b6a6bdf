import signal

from prometheus_client.parser import text_string_to_metric_families

from tests.api.servers import client_for, serve_command, until
from tests.tuner.stock import store_sweep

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
