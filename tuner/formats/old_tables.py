"""Reads the tables that a sweep's `-o` is about to replace, so that their other rows are kept."""

import zipfile
from collections.abc import Collection
from pathlib import Path

from moetune.kernels.backends.formats import COPIES, Format, place_beside
from moetune.kernels.errors import InputError
from moetune.kernels.table.text import MAX_DOCUMENT_BYTES, READ_ERRORS
from moetune.tuner.formats.files import is_archive
from moetune.tuner.formats.table_files import (
    TABLE_SUFFIXES,
    NamedContent,
    nested_files,
    read_table,
    tables_among,
)


def old_tables(
    path: Path, table_format: Format, *, in_folder: bool, names: Collection[str] = ()
) -> list[NamedContent]:
    """The tables at `path` that an export would replace. In a folder, `names` are its files."""
    if is_archive(path, in_folder=in_folder):
        return _archived(path) if _has_content(path) else []
    if table_format.subfolders:  # Its engine finds a name in any of them.
        replaced = {Path(name).name for name in names}
        places = [place for place in reversed(nested_files(path)) if place.name in replaced]
    elif table_format.writes_folder:
        places = [path / name for name in names]
    else:
        places = [path / table_format.file_name if in_folder else path]
        if second := table_format.second_file_name:
            places.append(Path(place_beside(str(places[0]), table_format.file_name, second)))
    return [*dict(read_table(str(place)) for place in places if _has_content(place)).items()]


def _archived(path: Path) -> list[NamedContent]:
    try:
        with zipfile.ZipFile(path) as archive:
            names = [
                name for name in archive.namelist() if name.endswith((*TABLE_SUFFIXES, COPIES))
            ]
            files = {name: archive.open(name).read(MAX_DOCUMENT_BYTES + 1) for name in names}
        return [(f"{path}/{name}", content) for name, content in tables_among(files)]
    except (zipfile.BadZipFile, RuntimeError, *READ_ERRORS) as error:
        raise InputError(f"cannot be read: {error}", source=str(path)) from None


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0
