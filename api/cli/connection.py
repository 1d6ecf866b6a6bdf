"""`--server`: whether a command asks a server or opens a database."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from moetune.api.cli.options import DEFAULT_DB, Db
from moetune.api.cli.terminal import notice
from moetune.api.service.connecting import connect
from moetune.kernels.errors import InputError

if TYPE_CHECKING:
    from moetune.api.service.connecting import Operations

Server = Annotated[
    str | None,
    Option(envvar="MOETUNE_URL", metavar="URL", help="Ask this server, with MOETUNE_TOKEN."),
]


@dataclass(frozen=True)
class Connection:
    """`--server` and `--db`. Options outrank MOETUNE_URL, which outranks MOETUNE_DB."""

    context: Context
    server: Server = None
    db: Db = DEFAULT_DB

    @property
    def url(self) -> str | None:
        """The server to ask, or None for the database."""
        if self.server and self._is_typed("server") and self._is_typed("db"):
            raise InputError("give --server or --db, not both")
        return None if self._is_typed("db") else self.server

    @contextmanager
    def open(self, *, may_create: bool = False) -> Iterator["Operations"]:
        url = self.url
        # A mistyped path would silently read as an empty database.
        if not (url or may_create or self.db.exists()):
            notice(f"warning: there is no database at {self.db}; --db or MOETUNE_DB names another")
        with closing(connect(url, self.db)) as operations:
            yield operations

    def _is_typed(self, name: str) -> bool:
        return getattr(self.context.get_parameter_source(name), "name", "") == "COMMANDLINE"
