"""Backs up a database that may be in use. A plain copy of its file would lack the WAL."""

from contextlib import closing
from pathlib import Path

from sqlalchemy import func, select

from moetune.db.records import StorageError
from moetune.db.schema import events, imports, sweeps, trials
from moetune.db.storage import Storage
from moetune.kernels.errors import InputError
from moetune.kernels.table.writing import replacing

# Rows that a database never loses, each by values that never change.
_HISTORY = {
    "sweeps": select(sweeps.c.id, sweeps.c.created_at),
    "imports": select(imports.c.digest).where(imports.c.complete),
    "promotions or withdrawals": select(events.c.action, events.c.created_at),
}
_TRIAL_COUNTS = select(trials.c.sweep_id, func.count().label("trials")).group_by(trials.c.sweep_id)


def back_up(source: Path, target: Path) -> None:
    """Copy a database atomically. An existing `target` must be an earlier state of it."""
    if not source.exists():
        raise InputError("there is no such database", source=str(source))
    try:
        _require_idle(source, target)
        with closing(Storage(source, migrate=False)) as storage, replacing(target) as draft:
            draft.chmod(source.stat().st_mode & 0o7777 | 0o600)
            storage.copy_to(draft)
            if target.exists() and (lost := _only_in(target, draft)):
                reason = f"is no earlier backup of {source}: its {lost} would be lost"
                raise InputError(reason, source=str(target))
    except OSError as error:
        raise StorageError(f"cannot write {target}: {error.strerror}") from error


def _require_idle(source: Path, target: Path) -> None:
    if not target.exists():
        return
    if target.samefile(source):
        raise InputError("is the database itself", source=str(target))
    if target.with_name(f"{target.name}-wal").exists():
        raise InputError("is a database that is in use", source=str(target))


def _only_in(old: Path, new: Path) -> str | None:
    """The kind of record that `old` holds and `new` lacks, if there is one."""
    # A connection that may write leaves a WAL behind on a full disk, which then looks like use.
    with (
        closing(Storage(old, read_only=True)) as old_storage,
        closing(Storage(new, read_only=True)) as new_storage,
        old_storage.reading() as before,
        new_storage.reading() as after,
    ):
        for kind, query in _HISTORY.items():
            if not set(before.execute(query)) <= set(after.execute(query)):
                return kind
        counts = {row.sweep_id: row.trials for row in after.execute(_TRIAL_COUNTS)}
        if any(count > counts.get(sweep, 0) for sweep, count in before.execute(_TRIAL_COUNTS)):
            return "trials"
    return None
