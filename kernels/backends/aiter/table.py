"""Reads AITER's table, of any version, so that its rows can be written again as they came.

Cells are kept whether or not moetune knows their column or their value. Only what is absent is
filled in, as AITER fills it, and only what is damaged is mended or skipped.
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from moetune.kernels import buckets, shapes
from moetune.kernels.backends.aiter import keys, limits, names, rows
from moetune.kernels.backends.formats import Importable, TableFile
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import FP4, SWIGLU, MoeShape
from moetune.kernels.table import OWN_KERNEL_PREFIX, TableRow, parse_row
from moetune.kernels.table.layout import literal_section
from moetune.kernels.table.spelling import KNOWN_COLUMNS, MEASURE_COLUMNS

# AITER fills these in from `cu_num`, or else takes them for the GPU that it runs on.
_NO_GFX = ("", "0", "0.0", "nan", "none")
_MOST_LINES = 8
_OTHER_TABLES = {"shared_expert_id": "tuned_fhmoe.csv", "max_m": "tuned_grouped_fmoe.csv"}
# For each key column with named values: how a new one would be spelled, and the known ones.
# AITER turns per_128x128 into per_1x128 before it looks up, so such a row is a mistake.
_NEW_DTYPE = r"torch\.(u?int|b?float)\d\w*"
_NEW_VALUES = {
    "act_type": (r"ActivationType\.[A-Z]\w*", tuple(shapes.ACT_TYPES)),
    "q_type": (r"QuantType\.per_(?!128x128)(\d+x\d+|[A-Z]\w+)", shapes.Q_TYPES),
    "q_dtype_a": (_NEW_DTYPE, shapes.OPERAND_DTYPES),
    "q_dtype_w": (_NEW_DTYPE, shapes.OPERAND_DTYPES),
}


@dataclass(frozen=True)
class AiterTable:
    """A table that has been read. `skipped` has an error for each damaged row.

    `doubts` are about lines that cost no row: a mended cell, or text among the rows.
    """

    rows: tuple[TableRow, ...]
    skipped: tuple[InputError, ...]
    doubts: tuple[InputError, ...]


def read_aiter_table(file: TableFile) -> AiterTable:
    """Raises InputError if this is no `tuned_fmoe.csv`, or if none of its rows is sound."""
    table, name = file.csv, file.name
    require_fmoe_table(file)
    parsed, unparsed = table.tuned_rows()
    foreign = foreign_rows(file)
    skipped = [fault for fault in unparsed if fault.line not in foreign]
    sound, written_as = [], _unknown_columns(file)
    doubts = [InputError("is text, not a row", line=line, source=name) for line in table.remarks]
    for row in sorted([*parsed, *foreign.values()], key=lambda row: row.line):
        try:
            sound.append(_completed(row, written_as))
        except InputError as error:
            skipped.append(error.at(source=name, line=row.line))
            continue
        doubts += [InputError(reason, column, row.line, name) for column, reason in _doubts(row)]
    skipped.sort(key=lambda fault: fault.line or 0)
    if not sound and skipped:
        first = skipped[0]
        reason = f"{first.reason}; the table has no sound row"
        raise InputError(reason, first.field, first.line, name)
    return AiterTable(tuple(sound), tuple(skipped), tuple(doubts))


def require_fmoe_table(file: TableFile) -> None:
    """Raises InputError for AITER's other MoE tables."""
    for column, other in _OTHER_TABLES.items():
        if column in file.csv.header:
            reason = f"is a {other}, which AITER does not read as tuned_fmoe.csv"
            raise InputError(reason, source=file.name)


def is_limit_table(file: TableFile) -> bool:
    """Whether a file is AITER's table for clamped SiLU, which has no other row."""
    parsed, _ = file.csv.tuned_rows()
    return bool(parsed) and all(limits.has_own_table(row.shape) for row in parsed)


def foreign_rows(file: TableFile) -> dict[int, TableRow]:
    """By line, the rows whose only fault is a well-formed key value that moetune does not know.

    Each has its own cells, and a shape in which a known value stands in.
    """
    unparsed, found = {fault.line for fault in file.csv.tuned_rows()[1]}, {}
    for record in file.csv.records if unparsed else ():
        if record.line in unparsed:
            stand_ins = {
                column: known[0]
                for column, (pattern, known) in _NEW_VALUES.items()
                if (cell := record.cells.get(column, "")) not in known
                and re.fullmatch(pattern, cell)
            }
            with suppress(InputError):
                row = parse_row({**record.cells, **stand_ins}, record.line)
                found[record.line] = replace(row, cells=record.cells)
    return found


