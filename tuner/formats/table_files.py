"""Reads the tables and bundles that a user names: files, folders, or `-` for stdin."""

import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from moetune.kernels.errors import InputError
from moetune.kernels.table.text import MAX_DOCUMENT_BYTES, opened

TABLE_SUFFIXES = (".csv", ".json")

NamedContent = tuple[str, bytes]


def read_tables(names: Sequence[str]) -> list[NamedContent]:
    """Each table's name and bytes. A folder stands for the CSV and JSON files in it."""
    return [read_file(file) for name in names for file in files_of(name)]


def files_of(name: str) -> list[str]:
    if not os.path.isdir(name):  # noqa: PTH112 (pathlib raises for a name that is too long)
        return [name]
    found = [str(path) for path in sorted(Path(name).iterdir()) if path.suffix in TABLE_SUFFIXES]
    if not found:
        raise InputError("is a folder with no CSV or JSON file in it", source=name)
    return found


def read_file(name: str, limit: int = MAX_DOCUMENT_BYTES) -> NamedContent:
    """A file's name and bytes. Reading stops one byte past the limit."""
    with nullcontext(sys.stdin.buffer) if name == "-" else opened(name) as file:
        return "stdin" if name == "-" else name, file.read(limit + 1)
