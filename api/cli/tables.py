"""`import`, `imports` and `check`: tuned tables that exist already."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict

from typer import Exit

from moetune.api.cli import options, terminal
from moetune.api.cli.connection import Connection
from moetune.api.cli.terminal import notice, plain, print_json
from moetune.kernels.errors import InputError
from moetune.tuner.formats.table_files import files_of, read_file, read_table, with_parts


def import_tables(tables: options.Tables, connection: Connection) -> None:
    """Store tuned tables, or bundles from another database."""
    from moetune.tuner.formats.bundle import MAX_BUNDLE_BYTES

    def store(name: str) -> None:
        imported = operations.store(*read_table(name, MAX_BUNDLE_BYTES))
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

    refused = _count_refused(with_parts(tables), check, every=True)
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


def _count_refused(
    names: Sequence[str], use: Callable[[str], None], *, every: bool = False
) -> int:
    """Call `use` on each file, and count the refusals. One bad file stops no other."""
    refused, waiting = 0, list(names)
    while waiting:
        try:
            file, *others = files_of(waiting.pop(0), notice, every=every)
            waiting[:0] = others
            use(file)
        except InputError as error:
            notice(f"error: {error}")
            refused += 1
    return refused
