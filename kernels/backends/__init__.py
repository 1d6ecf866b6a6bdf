"""The backends, by name. Each package's `DIALECT` leads to its runner."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from moetune.kernels.backends.engines import ENGINE_BACKENDS
from moetune.kernels.backends.formats import Format, TableFile, TunedTable
from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.errors import BackendUnavailable, InputError
from moetune.kernels.table import TableRow

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

# Files and rows are offered to these from last to first, after the plug-ins.
BACKENDS = {
    "aiter": "moetune.kernels.backends.aiter",
    **ENGINE_BACKENDS,
    "triton": "moetune.kernels.backends.triton",
    "cpu": "moetune.kernels.backends.cpu",
    "replay": "moetune.kernels.backends.replay",
}
AUTO_ORDER = ("aiter", *ENGINE_BACKENDS, "triton", "cpu")


def dialect(name: str) -> Dialect:
    """Raises InputError for an unknown name, and BackendUnavailable for a broken plug-in."""
    if name in BACKENDS:
        return import_module(BACKENDS[name]).DIALECT
    plugins = _plugins(tuple(sys.path))
    if name not in plugins:
        raise InputError(f"{name!r} is not one of {', '.join([*BACKENDS, *plugins])}", "backend")
    try:
        return plugins[name].load()
    except Exception as error:
        reason = f"the plug-in {name} cannot be loaded: {type(error).__name__}: {error}"
        raise BackendUnavailable(reason) from error


def plugin_names() -> list[str]:
    """The backends that other packages add, under the entry-point group `moetune.backends`."""
    return list(_plugins(tuple(sys.path)))


def dialects() -> tuple[Dialect, ...]:
    """Every backend, the plug-ins last. One that cannot be loaded is left out."""
    return _dialects(tuple(sys.path))


def dialect_of(row: TableRow) -> Dialect:
    """The backend whose kernels a tuned table's row names. A row that none owns is AITER's."""
    if row.backend:
        return dialect(row.backend)
    return next((each for each in reversed(dialects()) if each.owns(row)), dialect("aiter"))


def formats_of(file: TableFile) -> Iterator[tuple[Dialect, Format]]:
    """The formats that recognise a file, the best fit first. There is always one."""
    for each in reversed(dialects()):
        yield from ((each, found) for found in each.formats() if found.recognises(file))


def read_tuned(content: bytes | str, name: str) -> TunedTable:
    """A tuned table in any backend's format. Raises InputError if it is none."""
    file = TableFile(name, content)
    _, table_format = next(formats_of(file))
    return table_format.read(file)


def read_tuned_files(files: Mapping[str, bytes | str], name: str) -> TunedTable:
    """Several files, by their names, as one table. Some engines read a file for each layer."""
    tables = [read_tuned(content, file_name) for file_name, content in files.items()]
    return tables[0] if len(tables) == 1 else _Joined(name, tables)


@dataclass(frozen=True)
class _Joined:
    source: str
    tables: Sequence[TunedTable]

    def tuned_rows(self) -> tuple[list[TableRow], list[InputError]]:
        read = [table.tuned_rows() for table in self.tables]
        return [row for rows, _ in read for row in rows], [f for _, faults in read for f in faults]


# Both are cached by the search path, since that decides which packages are seen.
@cache
def _plugins(search_path: tuple[str, ...]) -> dict[str, "EntryPoint"]:
    from importlib.metadata import entry_points

    found = entry_points(group="moetune.backends")
    return {entry.name: entry for entry in found if entry.name not in BACKENDS}


@cache
def _dialects(search_path: tuple[str, ...]) -> tuple[Dialect, ...]:
    loaded = [dialect(name) for name in BACKENDS]
    for name in _plugins(search_path):
        with suppress(BackendUnavailable):
            loaded.append(dialect(name))
    return tuple(loaded)
