"""Sources as named bytes, so that they can be read on one machine and planned on another."""

import io
import json
from collections.abc import Iterator
from functools import partial
from itertools import chain, pairwise
from typing import IO

from moetune.kernels.errors import InputError
from moetune.kernels.table.text import MAX_DOCUMENT_BYTES
from moetune.tuner.sources import logs
from moetune.tuner.sources.presets import PRESETS
from moetune.tuner.sources.reading import Document, config_reader, opened
from moetune.tuner.sources.rows import blaming

_BLOCK_BYTES = 4096
# A log's start says which engine wrote it.
_KEPT_HEAD_BYTES = 2**22


def as_document(source: str) -> str | Document:
    """What a path, a model id or `-` holds. A preset stays a name."""
    if source in PRESETS:
        return source
    with blaming(source):
        if read_config := config_reader(source):
            return source, json.dumps(read_config()).encode()
        with opened(source) as (name, file):
            return name, _content(file)


def _content(file: IO[bytes]) -> bytes:
    """A file's bytes. One that is over the limit must be a log, and only its MoE lines stay."""
    head = file.read(MAX_DOCUMENT_BYTES + 1)
    if len(head) <= MAX_DOCUMENT_BYTES:
        return head
    kept = bytearray(head[:_KEPT_HEAD_BYTES])
    rest = io.BytesIO(head[_KEPT_HEAD_BYTES:])
    blocks = chain(*(iter(partial(part.read, _BLOCK_BYTES), b"") for part in (rest, file)))
    last_kept = head[_KEPT_HEAD_BYTES - _BLOCK_BYTES : _KEPT_HEAD_BYTES]
    for piece in _around_moe_lines(chain([last_kept], blocks, [b""])):
        kept += piece
        if len(kept) > MAX_DOCUMENT_BYTES:
            raise InputError(
                "has too many MoE lines to send; sweep the CSV that `moetune shapes` makes of it"
            )
    return bytes(kept)


def _around_moe_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """The whole lines of each pair of neighbouring blocks that holds an MoE line."""
    for first, second in pairwise(blocks):
        whole_lines = b"\n" + (first + second).partition(b"\n")[2]
        if second:
            whole_lines = whole_lines.rpartition(b"\n")[0]
        if logs.has_moe_line(whole_lines):
            yield whole_lines
