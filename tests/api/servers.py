"""Servers on loopback: in a thread of this process, or as `moetune serve` itself."""

import logging
import os
import re
import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx
import uvicorn

from moetune.api.http.app import create_app
from moetune.api.http.service import Service
from moetune.db import Database
from moetune.tuner.formats.catalog import file_names
from moetune.tuner.pools import open_pool
from moetune.tuner.sweep import SweepQueue

MOETUNE = (sys.executable, "-m", "moetune.api.cli")
PATIENCE_S = 90
# Building one costs more than most tests, and it depends only on the token and the formats.
_SPECIFICATIONS = {}
_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def client_for(url):
    # These servers have no TLS, and loading the certificates takes longer than a request.
    return httpx.Client(base_url=url, trust_env=False, timeout=PATIENCE_S, verify=_NO_CERTIFICATES)


def until(condition):
    """The condition's first true value."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


@contextmanager
def listening(app):
    """The URL of an application that is served from a thread."""
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        server = uvicorn.Server(uvicorn.Config(app, log_level="error", ws="none"))
        thread = threading.Thread(target=server.run, args=([listener],))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            until(lambda: server.started)
            yield url
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def served(path, *, token=None, read_token=None, pool=None, measuring=False):
    """The URL of a server in a thread. Unless it is `measuring`, its sweeps stay queued."""
    with Database(path) as database, open_pool() as own_pool:
        queue = SweepQueue(database, pool or own_pool, logging.getLogger(__name__).info)
        service = Service(database, pool or own_pool, queue)
        app, kind = create_app(service, token, read_token), (bool(token), *file_names())
        app.openapi_schema = _SPECIFICATIONS.get(kind)
        with listening(app) as url:
            try:
                if measuring:
                    queue.start()
                yield url
            finally:
                queue.stop()
                _SPECIFICATIONS[kind] = app.openapi_schema or _SPECIFICATIONS.get(kind)


@contextmanager
def serve_command(path, **variables):
    """The process of `moetune serve`, and its URL."""
    command = [*MOETUNE, "serve", "--port", "0", "--db", path]
    environment = {**os.environ, "MOETUNE_TOKEN": "", "MOETUNE_READ_TOKEN": "", **variables}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            greeting = process.stderr.readline()
            url = re.search(r"http://\S+", greeting)
            assert url, greeting
            yield process, url[0]
        finally:
            process.terminate()
