"""Backs up a database that may be in use. A plain copy of its file would lack the WAL."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Select, func, select

from moetune.db import watch
from moetune.db.records import StorageError
from moetune.db.schema import benches, events, imports, releases, sweeps, trials, verdicts
from moetune.db.storage import Storage, locks_folder
from moetune.kernels.errors import InputError
from moetune.kernels.table.writing import replacing

# Rows that a database never loses, each by values that never change.
_HISTORY = {
    "sweeps": select(sweeps.c.id, sweeps.c.created_at),
    "imports": select(imports.c.digest, imports.c.created_at).where(imports.c.complete),
    "promotions or withdrawals": select(events.c.action, events.c.created_at),
    "benches": select(benches.c.sweep_id, benches.c.created_at),
}
# A migration derives these afresh, so they compare only between files that have an identity.
_DERIVED_HISTORY = {
    "releases": select(releases.c.label, releases.c.number, releases.c.created_at),
    "checks": select(verdicts.c.run, verdicts.c.failure),
}
_TRIAL_COUNTS = select(trials.c.sweep_id, func.count().label("trials")).group_by(trials.c.sweep_id)


def back_up(source: Path, target: Path) -> None:
    """Copy a database atomically. An existing `target` must be an earlier state of it."""
    if not source.exists():
        raise InputError("there is no such database", source=str(source))
    if target.exists() and target.samefile(source):
        raise InputError("is the database itself", source=str(target))
    with closing(Storage(source, migrate=False)) as storage, new_backup(target, source) as draft:
        storage.copy_to(draft)
        draft.chmod(source.stat().st_mode & 0o777 | 0o600)


@contextmanager
def new_backup(target: Path, origin: Path | str) -> Iterator[Path]:
    """Yields a private file to fill with a copy of the database at `origin`.

    It replaces `target` if that is missing, or is an earlier state of the same database.
    """
    try:
        _require_idle_file(target)
        with replacing(target, 0o600) as draft:
            yield draft
            _require_sound(draft, origin)
            _require_idle_file(target)
            if target.exists() and (loss := _loss(target, draft)):
                raise InputError(f"is no earlier backup of {origin}: {loss}", source=str(target))
    except OSError as error:
        raise StorageError(f"cannot write {target}: {error.strerror}") from error


def _require_sound(copy: Path, origin: Path | str) -> None:
    """Refuse a damaged copy, or a proxy's page, so that it never replaces a good backup."""
    with (
        suppress(InputError, StorageError),
        closing(Storage(copy, migrate=False, read_only=True)) as storage,
        storage.reading() as connection,
    ):
        if (
            connection.exec_driver_sql("PRAGMA quick_check").scalar() == "ok"
            and copy.stat().st_size
        ):
            return
    raise StorageError(f"the copy of {origin} is no sound database, so no backup was written")


def _require_idle_file(target: Path) -> None:
    if not target.exists():
        return
    if not target.is_file():
        raise InputError("is not a file; name the copy", source=str(target))
    # A database on a network file system has no WAL to show that it is open.
    if Path(f"{target}-wal").exists() or watch.is_open(target, locks_folder(target)):
        raise InputError("is a database that is in use", source=str(target))


def _loss(old: Path, new: Path) -> str | None:
    """What replacing the database `old` with `new` would lose, if anything."""
    # A connection that may write leaves a WAL behind on a full disk, which then looks like use.
    with (
        closing(Storage(old, read_only=True)) as old_storage,
        closing(Storage(new, read_only=True)) as new_storage,
    ):
        identity = old_storage.identity
        history = _HISTORY | (_DERIVED_HISTORY if identity else {})
        with old_storage.reading() as before, new_storage.reading() as after:
            if kind := _only_in(before, after, history):
                return f"its {kind} would be lost"
        if identity not in (0, new_storage.identity):
            return "it is another database"
    return None


def _only_in(
    before: Connection, after: Connection, history: Mapping[str, Select[Any]]
) -> str | None:
    """The kind of record that one database holds and the other lacks, if there is one."""
    for kind, query in history.items():
        if not set(before.execute(query)) <= set(after.execute(query)):
            return kind
    counts = {row.sweep_id: row.trials for row in after.execute(_TRIAL_COUNTS)}
    if any(count > counts.get(sweep, 0) for sweep, count in before.execute(_TRIAL_COUNTS)):
        return "trials"
    return None
