"""Writes an export to a path, as `moetune export -o` and `Client.export` both do."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moetune.db import Selection
from moetune.kernels.backends.formats import Export
from moetune.kernels.matches import NothingFound
from moetune.tuner.formats import files, manifest
from moetune.tuner.results.active import named_filters

if TYPE_CHECKING:
    from moetune.api.service.connecting import Operations


def export_to(
    operations: Operations,
    format_name: str | None,
    filters: Selection,
    path: Path,
    *,
    in_folder: bool,
    notice: Callable[[str], None],
    **options: Any,
) -> tuple[Export, Path]:
    """Write exactly what serves. Returns the export, and where the engine must be pointed."""

    def record(names: list[str]) -> None:
        asked = {"database": operations.identity(), "format": format_name}
        manifest.record(path, json.dumps(asked | named_filters(filters)), names, notice)

    try:
        written = operations.export(format_name, filters, **options)
    except NothingFound:
        if (path / manifest.MANIFEST).is_file():
            record([])
        raise
    for warning in written.warnings:
        notice(f"warning: {warning}")
    place = files.save(written, path, in_folder=in_folder, notice=notice)
    if written.folder and path.is_dir():
        record(list(written.files))
    return written, place
