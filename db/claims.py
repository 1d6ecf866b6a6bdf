"""The OS lock that a running sweep holds, which ends with its process however that ends."""

import threading
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from moetune.db.records import StorageError, SweepBusy
from moetune.db.storage import Storage

# Long enough to outlast a reader that is only testing whether the lock is free.
PATIENCE_S = 0.25
NOTE_BYTES = 1024


class Claim(AbstractContextManager["Claim"]):
    """The right to run one sweep, held from construction until `release`.

    It reserves a note on disk, so that a sweep which fails because the database can take no
    more can still say so. If its lock file is deleted, the next transaction takes a new one.
    """

    def __init__(self, storage: Storage, sweep_id: int, patience_s: float = PATIENCE_S) -> None:
        self.sweep_id, self._storage = sweep_id, storage
        self._changing = threading.Lock()
        self._lock = _lock(storage, sweep_id)
        self._note = _note(storage, sweep_id)
        self._noted = False
        try:
            self._lock.acquire(patience_s, poll_interval=0.01)
            self._write_note("")
            self._inode = Path(self._lock.lock_file).stat().st_ino
        except Timeout:
            raise SweepBusy(f"sweep {sweep_id} is already running") from None
        except OSError as error:
            self._lock.release()
            raise StorageError(f"cannot write to {self._note.parent}: {error.strerror}") from error
        storage.upkeep.add(self._renew)

    def note_failure(self, message: str) -> None:
        with suppress(OSError):
            self._write_note(message)
            self._noted = True

    def release(self) -> None:
        self._storage.upkeep.discard(self._renew)
        with self._changing:
            if self._lock.is_locked and not self._noted:
                self._note.unlink(missing_ok=True)
            self._lock.release()

    def __exit__(self, *_: object) -> None:
        self.release()

    def _renew(self) -> None:
        with self._changing, suppress(OSError):
            file = Path(self._lock.lock_file)
            is_whole = self._lock.is_locked and file.exists() and file.stat().st_ino == self._inode
            if is_whole or self._renew not in self._storage.upkeep:
                return
            # Releasing comes first, since some versions of filelock then delete the file.
            stale, self._lock = self._lock, _lock(self._storage, self.sweep_id)
            stale.release()
            self._lock.acquire(PATIENCE_S, poll_interval=0.01)
            self._inode = file.stat().st_ino
            self._write_note("")

    def _write_note(self, message: str) -> None:
        self._note.touch()
        with self._note.open("r+b") as note:
            note.write(message.encode(errors="replace")[:NOTE_BYTES].ljust(NOTE_BYTES))


def is_claimed(storage: Storage, sweep_id: int) -> bool:
    try:
        with _lock(storage, sweep_id).acquire(timeout=0):
            return False
    except OSError:  # A timeout, or a lock that this user may not test.
        return True


def noted_failure(storage: Storage, sweep_id: int) -> str:
    try:
        return _note(storage, sweep_id).read_text(errors="replace").strip()
    except OSError:
        return ""


def _lock(storage: Storage, sweep_id: int) -> FileLock:
    return FileLock(storage.lock_path(f"sweep-{sweep_id}"), thread_local=False)


def _note(storage: Storage, sweep_id: int) -> Path:
    return storage.lock_path(f"sweep-{sweep_id}.note")
