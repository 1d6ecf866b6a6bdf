"""`diff`: what would change if one table took another's place."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import starmap, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit, Option

from moetune.api.cli import options, terminal
from moetune.api.cli.connection import Server, connected
from moetune.api.cli.results import Patched
from moetune.api.cli.tables import Model
from moetune.api.cli.terminal import notice, print_json

if TYPE_CHECKING:
    from moetune.kernels.table import TableRow
    from moetune.tuner.results.diff import Change
    from moetune.tuner.verify.tables import RowVerdict

Side = Annotated[str, Argument(help="A tuned table, a folder of them, sweep:ID or label:L.")]


def print_diff(
    context: Context,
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
    server: Server = None,
    db: options.Db = options.DEFAULT_DB,
) -> None:
    """Show the rows that differ between two tables, sweeps or labels."""
    from moetune.api.schema.changes import change_view
    from moetune.api.service.comparing import compare
    from moetune.db import Selection

    changes = compare(
        partial(connected, context, server, db),
        old,
        new,
        Selection(backend, device),
        notice,
        patched,
    )
    verdicts = _measured(changes, db, model, device, patched) if measure and changes else []
    if json:
        listed = [change_view(change).model_dump(mode="json") for change in changes]
        for entry, found in zip(listed, verdicts, strict=False):
            entry.update(old_us=found.default_us, new_us=found.us)
            entry.update(verdict=found.verdict, reason=found.reason)
        print_json(listed)
    elif changes:
        _print_changes(changes, verdicts)
    counts = Counter([change.kind for change in changes] + [v.verdict.value for v in verdicts])
    notice(", ".join(f"{count} {kind}" for kind, count in counts.items()) or "No row differs.")
    if any(found.is_fault for found in verdicts):
        raise Exit(1)


def _measured(
    changes: Sequence[Change], db: Path, model: str | None, device: str | None, patched: bool
) -> list[RowVerdict]:
    from moetune.db import Database
    from moetune.tuner.pools import open_pool
    from moetune.tuner.sources import read_sources
    from moetune.tuner.verify.measured_diff import measure

    layers = read_sources([model], notice) if model else None
    with terminal.stoppable(), Database(db, create=False) as database, open_pool() as pool:
        return measure(
            changes, pool, notice, device=device, patched=patched, database=database, model=layers
        )


def _print_changes(changes: Sequence[Change], verdicts: Sequence[RowVerdict]) -> None:
    def row(change: Change, found: RowVerdict | None) -> list[object]:
        where = change.row.device_name or f"{change.row.gfx or 'any'}/{change.row.cu_num}"
        timed = _timed(found) if found else []
        return [
            change.kind,
            where,
            change.describe(),
            *timed,
            _config(change.old),
            _config(change.new),
        ]

    timed = ["old us", "new us", "gain", "verdict"] if verdicts else []
    rows = starmap(row, zip_longest(changes, verdicts))
    header = ["change", "device", "shape", *timed, "old", "new"]
    terminal.print_table(header, rows, numbers=range(3, 6 if verdicts else 3))


def _timed(found: RowVerdict) -> list[str]:
    gain = found.default_us / found.us if found.default_us and found.us else None
    verdict = ": ".join(filter(None, [found.verdict.value, found.reason]))
    return [*map(terminal.micros, (found.default_us, found.us)), terminal.times(gain), verdict]


def _config(row: TableRow | None) -> str:
    return str(row.candidate) if row else "-"
