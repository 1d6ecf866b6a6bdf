"""The databases and the bundle in tests/data/releases still open, and give what they gave."""

import json
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest

from moetune.db import Action, Author, Database, Refused, Selection
from moetune.kernels.matches import NothingFound, SeveralMatches
from moetune.kernels.table import read_table
from moetune.tuner.formats import files
from moetune.tuner.formats.bundle import import_bundle, news
from moetune.tuner.formats.export import export
from moetune.tuner.results.best import find_best
from tests.db.old_databases import FIRST_RELEASE, WITH_LABELS, unpack
from tests.tuner.simulated.workbench import PLUGIN_FOLDER
from tests.tuner.stock import promote, withdraw

ADDED_ACTIONS = (Action.SWEEP, Action.UPGRADE)
LABELS = {
    "canary": [],
    "nightly": [2, 1],
    "prod": [9, 5],
    "sim": [],
    "stable": [1],
    "staging": [6],
    "vllm": [8],
}


@pytest.fixture(params=[FIRST_RELEASE, WITH_LABELS], ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def path(tmp_path, release):
    return unpack(tmp_path / "moetune.db", release)


@pytest.fixture(params=["database", "bundle"])
def labelled(request, tmp_path, monkeypatch):
    """954a2c9's database, or a new one into which its bundle is imported."""
    monkeypatch.syspath_prepend(PLUGIN_FOLDER)
    # An import moves future times back to the present, so the clock must not be behind them.
    monkeypatch.setattr("moetune.db.arrivals.time", SimpleNamespace(time=lambda: 4e9))
    if request.param == "database":
        unpack(tmp_path / "moetune.db", WITH_LABELS)
    with Database(tmp_path / "moetune.db") as database:
        if request.param == "bundle":
            import_bundle(database, "bundle", (WITH_LABELS / "bundle.jsonl.gz").read_bytes())
        yield database


def exported(database, **filters):
    return files.as_one_file(export(database, None, Selection(**filters)))


def rows_of(path, columns_by_table):
    with closing(sqlite3.connect(path)) as connection:
        return {
            table: connection.execute(f"SELECT {columns} FROM {table} ORDER BY id").fetchall()
            for table, columns in columns_by_table.items()
        }


def test_migration_keeps_every_stored_value(path, release):
    with closing(sqlite3.connect(path)) as connection:
        columns = connection.execute(
            "SELECT t.name, group_concat(c.name) FROM sqlite_master t, pragma_table_info(t.name) c"
            " WHERE t.type = 'table' AND t.name NOT IN ('alembic_version', 'sqlite_sequence')"
            " AND c.name != 'key'"  # A check now names a shape with that key.
            " GROUP BY t.name"
        ).fetchall()
    before = rows_of(path, dict(columns))
    Database(path).close()

    empty = {table for table, rows in before.items() if not rows}
    assert empty == ({"rechecks"} if release == WITH_LABELS else set())
    assert rows_of(path, dict(columns)) == before


def test_its_sweeps_read_as_the_release_listed_them(path, release):
    listed = json.loads((release / "sweeps.json").read_text())
    names = ("id", "status", "label", "trials", "failed_trials", "done_shapes", "seconds")
    with Database(path) as database:
        for sweep, expected in zip(database.sweeps.newest_first(), listed, strict=True):
            assert [getattr(sweep, name) for name in names] == [expected[name] for name in names]


def test_a_winner_that_the_release_knew_to_be_wrong_is_no_longer_active(tmp_path):
    with Database(unpack(tmp_path / "moetune.db")) as database:
        active = database.winners.find(Selection(backend="simulated"))
        (wrong,) = database.winners.find(Selection(sweep_id=3))
        killed = [t for t in database.trials.page(Selection(), limit=999) if t.outcome.transient]

    assert {winner.sweep_id for winner in active} == {2}
    assert wrong.failure.startswith("wrong: relative error 100%")
    assert {(trial.sweep_id, trial.candidate.kernel_name1) for trial in killed} == {(2, "k0")}


@pytest.mark.parametrize(
    "name", ["nightly.csv", "prod.csv", "stable.csv", "staging.csv", "vllm.zip"]
)
def test_each_label_exports_the_bytes_that_it_did(labelled, name):
    pinned = WITH_LABELS / "labels" / name
    assert exported(labelled, label=pinned.stem) == pinned.read_bytes()


@pytest.mark.parametrize("label", ["sim", "canary"])
def test_a_label_whose_sweep_is_wrong_or_withdrawn_exports_a_header(labelled, label):
    assert exported(labelled, label=label).count(b"\n") == 1


def test_an_unfinished_sweep_makes_no_label(labelled):
    with pytest.raises(NothingFound):
        exported(labelled, label="unfinished")


def test_the_first_releases_label_gives_the_bytes_that_it_did(tmp_path):
    with Database(unpack(tmp_path / "moetune.db")) as database:
        assert exported(database, label="prod") == (FIRST_RELEASE / "tuned_fmoe.csv").read_bytes()
        assert not database.labels.is_reviewed("prod")


def test_labels_and_their_history_are_as_they_were(labelled):
    listed = json.loads((WITH_LABELS / "history.json").read_text())
    names = ("action", "sweep_id", "import_id", "label")
    entries = [each for each in labelled.history.entries() if each.action not in ADDED_ACTIONS]
    for entry, expected in zip(entries, listed, strict=True):
        assert [getattr(entry, name) for name in names] == [expected[name] for name in names]
    assert labelled.labels.sweeps() == LABELS


def test_an_old_label_rolls_back_through_its_old_promotions(labelled):
    for sweep_id in (5, 6):
        labelled.labels.roll_back("prod", Author("ada"))
        assert exported(labelled, label="prod") == exported(labelled, sweep_id=sweep_id)


def test_restoring_a_sweep_that_was_withdrawn_before_the_upgrade_brings_its_rows_back(labelled):
    withdraw(labelled, 7, False)
    assert exported(labelled, label="canary") == exported(labelled, sweep_id=7)


def test_the_old_bundle_adds_nothing_to_the_database_that_it_came_from(tmp_path):
    with Database(unpack(tmp_path / "moetune.db", WITH_LABELS)) as database:
        history = database.history.entries()
        arrival = import_bundle(database, "b", (WITH_LABELS / "bundle.jsonl.gz").read_bytes())
        assert (news(arrival), arrival.failures) == ([], 0)
        assert database.history.entries() == history


def test_an_old_label_keeps_the_baseline_row_of_a_shape_that_failed(tmp_path):
    path = unpack(tmp_path / "moetune.db", WITH_LABELS)
    header, *rows = (WITH_LABELS / "labels/staging.csv").read_text().splitlines()
    cells = dict(zip(header.split(","), rows[-1].split(","), strict=True))
    with closing(sqlite3.connect(path)) as connection, connection:
        last = (
            "sweep_id = 6 AND shape_id = (SELECT max(shape_id) FROM decisions WHERE sweep_id = 6)"
        )
        connection.execute(f"UPDATE sweep_shapes SET state = 'failed' WHERE {last}")
        connection.execute(f"DELETE FROM decisions WHERE {last}")
        options = json.dumps({"baseline_cells": [cells]})
        connection.execute("UPDATE sweeps SET options = ? WHERE id = 6", [options])
    with Database(path) as database:
        assert exported(database, label="staging").decode().splitlines() == [header, *rows]


def test_only_the_import_that_is_not_withdrawn_is_exported(labelled):
    assert [each.withdrawn for each in labelled.imports.newest_first()] == [True, False]
    assert exported(labelled, backend="aiter") == (WITH_LABELS / "aiter_fmoe.csv").read_bytes()


def test_the_deterministic_sweep_and_the_failed_check_are_still_known(labelled):
    (wrong,) = labelled.winners.find(Selection(sweep_id=3))
    assert wrong.failure.startswith("wrong: relative error 100%")
    assert labelled.sweeps.in_fixed_order() == {2}


def test_an_old_label_of_two_cards_gives_its_bytes_until_it_is_promoted_to(tmp_path):
    path = unpack(tmp_path / "moetune.db", WITH_LABELS)
    with closing(sqlite3.connect(path)) as connection, connection:
        other_card = connection.execute(
            "INSERT INTO targets (backend, arch, cu_num, name, software)"
            " SELECT backend, arch, cu_num, 'Twin', software FROM targets"
            " WHERE id = (SELECT target_id FROM decisions WHERE sweep_id = 2)"
        ).lastrowid
        connection.execute("UPDATE decisions SET target_id = ? WHERE sweep_id = 2", [other_card])
    nightly, pinned = Selection(label="nightly"), (WITH_LABELS / "labels/nightly.csv").read_bytes()
    with Database(path) as database:
        assert exported(database, label="nightly") == pinned
        assert "nightly holds rows of" in export(database, None, nightly).warnings[0]
        for row in read_table(pinned).tuned_rows()[0]:
            assert find_best(database, nightly, row.shape.key()).candidate == row.candidate
        assert exported(database, label="nightly", device="Twin") == exported(database, sweep_id=2)

        withdraw(database, 2)
        withdraw(database, 2, False)
        assert exported(database, label="nightly") == pinned
        with pytest.raises(Refused, match="its export would become ambiguous"):
            promote(database, 5, to="nightly")
        promote(database, 5, to="nightly", replace_all=True)
        database.labels.roll_back("nightly", Author("ada"))
        assert exported(database, label="nightly") == pinned

        promote(database, 1, 2, to="new", force=True)
        with pytest.raises(SeveralMatches):
            exported(database, label="new")