def importable(file: TableFile) -> Importable:
    """The rows to import. Only a key's first row is active, and a fallback row never is."""
    table = read_aiter_table(file)
    foreign = [row for row in table.rows if rows.is_foreign(row)]
    live = [row for row in table.rows if not rows.is_fallback(row) and not rows.is_foreign(row)]
    first = {rows.key_of(row): row for row in reversed(live)}
    idle = (at for at, row in enumerate(table.rows) if first.get(rows.key_of(row)) is not row)
    repeated = [row for row in live if first[rows.key_of(row)] is not row]
    faster = [row for row in repeated if 0 < (row.us or 0) < (first[rows.key_of(row)].us or 0)]
    unreached = [row for row in live if buckets.round_up(row.shape.token) != row.shape.token]
    warnings = (
        *map(str, table.doubts),
        *_warning(file, repeated, "an earlier row has the same key, and wins"),
        *_warning(file, faster, "the earlier row is slower; to keep the fastest, sort by `us`"),
        *_warning(file, unreached, "no lookup reaches this token count; it is stored as it is"),
        *_warning(file, foreign, "moetune does not know this key, and keeps the row for export"),
    )
    return Importable(table.rows, frozenset(idle), table.skipped, warnings)


def _warning(file: TableFile, found: Sequence[TableRow], reason: str) -> list[str]:
    lines = ", ".join(str(row.line) for row in found[:_MOST_LINES])
    more = f" and {len(found) - _MOST_LINES} more" if len(found) > _MOST_LINES else ""
    noun = "lines" if len(found) > 1 else "line"
    return [f"{file.name}: {noun} {lines}{more}: {reason}"] if found else []


def _unknown_columns(file: TableFile) -> dict[str, str]:
    """How the header spells the columns that the reader only puts into lower case."""
    try:
        header = literal_section(file.content).columns
    except InputError:
        return {}
    return {name.lower(): name for name in header if name.lower() not in KNOWN_COLUMNS}


def _completed(row: TableRow, written_as: dict[str, str]) -> TableRow:
    shape = row.shape
    if not isinstance(shape, MoeShape):
        raise InputError("is a router's row, and AITER's tables hold none")
    candidate = rows.candidate_of(row)
    _check_name(row, shape, "kernelName1")
    # An unknown first kernel may span the whole layer, and then needs no second.
    is_known = not candidate.kernel_name1 or names.parse(candidate.kernel_name1) is not None
    if (is_known or candidate.kernel_name2) and not rows.is_one_kernel(candidate):
        _check_name(row, shape, "kernelName2")
    for column in ("cu_num", "block_m"):
        if row.cells[column] == "0":
            raise InputError("must be above 0", column)
    gfx = (keys.arch_of(row.cu_num) or "") if row.gfx in _NO_GFX else row.gfx
    implied = rows.dispatch_cells(shape, candidate, gfx, row.cu_num)
    del implied[rows.NT]
    implied[rows.NON_TEMPORAL] = str(int(row.candidate.use_non_temporal_load))
    cells = {
        **implied,
        **dict.fromkeys(MEASURE_COLUMNS, "0"),
        **{written_as.get(column, column): cell for column, cell in row.cells.items()},
        **{column: implied[column] for column in rows.PATCH_COLUMNS},
        **{column: "0" for column, _ in _doubts(row)},
        "gfx": gfx or "0",
    }
    if _misfilled(row):  # The cells that follow have moved too.
        cells |= {"tflops": "0", "bw": "0"}
    return replace(row, candidate=candidate, gfx=gfx, cells=cells)


def _doubts(row: TableRow) -> Iterator[tuple[str, str]]:
    """Each column with a damaged cell that the dispatcher never reads, and what becomes of it."""
    if stray := _misfilled(row):
        yield stray, f"holds {row.cells[stray][:40]!r}; a two-stage row never reads it, so it is 0"
    for column in MEASURE_COLUMNS:
        if (cell := row.cells.get(column)) and not is_number(cell):
            yield column, f"holds {cell[:40]!r}, which is no number, so it is 0"


def _check_name(row: TableRow, shape: MoeShape, column: str) -> None:
    name = row.cells.get(column, "")
    if name.startswith(OWN_KERNEL_PREFIX):
        raise InputError("is one of moetune's own kernels, which AITER cannot run", column)
    if is_number(name):
        raise InputError(f"holds the number {name[:40]}; the row's cells have shifted", column)
    runs_cktile = shape.q_dtype_w == FP4 and (row.candidate.ksplit > 1 or shape.act_type == SWIGLU)
    if not name and not runs_cktile:
        raise InputError("is blank, and AITER fails on a blank name", column)


def _misfilled(row: TableRow) -> str | None:
    """The one-stage column, if any, in which a two-stage row has another column's number."""
    for column, allowed in rows.ONE_STAGE_COLUMNS.items():
        if row.cells.get(column, "") not in ("", *map(str, allowed)):
            return column
    return None


def is_number(cell: str) -> bool:
    try:
        return not math.isnan(float(cell.removesuffix("%")))  # AITER's tuner writes inf too.
    except ValueError:
        return False
