import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import create_engine

from moetune.db import Database, Selection, migrations, schema
from moetune.kernels.errors import InputError
from tests.db.old_databases import unpack


def execute(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


@pytest.mark.parametrize("is_old", [False, True])
def test_a_new_and_a_migrated_database_have_the_schema_that_the_code_uses(tmp_path, is_old):
    Database(unpack(tmp_path / "db") if is_old else tmp_path / "db").close()

    assert execute(tmp_path / "db", "PRAGMA journal_mode") == [("wal",)]
    assert execute(tmp_path / "db", "SELECT * FROM alembic_version") == [(schema.REVISION,)]
    assert max(migrations.revisions()) == schema.REVISION
    engine = create_engine(f"sqlite:///{tmp_path / 'db'}")
    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []
    engine.dispose()


def newer(path):
    Database(path).close()
    execute(path, "UPDATE alembic_version SET version_num = '9999'")


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (newer, "newer moetune"),
        (lambda path: path.write_text("token,model_dim\n" * 50), "not a moetune database"),
        (lambda path: path.write_text("x"), "not a moetune database"),
        (lambda path: execute(path, "CREATE TABLE trials (id)"), "not a moetune database"),
    ],
)
def test_what_is_not_ours_is_refused_and_untouched(tmp_path, make, reason):
    path = tmp_path / "db"
    make(path)
    before = (path.read_bytes(), set(tmp_path.iterdir()))

    with pytest.raises(InputError, match=reason):
        Database(path)
    assert (path.read_bytes(), set(tmp_path.iterdir())) == before


def test_a_path_that_can_be_no_file_is_bad_input(tmp_path):
    for path in (tmp_path, tmp_path / "missing" / "db"):
        with pytest.raises(InputError, match="cannot be opened"):
            Database(path)


def test_reading_creates_nothing(tmp_path):
    with Database(tmp_path / "db", create=False) as database:
        assert database.sweeps.newest_first() == database.winners.find(Selection()) == []
    assert list(tmp_path.iterdir()) == []


def test_many_may_create_one_database_at_once(tmp_path):
    def open_it(_):
        with Database(tmp_path / "50% of 'it'?.db") as database:
            return database.sweeps.newest_first()

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(open_it, range(6))) == [[]] * 6
