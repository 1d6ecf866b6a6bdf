"""Takes barred rows out of the files that an export includes: merged and shipped tables."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from moetune.db.bar_rules import BarSet
from moetune.db.bars import shipped_rows
from moetune.kernels.backends.formats import ExportRequest, Format, TableFile
from moetune.kernels.errors import InputError
from moetune.kernels.table import TableRow
from moetune.kernels.table.text import decode

Warn = Callable[[str], None]


def without_barred(
    request: ExportRequest, backend: str, table_format: Format, bars: BarSet, warn: Warn
) -> ExportRequest:
    def barred(rows: Sequence[TableRow], source: str) -> Iterator[TableRow]:
        for row in rows:
            if failure := bars.on_line(backend, row):
                reason = f"its kernel has failed a check ({failure})"
                warn(f"the row for {row.shape} in {source} is left out: {reason}")
                yield row

    def cleared(file: TableFile) -> TableFile | None:
        if not (rows := list(barred(_rows(file, table_format), file.name))):
            return file
        text = file.content if isinstance(file.content, str) else decode(file.content)
        if not table_format.writes_folder:
            return TableFile(file.name, _without_lines(text, rows))
        tokens = {str(row.shape.token) for row in rows}
        entries = {key: entry for key, entry in json.loads(text).items() if key not in tokens}
        return TableFile(file.name, json.dumps(entries)) if entries else None

    if not bars:
        return request
    merge = list(filter(None, map(cleared, request.merge)))
    for file in merge:
        # The file's lines or keys are spelt in some way that hid the row from `cleared`.
        if stays := next(barred(_rows(file, table_format), file.name), None):
            raise InputError(
                "its kernel has failed a check; remove it", None, stays.line, file.name
            )
    if shipped := request.shipped_table:
        shipped = _without_lines(
            shipped, list(barred(shipped_rows(shipped), "the engine's table"))
        )
    return replace(request, merge=merge, shipped_table=shipped)


def _rows(file: TableFile, table_format: Format) -> list[TableRow]:
    with suppress(InputError):  # The format reports a file that it cannot merge.
        return table_format.read(file).tuned_rows()[0]
    return []


def _without_lines(text: str, rows: Sequence[TableRow]) -> str:
    """The text with the rows' lines left blank, so that messages still name the right lines."""
    dropped = {row.line for row in rows}
    lines = enumerate(text.splitlines(keepends=True), 1)
    return "".join("\n" if number in dropped else line for number, line in lines)
