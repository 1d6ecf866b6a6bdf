"""Finds out what each source is, and reads it."""

import difflib
import io
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import IO

from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.errors import InputError
from moetune.kernels.table import layout, read_table, text
from moetune.kernels.table.text import MAX_DOCUMENT_BYTES
from moetune.tuner.sources import logs
from moetune.tuner.sources.expansion import Part
from moetune.tuner.sources.keys import Sources
from moetune.tuner.sources.models import files
from moetune.tuner.sources.models.ranks import Model
from moetune.tuner.sources.options import Notice
from moetune.tuner.sources.presets import PRESETS, preset_rows
from moetune.tuner.sources.rows import blaming
from moetune.tuner.sources.shape_lists import object_rows, table_rows

# A source's name and its bytes.
Document = tuple[str, bytes]

_CHUNK_BYTES = 2**20
_SAMPLE_BYTES = 2**16
_JSON_START = re.compile(r"\s*(\{|\[\s*[\[{\]])")
_JSON_LINES = re.compile(r"\s*\{[^\n]*\}\s*\n\s*\{")


def read_sources(
    sources: Sequence[str | os.PathLike[str] | Document],
    notice: Notice,
    dialect: Dialect | None = None,
) -> Sources:
    """Read paths, presets, Hugging Face model ids, documents, and `-` for standard input.

    Nothing in a document is opened or fetched. `dialect` is the backend that the user named,
    which may have inputs of its own.
    """
    if not sources:
        raise InputError(f"name a table, a model, a log or a preset ({', '.join(PRESETS)})")
    given = dict.fromkeys(each if isinstance(each, tuple) else os.fspath(each) for each in sources)
    names = [each for each in given if isinstance(each, str)]
    if dialect and dialect.has_own_inputs and len(names) == len(given):
        return Sources((), cache(partial(dialect.read_inputs, names)))
    return Sources(tuple(_read(each, notice) for each in given))


def config_reader(source: str) -> Callable[[], object] | None:
    """What reads the config of a model's folder, `config.json` or id. None for any other file.

    Raises InputError if the source is neither a model nor a file.
    """
    if source == "-":
        return None
    path = Path(source)
    # os.path answers False for a name that the system refuses, where pathlib raises.
    if os.path.isdir(source):  # noqa: PTH112
        return partial(files.folder_config, path)
    if os.path.exists(source):  # noqa: PTH110
        return partial(files.folder_config, path.parent) if path.name == "config.json" else None
    if files.is_model_id(source):
        return partial(files.hub_config, source)
    close = difflib.get_close_matches(source, PRESETS, 1)
    raise InputError(
        f"no such file, folder or preset ({', '.join(PRESETS)}), and not a model id such as "
        "owner/name" + (f"; did you mean {close[0]}?" if close else "")
    )


@contextmanager
def opened(source: str) -> Iterator[tuple[str, IO[bytes]]]:
    """The name and the bytes of a path, or of standard input for `-`."""
    if source == "-":
        yield "stdin", sys.stdin.buffer
    else:
        with text.opened(source) as file:
            yield source, file


def _read(source: str | Document, notice: Notice) -> Part:
    if isinstance(source, tuple):
        name, content = source
        return _read_stream(io.BytesIO(content), name, notice)
    if source in PRESETS:
        return preset_rows(source)
    with blaming(source):
        if read_config := config_reader(source):
            return Model.read(read_config(), source, notice)
        with opened(source) as (name, file):
            return _read_stream(file, name, notice)


def _read_stream(file: IO[bytes], source: str, notice: Notice) -> Part:
    """Read a table, a config or a log. The content says which, since a pipe has no name."""
    head = file.read(MAX_DOCUMENT_BYTES + 1)
    suffix = Path(source.lower().removesuffix(".gz")).suffix
    with blaming(source):
        sample = text.decode(head[:_SAMPLE_BYTES])
        if not sample.strip() and len(head) <= _SAMPLE_BYTES:
            raise InputError("is empty")
        if suffix != ".log" and not _JSON_LINES.match(sample) and not logs.has_moe_line(head):
            if suffix == ".json" or _JSON_START.match(sample):
                document = text.parse_json(head)
                if isinstance(document, list):
                    return object_rows(document, None, source)
                return Model.read(document, source, notice)
            if suffix in (".csv", ".tsv") or layout.has_header(sample):
                return table_rows(read_table(head, source), notice)
        chunks = (
            head[start : start + _CHUNK_BYTES] for start in range(0, len(head), _CHUNK_BYTES)
        )
        return logs.read_log(chain(chunks, iter(partial(file.read, _CHUNK_BYTES), b"")), source)
