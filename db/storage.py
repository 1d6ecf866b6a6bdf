"""The SQLite file: recognising it, migrating it, and its transactions."""

import math
import os
import secrets
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

from filelock import FileLock, Timeout
from sqlalchemy import Connection, Executable, QueuePool, create_engine
from sqlalchemy.exc import DBAPIError, OperationalError

from moetune.db import file_systems, schema, watch
from moetune.db.records import StorageError, WritesStopped
from moetune.kernels.errors import InputError

# SQLite waits this long for a lock, ignoring Ctrl-C and other threads.
BUSY_TIMEOUT_S = 5.0
# A writer waits far longer, since a sweep should rather stall than fail. It does so in short
# spells, so that it soon notices a stop.
WRITE_PATIENCE_S = 900.0
WRITE_SPELL_S = 0.1
# Without a WAL, readers and a commit wait for each other.
JOURNAL_BUSY_TIMEOUT_S = 60.0
_IMMUTABLE = "?immutable=1"
_OPENING = object()
_PRIVATE = "is private to another user; ask their server with --server, or have them share it"

# Closing any descriptor of a file drops this process's locks on it, so no thread may open a new
# database while another still has it open to create it.
_creating = threading.Lock()


class Storage:
    """A database file at the current schema. With `path` None, an empty one in memory.

    Without `migrate`, an older file is left as it is, and is good only for `copy_to`. With
    `read_only`, an idle file is read as if it could not be written. A file that cannot be written
    is opened anew whenever another process has changed it. Each of the `upkeep` callbacks runs
    before every transaction.
    """

    def __init__(
        self, path: Path | None, *, migrate: bool = True, read_only: bool = False
    ) -> None:
        self.path = path
        self.upkeep: set[Callable[[], None]] = set()
        self._mount = file_systems.network_mount(path) if path else None
        self._why_read_only = file_systems.why_read_only(path, self._mount) if path else None
        self._read_only = read_only or self._why_read_only is not None
        self._migrates = migrate
        self._uri = _uri(path) if path else ":memory:"
        self._has_wal = True
        self._opened_at: object = None  # the state of a read-only file when it was last opened
        self._reopening = threading.RLock()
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
            self._prepare()
        except BaseException:
            self.close()
            raise

    @property
    def trouble(self) -> str | None:
        """Why the database can no longer be used, such as that its file was deleted."""
        if self._closed:
            return f"{self.path} has been closed"
        return self._watch.trouble() if self._watch else None

    @property
    def identity(self) -> int:
        """A random number that only this database and its copies have, or 0 if it has none."""
        with self.reading() as connection:
            return connection.exec_driver_sql("PRAGMA user_version").scalar_one()

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """A read transaction: one snapshot. With a WAL, it never waits for a writer."""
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
        """Copy one snapshot into a new file. With a WAL, this blocks no writer."""
        with self._connection("copy") as connection, closing(sqlite3.connect(path)) as copy:
            source = connection.connection.driver_connection
            assert source is not None
            source.backup(copy)

    def lock_path(self, name: str) -> Path:
        """The path of a lock file for the processes that share this database."""
        if self.path is None:
            raise StorageError("the database does not exist")
        return locks_folder(self.path) / name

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

    @property
    def _timeout_s(self) -> float:
        return BUSY_TIMEOUT_S if self._has_wal else JOURNAL_BUSY_TIMEOUT_S

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self._uri, self._timeout_s, isolation_level=None, check_same_thread=False, uri=True
        )
        connection.execute("PRAGMA foreign_keys = ON")
        connection.create_function("ln", 1, math.log, deterministic=True)  # Not in every SQLite.
        if self._has_wal:
            # A commit then survives any end of the process, without an fsync each.
            connection.execute("PRAGMA synchronous = NORMAL")
        else:
            # A large transaction would otherwise lock readers out before it commits.
            connection.execute("PRAGMA cache_spill = OFF")
        return connection

    @contextmanager
    def _connection(self, action: str) -> Iterator[Connection]:
        self._require_usable()
        for keep_up in list(self.upkeep):
            keep_up()
        try:
            with self._latest() if self._read_only else self._engine.connect() as connection:
                yield connection
        except (DBAPIError, sqlite3.Error) as error:
            cause = str(getattr(error, "orig", error))
            if "disk I/O error" in cause:
                cause += "; is the disk full?"
            raise StorageError(f"cannot {action} {self.path}: {cause}") from error
        except (OverflowError, UnicodeEncodeError) as error:
            raise InputError(f"a value cannot be stored or looked up: {error}") from error

    @contextmanager
    def _latest(self) -> Iterator[Connection]:
        """A connection to a read-only file as it is now. SQLite may not notice its changes."""
        assert self.path is not None
        with self._reopening:
            state = watch.file_state(self.path)
            if self._opened_at not in (state, _OPENING):
                self._opened_at = _OPENING
                try:
                    self._reopen(self.path, has_journal=any(state[1:]))
                except BaseException:
                    self._opened_at = None
                    raise
                self._opened_at = state
            connection, is_unlocked = self._engine.connect(), self._uri.endswith(_IMMUTABLE)
        with connection:
            yield connection
        if is_unlocked and watch.file_state(self.path)[0] != state[0]:
            raise StorageError(f"{self.path} was changed while it was read; try again")

    def _reopen(self, path: Path, *, has_journal: bool) -> None:
        """Open a read-only file. An older schema is upgraded in a temporary copy."""
        # SQLite can make no WAL in a read-only folder, so an idle file is read without locks.
        self._use(_uri(path) + ("?mode=ro" if has_journal else _IMMUTABLE))
        if (revision := self._revision(path)) == schema.REVISION or not self._migrates:
            return
        self._require_known(revision)
        scratch = TemporaryDirectory(prefix="moetune-")
        self.copy_to(copy := Path(scratch.name, "migrated.db"))
        self._use(_uri(copy))
        self._upgrade()
        if self._scratch:
            self._scratch.cleanup()
        self._scratch = scratch

    def _use(self, uri: str) -> None:
        self._uri = uri
        self._engine.dispose()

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
                _set_busy_timeout(connection, self._timeout_s)

    def _require_usable(self) -> None:
        if trouble := self.trouble:
            raise StorageError(trouble)

    def _require_not_stopped(self) -> None:
        if self._writes_stopped:
            raise WritesStopped("the server is stopping")

    def _require_writable(self) -> None:
        self._require_not_stopped()
        if self._read_only:
            raise StorageError(f"cannot write to {self.path}: {self._why_read_only}")

    def _prepare(self) -> None:
        if self.path is None:
            return self._create()
        locks = locks_folder(self.path)
        watch.await_former_users(self.path, locks)
        if self._migrates and not self.path.exists():
            self._require_writable()
        if self._migrates and not self._read_only:
            # SQLite gives the WAL this mode too. It reports a path that can be no file itself.
            with _creating, suppress(OSError):
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
        revision = self._revision(self.path)
        if self._read_only or not self._migrates:
            return
        if revision != schema.REVISION:
            self._require_known(revision)
            with self.turn("schema"):
                self._choose_journal(is_new=revision is None)
                if revision is None:
                    self._create()
                else:
                    self._upgrade()
                self._give_identity()
        else:
            self._choose_journal(is_new=False)
        with self._connection("read"):
            self._watch = watch.FileWatch(self.path, locks, self._connect())

    def _choose_journal(self, *, is_new: bool) -> None:
        """Use a WAL for a new database on a local disk, and never on a network file system.

        Any other file keeps its journal, since this host may be the one that exports its disk.
        """
        setting = " = DELETE" if self._mount else " = WAL" if is_new else ""
        with self._connection("write to") as connection:
            mode = connection.exec_driver_sql(f"PRAGMA journal_mode{setting}").scalar()
        self._has_wal = mode == "wal"
        if not self._has_wal:
            self._engine.dispose()

    def _require_known(self, revision: str | None) -> None:
        from moetune.db import migrations  # Alembic takes long to import.

        if revision is not None and revision not in migrations.revisions():
            reason = f"was written by a newer moetune (schema {revision}); upgrade moetune"
            raise InputError(reason, source=str(self.path))

    def _create(self) -> None:
        """Give an empty file today's tables, which is much quicker than every migration."""
        with self._transaction() as connection:
            ask = connection.exec_driver_sql
            if not ask("SELECT 1 FROM sqlite_master").first():  # Another process may be first.
                ask(f"PRAGMA application_id = {schema.APPLICATION_ID}")
                ask("CREATE TABLE alembic_version (version_num VARCHAR(32) NOT NULL PRIMARY KEY)")
                ask("INSERT INTO alembic_version VALUES (?)", (schema.REVISION,))
                schema.metadata.create_all(connection, checkfirst=False)

    def _upgrade(self) -> None:
        from moetune.db import migrations

        with self._transaction() as connection:
            migrations.upgrade(connection)

    def _give_identity(self) -> None:
        if not self.identity:
            with self._transaction() as connection:
                identity = 1 + secrets.randbelow(2**31 - 1)
                connection.exec_driver_sql(f"PRAGMA user_version = {identity}")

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
                is_private = path.is_file() and not os.access(path, os.R_OK)
                reason = _PRIVATE if is_private else "cannot be opened as a file"
                raise InputError(reason, source=str(path)) from error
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


def locks_folder(database: Path) -> Path:
    return database.with_name(f"{database.name}-locks")


def _set_busy_timeout(connection: Connection, seconds: float) -> None:
    connection.exec_driver_sql(f"PRAGMA busy_timeout = {round(seconds * 1000)}")


def _uri(path: Path) -> str:
    return f"file:{quote(os.fsencode(path))}"
