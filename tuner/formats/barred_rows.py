"""Takes barred rows out of the files that an export includes: merged and shipped ones."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from moetune.db import engine_rows
from moetune.db.bar_rules import BarSet
from moetune.kernels.backends.formats import (
    COPIES,
    Export,
    ExportRequest,
    Format,
    TableFile,
    list_of_copies,
    own_files,
)
from moetune.kernels.backends.json_configs.export import json_file
from moetune.kernels.errors import InputError
from moetune.kernels.table import TableRow
from moetune.kernels.table.text import decode
from moetune.tuner.results.grouping import grouped

Warn = Callable[[str], None]


def without_barred(
    request: ExportRequest, backend: str, table_format: Format, bars: BarSet, warn: Warn
) -> ExportRequest:
    def barred(rows: Sequence[TableRow], source: str) -> Iterator[TableRow]:
        for row in rows:
            if failure := bars.on_line(backend, row):
                warn(_left_out(row, source, failure))
                yield row

    def cleared(file: TableFile) -> TableFile | None:
        if not (rows := list(barred(_rows(file, table_format), file.name))):
            return file
        text = file.content if isinstance(file.content, str) else decode(file.content)
        if not table_format.writes_folder:
            return TableFile(file.name, _without_lines(text, rows))
        entries = _without_entries(text, rows)
        return TableFile(file.name, entries) if entries else None

    if not bars:
        return request
    merge = list(filter(None, map(cleared, request.merge)))
    for file in merge:
        # The file's lines or keys are spelt in some way that hid the row from `cleared`.
        if stays := next(barred(_rows(file, table_format), file.name), None):
            raise InputError(
                "its kernel has failed a check; remove it", None, stays.line, file.name
            )
    if (shipped := request.shipped_table) and not table_format.writes_folder:
        found = engine_rows.in_shipped_table(bars, backend, shipped)
        for row, failure, _ in found:
            warn(_left_out(row, "the engine's table", failure))
        shipped = _without_lines(shipped, [each.row for each in found])
    return replace(request, merge=merge, shipped_table=shipped)


def without_barred_copies(written: Export, backend: str, bars: BarSet, warn: Warn) -> Export:
    """A folder whose copies of the engine's own files have lost their barred entries."""
    if not bars or COPIES not in written.files:
        return written
    own = {name: written.files[name] for name in own_files(written.files)}
    copies = {
        name: content
        for name, content in written.files.items()
        if name not in own and name != COPIES and isinstance(content, bytes)
    }
    # The entries that are left of an up and a `_down` file can pair up into a barred one again.
    while found := engine_rows.in_files(bars, backend, copies):
        for paths, barred in grouped(found, lambda each: each.paths).items():
            warn(_left_out(barred[0].row, f"the engine's {paths[0]}", barred[0].failure))
            rows = [each.row for each in barred]
            old = {path: copies.pop(path) for path in paths}
            new = {path: _without_entries(decode(old[path]), rows) for path in paths}
            if all(new.values()) and new != old:
                copies |= new
    files = {**own, **copies, COPIES: list_of_copies(copies)}
    return replace(written, files=dict(sorted(files.items())))


def _left_out(row: TableRow, source: str, failure: str) -> str:
    reason = f"its kernel has failed a check ({failure})"
    return f"the row for {row.shape} in {source} is left out: {reason}"


def _without_entries(text: str, rows: Sequence[TableRow]) -> bytes:
    """A JSON file without the rows' token counts. It is empty if no entry is left."""
    tokens = {str(row.shape.token) for row in rows}
    entries = {key: entry for key, entry in json.loads(text).items() if key not in tokens}
    return json_file(entries) if entries else b""


def _rows(file: TableFile, table_format: Format) -> list[TableRow]:
    with suppress(InputError):  # The format reports a file that it cannot merge.
        return table_format.read(file).tuned_rows()[0]
    return []


def _without_lines(text: str, rows: Sequence[TableRow]) -> str:
    """The text with the rows' lines left blank, so that messages still name the right lines."""
    dropped = {row.line for row in rows}
    lines = enumerate(text.splitlines(keepends=True), 1)
    return "".join("\n" if number in dropped else line for number, line in lines)
