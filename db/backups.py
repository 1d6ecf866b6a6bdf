"""A whole copy of a database that may be in use. A copy of its file would lack the WAL."""

import os
import shutil
import uuid
from contextlib import closing
from pathlib import Path

from moetune.db.records import StorageError
from moetune.db.storage import Storage
from moetune.kernels.errors import InputError


def back_up(source: Path, target: Path) -> None:
    """`target` is replaced whole or not at all, and only if it is an earlier backup."""
    if not source.exists():
        raise InputError("there is no such database", source=str(source))
    try:
        if target.exists():
            _require_replaceable(source, target)
        draft = target.with_name(f".moetune-{uuid.uuid4().hex}.tmp")
        try:
            with closing(Storage(source, migrate=False)) as storage:
                target.parent.mkdir(parents=True, exist_ok=True)
                draft.touch()
                shutil.copymode(source, draft)
                draft.chmod(draft.stat().st_mode | 0o600)
                storage.copy_to(draft)
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(f"cannot write {target}: {error.strerror}") from error


def _require_replaceable(source: Path, target: Path) -> None:
    if target.samefile(source):
        raise InputError("is the database itself", source=str(target))
    if target.with_name(f"{target.name}-wal").exists():
        raise InputError("is a database that is in use", source=str(target))
    Storage(target, migrate=False).close()
