"""Finds the barred ones among the rows that an export takes from the engine itself.

Those are AITER's shipped table, the copies of SGLang's files, and the entries with which a
layer's file repeats what its engine ran before. These rules read no database.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from moetune.db import values
from moetune.db.bar_rules import BarSet
from moetune.db.records import Target
from moetune.kernels.backends.formats import PART_BREAK, TableFile
from moetune.kernels.backends.json_configs.configs import Config
from moetune.kernels.backends.json_configs.export import ConfigFormat
from moetune.kernels.backends.json_configs.table import ConfigFile
from moetune.kernels.backends.json_configs.untuned import Untuned
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape, Shape
from moetune.kernels.table import TableRow, read_table


class BarredRow(NamedTuple):
    """A barred row of the engine's. In a folder, it is read from the files at `paths`."""

    row: TableRow
    failure: str
    paths: tuple[str, ...] = ()


def config_format(backend: str) -> ConfigFormat | None:
    """The backend's format, if that is a folder of JSON configs."""
    rules = values.rules_of(backend)
    formats = rules.formats() if rules.columns_not_in_file_name else ()
    return next((each for each in formats if isinstance(each, ConfigFormat)), None)


def in_shipped_table(bars: BarSet, backend: str, content: str) -> list[BarredRow]:
    """The barred rows of what `Runner.shipped_table` gave: a CSV, or a folder as JSON."""
    if config_format(backend):
        return in_files(bars, backend, _shipped_files(content))
    rows = (row for row in _shipped_rows(content) if bars.may_bar(row.shape))
    return [BarredRow(row, why) for row in rows if (why := bars.on_line(backend, row))]


def in_files(bars: BarSet, backend: str, files: Mapping[str, bytes]) -> list[BarredRow]:
    """The barred entries of a folder of JSON configs."""
    table_format, barred = config_format(backend), []
    assert table_format is not None
    for path, content in files.items():
        layer = ConfigFile(TableFile(path, content), table_format.loader).layer
        paths = tuple(each for each in table_format.parts(path) or [path] if each in files)
        if layer and bars.may_bar(layer) and paths[:1] == (path,):
            joined = TableFile(path, PART_BREAK.join(map(files.__getitem__, paths)))
            with suppress(InputError):  # The engine runs no entry of a file that it cannot read.
                for row in table_format.read(joined).tuned_rows()[0]:
                    if failure := bars.on_line(backend, row):
                        barred.append(BarredRow(row, failure, paths))
    return barred


def in_notes(bars: BarSet, target: Target, layer: Shape, notes: str) -> Iterator[tuple[int, str]]:
    """The place of each barred config among those that a sweep noted for a layer, and why."""
    if bars.may_bar(layer) and config_format(target.backend):
        with suppress(ValueError, LookupError, TypeError):  # The export reports damaged notes.
            for place, config in enumerate(Untuned.from_json(notes).configs):
                if failure := on_entry(bars, target, layer, config):
                    yield place, failure


def on_entry(bars: BarSet, target: Target, layer: Shape, config: Config) -> str | None:
    """Why a config is barred from a layer's file, if it is."""
    table_format = config_format(target.backend)
    assert table_format is not None
    assert isinstance(layer, MoeShape)
    file_key = values.rules_of(target.backend).table_key(layer)
    return bars.on_imported(target.row(file_key, table_format.candidate_of(config, layer)))


@lru_cache(4)
def _shipped_rows(content: str) -> list[TableRow]:
    with suppress(InputError):
        return read_table(content, "the shipped table").tuned_rows()[0]
    return []


@lru_cache(4)
def _shipped_files(content: str) -> dict[str, bytes]:
    with suppress(ValueError, AttributeError):
        return {path: text.encode() for path, text in json.loads(content).items()}
    return {}
