"""The tables of a bench: files on this machine, or sweeps and labels wherever they are."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from moetune.db import Selection
from moetune.kernels.engines import Engine
from moetune.kernels.errors import InputError
from moetune.kernels.matches import NothingFound
from moetune.kernels.table.text import is_gzipped
from moetune.tuner.bench import tables
from moetune.tuner.bench.request import server_of
from moetune.tuner.formats import files
from moetune.tuner.formats.table_files import read_tables
from moetune.tuner.results.diff import stored_selection

if TYPE_CHECKING:
    from moetune.api.service.connecting import Operations

STOCK, SHIPPED = "stock", "shipped"


@dataclass(frozen=True)
class TableFinder:
    """Finds what a user names. A file needs no database, so `connect` is then never called."""

    engine: Engine
    connect: Callable[[], AbstractContextManager[Operations]]
    filters: Selection
    scratch: Path
    notice: Callable[[str], None]

    def find(self, reference: str) -> tables.Table:
        """`reference` is `stock`, `shipped`, a file, a folder, `sweep:ID` or `label:L`."""
        if reference in (STOCK, SHIPPED):
            return tables.Table() if reference == STOCK else tables.shipped_rows(self.engine)
        scratch = Path(tempfile.mkdtemp(dir=self.scratch))
        if selection := stored_selection(reference, self.filters):
            name, place = reference, self._export(selection, scratch)
        else:
            place = Path(reference).expanduser().absolute()
            name = place.name
        contents = dict(read_tables([str(place)]))
        if place.is_file() and is_gzipped(place.read_bytes()):
            raise InputError("is compressed, and a server would not read it", source=reference)
        name = name.encode(errors="replace").decode()
        return tables.table_of(name, place, contents, self.engine, server_of(self.engine), scratch)

    def sweep_of(self, reference: str) -> int | None:
        selection = stored_selection(reference, self.filters)
        return selection.sweep_id if selection else None

    def _export(self, selection: Selection, folder: Path) -> Path:
        """Writes just what `moetune export` would deploy."""
        if selection.import_id is not None:
            raise InputError("give the imported file itself, or a label that serves it", "TABLE")
        with self.connect() as operations:
            if selection.sweep_id is not None:
                operations.sweep(selection.sweep_id)  # Refuses one that does not exist.
            written = operations.export(None, selection)
            if not written.folder:  # The plug-in also reads the rows for the model's gate.
                with suppress(NothingFound):
                    files.save(operations.export("router", selection), folder, in_folder=True)
        if not written.is_table:
            raise InputError("its backend writes no table that a server reads")
        for warning in written.warnings:
            self.notice(f"warning: {warning}")
        files.save(written, folder, in_folder=True)
        return folder
