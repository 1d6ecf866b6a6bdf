"""Backs up a database that may be in use. A plain copy of its file would lack the WAL."""

from contextlib import closing
from pathlib import Path

from moetune.db.records import StorageError
from moetune.db.storage import Storage
from moetune.kernels.errors import InputError
from moetune.kernels.table.writing import replacing


def back_up(source: Path, target: Path) -> None:
    """Copy a database atomically. An existing `target` must be an earlier backup."""
    if not source.exists():
        raise InputError("there is no such database", source=str(source))
    try:
        if target.exists():
            _require_replaceable(source, target)
        with closing(Storage(source, migrate=False)) as storage, replacing(target) as draft:
            draft.chmod(source.stat().st_mode & 0o7777 | 0o600)
            storage.copy_to(draft)
    except OSError as error:
        raise StorageError(f"cannot write {target}: {error.strerror}") from error


def _require_replaceable(source: Path, target: Path) -> None:
    if target.samefile(source):
        raise InputError("is the database itself", source=str(target))
    if target.with_name(f"{target.name}-wal").exists():
        raise InputError("is a database that is in use", source=str(target))
    Storage(target, migrate=False).close()
