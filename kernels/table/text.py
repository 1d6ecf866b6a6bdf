"""Reads files as bytes, text or JSON, whichever program saved or compressed them."""

import gzip
import io
import json
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from pathlib import Path
from typing import IO, cast

from moetune.kernels.errors import InputError

MAX_DOCUMENT_BYTES = 16 * 2**20
MAX_JSON_DEPTH = 64
MAX_JSON_VALUES = 400_000
READ_ERRORS = (OSError, EOFError, zlib.error)

# Latin-1 takes any bytes, so a log with stray ones is still read.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]
_TOO_DEEP = f"is JSON nested more than {MAX_JSON_DEPTH} deep, which is the limit"
_GZIP = b"\x1f\x8b"
_PACKED = "is compressed with {}; unpack it with {}"
_NOT_TEXT = {
    b"PK\x03\x04": "is a workbook or a zip archive; save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook; save the sheet as CSV",
    b"\xfd7zXZ": _PACKED.format("xz", "xzcat"),
    b"\x28\xb5\x2f\xfd": _PACKED.format("zstd", "zstdcat"),
    b"BZh9": _PACKED.format("bzip2", "bzcat"),
    _GZIP: _PACKED.format("gzip", "zcat"),
    b"PAR1": "is a Parquet file; save the table as CSV",
    b"SQLite format 3": "is a database, not a table; `moetune export` writes its tables",
}


def is_gzipped(content: bytes) -> bool:
    return content.startswith(_GZIP)


def gunzipping(source: bytes | io.BufferedReader) -> IO[bytes]:
    """A stream of the source's bytes, unpacked if they are gzipped. It may raise READ_ERRORS."""
    file = io.BufferedReader(io.BytesIO(source)) if isinstance(source, bytes) else source
    return cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_gzipped(file.peek(2)) else file


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A file's bytes, unpacked if it is gzipped. Every error names the file."""
    source = os.fspath(path)
    try:
        with Path(path).open("rb") as file:
            yield gunzipping(file)
    except InputError as error:
        raise error.at(source=source) from None
    except READ_ERRORS as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot be read: {reason}", source=source) from None


def read_document(path: str | os.PathLike[str]) -> bytes:
    """A table's or a config's bytes. Reading stops one byte past the size limit."""
    with opened(path) as file:
        return file.read(MAX_DOCUMENT_BYTES + 1)


def unpacked(content: bytes) -> bytes:
    """The content, unpacked if it is gzipped. Unpacking stops one byte past the size limit."""
    if not is_gzipped(content):
        return content
    try:
        return gunzipping(content).read(MAX_DOCUMENT_BYTES + 1)
    except READ_ERRORS as error:
        raise InputError(f"cannot be unpacked: {error}") from None


def decode(content: bytes | str) -> str:
    """A whole table or config as text, with no byte order marks."""
    require_small(len(content))
    text = content if isinstance(content, str) else _decoded(content)
    # Files joined end to end have marks in the middle too, even among Windows-1252 text.
    return text.replace("\ufeff", "").replace("ï»¿", "").rstrip("\x00\x1a")


def parse_json(content: bytes | str, *, unique_keys: bool = False) -> object:
    """A JSON document within the limits of size and nesting."""
    text = decode(content)
    _require_few_values(text)
    try:
        document = json.loads(text, object_pairs_hook=_with_unique_keys if unique_keys else None)
    except InputError:
        raise
    except RecursionError:
        raise InputError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise InputError(f"is not valid JSON: {error.msg}", line=error.lineno) from None
    except ValueError:
        raise InputError("is not valid JSON: a number is too long") from None
    require_shallow(document)
    return document


def require_small(size: int) -> None:
    if size > MAX_DOCUMENT_BYTES:
        limit = MAX_DOCUMENT_BYTES // 2**20
        raise InputError(f"is larger than {limit} MB, the limit for a table or a config")


def require_shallow(document: object) -> None:
    level = [document]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [v for c in containers for v in (c.values() if isinstance(c, dict) else c)]
    raise InputError(_TOO_DEEP)


def _with_unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found = dict(pairs)
    if len(found) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise InputError("is given twice", name[:80])
    return found


def _require_few_values(text: str) -> None:
    """Counts values before parsing, since a parsed one takes up to 100 times the memory."""
    if sum(map(text.count, ",[{")) <= MAX_JSON_VALUES:
        return
    # With escapes gone, every other piece between quotes lies outside the strings.
    most = 4 * MAX_JSON_VALUES
    bare = text.replace("\\\\", "").replace('\\"', "")
    outside = "," * most if bare.count('"') > most else "".join(bare.split('"')[::2])
    if sum(map(outside.count, ",[{")) > MAX_JSON_VALUES:
        raise InputError(f"is JSON with more than {MAX_JSON_VALUES:,} values, which is the limit")


def _decoded(content: bytes) -> str:
    from charset_normalizer import from_bytes  # The runtime imports this module without it.

    for magic, reason in _NOT_TEXT.items():
        if content.startswith(magic):
            raise InputError(reason)
    # The library scores readings as prose, by which a short table can pass for UTF-16 Chinese.
    readings = from_bytes(
        content, threshold=inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    return max(map(str, readings), key=_ascii_share)


def _ascii_share(text: str) -> float:
    sample = text[:4096]
    return len(re.findall("[ -~]", sample)) / max(len(sample), 1)
