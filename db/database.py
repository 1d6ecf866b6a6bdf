"""The database object, through which all else reads and writes."""

import os
from contextlib import AbstractContextManager
from pathlib import Path

from moetune.db.benches import Benches
from moetune.db.bundles import Bundles
from moetune.db.checks import Bars
from moetune.db.history import History
from moetune.db.imports import Imports
from moetune.db.labels import Labels
from moetune.db.storage import Storage
from moetune.db.sweeps import Sweeps
from moetune.db.trials import Trials
from moetune.db.winners import Winners


class Database(AbstractContextManager["Database"]):
    """A moetune database, which threads and processes may share.

    A file that is something else, or is from a newer moetune, raises InputError and is left
    untouched. Without `create`, a missing file stays missing and reads as empty.
    """

    def __init__(self, path: str | os.PathLike[str], *, create: bool = True) -> None:
        # Resolved, so that every name for one file leads to the same locks.
        self.path = Path(path).expanduser().resolve()
        self._storage = Storage(self.path if create or self.path.exists() else None)
        self.sweeps = Sweeps(self._storage)
        self.trials = Trials(self._storage)
        self.winners = Winners(self._storage)
        self.imports = Imports(self._storage)
        self.bundles = Bundles(self._storage)
        self.labels = Labels(self._storage)
        self.bars = Bars(self._storage)
        self.history = History(self._storage)
        self.benches = Benches(self._storage)

    @property
    def identity(self) -> int:
        """A random number that only this database and its copies have."""
        return self._storage.identity

    @property
    def is_stored(self) -> bool:
        """False for the empty stand-in of a missing file."""
        return self._storage.path is not None

    @property
    def trouble(self) -> str | None:
        """Why it can no longer be used, such as that its file was deleted or replaced."""
        return self._storage.trouble

    def copy_to(self, path: Path) -> None:
        """Write one snapshot into an empty file."""
        self._storage.copy_to(path)

    def stop_writes(self) -> None:
        """Make every uncommitted or waiting write raise WritesStopped."""
        self._storage.stop_writes()

    def close(self) -> None:
        self._storage.close()

    def __exit__(self, *_: object) -> None:
        self.close()
