"""`promote`, `withdraw`, `restore` and `history`: what serves, and the record of its changes."""

import shlex
from contextlib import suppress
from typing import Annotated

from typer import Argument, Option

from moetune.api.cli import options, terminal
from moetune.api.cli.connection import Connection
from moetune.api.cli.terminal import notice, plain, print_json
from moetune.api.service.connecting import set_withdrawn
from moetune.kernels.errors import InputError

Subject = Annotated[
    str, Argument(metavar="ID", help="A sweep's id, or import:N as `moetune imports` lists it.")
]


def promote_sweep(
    sweep_id: options.SweepId,
    to: Annotated[str, Option(metavar="LABEL", help="The label, such as prod.")],
    connection: Connection,
) -> None:
    """Make a label serve a finished sweep's winners. An older sweep rolls it back."""
    from moetune.db import Selection

    with connection.open() as operations:
        before = operations.filter_choices().label.get(to, [])
        changes = []
        with suppress(InputError):  # The label may be new, or hold several backends.
            changes = operations.diff(f"label:{to}", f"sweep:{sweep_id}", Selection(), False)
        sweep = operations.promote(sweep_id, to)
    if dropped := sum(change.change == "removed" for change in changes):
        notice(f"warning: sweep {sweep_id} lacks {dropped} of the keys that {to} served")
    for winner in sweep.winners:
        if winner.failure:
            reason = f"it has since failed its check ({winner.failure})"
            notice(f"warning: the winner for {winner.shape} does not serve: {reason}")
    earlier = ", ".join(str(each) for each in before if each != sweep_id)
    replaced = f", in place of {earlier}" if earlier else ""
    print(plain(f"{to} now serves sweep {sweep_id}{replaced}"))
    notice(f"Its table: moetune export --label {shlex.quote(to)}")


def withdraw(subject: Subject, connection: Connection) -> None:
    """Stop a sweep or an import from serving, and its trials from being reused."""
    with connection.open() as operations:
        name = set_withdrawn(operations, subject, True)
    print(f"{name} is withdrawn; `moetune restore {subject}` brings it back")


def restore(subject: Subject, connection: Connection) -> None:
    """Undo a withdrawal."""
    with connection.open() as operations:
        print(f"{set_withdrawn(operations, subject, False)} is restored")


def print_history(json: options.Json = False, *, connection: Connection) -> None:
    """List the promotions, withdrawals and restorations, oldest first."""
    with connection.open() as operations:
        events = operations.history()
    if json:
        print_json(events)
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
