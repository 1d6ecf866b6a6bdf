"""Backends from outside the package, with and without files of their own."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from moetune.db import Origin, Selection, Target
from moetune.kernels import backends
from moetune.kernels.errors import BackendUnavailable
from moetune.kernels.results import Device
from moetune.kernels.table import TableRow
from moetune.tuner.formats.audit import audit
from moetune.tuner.formats.export import export
from moetune.tuner.formats.imports import import_table
from moetune.tuner.results.best import find_best
from moetune.tuner.sources.logs import read_log
from tests.api.servers import client_for, serve_command, until
from tests.tuner.simulated.workbench import environment
from tests.tuner.stock import CALL, SHAPE, TUNED, store_sweep

OUTSIDE = Path(__file__).with_name("outside")
PLAIN = Target("plain", Device("plain", 8, "Simulated GPU", "simulator=1"))
ROCKET_FILE = b'{"rocket": [[[16, 256, 128, 8, 2], "k0"]]}'


@pytest.fixture(autouse=True)
def _installed(monkeypatch):
    monkeypatch.syspath_prepend(OUTSIDE)


def test_a_plugin_sweeps_and_its_own_file_downloads_over_http(tmp_path):
    variables = environment(tmp_path)
    variables["PYTHONPATH"] += f"{os.pathsep}{OUTSIDE}"
    with serve_command(tmp_path / "db", **variables) as (_, url), client_for(url) as client:
        client.post("/v1/sweeps", json={"shapes": [CALL], "backend": "rocket"}).raise_for_status()
        until(lambda: client.get("/v1/sweeps/1").json()["status"] == "done")
        table, _ = client.get("/v1/export").json()
        answer = client.get(table["url"])
        assert "/v1/export/rocket.json" in client.get("/openapi.json").json()["paths"]
    assert table["install"] == "Rocket reads it: export ROCKET_TABLE=$PWD/rocket.json"
    assert (answer.content, answer.headers["content-type"]) == (ROCKET_FILE, "application/json")


def test_a_file_that_is_no_csv_is_read_audited_and_imported_by_its_backend(database):
    ((row,), _) = backends.read_tuned(ROCKET_FILE, "r.json").tuned_rows()
    assert (row.shape, backends.dialect_of(row).name) == (SHAPE, "rocket")
    assert audit("r.json", ROCKET_FILE) == []
    import_table(database, "r.json", ROCKET_FILE)
    winner = find_best(database, Selection(), CALL)
    assert (winner.origin, winner.target.backend) == (Origin.IMPORTED, "rocket")
    assert export(database, None, Selection()).files == {"rocket.json": ROCKET_FILE}


def test_a_plugins_log_lines_are_a_source():
    log = read_log([b"12:00 rocket: untuned 16x256x128x8x2\n"], "log")
    assert [shape for _, shape in log.misses] == [SHAPE]


def test_a_plain_table_keeps_the_parameters_and_promises_no_reader(database):
    tuned = replace(TUNED, kernel_name1="k0", params=(("tile", "wide, deep"), ("warps", 4)))
    store_sweep(database, target=PLAIN, winner=tuned)
    written = export(database, None, Selection())
    ((row,), _) = backends.read_tuned(written.files["tuned_fmoe.csv"], "t.csv").tuned_rows()
    assert (row.candidate, backends.dialect_of(row).name) == (tuned, "plain")
    assert "runtime" not in written.install


def test_a_row_that_no_backend_owns_goes_to_no_plugin():
    row = TableRow(SHAPE, replace(TUNED, kernel_name1="k0"), "unheard_of", 8, None, 1, {})
    assert backends.dialect_of(row).name == "aiter"


def test_a_broken_plugin_is_listed_and_harms_no_other():
    assert {"plain", "rocket", "broken"} <= set(backends.plugin_names())
    assert "broken" not in [each.name for each in backends.dialects()]
    with pytest.raises(BackendUnavailable, match="broken cannot be loaded: AttributeError"):
        backends.dialect("broken")
