"""An AITER table of any dialect, as rows that spell out all that the dispatcher reads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from moetune.kernels import buckets
from moetune.kernels.backends.aiter import keys, rows
from moetune.kernels.backends.formats import Importable, TableFile
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import FP4, SWIGLU, MoeShape
from moetune.kernels.table import OWN_KERNEL_PREFIX, TableRow
from moetune.kernels.table.spelling import MEASURE_COLUMNS

# AITER fills these in from `cu_num`, or else takes them for the GPU that it runs on.
_NO_GFX = ("", "0", "0.0", "nan", "none")
_OTHER_TABLES = {"shared_expert_id": "tuned_fhmoe.csv", "max_m": "tuned_grouped_fmoe.csv"}


@dataclass(frozen=True)
class AiterTable:
    """`rows` have a cell for every column. `skipped` has an error for each damaged row.

    `doubts` are about lines that cost no row: a mended cell, or text among the rows.
    """

    rows: tuple[TableRow, ...]
    skipped: tuple[InputError, ...]
    doubts: tuple[InputError, ...]


def read_aiter_table(file: TableFile) -> AiterTable:
    """Raises InputError if this is no `tuned_fmoe.csv`, or if none of its rows is sound."""
    table, name = file.csv, file.name
    for column, other in _OTHER_TABLES.items():
        if column in table.header:
            raise InputError(
                f"is a {other}, which AITER does not read as tuned_fmoe.csv", source=name
            )
    parsed, skipped = table.tuned_rows()
    sound = []
    doubts = [InputError("is text, not a row", line=line, source=name) for line in table.remarks]
    for row in parsed:
        try:
            sound.append(_completed(row))
        except InputError as error:
            skipped.append(error.at(source=name, line=row.line))
            continue
        if stray := _misfilled(row):
            reason = f"holds {row.cells[stray][:40]!r}; a two-stage row never reads it, so it is 0"
            doubts.append(InputError(reason, stray, row.line, name))
    skipped.sort(key=lambda fault: fault.line or 0)
    if not sound and skipped:
        first = skipped[0]
        reason = f"{first.reason}; the table has no sound row"
        raise InputError(reason, first.field, first.line, name)
    return AiterTable(tuple(sound), tuple(skipped), tuple(doubts))


def importable(file: TableFile) -> Importable:
    """Every sound row. Of those with one key the first serves, and a fallback row never does."""
    table = read_aiter_table(file)
    live = [row for row in table.rows if not rows.is_fallback(row)]
    first = {row.lookup_key(): row for row in reversed(live)}
    idle = (at for at, row in enumerate(table.rows) if first.get(row.lookup_key()) is not row)
    repeated = [row for row in live if first[row.lookup_key()] is not row]
    unreached = [row for row in live if buckets.round_up(row.shape.token) != row.shape.token]
    warnings = (
        *map(str, table.doubts),
        *_warning(file, repeated, "an earlier row has the same key, and wins"),
        *_warning(file, unreached, "no lookup reaches this token count; it is stored as it is"),
    )
    return Importable(table.rows, frozenset(idle), table.skipped, warnings)


def _warning(file: TableFile, found: Sequence[TableRow], reason: str, most: int = 8) -> list[str]:
    lines = ", ".join(str(row.line) for row in found[:most])
    more = f" and {len(found) - most} more" if len(found) > most else ""
    return [f"{file.name}: line{'s' * (len(found) > 1)} {lines}{more}: {reason}"] if found else []


def _completed(row: TableRow) -> TableRow:
    shape = row.shape
    if not isinstance(shape, MoeShape):
        raise InputError("is a router's row, and AITER's tables hold none")
    candidate = rows.candidate_of(row)
    is_one_stage = rows.one_stage_flags(candidate)["run_1stage"]
    for column in ("kernelName1",) if is_one_stage else ("kernelName1", "kernelName2"):
        _check_name(row, shape, column)
    for column in ("cu_num", "block_m"):
        if row.cells[column] == "0":
            raise InputError("must be above 0", column)
    gfx = (keys.arch_of(row.cu_num) or "") if row.gfx in _NO_GFX else row.gfx
    measures = {name: row.cells.get(name, "") for name in MEASURE_COLUMNS}
    cells = {
        **{name: cell if _is_number(cell) else "0" for name, cell in measures.items()},
        **rows.dispatch_cells(shape, candidate, gfx or "0", row.cu_num),
        rows.TAG: row.cells.get(rows.TAG, ""),
    }
    if _misfilled(row):  # the cells that follow have moved too
        cells |= {"tflops": "0", "bw": "0"}
    return replace(row, candidate=candidate, gfx=gfx, cells=cells)


def _check_name(row: TableRow, shape: MoeShape, column: str) -> None:
    name = row.cells.get(column, "")
    if name.startswith(OWN_KERNEL_PREFIX):
        raise InputError("is one of moetune's own kernels, which AITER cannot run", column)
    if _is_number(name):
        raise InputError(f"holds the number {name[:40]}; the row's cells have shifted", column)
    runs_cktile = shape.q_dtype_w == FP4 and (row.candidate.ksplit > 1 or shape.act_type == SWIGLU)
    if not name and not runs_cktile:
        raise InputError("is blank, and AITER fails on a blank name", column)


def _misfilled(row: TableRow) -> str | None:
    """The one-stage column in which a two-stage row has some other column's number."""
    for column, allowed in rows.ONE_STAGE_COLUMNS.items():
        if row.cells.get(column, "") not in ("", *map(str, allowed)):
            return column
    return None


def _is_number(cell: str) -> bool:
    try:
        return math.isfinite(float(cell.removesuffix("%")))
    except ValueError:
        return False
