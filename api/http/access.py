"""Who may read and who may change: the holders of the two tokens, and the server's own user."""

import hmac
import ipaddress
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from moetune.kernels.errors import InputError

TOKEN_VARIABLE, READ_TOKEN_VARIABLE = "MOETUNE_TOKEN", "MOETUNE_READ_TOKEN"
_SOCKET_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
# The kernel writes those tables in pieces, and may skip a line while other sockets close.
_READINGS = 3

Address = Sequence[Any]  # a host and a port, as ASGI gives them
_Endpoint = tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]


@dataclass(frozen=True)
class Tokens:
    """The token that allows everything, and the one that allows only reading."""

    full: str | None = None
    read: str | None = None

    def __post_init__(self) -> None:
        if self.read and self.read == self.full:
            raise InputError(f"must differ from {TOKEN_VARIABLE}", READ_TOKEN_VARIABLE)

    @classmethod
    def from_environment(cls) -> "Tokens":
        names = (TOKEN_VARIABLE, READ_TOKEN_VARIABLE)
        return cls(*(os.environ.get(name, "").strip() or None for name in names))


def bears(authorization: str, token: str | None) -> bool:
    """Whether an `Authorization` header carries the token."""
    scheme, _, sent = authorization.partition(" ")
    if not token or scheme.lower() != "bearer":
        return False
    return hmac.compare_digest(sent.strip().encode("latin-1"), os.fsencode(token))


def is_own_user(client: Address | None, server: Address | None) -> bool:
    """Whether the other end of a connection is a socket of the user who runs this process."""
    if not (client and server):
        return False
    try:
        ends = _endpoint(*client), _endpoint(*server)
    except ValueError:
        return False
    if not _SOCKET_TABLES[0].exists():
        return ends in _connections_of_own_processes()
    for _ in range(_READINGS):
        if (user := _socket_user(*ends)) is not None:
            return user == os.geteuid()
    return False


def _socket_user(local: _Endpoint, remote: _Endpoint) -> int | None:
    """The user whose open socket has these ends, from Linux's tables."""
    for table in _SOCKET_TABLES:
        with suppress(OSError), table.open() as lines:
            for line in (line for line in lines if f":{local[1]:04X} " in line):
                _, near, far, *_, user, _, inode = line.split()[:10]
                # A socket that has been closed has no inode, and may be listed as root's.
                if (_listed(near), _listed(far)) == (local, remote) and inode != "0":
                    return int(user)
    return None


def _connections_of_own_processes() -> set[tuple[_Endpoint, _Endpoint]]:
    """Both ends of each of this user's connections, on a system without Linux's tables."""
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.uids().effective == os.geteuid():
                connected = (each for each in process.net_connections("tcp") if each.raddr)
                found |= {(_endpoint(*each.laddr), _endpoint(*each.raddr)) for each in connected}
    return found


def _listed(text: str) -> _Endpoint:
    """An end as Linux lists it: the address in hexadecimal 32-bit words, a colon, and the port."""
    host, _, port = text.partition(":")
    words = (int(host[at : at + 8], 16) for at in range(0, len(host), 8))
    return _endpoint(b"".join(word.to_bytes(4, sys.byteorder) for word in words), int(port, 16))


def _endpoint(host: str | bytes, port: int) -> _Endpoint:
    address = ipaddress.ip_address(host)
    return getattr(address, "ipv4_mapped", None) or address, port
