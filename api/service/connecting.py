"""Opens a database or a server. Both then take the same calls."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from moetune.api.service.local import LocalOperations
    from moetune.api.service.remote import RemoteOperations

    # The two raise the same errors, and mypy checks each call against both.
    Operations = LocalOperations | RemoteOperations


def connect(url: str | None, db: str | os.PathLike[str], token: str | None = None) -> Operations:
    """The server at `url`, or else the database, which is created only when it is written to."""
    if url:
        from moetune.api.service.remote import RemoteOperations

        return RemoteOperations(url, token)
    from moetune.api.service.local import LocalOperations
    from moetune.db import Database

    return LocalOperations(Database(db, create=False))
