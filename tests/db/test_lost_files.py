"""A database whose files change under it, are read-only, or are locked by another writer."""

import os
import shutil
import sqlite3
import threading
from contextlib import ExitStack, closing

import pytest

from moetune.db import Database, Selection, StorageError, SweepStatus, watch
from moetune.db.storage import Storage
from tests.db.old_databases import unpack
from tests.tuner.stock import H100, SHAPE, store_sweep


def labels_in(path):
    with Database(path) as database:
        return [sweep.label for sweep in database.sweeps.newest_first()]


def test_a_deleted_database_takes_no_more_and_what_it_held_is_saved(database, tmp_path):
    store_sweep(database, label="live")
    for file in tmp_path.glob("moetune.db*"):
        shutil.rmtree(file) if file.is_dir() else file.unlink()
    with pytest.raises(StorageError, match="was deleted while in use"):
        store_sweep(database)
    (rescued,) = tmp_path.iterdir()
    assert str(rescued) in database.trouble
    assert labels_in(rescued) == ["live"]


def test_an_emptied_database_is_reported(database):
    os.truncate(database.path, 0)
    with pytest.raises(StorageError, match="was emptied while in use"):
        database.sweeps.newest_first()


@pytest.mark.parametrize("noticed_by", ["a write", "closing"])
def test_a_backup_that_is_moved_into_place_is_not_overwritten(database, tmp_path, noticed_by):
    with Database(tmp_path / "backup") as backup:
        store_sweep(backup, label="restored")
    store_sweep(database, label="live")
    backup.path.replace(database.path)
    if noticed_by == "a write":
        with pytest.raises(StorageError, match="was replaced while in use"):
            store_sweep(database)
    database.close()
    assert labels_in(database.path) == ["restored"]


def test_a_replaced_file_is_not_opened_beside_the_old_ones_log(database, tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "HANDOVER_S", 0)
    store_sweep(database)
    unpack(tmp_path / "backup").replace(database.path)
    with pytest.raises(StorageError, match="stop that process first"):
        Database(database.path)


def test_a_running_sweep_outlives_the_deletion_of_its_lock(database, tmp_path):
    with database.sweeps.add({SHAPE: H100}, {}), Database(database.path) as other:
        database.sweeps.set_status(1, SweepStatus.RUNNING)
        shutil.rmtree(tmp_path / "moetune.db-locks")
        database.sweeps.cancel_requested(1)
        assert other.sweeps.get(1).status is SweepStatus.RUNNING


def test_a_writer_outwaits_a_lock(tmp_path, monkeypatch):
    monkeypatch.setattr("moetune.db.storage.WRITE_SPELL_S", 0.01)
    with Database(tmp_path / "db") as database:
        with closing(sqlite3.connect(database.path, check_same_thread=False)) as other:
            other.execute("BEGIN IMMEDIATE")
            threading.Timer(0.2, other.rollback).start()
            store_sweep(database)
        assert database.sweeps.get(1).status is SweepStatus.DONE


@pytest.mark.parametrize("is_migrated", [False, True])
def test_a_read_only_database_is_read_and_left_as_it_is(tmp_path, monkeypatch, is_migrated):
    path = unpack(tmp_path / "db")
    if is_migrated:
        Database(path).close()
    before = path.read_bytes(), set(tmp_path.rglob("*"))
    monkeypatch.setattr(os, "access", lambda _, mode: mode != os.W_OK)
    with Database(path) as database:
        assert database.winners.find(Selection(label="prod"))
        assert (path.read_bytes(), set(tmp_path.rglob("*"))) == before
        with pytest.raises(StorageError, match="is read-only"):
            store_sweep(database)


@pytest.mark.parametrize("writer_stays", [False, True])
def test_a_reader_with_no_right_to_write_sees_each_later_change(tmp_path, writer_stays):
    path = tmp_path / "db"
    Database(path).close()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "access", lambda _, mode: mode != os.W_OK)
        reader = Database(path)
    with reader, ExitStack() as writers:
        for count in range(3):
            assert len(reader.sweeps.newest_first()) == count
            store_sweep(writers.enter_context(Database(path)))
            if not writer_stays:
                writers.close()


def test_a_read_without_locks_is_refused_if_the_file_changed_under_it(tmp_path):
    Database(path := tmp_path / "db").close()
    with (
        closing(Storage(path, read_only=True)) as storage,
        pytest.raises(StorageError, match="was changed while it was read"),
        storage.reading(),
        Database(path) as writer,
    ):
        store_sweep(writer)
