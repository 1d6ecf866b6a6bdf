"""`diff`: what would change if one table took another's place."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context

from moetune.api.cli import options, terminal
from moetune.api.cli.connection import Server, chosen_server
from moetune.api.cli.results import Patched
from moetune.api.cli.terminal import notice, print_json

if TYPE_CHECKING:
    from moetune.kernels.table import TableRow

Side = Annotated[str, Argument(help="A tuned table, a folder of them, sweep:ID or label:L.")]


def print_diff(
    context: Context,
    old: Side,
    new: Side,
    backend: options.BackendFilter = None,
    device: options.Device = None,
    patched: Patched = False,
    json: options.Json = False,
    server: Server = None,
    db: options.Db = options.DEFAULT_DB,
) -> None:
    """Show the rows that differ between two tables, sweeps or labels."""
    from moetune.api.comparing import compare
    from moetune.api.connecting import connect
    from moetune.api.result_views import change_view
    from moetune.db import Selection

    url = chosen_server(context, server)
    changes = compare(
        lambda: connect(url, db), old, new, Selection(backend, device), notice, patched
    )
    if json:
        print_json([change_view(change).model_dump(mode="json") for change in changes])
    elif changes:
        rows = (
            (
                c.kind,
                f"{c.row.device_name or c.row.gfx}/{c.row.cu_num}",
                c.row.shape,
                _config(c.old),
                _config(c.new),
            )
            for c in changes
        )
        terminal.print_table(("change", "device", "shape", "old", "new"), rows, numbers=range(0))
    counts = Counter(change.kind for change in changes)
    notice(
        ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items())) or "No row differs."
    )


def _config(row: TableRow | None) -> str:
    return str(row.candidate) if row else "-"
