import re

import pytest

from moetune.api.http.guards import MAX_BODY_BYTES
from moetune.db import Database
from moetune.kernels.table.text import MAX_JSON_VALUES
from tests.api.servers import client_for, served
from tests.tuner.stock import store_sweep

TOKEN = "correct-horse"
LABEL = "unreleased-model"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    with Database(tmp_path_factory.mktemp("guards") / "moetune.db") as database:
        store_sweep(database, label=LABEL)
    return database.path


@pytest.fixture(scope="module")
def client(path):
    with served(path) as url, client_for(url) as client:
        yield client


@pytest.fixture(scope="module")
def guarded(path):
    with served(path, token=TOKEN) as url, client_for(url) as client:
        yield client


def status_of(answer):
    """The status of an answer that is in the one error format."""
    assert answer.json().keys() >= {"detail", "field", "line"}
    assert isinstance(answer.json()["detail"], str)
    return answer.status_code


@pytest.mark.parametrize(
    "sent", ["", "Bearer", "Bearer wrong", f"Basic {TOKEN}", "Bearer caf\xe9"]
)
def test_every_route_of_v1_needs_the_token(guarded, sent):
    paths = guarded.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths if path[:3] == "/v1" for method in paths[path]]
    assert len(routes) > 12
    for method, path in [*routes, ("get", "/v1/unknown")]:
        headers = {"Authorization": sent.encode("latin-1")}
        answer = guarded.request(method, re.sub(r"{\w+}", "1", path), headers=headers)
        assert (status_of(answer), answer.headers["www-authenticate"]) == (401, "Bearer")


def test_the_token_opens_the_data_under_any_host_name(guarded):
    headers = {"Authorization": f"bearer {TOKEN}", "Host": "tuner.example"}
    assert LABEL in guarded.get("/v1/sweeps", headers=headers).text


@pytest.mark.parametrize("page", ["/", "/docs", "/openapi.json", "/healthz", "/metrics"])
def test_what_is_open_holds_no_data(guarded, page):
    assert LABEL not in guarded.get(page).raise_for_status().text


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://foreign.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"},
        {"Host": "foreign.example"},
        {"Host": "localhost.foreign.example"},
        {"Host": "foreign.example", "Origin": "http://foreign.example"},
    ],
)
def test_a_foreign_page_can_neither_read_nor_launch(client, headers):
    assert status_of(client.get("/v1/sweeps", headers=headers)) == 403
    assert status_of(client.post("/v1/sweeps", json={"preset": "demo"}, headers=headers)) == 403


@pytest.mark.parametrize("host", ["localhost:9000", "[::1]:8000", "127.0.0.1"])
def test_our_own_page_passes_through_a_tunnel(client, host):
    answer = client.get("/v1/sweeps", headers={"Host": host, "Origin": f"http://{host}"})
    assert answer.status_code == 200
    assert "access-control-allow-origin" not in answer.headers


@pytest.mark.parametrize("route", ["/v1/sweeps", "/v1/imports"])
def test_a_large_body_gets_413_with_or_without_its_length(client, route):
    body = b" " * (MAX_BODY_BYTES + 1)
    assert status_of(client.post(route, content=body)) == 413
    assert status_of(client.post(route, content=iter([body]))) == 413


@pytest.mark.parametrize(
    ("method", "route", "body", "status"),
    [
        ("POST", "/v1/sweeps", b"{", 422),
        ("POST", "/v1/sweeps", b"[" * 100_000, 422),
        ("POST", "/v1/sweeps", b"\xff\xfe\x00", 422),
        ("POST", "/v1/sweeps", rb'{"preset": "\ud800"}', 422),
        ("POST", "/v1/sweeps", b'{"preset": "demo", "time_limit": NaN}', 422),
        ("POST", "/v1/imports", b"", 422),
        ("POST", "/v1/imports", bytes(range(256)), 422),
        ("POST", "/v1/sweeps/2/cancel", b"", 404),
        ("POST", "/v1/sweeps/2/resume", b"", 404),
        ("DELETE", "/v1/sweeps/1", b"", 405),
        ("GET", "/v1/sweeps/first", b"", 404),
        ("GET", f"/v1/sweeps/{10**30}/trials", b"", 404),
        ("GET", "/v1/sweeps/1/trials?limit=0", b"", 422),
        ("GET", "/v1/sweeps/1/trials?shape=1", b"", 422),
        ("GET", "/v1/best?token=1", b"", 422),
        ("GET", "/v1/export/tuned_fmoe.csv?lable=typo", b"", 422),
        ("GET", "/v1/export/tuned_fmoe.csv?label='%20OR%201=1%00", b"", 404),
        ("GET", "/v1/export/tuned_fmoe.csv?label=a&label=b", b"", 422),
        ("GET", "/v1/sweeps?progres=false", b"", 422),
        ("GET", "/v1/sweeps/1?label=a", b"", 422),
        ("POST", "/v1/sweeps?dry_run=true", b'{"preset": "demo"}', 422),
        ("GET", "/v1/export/vllm.zip", b"", 404),
        ("GET", "/static/absent.js", b"", 404),
        ("GET", "/static/%00", b"", 404),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request_gets_4xx_in_the_one_format(client, method, route, body, status):
    assert status_of(client.request(method, route, content=body)) == status


def test_json_is_measured_before_it_is_parsed_and_text_in_it_does_not_count(client):
    many = client.post("/v1/sweeps", json={"shapes": [{}] * MAX_JSON_VALUES})
    assert f"more than {MAX_JSON_VALUES:,} values" in many.json()["detail"]
    text = client.post("/v1/sweeps", json={"text": '\\",' * MAX_JSON_VALUES, "typo": 1})
    assert text.json()["field"] == "typo"
