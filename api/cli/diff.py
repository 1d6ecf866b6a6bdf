"""`diff`: what would change if one table took another's place."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import starmap, zip_longest
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from moetune.api.cli import options, terminal
from moetune.api.cli.connection import Connection
from moetune.api.cli.results import Patched
from moetune.api.cli.terminal import notice, print_json
from moetune.api.cli.verify import Model, verifying

if TYPE_CHECKING:
    from moetune.tuner.results.diff import Change
    from moetune.tuner.verify.tables import RowVerdict

Side = Annotated[
    str, Argument(help="A tuned table, a folder of them, sweep:ID, import:N or label:L.")
]


def print_diff(
    old: Side,
    new: Side,
    measure: Annotated[
        bool, Option("--measure", help="Check NEW, and time both sides in turns on this machine.")
    ] = False,
    model: Model = None,
    backend: options.BackendFilter = None,
    device: options.Device = None,
    patched: Patched = False,
    json: options.Json = False,
    *,
    connection: Connection,
) -> None:
    """Show the rows that differ between two tables, sweeps, imports or labels."""
    from moetune.api.schema.changes import change_view
    from moetune.api.service.comparing import compare
    from moetune.db import Selection

    changes = compare(connection.open, old, new, Selection(backend, device), notice, patched)
    verdicts = []
    if measure and changes:
        from moetune.tuner.verify.tables import verify_changes

        with verifying(connection, model, device, patched) as setup:
            verdicts = verify_changes(changes, setup)
    if json:
        listed = [change_view(change).model_dump(mode="json") for change in changes]
        for entry, found in zip(listed, verdicts, strict=False):
            entry.update(old_us=found.default_us, new_us=found.us)
            entry.update(verdict=found.verdict, reason=found.reason)
        print_json(listed)
    elif changes:
        print_changes(changes, verdicts)
    counts = Counter([change.kind for change in changes] + [v.verdict.value for v in verdicts])
    notice(", ".join(f"{count} {kind}" for kind, count in counts.items()) or "No row differs.")
    if any(found.is_fault for found in verdicts):
        raise Exit(1)


def print_changes(changes: Sequence[Change], verdicts: Sequence[RowVerdict] = ()) -> None:
    def row(change: Change, found: RowVerdict | None) -> list[object]:
        where = change.row.device_name or f"{change.row.gfx or 'any'}/{change.row.cu_num}"
        timed = _timed(found) if found else []
        configs = (side.candidate if side else "-" for side in (change.old, change.new))
        return [change.kind, where, change.describe(), *timed, *configs]

    timed = ["old us", "new us", "gain", "verdict"] if verdicts else []
    rows = starmap(row, zip_longest(changes, verdicts))
    header = ["change", "device", "shape", *timed, "old", "new"]
    terminal.print_table(header, rows, numbers=range(3, 6 if verdicts else 3))


def _timed(found: RowVerdict) -> list[str]:
    times = found.default_us, found.us
    verdict = ": ".join(filter(None, [found.verdict.value, found.reason]))
    return [*map(terminal.micros, times), terminal.speedup(*times), verdict]
