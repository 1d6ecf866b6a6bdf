"""Times the two sides of a diff in turns on this machine, with the checks that `verify` makes."""

from collections.abc import Sequence
from dataclasses import replace

from moetune.db import Database
from moetune.kernels.backends import dialect_of
from moetune.tuner.pools import Pool
from moetune.tuner.results.diff import Change
from moetune.tuner.sources import Notice, Sources
from moetune.tuner.sources.options import once_each
from moetune.tuner.verify.tables import Entry, RowVerdict, Verdict, judge
from moetune.tuner.verify.workloads import workload


def measure(
    changes: Sequence[Change],
    pool: Pool,
    notice: Notice,
    *,
    device: str | None = None,
    patched: bool = False,
    database: Database | None = None,
    model: Sources | None = None,
) -> list[RowVerdict]:
    """A verdict on each change's new side, whose `default_us` is the old side's time.

    A side with no row for the key runs the engine's shipped row, or else its default.
    """
    notice, entries, verdicts = once_each(notice), [], {}
    for place, change in enumerate(changes):
        row, old, new = change.row, change.old, change.new
        # A stored winner has its whole workload. A file's row has only a key.
        shape = (
            workload(row.shape, dialect_of(row), database, model, notice)
            if row.line
            else row.shape
        )
        entry = Entry(
            replace(row, line=place),
            shape,
            candidate=new.candidate if new else None,
            rival=old.candidate if old else None,
            in_diff=True,
        )
        if old and new and old.backend != new.backend:
            reason = f"{old.backend}'s and {new.backend}'s kernels cannot be timed in turns"
            verdicts[place] = entry.judged(Verdict.SKIPPED, reason)
        else:
            entries.append(entry)
    for verdict in judge(entries, pool, notice, device=device, patched=patched) if entries else ():
        # Removing a row that no call reached changes nothing.
        is_moot = verdict.verdict is Verdict.IGNORED and changes[verdict.line].new is None
        verdicts[verdict.line] = replace(verdict, verdict=Verdict.SKIPPED) if is_moot else verdict
    return [verdicts[place] for place in range(len(changes))]
