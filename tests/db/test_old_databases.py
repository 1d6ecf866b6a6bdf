import json
import sqlite3
from contextlib import closing

import pytest

from moetune.db import Database, Selection
from tests.db.old_databases import FIRST_RELEASE, unpack


@pytest.fixture
def path(tmp_path):
    return unpack(tmp_path / "moetune.db")


def rows_of(path, columns_by_table):
    with closing(sqlite3.connect(path)) as connection:
        return {
            table: connection.execute(f"SELECT {columns} FROM {table} ORDER BY id").fetchall()
            for table, columns in columns_by_table.items()
        }


def test_migration_keeps_every_stored_value(path):
    with closing(sqlite3.connect(path)) as connection:
        columns = connection.execute(
            "SELECT t.name, group_concat(c.name) FROM sqlite_master t, pragma_table_info(t.name) c"
            " WHERE t.type = 'table' AND t.name NOT IN ('alembic_version', 'sqlite_sequence')"
            " GROUP BY t.name"
        ).fetchall()
    before = rows_of(path, dict(columns))
    Database(path).close()

    assert all(before.values())
    assert rows_of(path, dict(columns)) == before


def test_its_sweeps_read_as_the_release_listed_them(path):
    listed = json.loads((FIRST_RELEASE / "sweeps.json").read_text())
    names = ("id", "status", "label", "trials", "failed_trials", "done_shapes", "seconds")
    with Database(path) as database:
        for sweep, expected in zip(database.sweeps.newest_first(), listed, strict=True):
            assert [getattr(sweep, name) for name in names] == [expected[name] for name in names]


def test_a_winner_that_the_release_knew_to_be_wrong_stops_serving(path):
    with Database(path) as database:
        serving = database.winners.find(Selection(backend="simulated"))
        (wrong,) = database.winners.find(Selection(sweep_id=3))
        killed = [t for t in database.trials.page(Selection(), limit=999) if t.outcome.transient]

    assert {winner.sweep_id for winner in serving} == {2}
    assert wrong.failure.startswith("wrong: relative error 100%")
    assert {(trial.sweep_id, trial.candidate.kernel_name1) for trial in killed} == {(2, "k0")}
