"""`doctor`, `serve` and `backup`: what this machine can do, and running it for others."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from moetune.api.cli import options
from moetune.api.cli.connection import Connection
from moetune.api.cli.terminal import notice, plain, stoppable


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


def back_up_database(
    path: Annotated[Path, Argument(callback=options.located, help="The copy.")],
    connection: Connection,
) -> None:
    """Copy the whole database, or the server's, even while it is in use."""
    from moetune.db.backups import back_up, new_backup

    if connection.url:
        with connection.open() as server, new_backup(path, "the server's database") as draft:
            server.copy_database(draft)
    else:
        back_up(connection.db, path)
    notice(f"Wrote {path}")


def examine_machine(
    full: Annotated[
        bool, Option("--full", help="Run a kernel of every family and quantisation.")
    ] = False,
    db: options.Db = options.DEFAULT_DB,
) -> None:
    """Say what this machine can tune, in a report that names no host or user."""
    from moetune.api import installed_version
    from moetune.tuner.pools import open_pool
    from moetune.tuner.verify.doctor import doctor

    print(f"moetune {installed_version()}")
    works = set()
    with stoppable(), open_pool() as pool:
        for diagnosis in doctor(pool, full=full, progress=notice):
            print(plain(diagnosis), flush=True)
            works.add(diagnosis.works)
    if False in works or True not in works:
        raise Exit(1)
