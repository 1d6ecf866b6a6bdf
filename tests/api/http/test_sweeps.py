import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from moetune.api.http import service
from moetune.api.http.examples import SWEEP_EXAMPLES
from moetune.db import Database, Selection
from moetune.tuner.formats.export import export
from tests.tuner.stock import CALL, H100, REASON, SHAPE, store_sweep

SMALL = {"shapes": [CALL], "backend": "cpu"}
HEADER = "token,model_dim,inter_dim,expert,topk\n"


@pytest.mark.parametrize("example", SWEEP_EXAMPLES)
def test_each_documented_source_can_be_planned(client, example):
    body = {**SWEEP_EXAMPLES[example], "backend": "cpu", "dry_run": True}
    answer = client.post("/v1/sweeps", json=body)
    assert answer.status_code == 200
    assert {shape["device"] for shape in answer.json()["shapes"]} == {"cpu"}
    assert client.get("/v1/sweeps").json() == []


def test_a_sweep_is_queued_with_its_options_then_cancelled_and_resumed(client, database):
    options = {"budget": "all", "time-limit": 60, "seed": 3, "tokens": [3], "with_router": True}
    answer = client.post("/v1/sweeps", json={**SMALL, **options, "label": "mine"})
    sweep, place = answer.json(), answer.headers["location"]
    assert (answer.status_code, sweep["status"], sweep["label"]) == (202, "queued", "mine")
    planned = [(shape["kind"], shape["token"], shape["state"]) for shape in sweep["progress"]]
    assert planned == [("moe", 4, "pending"), ("router", 4, "pending")]
    assert any("3 to 4" in notice for notice in sweep["notices"])
    stored = database.sweeps.options(sweep["id"])
    assert (stored["budget"], stored["time_limit_s"], stored["seed"]) == (None, 60, 3)

    assert client.post(f"{place}/cancel").json()["status"] == "cancelled"
    assert client.post(f"{place}/resume").json()["status"] == "queued"
    with database.sweeps.claim(sweep["id"]):
        assert client.post(f"{place}/resume").status_code == 409


@pytest.mark.parametrize(
    ("body", "field", "line"),
    [
        ({"shapes": [{**CALL, "token": 0}]}, "token", None),
        ({"shapes": [{**CALL, "topk": 9}]}, "topk", None),
        ({"shapes": [{"token": 1, "model_dim": 8, "expert": 4, "topk": 2}]}, "inter_dim", None),
        ({"routers": [CALL]}, None, None),
        ({"routers": [{"token": 1, "model_dim": 8}]}, "expert", None),
        ({"text": f"{HEADER}1,64,32,4,2\n1,64,-32,4,2\n"}, "inter_dim", 3),
        ({"text": "README.md"}, None, None),
        ({"model": "README.md"}, "model", None),
        ({"preset": "README.md"}, "preset", None),
        ({"preset": "demo", "try": "README.md"}, None, None),
        ({"preset": "demo", "backend": "replay"}, "backend", None),
        ({"preset": "demo", "backend": "cuda"}, "backend", None),
        ({"preset": "demo", "budget": 0}, "budget", None),
        ({"preset": "demo", "budgte": 5}, "budgte", None),
        ({"preset": "demo", "output": "table.csv"}, "output", None),
        ({"preset": "demo", "fresh": "no"}, "fresh", None),
        ({"preset": "demo", **SMALL}, None, None),
        ({}, None, None),
        ([], None, None),
    ],
)
def test_bad_input_gets_422_with_its_place_and_queues_nothing(client, body, field, line):
    answer = client.post("/v1/sweeps", json=body)
    assert answer.status_code == 422
    assert (answer.json()["field"], answer.json()["line"]) == (field, line)
    assert client.get("/v1/sweeps").json() == []


def test_a_full_queue_answers_429_until_a_place_is_free(client, monkeypatch):
    monkeypatch.setattr(service, "MAX_UNFINISHED_SWEEPS", 2)
    answers = [client.post("/v1/sweeps", json=SMALL) for _ in range(3)]
    assert [answer.status_code for answer in answers] == [202, 202, 429]
    assert int(answers[-1].headers["retry-after"]) > 0
    client.post("/v1/sweeps/1/cancel")
    assert client.post("/v1/sweeps", json=SMALL).status_code == 202
    assert client.post("/v1/sweeps/1/resume").status_code == 429


