"""`import`, `imports`, `check` and `verify`: tuned tables that exist already."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Exit, Option

from moetune.api.cli import options, terminal
from moetune.api.cli.connection import Connection
from moetune.api.cli.terminal import notice, plain, print_json
from moetune.kernels.errors import InputError
from moetune.tuner.formats.table_files import files_of, read_file, read_tables

Model = Annotated[
    str | None,
    Option(metavar="SOURCE", help="The model, for files that name no hidden size or top-k."),
]


def import_tables(tables: options.Tables, connection: Connection) -> None:
    """Store engines' tuned tables, or bundles from another database."""
    from moetune.tuner.formats.bundle import MAX_BUNDLE_BYTES

    def store(name: str) -> None:
        imported = operations.store(*read_file(name, MAX_BUNDLE_BYTES))
        for fault in imported.skipped:
            notice(f"skipped: {fault.detail}")
        for warning in imported.warnings:
            notice(f"warning: {warning}")
        print(plain(imported.summary))

    with connection.open(may_create=True) as operations:
        if _count_refused(tables, store):
            raise Exit(2)


def list_imports(json: options.Json = False, *, connection: Connection) -> None:
    """List the imported tables, newest first."""
    with connection.open() as operations:
        imports = operations.imports()
    if json:
        print_json(imports)
    elif not imports:
        notice("No table has been imported yet.")
    else:
        rows = (
            (
                f"import:{each.id}",
                each.rows,
                each.backend,
                terminal.when(each.created_at),
                "withdrawn" if each.withdrawn else "serves",
                each.name,
            )
            for each in imports
        )
        header = ("id", "rows", "backend", "imported", "state", "name")
        terminal.print_table(header, rows, numbers=range(1, 2))


def check_tables(
    tables: options.Tables, json: options.Json = False, db: options.Db = options.DEFAULT_DB
) -> None:
    """Audit tuned tables for dead, damaged or overridden rows. Needs no GPU."""
    from moetune.kernels.backends.formats import TableFile
    from moetune.tuner.formats.audit import Finding, audit_file, audit_together

    findings: list[Finding] = []
    audited: list[TableFile] = []

    def check(name: str) -> None:
        findings.extend(audit_file(file := TableFile(*read_file(name))))
        audited.append(file)

    refused = _count_refused(tables, check)
    if not audited:
        raise Exit(2)
    findings += audit_together(audited)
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
    table: Annotated[
        str, Argument(metavar="TABLE", help="A tuned table or folder (- for stdin).")
    ],
    model: Model = None,
    device: options.Device = None,
    patched: Annotated[
        bool, Option("--patched", help="Run the rows on an engine with moetune's patches.")
    ] = False,
    json: options.Json = False,
    db: options.Db = options.DEFAULT_DB,
) -> None:
    """Dispatch, check and re-time each row of a table on this machine."""
    from moetune.db import Database
    from moetune.kernels.backends import read_tuned_files
    from moetune.tuner.pools import open_pool
    from moetune.tuner.sources import read_sources
    from moetune.tuner.verify.tables import Setup, verify

    rows = read_tuned_files(dict(read_tables([table])), table)
    layers = read_sources([model], notice) if model else None
    with terminal.stoppable(), Database(db, create=False) as database, open_pool() as pool:
        verdicts = verify(rows, Setup(pool, notice, device, patched, database, layers))
    if json:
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
    if any(row.is_fault for row in verdicts):
        raise Exit(1)


def _count_refused(names: Sequence[str], use: Callable[[str], None]) -> int:
    """Call `use` on each file, and count the refusals. One bad file stops no other."""
    refused, waiting = 0, list(names)
    while waiting:
        try:
            file, *others = files_of(waiting.pop(0), notice)
            waiting[:0] = others
            use(file)
        except InputError as error:
            notice(f"error: {error}")
            refused += 1
    return refused
