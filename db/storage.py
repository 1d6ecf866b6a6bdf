"""The SQLite file: recognising it, migrating it, and its transactions."""

import math
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

from filelock import FileLock, Timeout
from sqlalchemy import Connection, Executable, QueuePool, create_engine
from sqlalchemy.exc import DBAPIError, OperationalError

from moetune.db import schema, watch
from moetune.db.records import StorageError, WritesStopped
from moetune.kernels.errors import InputError

# SQLite waits this long for a lock, ignoring Ctrl-C and other threads.
BUSY_TIMEOUT_S = 5.0
# A writer waits far longer, since a sweep should rather stall than fail. It does so in short
# spells, so that it soon notices a stop.
WRITE_PATIENCE_S = 900.0
WRITE_SPELL_S = 0.1


class Storage:
    """A database file at the current schema. With `path` None, an empty one in memory.

    Without `migrate`, an older file is left as it is, and is good only for `copy_to`. With
    `read_only`, an idle file is read as if it could not be written. Each of the `upkeep`
    callbacks runs before every transaction.
    """

    def __init__(
        self, path: Path | None, *, migrate: bool = True, read_only: bool = False
    ) -> None:
        self.path = path
        self.upkeep: set[Callable[[], None]] = set()
        self._read_only = path is not None and (read_only or _is_read_only(path))
        self._uri = _uri(path, self._read_only) if path else ":memory:"
        self._watch: watch.FileWatch | None = None
        self._scratch: TemporaryDirectory[str] | None = None
        self._closed = self._writes_stopped = False
        # SQLite's writers poll for their turn, so threads queue here instead.
        self._writer = threading.Lock()
        self._engine = create_engine(
            "sqlite://",
            creator=self._connect,
            poolclass=QueuePool,
            pool_size=4 if path else 1,
            max_overflow=-1 if path else 0,
        )
        try:
            self._prepare(migrate)
        except BaseException:
            self.close()
            raise

    @property
    def trouble(self) -> str | None:
        """Why the database can no longer be used, such as that its file was deleted."""
        if self._closed:
            return f"{self.path} has been closed"
        return self._watch.trouble() if self._watch else None

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """A read transaction: one snapshot, which never waits for a writer."""
        with self._connection("read") as connection:
            connection.exec_driver_sql("BEGIN")
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """One transaction, committed if the block ends without an error."""
        self._require_writable()
        with self._transaction() as connection:
            yield connection

    @contextmanager
    def turn(self, name: str) -> Iterator[None]:
        """Holds the lock of this name, which excludes other threads and processes."""
        try:
            lock = FileLock(self.lock_path(name))
            while not lock.is_locked:
                self._require_writable()
                with suppress(Timeout):
                    lock.acquire(WRITE_SPELL_S)
            try:
                yield
            finally:
                lock.release()
        except OSError as error:
            raise StorageError(f"cannot write to {self.path}: {error.strerror}") from error

    def copy_to(self, path: Path) -> None:
        """Copy one snapshot into a new file, without blocking writers."""
        with self._connection("copy") as connection, closing(sqlite3.connect(path)) as copy:
            source = connection.connection.driver_connection
            assert source is not None
            source.backup(copy)

    def lock_path(self, name: str) -> Path:
        """The path of a lock file for the processes that share this database."""
        if self.path is None:
            raise StorageError("the database does not exist")
        return self.path.with_name(f"{self.path.name}-locks") / name

    def stop_writes(self) -> None:
        self._writes_stopped = True

    def close(self) -> None:
        self._closed = True
        self._engine.dispose()
        if self._watch:
            self._watch.close()
            self._watch = None
        if self._scratch:
            self._scratch.cleanup()

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self._uri, BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False, uri=True
        )
        connection.execute("PRAGMA foreign_keys = ON")
        connection.create_function("ln", 1, math.log, deterministic=True)  # Not in every SQLite.
        # In WAL mode a commit then survives any end of the process, without an fsync each.
        connection.execute("PRAGMA synchronous = NORMAL")
        return connection

    @contextmanager
    def _connection(self, action: str) -> Iterator[Connection]:
        self._require_usable()
        for keep_up in list(self.upkeep):
            keep_up()
        try:
            with self._engine.connect() as connection:
                yield connection
        except (DBAPIError, sqlite3.Error) as error:
            cause = str(getattr(error, "orig", error))
            if "disk I/O error" in cause:
                cause += "; is the disk full?"
            raise StorageError(f"cannot {action} {self.path}: {cause}") from error
        except (OverflowError, UnicodeEncodeError) as error:
            raise InputError(f"a value cannot be stored or looked up: {error}") from error

    @contextmanager
    def _transaction(self) -> Iterator[Connection]:
        deadline = time.monotonic() + WRITE_PATIENCE_S
        with self._writer, self._connection("write to") as connection:
            self._begin_writing(connection, deadline)
            yield connection
            self._require_not_stopped()
            self._require_usable()
            connection.commit()

    def _begin_writing(self, connection: Connection, deadline: float) -> None:
        _set_busy_timeout(connection, WRITE_SPELL_S)
        try:
            while True:
                self._require_not_stopped()
                try:
                    connection.exec_driver_sql("BEGIN IMMEDIATE")
                    return
                except OperationalError as error:
                    if "is locked" not in str(error.orig) or time.monotonic() > deadline:
                        raise
                    self._require_usable()
        finally:
            if not connection.invalidated:  # Ctrl-C has discarded the connection.
                _set_busy_timeout(connection, BUSY_TIMEOUT_S)

    def _require_usable(self) -> None:
        if trouble := self.trouble:
            raise StorageError(trouble)

    def _require_not_stopped(self) -> None:
        if self._writes_stopped:
            raise WritesStopped("the server is stopping")

    def _require_writable(self) -> None:
        self._require_not_stopped()
        if self._read_only:
            raise StorageError(f"cannot write to {self.path}: it or its folder is read-only")

    def _prepare(self, migrate: bool) -> None:
        if self.path is None:
            with self.writing() as connection:
                schema.metadata.create_all(connection)
            return
        locks = self.lock_path("schema").parent
        watch.await_former_users(self.path, locks)
        if (revision := self._revision(self.path)) != schema.REVISION and migrate:
            self._migrate(revision)
        if migrate and not self._read_only:
            watch.warn_of_network(self.path)
            with self._connection("read"):
                self._watch = watch.FileWatch(self.path, locks, self._connect())

    def _migrate(self, revision: str | None) -> None:
        """Upgrade the schema. A read-only file is upgraded in a temporary copy."""
        from moetune.db import migrations  # Alembic takes long to import.

        if revision is not None and revision not in migrations.revisions():
            reason = f"was written by a newer moetune (schema {revision}); upgrade moetune"
            raise InputError(reason, source=str(self.path))
        if self._read_only:
            self._scratch = TemporaryDirectory(prefix="moetune-")
            self.copy_to(copy := Path(self._scratch.name, "migrated.db"))
            self._uri = _uri(copy, read_only=False)
            self._engine.dispose()
        with nullcontext() if self._read_only else self.turn("schema"):
            with self._connection("write to") as connection:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            with self._transaction() as connection:
                migrations.upgrade(connection)

    def _revision(self, path: Path) -> str | None:
        """The file's schema revision, or None if it is empty. Writes nothing."""
        try:
            with self.reading() as connection:
                ask = connection.exec_driver_sql
                if ask("PRAGMA application_id").scalar() == schema.APPLICATION_ID:
                    return ask("SELECT version_num FROM alembic_version").scalar() or "unknown"
                # SQLite takes a file of one byte for an empty one.
                if path.stat().st_size != 1 and not ask("SELECT 1 FROM sqlite_master").first():
                    return None
        except StorageError as error:
            if "unable to open" in str(error):
                raise InputError("cannot be opened as a file", source=str(self.path)) from error
            if "not a database" not in str(error):
                raise
        raise InputError("is not a moetune database", source=str(self.path))


class Store:
    """The base of a database's parts. Each method here is a transaction of one statement."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def _rows(self, query: Executable) -> Sequence[Any]:
        with self._storage.reading() as connection:
            return connection.execute(query).all()

    def _scalar(self, query: Executable) -> Any:
        with self._storage.reading() as connection:
            return connection.scalar(query)

    def _write(self, statement: Executable) -> None:
        with self._storage.writing() as connection:
            connection.execute(statement)


def _set_busy_timeout(connection: Connection, seconds: float) -> None:
    connection.exec_driver_sql(f"PRAGMA busy_timeout = {round(seconds * 1000)}")


def _is_read_only(path: Path) -> bool:
    return path.is_file() and not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK))


def _uri(path: Path, read_only: bool) -> str:
    """The file's URI. SQLite can make no WAL in a read-only folder, hence `immutable`."""
    uri = f"file:{quote(os.fsencode(path))}"
    if not read_only:
        return uri
    return (
        f"{uri}?mode=ro" if path.with_name(f"{path.name}-wal").exists() else f"{uri}?immutable=1"
    )
