"""What the routes share."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated
from urllib.parse import unquote

from fastapi import Depends, Header, HTTPException, Request

from moetune.api.http.guards import limited_body
from moetune.api.http.table_tags import TableTags
from moetune.api.schema.releases import USER_HEADER
from moetune.api.service.local import LocalOperations
from moetune.db import Database
from moetune.db.storage import locks_folder
from moetune.tuner.pools import Pool
from moetune.tuner.sweep import SweepQueue

MAX_UNFINISHED_SWEEPS = 32
RETRY_AFTER_S = 60
LONGEST_USER = 200


@dataclass(frozen=True)
class Service:
    """The server's database, pool and queue.

    Launches are parsed one at a time, since parsing can take much memory. They are planned one at
    a time too, or each would start a worker; those that need a GPU have a lock of their own.
    """

    database: Database
    pool: Pool
    queue: SweepQueue
    parsing: asyncio.Lock = field(default_factory=asyncio.Lock)
    planning: Mapping[bool, asyncio.Lock] = field(
        default_factory=lambda: defaultdict(asyncio.Lock)
    )
    _admission: threading.Lock = field(default_factory=threading.Lock)

    @property
    def operations(self) -> LocalOperations:
        return LocalOperations(self.database)

    @cached_property
    def tags(self) -> TableTags:
        return TableTags(locks_folder(self.database.path) / "table-tags.json")

    def require_room(self) -> None:
        if len(self.database.sweeps.unfinished()) >= MAX_UNFINISHED_SWEEPS:
            detail = f"the queue is full at {MAX_UNFINISHED_SWEEPS} sweeps; wait, or cancel one"
            raise HTTPException(429, detail, {"Retry-After": str(RETRY_AFTER_S)})

    @contextmanager
    def place_in_queue(self) -> Iterator[None]:
        """Holds a free place while the caller fills it."""
        with self._admission:
            self.require_room()
            yield


async def _service(request: Request) -> Service:
    return request.app.state.service


ServiceOf = Annotated[Service, Depends(_service)]
RawBody = Annotated[bytes, Depends(limited_body)]
_NAMED_USER = Header(alias=USER_HEADER, description="Who asks, for the history. Percent-encoded.")


async def _user(request: Request, named: Annotated[str, _NAMED_USER] = "") -> str:
    address = request.client.host if request.client else "an unknown address"
    return unquote(named).strip()[:LONGEST_USER] or f"someone at {address}"


UserOf = Annotated[str, Depends(_user)]


async def _operations(service: ServiceOf, user: UserOf) -> LocalOperations:
    return LocalOperations(service.database, user)


OperationsOf = Annotated[LocalOperations, Depends(_operations)]
