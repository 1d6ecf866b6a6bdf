"""Notices when the file of an open database is deleted, emptied or replaced.

SQLite does not. It goes on writing to the old file, and leaves that file's write-ahead log (WAL)
under the old name, where the next process would replay it into a restored backup.
"""

import fcntl
import logging
import os
import sqlite3
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

from moetune.db.records import StorageError

HANDOVER_S = 5.0

log = logging.getLogger("moetune")


class FileWatch:
    """Watches one open database. `anchor` is a connection of its own, which keeps the WAL open."""

    def __init__(self, path: Path, locks: Path, anchor: sqlite3.Connection) -> None:
        self._path, self._anchor = path, anchor
        self._wal, self._shm = (path.with_name(f"{path.name}-{end}") for end in ("wal", "shm"))
        anchor.execute("SELECT 1 FROM sqlite_master").fetchall()
        self._inodes = _inode(path), _inode(self._wal)
        self._mark = _hold_mark(locks / f"open-{self._inodes[0]}")
        self._lock = threading.Lock()
        self._trouble: str | None = None

    def trouble(self) -> str | None:
        """Why the database can no longer be used, if it cannot. This is permanent."""
        with self._lock:
            if self._trouble is None and (change := self._change()):
                self._trouble = f"{self._path} was {change} while in use; restart moetune"
                if rescued := self._rescue():
                    self._trouble += f". What it held is saved as {rescued}"
                self._remove_stray_wal()
                log.error("error: %s", self._trouble)
            return self._trouble

    def close(self) -> None:
        self.trouble()
        self._release_mark()
        self._anchor.close()

    def _change(self) -> str | None:
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return "deleted"
        if status.st_ino != self._inodes[0]:
            return "replaced"
        if not status.st_size:
            return "emptied"
        return "parted from its -wal file" if _inode(self._wal) != self._inodes[1] else None

    def _rescue(self) -> Path | None:
        """Save a copy of the lost file and its WAL, which the anchor can still read."""
        copy = self._path.with_name(f"{self._path.name}.rescued-{int(time.time())}-{os.getpid()}")
        try:
            copy.touch(0o600)
            with closing(sqlite3.connect(copy)) as target:
                self._anchor.backup(target)
                if target.execute("PRAGMA quick_check").fetchone() == ("ok",):
                    return copy
        except (sqlite3.Error, OSError):
            pass
        with suppress(OSError):
            copy.unlink()
        return None

    def _remove_stray_wal(self) -> None:
        """Remove our WAL from beside a file that it does not belong to."""
        if _inode(self._path) != self._inodes[0] and _inode(self._wal) == self._inodes[1]:
            with suppress(OSError):
                self._wal.unlink()
                self._shm.unlink()
        self._release_mark()

    def _release_mark(self) -> None:
        if self._mark is not None:
            os.close(self._mark)
            self._mark = None


def await_former_users(path: Path, locks: Path) -> None:
    """Wait until no process uses a file that had this name before. Raises StorageError."""
    deadline = time.monotonic() + HANDOVER_S
    for mark in locks.glob("open-*"):
        while mark.name != f"open-{_inode(path)}" and _is_held(mark):
            if time.monotonic() > deadline:
                raise StorageError(
                    f"{path} was deleted or replaced while another moetune had it open; "
                    "stop that process first"
                )
            time.sleep(0.05)


def is_open(path: Path, locks: Path) -> bool:
    """Whether some moetune has this database open for writing."""
    return _is_held(locks / f"open-{_inode(path)}")


def file_state(path: Path) -> tuple[tuple[int, int, int] | None, ...]:
    """A value that changes with each write to a database or its journal, and needs no lock."""
    return tuple(_state(Path(f"{path}{end}")) for end in ("", "-wal", "-journal"))


def _state(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None


def _hold_mark(mark: Path) -> int | None:
    """Take a shared lock, whose name tells other processes which inode this one has open."""
    try:
        mark.parent.mkdir(exist_ok=True)
        descriptor = os.open(mark, os.O_RDONLY | os.O_CREAT, 0o666)
    except OSError:
        return None
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


def _is_held(mark: Path) -> bool:
    try:
        # NFS grants an exclusive lock only on a file that is open for writing.
        with mark.open("r+" if os.access(mark, os.W_OK) else "r") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False
