"""Opens a database or a server. Both then take the same calls."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING

from moetune.kernels.errors import InputError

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


def set_withdrawn(operations: Operations, subject: str, withdrawn: bool) -> str:
    """Withdraw or restore a sweep's id or `import:N`, and return its name in words."""
    if not (match := re.fullmatch(r"(?:(sweep|import):)?([0-9]{1,30})", subject)):
        raise InputError(f"must be a sweep's id or import:N, not {subject[:40]!r}", "ID")
    kind, number = match[1] or "sweep", int(match[2])
    change = operations.withdraw_import if kind == "import" else operations.withdraw_sweep
    change(number, withdrawn)
    return f"{kind} {number}"
