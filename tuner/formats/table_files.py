"""Reads the tables and bundles that a user names: files, folders, or `-` for stdin."""

import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

from moetune.kernels import backends
from moetune.kernels.backends.formats import COPIES, PART_BREAK, Format, own_files
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import counted
from moetune.kernels.table.text import MAX_DOCUMENT_BYTES, opened

TABLE_SUFFIXES = (".csv", ".json")

NamedContent = tuple[str, bytes]


def read_tables(names: Sequence[str]) -> list[NamedContent]:
    """Each table's name and bytes. A folder stands for the CSV and JSON files in it."""
    return [read_table(file) for name in names for file in files_of(name)]


def files_of(
    name: str, notice: Callable[[str], None] = lambda _: None, *, every: bool = False
) -> list[str]:
    """A file, or a folder's tables. `notice` is told of what is left out of a folder.

    Unless `every` file is wanted, a table of several files is listed by its first, and a name that
    lies in several subfolders by the last of them, in the order of their numbers.
    """
    if not os.path.isdir(name):  # noqa: PTH112 (pathlib raises for a name that is too long)
        return [_with_telling_folder(name)]
    found = []
    for path in [*sorted(Path(name).iterdir()), *nested_files(Path(name), notice)]:
        if title := _engine_of_other_kernel(path.name):
            notice(f"skipped: {path} is for another of {title}'s kernels")
        elif path.suffix in TABLE_SUFFIXES:
            found.append(_with_telling_folder(str(path)))
    if not found:
        raise InputError("is a folder with no CSV or JSON file for MoE layers in it", source=name)
    if every:
        return found
    firsts = dict.fromkeys(parts_of(file, os.path.isfile)[0] for file in found)
    newest = {Path(file).name: file for file in firsts}
    tables = []
    for file in firsts:
        if (used := newest[Path(file).name]) == file or Path(file).parent == Path(name):
            tables.append(file)
        else:
            notice(f"skipped: {file} gives way to {used}")
    return tables


def read_table(name: str, limit: int = MAX_DOCUMENT_BYTES) -> NamedContent:
    """A file's table: its name and bytes, joined with those of any other file of that table."""
    files = [read_file(part, limit) for part in with_parts([name])]
    return files[0][0], PART_BREAK.join(content for _, content in files)


def with_parts(names: Sequence[str]) -> list[str]:
    """These files or folders, and the other files of their tables. Each comes once."""
    tables = (parts_of(_with_telling_folder(name), os.path.isfile) for name in names)
    return [*dict.fromkeys(part for parts in tables for part in parts)]


def tables_among(files: Mapping[str, bytes]) -> list[NamedContent]:
    """The tables in an export's files, less the copies of the engine's own."""
    own = [name for name in own_files(files) if name.endswith(TABLE_SUFFIXES)]
    tables = dict.fromkeys(tuple(parts_of(name, files.__contains__)) for name in own)
    return [(parts[0], PART_BREAK.join(files[part] for part in parts)) for parts in tables]


def parts_of(name: str, exists: Callable[[str], bool]) -> list[str]:
    """The files that are one table with this one, in order."""
    if not name.endswith(".json") or not exists(name):
        return [name]
    parts = next(filter(None, (each.parts(name) for each in _formats())), [name])
    return [*filter(exists, parts)]


def _formats() -> list[Format]:
    return [each for dialect in backends.dialects() for each in dialect.formats()]


def _subfolders() -> list[str]:
    return [pattern for each in _formats() for pattern in each.subfolders]


def nested_files(folder: Path, notice: Callable[[str], None] = lambda _: None) -> list[Path]:
    """The files in the subfolders that an engine reads, less an export's copies of its own."""
    paths = [path for pattern in _subfolders() for path in folder.glob(f"{pattern}/*.json")]
    paths.sort(key=lambda path: ([*map(int, re.findall(r"[0-9]+", path.parent.name))], path.name))
    root = next((each for each in (folder, folder / "..") if (each / COPIES).is_file()), None)
    if root is None:
        return paths
    named = {os.path.relpath(path, root): path for path in [root / COPIES, *paths]}
    own = own_files({name: read_file(str(path))[1] for name, path in named.items()})
    if copies := len(paths) - len(own):
        notice(f"skipped: {counted(copies, 'file')} that the export copied from the engine")
    return [named[name] for name in own]


def _with_telling_folder(name: str) -> str:
    """A bare file name gains its folder, where only that tells which engine the file is for."""
    path = Path(name)
    if name.endswith(".json") and not path.parent.name:
        whole = Path(os.path.abspath(name))  # noqa: PTH100 (pathlib would follow links)
        return str(whole) if any(map(whole.parent.match, _subfolders())) else name
    return name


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
