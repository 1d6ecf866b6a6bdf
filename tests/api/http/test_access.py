"""Who may change what: the server's own user, other users of its host, and a read token."""

import os
import socket
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from moetune.api.http import access
from moetune.db import Database
from moetune.kernels.errors import InputError
from tests.api.servers import client_for, served
from tests.tuner.stock import store_sweep

NOBODY = 65534
READS = [("GET", "/v1/sweeps"), ("HEAD", "/v1/export/tuned_fmoe.csv"), ("POST", "/v1/export")]
CANCEL = "/v1/sweeps/1/cancel"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    with Database(tmp_path_factory.mktemp("access") / "moetune.db") as database:
        store_sweep(database)
    return database.path


def assert_only_reads(client):
    assert [client.request(*each).status_code for each in READS] == [200] * len(READS)
    paths = client.get("/openapi.json").json()["paths"]
    changes = {(method.upper(), p) for p in paths for method in paths[p] if method != "get"}
    assert len(changes) > 6
    for method, route in [*changes - set(READS), ("GET", "/v1/backup")]:
        assert client.request(method, route.replace("{id}", "1")).status_code == 403, route


def test_without_a_token_only_the_servers_own_user_changes_anything(path, monkeypatch):
    with served(path) as url, client_for(url) as client:
        assert client.post(CANCEL).status_code == 200
        assert client.post(CANCEL, headers={"X-Forwarded-For": "127.0.0.1"}).status_code == 403
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert_only_reads(client)


@pytest.mark.skipif(os.geteuid() or sys.platform != "linux", reason="needs root on Linux")
def test_the_kernel_names_another_user_as_the_owner_of_their_socket(path):
    with served(path) as url, socket.socket() as theirs:
        os.fchown(theirs.fileno(), NOBODY, NOBODY)
        theirs.connect(("127.0.0.1", urlsplit(url).port))
        theirs.sendall(f"POST {CANCEL} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        assert theirs.recv(12) == b"HTTP/1.1 403"


@contextmanager
def connected(host, listening_on):
    """A loopback socket, and both of its ends as the server sees them."""
    try:
        family = socket.AF_INET6 if ":" in listening_on else socket.AF_INET
        listener = socket.create_server((listening_on, 0), family=family)
        client = socket.create_connection((host, listener.getsockname()[1]))
    except OSError:
        pytest.skip("this machine has no IPv6")
    with listener, client, listener.accept()[0] as accepted:
        yield client, (accepted.getpeername()[:2], accepted.getsockname()[:2])


@pytest.mark.parametrize("has_tables", [True, False])
@pytest.mark.parametrize(
    "hosts", [("127.0.0.1", "127.0.0.1"), ("::1", "::1"), ("::ffff:127.0.0.1", "127.0.0.1")]
)
def test_a_connection_is_its_users_until_it_is_closed(monkeypatch, hosts, has_tables):
    if not has_tables:
        monkeypatch.setattr(access, "_SOCKET_TABLES", (Path("/absent"),))
        monkeypatch.setattr("psutil.pids", lambda: [os.getpid()])
    with connected(*hosts) as (client, ends):
        assert access.is_own_user(*ends)
        client.close()
        assert not access.is_own_user(*ends)


@pytest.mark.parametrize("token", ["full", None])
def test_the_read_token_pulls_tables_and_changes_nothing(path, monkeypatch, token):
    with served(path, token=token, read_token="read") as url, client_for(url) as client:
        assert client.post(CANCEL).status_code == (401 if token else 200)
        client.headers["Authorization"] = "Bearer read"
        assert_only_reads(client)
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        client.headers["Authorization"] = "Bearer full"
        assert client.get("/v1/sweeps").status_code == (200 if token else 401)


def test_one_secret_cannot_be_both_tokens():
    with pytest.raises(InputError, match="MOETUNE_READ_TOKEN: must differ"):
        access.Tokens("same", "same")
