"""Times the two sides of a diff in turns on this machine, with the checks that `verify` makes."""

from collections.abc import Sequence
from dataclasses import replace

from moetune.tuner.results.diff import Change
from moetune.tuner.verify.tables import Entry, RowVerdict, Setup, Verdict, judge


def measure(changes: Sequence[Change], setup: Setup) -> list[RowVerdict]:
    """A verdict on each change's new side, whose `default_us` is the old side's time.

    A side with no row for the key runs the engine's shipped row, or else its default.
    """
    entries, verdicts = [], {}
    for place, change in enumerate(changes):
        row, old, new = change.row, change.old, change.new
        # A stored winner has its whole workload. A file's row has only a key.
        shape = setup.workload(row) if row.line else row.shape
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
    for verdict in judge(entries, setup) if entries else ():
        # Removing a row that no call reached changes nothing.
        is_moot = verdict.verdict is Verdict.IGNORED and changes[verdict.line].new is None
        verdicts[verdict.line] = replace(verdict, verdict=Verdict.SKIPPED) if is_moot else verdict
    return [verdicts[place] for place in range(len(changes))]
