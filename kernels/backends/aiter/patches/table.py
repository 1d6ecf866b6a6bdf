"""Makes AITER read a table together with the columns and tiles that it would ignore."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from moetune.kernels.backends.aiter.installed import Aiter
from moetune.kernels.backends.aiter.patches.per_row import honouring_rows
from moetune.kernels.backends.aiter.patches.tiles import registering_tiles
from moetune.kernels.backends.aiter.rows import is_fallback
from moetune.kernels.errors import InputError
from moetune.kernels.table import OWN_KERNEL_PREFIX, TableRow, read_rows


@contextmanager
def patched_table(aiter: Aiter, table: str | os.PathLike[str]) -> Iterator[None]:
    """Like `Aiter.table`, with the patches that the rows need. Raises InputError for a bad row."""
    path = Path(table).resolve()
    with ExitStack() as changes:
        try:
            rows = _live_rows(aiter, path)
            changes.enter_context(aiter.table(path))
            changes.enter_context(registering_tiles(aiter, rows))
            changes.enter_context(honouring_rows(aiter, rows))
        except InputError as error:
            raise error.at(source=os.fspath(table)) from None
        yield


def _live_rows(aiter: Aiter, path: Path) -> list[TableRow]:
    """The rows that AITER can find on this GPU."""
    if os.pathsep in str(path):
        raise InputError(f"AITER would split this path at {os.pathsep!r}")
    rows = read_rows(path)
    if any(row.candidate.kernel_name1.startswith(OWN_KERNEL_PREFIX) for row in rows):
        raise InputError("names moetune's own kernels, not AITER's")
    return [
        row
        for row in rows
        if row.cu_num == aiter.cu_num and row.gfx in ("", "0", aiter.gfx) and not is_fallback(row)
    ]
