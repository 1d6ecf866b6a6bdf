"""Runs the service until it is told to stop."""

import gc
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import uvicorn

from moetune.api.http.access import Tokens
from moetune.api.http.app import create_app
from moetune.api.http.service import Service
from moetune.api.service.hosts import is_loopback
from moetune.db import Database
from moetune.kernels.errors import InputError, MoetuneError
from moetune.tuner.pools import open_pool
from moetune.tuner.sweep import SweepQueue

# Once told to stop, the server gives its requests and sweeps this long to write.
GRACE_S = 3
# A request whose write is then refused has this long to answer before it is cancelled.
LAST_ANSWER_S = 1
# A request takes the GIL anew after each system call, and a search thread would keep it for
# Python's default of 5 ms every time.
SWITCH_INTERVAL_S = 0.0002


def serve(db: Path, host: str, port: int, ray: str | None, notice: Callable[[str], None]) -> None:
    """Serve until SIGTERM or Ctrl-C. The next start resumes any unfinished sweeps."""
    tokens = Tokens.from_environment()
    if not tokens.full and not is_loopback(host):
        raise InputError(f"to listen on {host!r}, beyond loopback, set MOETUNE_TOKEN", "host")
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    # Uvicorn raises its signal again once it has stopped, and the queue must still be put away.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        _listener(host, port) as listener,
        Database(db) as database,
        open_pool(ray) as pool,
    ):
        queue = SweepQueue(database, pool, notice)
        service = Service(database, pool, queue)
        config = uvicorn.Config(
            create_app(service, tokens.full, tokens.read),
            log_level="warning",
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=GRACE_S + LAST_ANSWER_S,
        )
        gc.freeze()  # Spares every large answer a walk through all the modules.
        listener.listen()
        name = f"[{host}]" if ":" in host else host
        notice(f"Serving {database.path} at http://{name}:{listener.getsockname()[1]}")
        try:
            queue.start()
            _Server(config, service).run([listener])
        finally:
            queue.stop()


class _Server(uvicorn.Server):
    """A Uvicorn server that, when it stops, also ends the work that its requests wait for.

    Uvicorn only cancels their tasks, which stops no thread. Anyio 4.17 then waits for the
    thread, and older versions let it go on writing after the request has been answered.
    """

    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        service = self._service
        service.queue.leave()
        # The grace is timed in a thread, since a sweep may outlast the event loop.
        grace = threading.Timer(GRACE_S, service.database.stop_writes)
        grace.daemon = True
        grace.start()
        await super().shutdown(sockets)
        if self.server_state.tasks:  # These will get 503, and may be waiting for a worker.
            service.database.stop_writes()
            service.pool.close()


def _listener(host: str, port: int) -> socket.socket:
    """A bound socket. Binding early reports a port in use before any sweep is picked up."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        # With the protocol named, asyncio turns Nagle's algorithm off for each connection.
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((host, port))
        except BaseException:
            listener.close()
            raise
    except (socket.gaierror, TypeError):
        raise InputError(f"{host!r} is not an address", "host") from None
    except OSError as error:
        raise MoetuneError(f"cannot listen on {host}:{port}: {error.strerror}") from error
    return listener
