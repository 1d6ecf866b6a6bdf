"""`import`, `check` and `verify`: tuned tables that exist already."""

from collections import Counter
from dataclasses import asdict

from typer import Exit

from moetune.api.cli import options
from moetune.api.cli.terminal import notice, plain, print_json
from moetune.kernels.errors import InputError


def import_tables(tables: options.Tables, db: options.Db = options.DEFAULT_DB) -> None:
    """Store AITER tables, so that `best` and `export` answer from them."""
    from moetune.db import Database
    from moetune.tuner.formats.aiter_import import import_table
    from moetune.tuner.sources.text import read_document

    # A mistyped path stops the command before anything is stored.
    contents = [(name, read_document(name)) for name in tables]
    refused = False
    with Database(db) as database:
        for name, content in contents:
            try:
                imported = import_table(database, name, content)
            except InputError as error:
                notice(f"error: {error}")
                refused = True
                continue
            for fault in imported.skipped:
                notice(f"skipped: {fault}")
            for warning in imported.warnings:
                notice(f"warning: {warning}")
            print(plain(imported))
    if refused:
        raise Exit(2)


def check_tables(
    tables: options.Tables, json: options.Json = False, db: options.Db = options.DEFAULT_DB
) -> None:
    """Audit tuned tables for rows that are dead, damaged or overridden. Needs no GPU."""
    from moetune.tuner.formats.audit import audit
    from moetune.tuner.sources.text import read_document

    findings = [found for name in tables for found in audit(name, read_document(name))]
    if json:
        print_json([asdict(found) for found in findings])
    else:
        for found in findings:
            print(plain(f"{found.file}:{found.line}: {found.level}: {found.message}"))
    levels = Counter(found.level for found in findings)
    notice(f"errors: {levels['error']}, warnings: {levels['warning']}")
    if levels["error"]:
        raise Exit(1)


def verify_table(table: str, db: options.Db = options.DEFAULT_DB) -> None:
    """Dispatch, check and re-time each row of a table on this machine."""
