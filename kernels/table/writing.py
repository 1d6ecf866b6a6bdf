"""Writes tables as CSV in which a spreadsheet finds no formula, and replaces files atomically."""

import csv
import io
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Row = Mapping[str, Any]

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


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
def replacing(target: Path) -> Iterator[Path]:
    """Yields an empty file to fill, which replaces `target` unless the block raises."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".moetune-{uuid.uuid4().hex}.tmp")
    draft.touch(exist_ok=False)
    try:
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
