"""`promote`, `withdraw`, `restore` and `history`: what serves, and the record of its changes."""

import re
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from moetune.api.cli import options, terminal
from moetune.api.cli.connection import Server, connected
from moetune.api.cli.terminal import notice, plain, print_json
from moetune.kernels.errors import InputError

Subject = Annotated[
    str, Argument(metavar="ID", help="A sweep's id, or import:N as `moetune imports` lists it.")
]


def promote_sweep(
    context: Context,
    sweep_id: options.SweepId,
    to: Annotated[str, Option(metavar="LABEL", help="The label, such as prod.")],
    server: Server = None,
    db: options.Db = options.DEFAULT_DB,
) -> None:
    """Make a label serve a finished sweep's winners. An older sweep rolls it back."""
    from moetune.api.result_views import shape_in

    with connected(context, server, db) as operations:
        before = operations.filter_choices().label.get(to, [])
        sweep = operations.promote(sweep_id, to)
    for winner in sweep.winners:
        if winner.failure:
            reason = f"it has since failed its check ({winner.failure})"
            notice(f"warning: the winner for {shape_in(winner)} does not serve: {reason}")
    earlier = ", ".join(str(each) for each in before if each != sweep_id)
    print(plain(f"{to} now serves sweep {sweep_id}" + f", in place of {earlier}" * bool(earlier)))
    notice(f"Its table: moetune export --label {shlex.quote(to)}")


def withdraw(
    context: Context, subject: Subject, server: Server = None, db: options.Db = options.DEFAULT_DB
) -> None:
    """Stop a sweep or an import from serving, and its trials from being reused."""
    name = _set_withdrawn(context, server, db, subject, withdrawn=True)
    print(f"{name} is withdrawn; `moetune restore {subject}` brings it back")


def restore(
    context: Context, subject: Subject, server: Server = None, db: options.Db = options.DEFAULT_DB
) -> None:
    """Undo a withdrawal."""
    print(f"{_set_withdrawn(context, server, db, subject, withdrawn=False)} is restored")


def print_history(
    context: Context,
    json: options.Json = False,
    server: Server = None,
    db: options.Db = options.DEFAULT_DB,
) -> None:
    """List the promotions, withdrawals and restorations, oldest first."""
    with connected(context, server, db) as operations:
        events = operations.history()
    if json:
        print_json([event.model_dump(mode="json") for event in events])
    elif not events:
        notice("Nothing has been promoted or withdrawn yet.")
    else:
        rows = (
            (
                terminal.when(e.created_at),
                e.action.value,
                e.sweep_id or f"import:{e.import_id}",
                e.label or "",
            )
            for e in events
        )
        terminal.print_table(("time", "action", "id", "label"), rows, numbers=range(0))


def _set_withdrawn(
    context: Context, server: str | None, db: Path, subject: str, *, withdrawn: bool
) -> str:
    if not (match := re.fullmatch(r"(?:(sweep|import):)?([0-9]{1,30})", subject)):
        raise InputError(f"must be a sweep's id or import:N, not {subject[:40]!r}", "ID")
    kind, number = match[1] or "sweep", int(match[2])
    with connected(context, server, db) as operations:
        if kind == "import":
            operations.withdraw_import(number, withdrawn)
        else:
            operations.withdraw_sweep(number, withdrawn)
    return f"{kind} {number}"
