"""Reads the tables and bundles that a user names: files, folders, or `-` for stdin."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

from moetune.kernels.errors import InputError
from moetune.kernels.table.text import MAX_DOCUMENT_BYTES, opened

TABLE_SUFFIXES = (".csv", ".json")

NamedContent = tuple[str, bytes]


def read_tables(names: Sequence[str]) -> list[NamedContent]:
    """Each table's name and bytes. A folder stands for the CSV and JSON files in it."""
    return [read_file(file) for name in names for file in files_of(name)]


def files_of(name: str, notice: Callable[[str], None] = lambda _: None) -> list[str]:
    """A file, or a folder's tables. `notice` is told of other kernels' files in the folder."""
    if not os.path.isdir(name):  # noqa: PTH112 (pathlib raises for a name that is too long)
        return [name]
    found = []
    for path in sorted(Path(name).iterdir()):
        if title := _engine_of_other_kernel(path.name):
            notice(f"skipped: {path} is for another of {title}'s kernels")
        elif path.suffix in TABLE_SUFFIXES:
            found.append(str(path))
    if not found:
        raise InputError("is a folder with no CSV or JSON file for MoE layers in it", source=name)
    return found


def _engine_of_other_kernel(file_name: str) -> str | None:
    from moetune.kernels.engines import ENGINES  # `--help` needs no engine.

    for engine in ENGINES.values():
        if engine.other_tuned_files and engine.other_tuned_files.fullmatch(file_name):
            return engine.title
    return None


def read_file(name: str, limit: int = MAX_DOCUMENT_BYTES) -> NamedContent:
    """A file's name and bytes. Reading stops one byte past the limit."""
    with nullcontext(sys.stdin.buffer) if name == "-" else opened(name) as file:
        return "stdin" if name == "-" else name, file.read(limit + 1)