def test_a_burst_of_launches_shares_one_worker_and_overfills_nothing(client, monkeypatch):
    monkeypatch.setattr(service, "MAX_UNFINISHED_SWEEPS", 3)
    client.post("/v1/sweeps", json=SMALL)
    workers = set(psutil.Process().children())
    with ThreadPoolExecutor(8) as threads:
        answers = threads.map(lambda _: client.post("/v1/sweeps", json=SMALL), range(8))
        assert sorted(answer.status_code for answer in answers) == [202] * 2 + [429] * 6
    assert set(psutil.Process().children()) <= workers


def test_a_layer_that_is_too_large_is_refused_with_that_reason_first(client):
    huge = {**CALL, "model_dim": 2**20, "inter_dim": 2**20}
    detail = client.post("/v1/sweeps", json={"shapes": [huge], "device": "cpu"}).json()["detail"]
    assert "needs" in detail.partition(";")[0]


def test_a_notice_may_quote_anything(client):
    model = {**SWEEP_EXAMPLES["model"]["model"], "model_type": "\ud800"}
    body = json.dumps({"model": model, "tokens": 1, "backend": "cpu", "dry_run": True})
    assert client.post("/v1/sweeps", content=body).json()["notices"]


def test_the_list_is_newest_first_with_progress_and_without_winners(client, database):
    for _ in range(2):
        store_sweep(database)
    newest, oldest = client.get("/v1/sweeps").json()
    assert (newest["id"], oldest["id"], newest["trials"], newest["share_done"]) == (2, 1, 3, 1)
    assert newest["progress"][0]["failed_trials"] == 1
    assert "winners" not in newest
    assert client.get("/v1/sweeps/2").json()["winners"][0]["us"] == 40.0


def test_pages_hold_each_trial_once_and_can_keep_to_one_shape(client, database):
    store_sweep(database, [SHAPE, SHAPE.with_token(64)])
    first = client.get("/v1/sweeps/1/trials?limit=4").json()
    second = client.get(f"/v1/sweeps/1/trials?limit=4&after={first['next']}").json()
    assert [trial["id"] for trial in first["trials"] + second["trials"]] == [1, 2, 3, 4, 5, 6]
    assert (first["total"], second["next"]) == (6, None)
    assert client.get("/v1/sweeps/1/trials?offset=4").json() == second
    of_shape = client.get("/v1/sweeps/1/trials?shape=1").json()["trials"]
    assert [(t["token"], t["reason"]) for t in of_shape] == [(64, ""), (64, REASON), (64, "")]


def test_the_list_is_filtered_and_paged_and_bounds_its_progress(client, database, monkeypatch):
    monkeypatch.setattr("moetune.api.http.sweeps.LISTED_SHAPES", 2)
    for label in "aba":
        store_sweep(database, label=label)

    def ids(query):
        return [sweep["id"] for sweep in client.get(f"/v1/sweeps?{query}").json()]

    assert (ids("label=a"), ids("label=zzz"), ids("before=3&limit=1")) == ([3, 1], [], [2])
    listed = client.get("/v1/sweeps").json()
    assert ["progress" in sweep for sweep in listed] == [True, True, False]
    assert (listed[0]["backend"], listed[0]["gain"]) == ("triton", pytest.approx(1.25))
    assert client.get("/v1/sweeps/label:b").json()["id"] == 2


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ('{"preset": "demo", "label": "a", "label": "b"}', "label: is given twice"),
        ('{"preset": "demo", "time_limit": 1, "time-limit": 2}', "time_limit: is given twice"),
        (json.dumps({"preset": "demo", "try": [[0] * 1000] * 30}), "try: has more than 10,000"),
        ('{"sources": ["README.md"]}', "is no preset"),
        ('{"sources": [{"name": "a.csv", "base64": "?"}]}', "a.csv: is not in base64"),
    ],
    ids=["key", "spelling", "values", "path", "upload"],
)
def test_no_part_of_a_body_is_ignored_or_opened(client, body, reason):
    answer = client.post("/v1/sweeps", content=body)
    assert (answer.status_code, reason in answer.json()["detail"]) == (422, True)


def test_a_bundled_sweep_is_not_resumed_and_reports_as_markdown(client, database, tmp_path):
    with Database(tmp_path / "away.db") as away, away.sweeps.add({SHAPE: H100}, {}):
        bundle = b"".join(export(away, "bundle", Selection()).files["bundle.jsonl"])
    assert client.post("/v1/imports?name=b.jsonl", content=bundle).json()["sweeps"] == [1]
    assert "came in b.jsonl" in client.post("/v1/sweeps/1/resume").json()["detail"]
    text = client.get("/v1/sweeps/1/report", headers={"Accept": "text/markdown"}).text
    assert text == client.get("/v1/sweeps/1/report").json()["markdown"]
