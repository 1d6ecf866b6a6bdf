"""An export with its install line and warnings in one zip archive, for `POST /v1/export`.

`export.json` has the install line and the warnings, and the files lie under `files/`.
"""

import json
import zipfile
from collections.abc import Iterator
from typing import IO

from moetune.kernels.backends.formats import Content, Export
from moetune.kernels.table.text import MAX_DOCUMENT_BYTES
from moetune.tuner.formats.files import pieces

PIECE_BYTES = 2**20
_ABOUT, _FOLDER = "export.json", "files/"


def pack(export: Export, stream: IO[bytes]) -> None:
    about = {name: value for name, value in vars(export).items() if name != "files"}
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(_ABOUT, json.dumps(about))
        for name, content in export.files.items():
            with archive.open(_FOLDER + name, "w", force_zip64=True) as file:
                for piece in pieces(content):
                    file.write(piece)


def unpack(stream: IO[bytes]) -> Export:
    """The inverse of `pack`. A large file is read lazily, so `stream` must stay open."""
    archive = zipfile.ZipFile(stream)

    def in_pieces(entry: zipfile.ZipInfo) -> Iterator[bytes]:
        with archive.open(entry) as file:
            yield from iter(lambda: file.read(PIECE_BYTES), b"")

    files: dict[str, Content] = {}
    for entry in archive.infolist():
        if entry.filename.startswith(_FOLDER):
            is_small = entry.file_size <= MAX_DOCUMENT_BYTES
            content = archive.read(entry) if is_small else in_pieces(entry)
            files[entry.filename.removeprefix(_FOLDER)] = content
    about = json.loads(archive.read(_ABOUT))
    said = about["install"], tuple(about["warnings"])
    return Export(files, *said, about["folder"], about["is_table"], about["spare_files"])
