"""Releases over HTTP, and what a deployment that polls a label sees."""

from moetune.api.http import exports
from moetune.db import Database
from tests.api.servers import client_for, served
from tests.tuner.stock import DEFAULT, promote, store_sweep

TABLE = "/v1/export/tuned_fmoe.csv?label=prod"


def test_a_poll_builds_a_table_only_when_the_label_has_moved(client, database, pool, monkeypatch):
    built, build = [], exports.TableQuery.export
    monkeypatch.setattr(
        exports.TableQuery, "export", lambda *asked: built.append(1) or build(*asked)
    )
    promote(database, store_sweep(database))
    known = {"If-None-Match": client.get(TABLE).headers["etag"]}
    store_sweep(database, winner=DEFAULT)
    assert (client.get(TABLE, headers=known).status_code, len(built)) == (304, 1)
    with served(database.path, pool=pool) as url, client_for(url) as restarted:
        assert (restarted.get(TABLE, headers=known).status_code, len(built)) == (304, 1)
    client.post("/v1/sweeps/1/withdraw")
    emptied = client.get(TABLE, headers=known)
    assert (emptied.status_code, emptied.text.count("\n")) == (200, 1)
    client.post("/v1/restore", json={"id": 1})
    assert client.get(TABLE, headers=known).status_code == 304


def test_a_refusal_is_409_and_its_dry_run_says_why(client, database):
    database.benches.add(store_sweep(database), "slower", {})
    asked = {"ids": [1], "to": "prod"}
    planned = client.post("/v1/promote", json={**asked, "dry_run": True}).json()
    assert (planned["added"], len(planned["refusals"]), planned["can_force"]) == (1, 1, True)
    refused = client.post("/v1/promote", json=asked)
    assert (refused.status_code, refused.json()["kind"]) == (409, "Refused")
    assert client.get("/v1/labels").json() == []


def test_the_history_names_the_caller_or_else_its_address(client, database):
    body = {"to": "prod", "note": "<b>why</b>"}
    for headers in ({"Moetune-User": "Zo%C3%AB"}, {}):
        client.post(f"/v1/sweeps/{store_sweep(database)}/promote", json=body, headers=headers)
    entries = client.get("/v1/history").json()
    assert [each["user"] for each in entries] == ["Zoë", "someone at 127.0.0.1"]
    assert client.get("/v1/history?limit=1").json() == entries[1:]
    assert entries[0]["note"] == body["note"]


def test_a_label_with_a_slash_names_its_sweep(client, database):
    store_sweep(database, label="team/prod 100%")
    for route in ("", "/report"):
        assert client.get(f"/v1/sweeps/label:team%2Fprod%20100%25{route}").status_code == 200


def test_a_backup_is_the_servers_database(client, database, tmp_path):
    promote(database, store_sweep(database))
    (tmp_path / "copy.db").write_bytes(client.get("/v1/backup").content)
    with Database(tmp_path / "copy.db") as copy:
        assert copy.labels.all() == database.labels.all()
        assert copy.identity == client.get("/v1/database").json()["identity"]
