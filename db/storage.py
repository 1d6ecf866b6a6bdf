"""The SQLite file: recognising it, migrating it, and its transactions."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from sqlalchemy import Connection, QueuePool, create_engine
from sqlalchemy.exc import DBAPIError

from moetune.db import schema
from moetune.db.records import StorageError
from moetune.kernels.errors import InputError

BUSY_TIMEOUT_S = 30.0


class Storage:
    """A database file at the current schema. With `path` None, an empty one in memory."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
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

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """One consistent view, which never waits for a writer."""
        with self._connection("read") as connection:
            connection.exec_driver_sql("BEGIN")
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """One transaction, committed if the block ends without an error."""
        with self._writer, self._connection("write to") as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection
            connection.commit()

    def lock_path(self, name: str) -> Path:
        """Where processes that share this database meet."""
        if self.path is None:
            raise StorageError("the database does not exist")
        return self.path.with_name(f"{self.path.name}-locks") / name

    def close(self) -> None:
        self._engine.dispose()

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self.path or ":memory:", BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False
        )
        connection.execute("PRAGMA foreign_keys = ON")
        # In WAL mode a commit then survives any end of the process, without an fsync each.
        connection.execute("PRAGMA synchronous = NORMAL")
        return connection

    @contextmanager
    def _connection(self, action: str) -> Iterator[Connection]:
        try:
            with self._engine.connect() as connection:
                yield connection
        except DBAPIError as error:
            cause = str(error.orig)
            if "disk I/O error" in cause:
                cause += "; is the disk full?"
            raise StorageError(f"cannot {action} {self.path}: {cause}") from error
        except (OverflowError, UnicodeEncodeError) as error:
            raise InputError(f"a value cannot be stored or looked up: {error}") from error

    def _prepare(self) -> None:
        if self.path is None:
            with self.writing() as connection:
                schema.metadata.create_all(connection)
            return
        revision = self._revision(self.path)
        if revision == schema.REVISION:
            return

        from moetune.db import migrations  # Alembic takes long to import.

        if revision is not None and revision not in migrations.revisions():
            reason = f"was written by a newer moetune (schema {revision}); upgrade moetune"
            raise InputError(reason, source=str(self.path))
        try:
            with FileLock(self.lock_path("schema")):
                with self._connection("write to") as connection:
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL")
                with self.writing() as connection:
                    migrations.upgrade(connection)
        except OSError as error:
            raise StorageError(f"cannot write to {self.path}: {error.strerror}") from error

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
