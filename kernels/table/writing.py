"""Writes tables as CSV in which a spreadsheet finds no formula, and replaces files atomically."""

import csv
import io
import os
import socket
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

Row = Mapping[str, Any]

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
# Whether another host's process still runs cannot be told, so its drafts go by their age.
_ABANDONED_AFTER_S = 24 * 3600


def csv_bytes(rows: Iterable[Row], header: Sequence[str]) -> bytes:
    """The header and the rows. A missing cell is blank."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(inert, header))
    writer.writerows([inert(row.get(name)) for name in header] for row in rows)
    return text.getvalue().encode(errors="replace")


def inert(cell: object) -> object:
    """The cell, after an apostrophe if a spreadsheet would take it for a formula."""
    if not isinstance(cell, str) or not cell.lstrip(" ").startswith(_FORMULA_STARTS):
        return cell
    try:
        float(cell.removesuffix("%"))
    except ValueError:
        return f"'{cell}"
    return cell


@contextmanager
def replacing(target: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yields an empty file to fill, which replaces `target` unless the block raises."""
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".moetune-{zlib.crc32(os.fsencode(socket.gethostname())):08x}-"
    _remove_abandoned_drafts(target.parent, prefix)
    draft = target.with_name(f"{prefix}{os.getpid()}-{uuid.uuid4().hex}.tmp")
    draft.touch(mode, exist_ok=False)
    try:
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        _remove(draft.parent.glob(f"{draft.name}*"))  # SQLite keeps journals beside a file.


def _remove_abandoned_drafts(folder: Path, own_prefix: str) -> None:
    """Remove what killed processes have left. Drafts with `own_prefix` are this host's."""
    import psutil  # The runtime imports this package without it.

    def is_abandoned(draft: Path) -> bool:
        pid = draft.name.removeprefix(own_prefix).partition("-")[0]
        with suppress(OSError, OverflowError):
            if pid.isdecimal() and not psutil.pid_exists(int(pid)):
                return True
            return time.time() - draft.stat().st_mtime > _ABANDONED_AFTER_S
        return False

    _remove(filter(is_abandoned, folder.glob(".moetune-*.tmp*")))


def _remove(paths: Iterable[Path]) -> None:
    for path in list(paths):
        with suppress(OSError):
            path.unlink()
