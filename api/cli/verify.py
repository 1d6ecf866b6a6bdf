"""`verify`, and what it shares with `diff --measure`: running rows here, and barring failures."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from moetune.api.cli import options, terminal
from moetune.api.cli.connection import Connection
from moetune.api.cli.terminal import notice, print_json
from moetune.api.service.connecting import connect
from moetune.kernels.errors import MoetuneError
from moetune.tuner.formats.table_files import read_tables

if TYPE_CHECKING:
    from moetune.api.service.connecting import Operations
    from moetune.db import Check
    from moetune.kernels.shapes import Shape
    from moetune.tuner.verify.tables import RowVerdict, Setup

Model = Annotated[
    str | None,
    Option(metavar="SOURCE", help="The model, for files that name no hidden size or top-k."),
]


def verify_table(
    table: Annotated[
        str, Argument(metavar="TABLE", help="A tuned table or folder (- for stdin).")
    ],
    model: Model = None,
    device: options.Device = None,
    patched: Annotated[
        bool, Option("--patched", help="Run the rows on an engine with moetune's patches.")
    ] = False,
    json: options.Json = False,
    *,
    connection: Connection,
) -> None:
    """Check and re-time each row of a table on this machine, and bar those that fail."""
    from moetune.kernels.backends import read_tuned_files
    from moetune.tuner.verify.tables import verify

    rows = read_tuned_files(dict(read_tables([table])), table)
    with verifying(connection, model, device, patched) as setup:
        verdicts = verify(rows, setup)
        _print_verdicts(verdicts, as_json=json)
    if any(row.is_fault for row in verdicts):
        raise Exit(1)


@contextmanager
def verifying(
    connection: Connection, model: str | None, device: str | None, patched: bool
) -> Iterator[Setup]:
    """This machine, set up to run rows. However the block ends, its checks are then recorded."""
    from moetune.tuner.pools import open_pool
    from moetune.tuner.sources import read_sources
    from moetune.tuner.verify.tables import Setup

    layers = read_sources([model], notice) if model else None
    with (
        terminal.stoppable(),
        closing(connect(connection.url, connection.db)) as operations,
        open_pool() as pool,
    ):
        setup = Setup(pool, notice, device, patched, partial(_tuned_shapes, operations), layers)
        started_at = time.time()
        try:
            yield setup
        finally:
            _record(operations, setup.checks, started_at)


def _record(operations: Operations, checks: Sequence[Check], started_at: float) -> None:
    try:
        for sentence in operations.record_checks(checks, started_at) if checks else ():
            notice(sentence)
    except MoetuneError as error:
        if any(check.failure for check in checks):
            raise MoetuneError(
                f"what failed is not barred, and may still serve: {error}"
            ) from error
        notice(f"warning: these checks are not recorded, so they lift no bar: {error}")


def _tuned_shapes(operations: Operations, backend: str) -> list[Shape]:
    from moetune.api.schema.winners import MOST_WINNERS
    from moetune.db import Selection

    try:
        listed = operations.winners(Selection(backend), MOST_WINNERS, False)
    except MoetuneError as error:
        notice(f"warning: the rows' workloads cannot be looked up: {error}")
        return []
    return [winner.shape for winner in listed.winners if winner.sweep]


def _print_verdicts(verdicts: Sequence[RowVerdict], *, as_json: bool) -> None:
    if as_json:
        print_json([{**vars(row), "shape": row.shape and row.shape.columns()} for row in verdicts])
    else:
        header = ("line", "shape", "default us", "row us", "verdict", "reason")
        cells = (
            (
                row.line,
                row.shape or row.file or "-",
                terminal.micros(row.default_us),
                terminal.micros(row.us),
                row.verdict.value,
                row.reason,
            )
            for row in verdicts
        )
        terminal.print_table(header, cells, numbers=range(2, 4))
    counts = Counter(row.verdict.value for row in verdicts)
    notice(", ".join(f"{verdict}: {count}" for verdict, count in counts.items()))
