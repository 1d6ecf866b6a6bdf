"""`promote`, `rollback`, `withdraw`, `restore`, `labels` and `history`: what labels serve."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from moetune.api.cli import options, terminal
from moetune.api.cli.connection import Connection
from moetune.api.cli.diff import print_changes
from moetune.api.cli.results import ColumnOptions
from moetune.api.cli.terminal import notice, plain, print_json
from moetune.kernels.shapes import counted

if TYPE_CHECKING:
    from moetune.api.schema.releases import Outcome

Note = Annotated[str, Option(metavar="TEXT", help="Why, for the history.", show_default=False)]
DryRun = Annotated[bool, Option("--dry-run", help="Show what would change, and change nothing.")]
Subject = Annotated[str, Argument(metavar="ID", help="A sweep's id, import:N or verify:N.")]
Size = Annotated[int | None, Option(metavar="N", help="Only rows with this size.")]


@dataclass(frozen=True)
class RowOptions:
    token: Size = None
    model_dim: Size = None
    inter_dim: Size = None
    expert: Size = None
    topk: Size = None
    quant: options.Quant = None
    router: Annotated[bool, Option("--router", help="Only routers' rows.")] = False
    device: options.Device = None
    cu_num: Annotated[
        int | None, Option(metavar="N", help="Only devices with this many CUs or SMs.")
    ] = None


def promote(
    ids: Annotated[
        list[str],
        Argument(
            metavar="ID...", help="Sweeps' ids, or import:N. For a shared key the last wins."
        ),
    ],
    to: Annotated[str, Option(metavar="LABEL", help="The label, such as prod.")],
    replace: Annotated[
        bool, Option("--replace", help="Drop the label's rows for all other keys.")
    ] = False,
    dry_run: DryRun = False,
    force: Annotated[
        bool, Option("--force", help="Promote even what was slower or less accurate.")
    ] = False,
    note: Note = "",
    json: options.Json = False,
    *,
    connection: Connection,
) -> None:
    """Put the rows of sweeps or imports into a label, as its next release."""
    from moetune.api.schema.releases import Promotion, checked

    asked = checked(
        Promotion, ids=ids, to=to, replace=replace, dry_run=dry_run, force=force, note=note
    )
    with connection.open() as operations:
        outcome = operations.promote(asked)
    _report(outcome, dry_run=dry_run, json=json)
    for reason in outcome.refusals:
        notice(f"refused{' without --force' if outcome.can_force else ''}: {reason}")
    if outcome.refusals:
        if not outcome.can_force:
            notice("Promote it to a second label, or replace all of this one's rows.")
        raise Exit(1)
    if not dry_run:
        notice(f"Its table: moetune export --label {shlex.quote(to)}")


def roll_back(
    label: Annotated[str, Argument(help="The label, such as prod.")],
    to: Annotated[
        int | None, Option(metavar="RELEASE", help="Go to this release, as `history` numbers it.")
    ] = None,
    dry_run: DryRun = False,
    note: Note = "",
    json: options.Json = False,
    *,
    connection: Connection,
) -> None:
    """Undo a label's latest promotion. Repeated, it goes further back."""
    from moetune.api.schema.releases import Rollback, checked

    asked = checked(Rollback, label=label, to=to, dry_run=dry_run, note=note)
    with connection.open() as operations:
        _report(operations.roll_back(asked), dry_run=dry_run, json=json)


def withdraw(
    subject: Subject,
    *,
    rows: RowOptions,
    columns: ColumnOptions,
    dry_run: DryRun = False,
    note: Note = "",
    json: options.Json = False,
    connection: Connection,
) -> None:
    """Stop the rows of a sweep or an import from serving: all of them, or those of some shapes."""
    shape = _shape(rows, columns)
    _set_withdrawn(connection, True, json, id=subject, shape=shape, dry_run=dry_run, note=note)


def restore(
    subject: Subject,
    *,
    rows: RowOptions,
    columns: ColumnOptions,
    dry_run: DryRun = False,
    note: Note = "",
    json: options.Json = False,
    connection: Connection,
) -> None:
    """Undo a withdrawal."""
    shape = _shape(rows, columns)
    _set_withdrawn(connection, False, json, id=subject, shape=shape, dry_run=dry_run, note=note)


