"""`--server`: whether a command asks a server or opens a database."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from moetune.api.cli.terminal import notice
from moetune.api.service.connecting import connect
from moetune.kernels.errors import InputError

if TYPE_CHECKING:
    from moetune.api.service.protocol import Operations

Server = Annotated[
    str | None,
    Option(envvar="MOETUNE_URL", metavar="URL", help="Ask this server, with MOETUNE_TOKEN."),
]


def _chosen_server(context: Context, server: str | None) -> str | None:
    """The server to ask, if any. Options outrank MOETUNE_URL, which outranks MOETUNE_DB."""

    def is_typed(name: str) -> bool:
        return getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE"

    if server and is_typed("server") and is_typed("db"):
        raise InputError("give --server or --db, not both")
    return None if is_typed("db") else server or None


@contextmanager
def connected(
    context: Context, server: str | None, db: Path, *, may_create: bool = False
) -> Iterator[Operations]:
    url = _chosen_server(context, server)
    # A mistyped path would silently read as an empty database.
    if not (url or may_create or db.exists()):
        notice(f"warning: there is no database at {db}; --db or MOETUNE_DB names another")
    with closing(connect(url, db)) as operations:
        yield operations
