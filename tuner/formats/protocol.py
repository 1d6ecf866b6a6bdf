"""What a format's writer is given, and what it returns."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from moetune.db import Database, Selection, Winner

# A file that can outgrow memory comes in pieces, which can be read once.
Content = bytes | Iterable[bytes]


@dataclass(frozen=True)
class ExportRequest:
    """`winners` are one backend's serving decisions: one for each device and key.

    `merge` holds more tables, as (name, content). `shipped` keeps the engine's own rows.
    """

    database: Database
    backend: str
    filters: Selection
    winners: tuple[Winner, ...]
    merge: tuple[tuple[str, bytes], ...] = ()
    patched: bool = False
    shipped: bool = True


@dataclass(frozen=True)
class Export:
    """Files by name. `install` says who reads them and how, with `{path}` for where they lie.

    An engine that finds the files by their names is given a `folder`.
    """

    files: Mapping[str, Content]
    install: str
    warnings: tuple[str, ...] = ()
    folder: bool = False

    def install_line(self, path: str) -> str:
        return self.install.replace("{path}", path)


Writer = Callable[[ExportRequest], Export]
