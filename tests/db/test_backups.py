"""What a backup may replace."""

import resource
import sqlite3
from contextlib import closing

import pytest

from moetune.db import Author, Database, StorageError, Subject
from moetune.db.backups import back_up, new_backup
from moetune.kernels.errors import InputError
from moetune.tuner.results.promotion import promote
from tests.db.old_databases import WITH_LABELS, unpack
from tests.tuner.stock import store_sweep


def add_sweep(path):
    with Database(path) as database:
        store_sweep(database)


def assert_refused(source, target, lost):
    before = target.read_bytes(), set(target.parent.iterdir())
    with pytest.raises(InputError, match=f"its {lost}.* would be lost"):
        back_up(source, target)
    assert (target.read_bytes(), set(target.parent.iterdir())) == before


def test_swapped_names_lose_nothing(tmp_path):
    live, monday = tmp_path / "moetune.db", tmp_path / "monday.db"
    add_sweep(live)
    back_up(live, monday)
    add_sweep(live)
    assert_refused(monday, live, "sweeps")


def test_another_database_is_kept_even_if_it_is_smaller(tmp_path):
    mine, theirs = tmp_path / "mine.db", tmp_path / "theirs.db"
    for path in (theirs, mine, mine):
        add_sweep(path)
    assert_refused(mine, theirs, "sweeps")


@pytest.mark.parametrize(
    ("table", "lost"), [("imports", "imports"), ("events", "promotions"), ("trials", "trials")]
)
def test_a_database_with_the_same_sweeps_and_one_more_record_is_kept(tmp_path, table, lost):
    live, earlier = unpack(tmp_path / "moetune.db", WITH_LABELS), tmp_path / "earlier.db"
    back_up(live, earlier)
    with closing(sqlite3.connect(earlier)) as connection, connection:
        connection.execute(f"DELETE FROM {table} WHERE id = (SELECT max(id) FROM {table})")
    assert_refused(earlier, live, lost)


def test_a_database_that_differs_only_by_a_promotion_is_kept(tmp_path):
    add_sweep(live := tmp_path / "moetune.db")
    back_up(live, earlier := tmp_path / "earlier.db")
    with Database(live) as database:
        promote(database, [Subject("sweep", 1)], "prod", Author("ada"))
    assert_refused(earlier, live, "releases")


def test_a_backup_of_an_older_format_is_replaced(tmp_path):
    live, copy = unpack(tmp_path / "moetune.db"), tmp_path / "copy.db"
    back_up(live, copy)
    back_up(live, copy)
    add_sweep(live)
    back_up(live, copy)
    with Database(live) as original, Database(copy) as backup:
        assert backup.sweeps.newest_first() == original.sweeps.newest_first()


def test_another_database_is_kept_even_if_it_is_empty(tmp_path):
    add_sweep(mine := tmp_path / "mine.db")
    Database(theirs := tmp_path / "theirs.db").close()
    with pytest.raises(InputError, match="it is another database"):
        back_up(mine, theirs)


@pytest.mark.parametrize("answer", [b"", b"<html>Sign in</html>", "half"])
def test_what_is_no_sound_database_never_becomes_a_backup(tmp_path, answer):
    add_sweep(live := tmp_path / "moetune.db")
    content = live.read_bytes()
    with (
        pytest.raises(StorageError, match="no sound database"),
        new_backup(tmp_path / "copy.db", "the server") as draft,
    ):
        draft.write_bytes(content[: len(content) // 2] if answer == "half" else answer)
    assert {path.name for path in tmp_path.iterdir()} == {"moetune.db", "moetune.db-locks"}


def test_a_full_disk_keeps_the_old_backup_and_blocks_no_later_one(tmp_path):
    live, copy = tmp_path / "moetune.db", tmp_path / "copy.db"
    add_sweep(live)
    back_up(live, copy)
    before = copy.read_bytes(), set(tmp_path.iterdir())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before[0]) // 2, limits[1]))
    try:
        with pytest.raises(StorageError, match="is the disk full"):
            back_up(live, copy)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (copy.read_bytes(), set(tmp_path.iterdir())) == before
    back_up(live, copy)
