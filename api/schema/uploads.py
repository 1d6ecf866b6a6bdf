"""Files that are sent to the server, and what became of an imported one."""

import base64
import gzip

from pydantic import BaseModel, Field

from moetune.api.schema.problems import Problem
from moetune.kernels.errors import InputError
from moetune.kernels.table.text import MAX_DOCUMENT_BYTES, unpacked

MOST_UPLOADS = 1000
MAX_UNPACKED_BYTES = 4 * MAX_DOCUMENT_BYTES


class Upload(BaseModel):
    """A file's name and bytes."""

    name: str = Field(max_length=4096)
    base64: str = Field(description="The bytes, which may be gzipped first.")

    @classmethod
    def of(cls, name: str, content: bytes) -> "Upload":
        packed = base64.b64encode(gzip.compress(content, 6, mtime=0)).decode()
        return cls(name=name.encode(errors="replace").decode(), base64=packed)


class Unpacker:
    """Decodes a request's uploads to names and bytes, within one size limit for them all."""

    def __init__(self) -> None:
        self._size = 0

    def __call__(self, upload: Upload) -> tuple[str, bytes]:
        try:
            content = unpacked(base64.b64decode(upload.base64, validate=True))
        except InputError as error:
            raise error.at(source=upload.name) from None
        except ValueError:
            raise InputError("is not in base64", source=upload.name) from None
        self._size += len(content)
        if self._size > MAX_UNPACKED_BYTES:
            raise InputError(f"the files unpack to more than {MAX_UNPACKED_BYTES // 2**20} MB")
        return upload.name, content


class DatabaseView(BaseModel):
    identity: int = Field(description="A random number that only it and its backups have.")


class ImportView(BaseModel):
    """What became of a table or a bundle."""

    summary: str
    id: int | None = Field(description="The table's id. Null for a bundle or a dry run.")
    rows: int = Field(description="A table's sound rows, which are stored.")
    sweeps: list[int] = Field(description="The ids that a bundle's new sweeps have here.")
    is_new: bool = Field(description="False if all of it was stored before.")
    devices: list[str] = Field(examples=[["gfx950/256"]])
    skipped: list[Problem] = Field(description="One for each damaged row.")
    warnings: list[str] = Field(description="Includes each other row that `check` calls an error.")
