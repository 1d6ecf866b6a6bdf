"""Opens a database or a server. Both then take the same calls."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from moetune.api.operations import Operations
    from moetune.api.remote import RemoteOperations

    AnyOperations = Operations | RemoteOperations


def connect(
    url: str | None, db: str | os.PathLike[str], *, token: str | None = None, create: bool = False
) -> AnyOperations:
    """The server at `url`, or else the database. Without `create`, a missing one is empty."""
    if url:
        from moetune.api.remote import RemoteOperations

        return RemoteOperations(url, token)
    from moetune.api.operations import Operations
    from moetune.db import Database

    return Operations(Database(db, create=create))
