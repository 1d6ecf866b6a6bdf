"""A database on a network file system, and who else may read one."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from moetune.db import Database, StorageError
from moetune.db.backups import back_up
from moetune.kernels.errors import InputError
from tests.tuner.stock import store_sweep


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Pretends that the test's folder is a file system of this kind, mounted inside Lustre."""

    def as_kind(kind, options="rw"):
        mounts = [
            SimpleNamespace(mountpoint="/", fstype="lustre", opts="rw"),
            SimpleNamespace(mountpoint=str(tmp_path), fstype=kind, opts=options),
        ]
        monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts if all else [])

    return as_kind


def journal_of(path):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("PRAGMA journal_mode").fetchone()[0]


def test_a_database_leaves_its_wal_on_a_network_and_the_exporting_host_keeps_it_so(
    tmp_path, mount
):
    for count, (kind, journal) in enumerate(
        [("ext4", "wal"), ("nfs4", "delete"), ("ext4", "delete")], 1
    ):
        mount(kind, "rw,local_lock=none")
        with Database(tmp_path / "db") as database:
            assert store_sweep(database) == count
        assert journal_of(database.path) == journal


def test_writers_and_readers_share_a_database_with_no_wal(tmp_path, mount):
    mount("nfs4")

    def use(_):
        with Database(tmp_path / "db") as database:
            store_sweep(database)
            assert not list(tmp_path.glob("*-wal"))
            return len(database.sweeps.newest_first())

    with ThreadPoolExecutor(4) as threads:
        assert max(threads.map(use, range(8))) == 8


@pytest.mark.parametrize(
    ("kind", "options"),
    [("nfs", "rw,nolock"), ("nfs4", "local_lock=all"), ("lustre", "localflock"), ("beegfs", "")],
)
def test_where_locks_stay_on_one_host_nothing_is_written(tmp_path, mount, kind, options):
    with Database(tmp_path / "db") as database:
        store_sweep(database)
    before = database.path.read_bytes(), set(tmp_path.iterdir())
    mount(kind, options)
    with pytest.raises(StorageError, match="locks do not reach other hosts"):
        Database(tmp_path / "new")
    with Database(database.path) as database:
        assert len(database.sweeps.newest_first()) == 1
        with pytest.raises(StorageError, match="a path on a local disk"):
            store_sweep(database)
    assert (database.path.read_bytes(), set(tmp_path.iterdir())) == before


def test_a_backup_never_replaces_an_open_database_that_has_no_wal(tmp_path, mount):
    mount("nfs4")
    Database(live := tmp_path / "live").close()
    back_up(live, copy := tmp_path / "copy")
    with Database(copy), pytest.raises(InputError, match="is in use"):
        back_up(live, copy)


def test_a_new_database_is_private_and_an_old_one_keeps_its_mode(tmp_path):
    with Database(path := tmp_path / "db"):
        back_up(path, tmp_path / "copy")
        files = [each for each in tmp_path.iterdir() if each.is_file()]
        assert {each.name: each.stat().st_mode & 0o777 for each in files} == dict.fromkeys(
            ["db", "db-wal", "db-shm", "copy"], 0o600
        )
    path.chmod(0o660)
    Database(path).close()
    assert path.stat().st_mode & 0o777 == 0o660