def list_labels(
    delete: Annotated[
        str | None, Option(metavar="LABEL", help="Remove this label. `rollback` brings it back.")
    ] = None,
    note: Note = "",
    json: options.Json = False,
    *,
    connection: Connection,
) -> None:
    """List each label, with its release, its rows and its last change."""
    with connection.open() as operations:
        if delete is not None:
            operations.delete_label(delete, note)
            notice(f"Deleted {delete}; `moetune rollback {shlex.quote(delete)}` brings it back.")
        labels = operations.labels()
    if json:
        print_json(labels)
    elif labels:
        rows = (
            (
                each.label,
                each.release,
                each.rows,
                "yes" if each.reviewed else "no",
                terminal.when(each.last_change.created_at),
                each.last_change.user,
                each.last_change.cause,
            )
            for each in labels
        )
        header = ("label", "release", "rows", "reviewed", "changed", "by", "cause")
        terminal.print_table(header, rows, numbers=range(1, 3))
    elif delete is None:
        notice("There is no label yet. `moetune promote ID --to prod` makes one.")


def print_history(
    label: Annotated[str | None, Option(metavar="L", help="Only this label's releases.")] = None,
    json: options.Json = False,
    *,
    connection: Connection,
) -> None:
    """List each release and withdrawal, oldest first: when, by whom and why."""
    with connection.open() as operations:
        entries = operations.history(label)
    if json:
        print_json(entries)
    elif not entries:
        notice(f"{label} has had no release." if label else "Nothing has been released yet.")
    else:
        rows = (
            (
                each.label or "-",
                each.release or "-",
                *(each.added, each.changed, each.dropped),
                terminal.when(each.created_at),
                each.user or "-",
                each.cause,
                each.note,
            )
            for each in entries
        )
        counts = ("added", "changed", "dropped")
        header = ("label", "release", *counts, "time", "user", "cause", "note")
        terminal.print_table(header, rows, numbers=range(1, 5))


def _shape(rows: RowOptions, columns: ColumnOptions) -> dict[str, Any]:
    given = {**vars(rows), **vars(columns)}
    given["kind"] = "router" if given.pop("router") else None
    return {name: value for name, value in given.items() if value is not None}


def _set_withdrawn(connection: Connection, withdrawn: bool, json: bool, **fields: Any) -> None:
    from moetune.api.schema.releases import Withdrawal, checked
    from moetune.db import Subject

    asked = checked(Withdrawal, **fields)
    with connection.open() as operations:
        done = operations.set_withdrawn(asked, withdrawn)
    if json:
        return print_json(done)
    name, state = Subject.parse(done.subject).name, "withdrawn" if withdrawn else "restored"
    what = f"{counted(done.rows, 'row')} of {name}" if asked.shape else name
    verb = "would be" if asked.dry_run else "are" if asked.shape and done.rows != 1 else "is"
    undo = f"; `moetune restore {asked.id}` undoes that" if withdrawn and not asked.dry_run else ""
    print(f"{what} {verb} {state}{undo}")
    for outcome in done.labels:
        _report(outcome, dry_run=asked.dry_run, json=False)


def _report(outcome: Outcome, *, dry_run: bool, json: bool) -> None:
    from moetune.api.schema.changes import change_of

    for warning in outcome.warnings:
        notice(f"warning: {warning}")
    if json:
        return print_json(outcome)
    if dry_run and outcome.changes:
        print_changes(list(map(change_of, outcome.changes)))
    rows = counted(outcome.rows, "row")
    counts = f"{outcome.added} added, {outcome.changed} changed, {outcome.dropped} dropped"
    if dry_run:
        print(plain(f"{outcome.label} would have {rows}: {counts}"))
    elif outcome.release is None:
        print(plain(f"{outcome.label} serves these rows already, in release {outcome.previous}"))
    else:
        print(plain(f"{outcome.label} is now release {outcome.release}, with {rows}: {counts}"))
