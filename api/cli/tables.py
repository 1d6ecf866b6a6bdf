"""`import`, `check` and `verify`: tuned tables that exist already."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from moetune.api.cli import options, terminal
from moetune.api.cli.terminal import notice, plain, print_json
from moetune.kernels.errors import InputError

if TYPE_CHECKING:
    from moetune.kernels.backends.formats import TunedTable

TABLE_SUFFIXES = (".csv", ".json")

NamedContent = tuple[str, bytes]


def import_tables(tables: options.Tables, db: options.Db = options.DEFAULT_DB) -> None:
    """Store engines' tuned tables for `best` and `export`."""
    from moetune.db import Database
    from moetune.tuner.results.imports import import_table

    def store(name: str, content: bytes) -> None:
        imported = import_table(database, name, content)
        for fault in imported.skipped:
            notice(f"skipped: {fault}")
        for warning in imported.warnings:
            notice(f"warning: {warning}")
        for finding in imported.errors:
            notice(f"stored as it is: {finding}")
        print(plain(imported))

    with Database(db) as database:
        if _count_refused(tables, store):
            raise Exit(2)


def check_tables(
    tables: options.Tables, json: options.Json = False, db: options.Db = options.DEFAULT_DB
) -> None:
    """Audit tuned tables for dead, damaged or overridden rows. Needs no GPU."""
    from moetune.tuner.results.audit import Finding, audit

    findings: list[Finding] = []
    refused = _count_refused(tables, lambda name, content: findings.extend(audit(name, content)))
    if refused == len(tables):
        raise Exit(2)
    if json:
        print_json([asdict(found) for found in findings])
    else:
        for found in findings:
            print(plain(found))
    levels = Counter(found.level for found in findings)
    notice(f"errors: {levels['error']}, warnings: {levels['warning']}")
    if refused or levels["error"]:
        raise Exit(2 if refused else 1)


def verify_table(
    table: Annotated[str, Argument(metavar="TABLE", help="A tuned table (- for stdin).")],
    device: options.Device = None,
    patched: Annotated[
        bool, Option("--patched", help="Run the rows on an engine with moetune's patches.")
    ] = False,
    json: options.Json = False,
    db: options.Db = options.DEFAULT_DB,
) -> None:
    """Dispatch, check and re-time each row of a table on this machine."""
    from moetune.db import Database
    from moetune.tuner.pools import open_pool
    from moetune.tuner.verify import verify

    rows = named_table(table)
    with terminal.stoppable(), Database(db, create=False) as database, open_pool() as pool:
        verdicts = verify(rows, pool, notice, device=device, patched=patched, database=database)
    if json:
        print_json([{**vars(row), "shape": row.shape and row.shape.columns()} for row in verdicts])
    else:
        header = ("line", "shape", "default us", "row us", "verdict", "reason")
        cells = (
            (
                *(row.line, row.shape or "-", *map(terminal.micros, (row.default_us, row.us))),
                *(row.verdict.value, row.reason),
            )
            for row in verdicts
        )
        terminal.print_table(header, cells, numbers=range(2, 4))
    counts = Counter(row.verdict.value for row in verdicts)
    notice(", ".join(f"{verdict}: {count}" for verdict, count in counts.items()))
    if any(row.is_fault for row in verdicts):
        raise Exit(1)


def _count_refused(names: Sequence[str], use: Callable[[str, bytes], None]) -> int:
    """Uses each table. A wildcard often takes in a file that is none, which stops no other."""
    refused = 0
    for name in names:
        try:
            for table in named_contents([name]):
                use(*table)
        except InputError as error:
            notice(f"error: {error}")
            refused += 1
    return refused


def named_contents(names: Sequence[str]) -> list[NamedContent]:
    """As `named_content`, where a folder stands for the CSV and JSON files in it."""
    return [named_content(file) for name in names for file in _files_of(name)]


def _files_of(name: str) -> list[str]:
    if not os.path.isdir(name):  # noqa: PTH112 (pathlib raises for a name that is too long)
        return [name]
    found = [str(path) for path in sorted(Path(name).iterdir()) if path.suffix in TABLE_SUFFIXES]
    if not found:
        raise InputError("is a folder with no CSV or JSON file in it", source=name)
    return found


def named_content(name: str) -> NamedContent:
    """A table's name and bytes, from a file or, for `-`, from stdin."""
    from moetune.kernels.text import MAX_DOCUMENT_BYTES, read_document

    if name == "-":
        return "stdin", sys.stdin.buffer.read(MAX_DOCUMENT_BYTES + 1)
    return name, read_document(name)


def named_table(name: str) -> "TunedTable":
    from moetune.kernels.backends import read_tuned

    source, content = named_content(name)
    return read_tuned(content, source)
