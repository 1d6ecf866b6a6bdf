"""`doctor` and `serve`: what this machine can do, and doing it for others."""

from typing import Annotated

from typer import Option

from moetune.api.cli import options
from moetune.api.cli.terminal import notice


def serve(
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any but loopback needs MOETUNE_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 takes a free one.")] = 8000,
    ray: options.Ray = None,
    db: options.Db = options.DEFAULT_DB,
) -> None:
    """Serve the HTTP API and the web page, and run queued sweeps."""
    from moetune.api.http import server

    server.serve(db, host, port, ray, notice)


def doctor(db: options.Db = options.DEFAULT_DB) -> None:
    """Say what this machine can tune, and run one small shape through each backend."""
