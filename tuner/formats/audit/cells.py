"""Blank and shifted cells, and the errors that a row records."""

from collections.abc import Iterable, Iterator

from moetune.kernels.table import OWN_KERNEL_PREFIX, Cells, TableRow
from moetune.tuner.formats.audit.findings import Fault, error, quoted, warning
from moetune.tuner.sources.spelling import MEASURE_COLUMNS

HIGHEST_ERROR = 0.1
FLAG_VALUES = {"run_1stage": ("0", "1"), "xbf16": ("0", "1"), "flat": ("0", "1", "2")}
NAME_COLUMNS = ("kernelName1", "kernelName2")
FILLED_COLUMNS = (*NAME_COLUMNS, *FLAG_VALUES, *MEASURE_COLUMNS)
# pandas reads these as blank too.
BLANKS = frozenset({"", "nan", "n/a", "na", "none", "null", "#n/a"})
BLANK_EFFECTS = {
    "kernelName1": "only a missing row leaves the choice to the engine",
    "kernelName2": "a two-stage row needs both kernels",
    "run_1stage": "AITER takes that for true",
}


def faults(rows: Iterable[TableRow]) -> Iterator[Fault]:
    for row in rows:
        if misfits := _misfits(row.cells):
            yield error(row.line, f"shifted or damaged cells: {'; '.join(misfits)}")
            continue
        if blank := _blank_columns(row):
            effects = [BLANK_EFFECTS[name] for name in blank if name in BLANK_EFFECTS]
            yield error(row.line, "; ".join([f"blank cells: {', '.join(blank)}", *effects]))
        if high := _high_errors(row.cells):
            yield warning(row.line, f"recorded error above {HIGHEST_ERROR:.0%}: {', '.join(high)}")


def runs_in_one_stage(row: TableRow) -> bool:
    return row.cells.get("run_1stage") == "1"


def is_own(kernel_name: str) -> bool:
    return kernel_name.startswith(OWN_KERNEL_PREFIX)


def could_name_a_kernel(cell: str) -> bool:
    return cell.isascii() and cell.isidentifier()


def is_blank(cell: str) -> bool:
    return cell.lower() in BLANKS


def _misfits(cells: Cells) -> list[str]:
    """The cells that hold what belongs in another kind of column."""
    misfits = []
    for name, cell in cells.items():
        if is_blank(cell):
            continue
        if name in FLAG_VALUES and cell not in FLAG_VALUES[name]:
            misfits.append(f"{name} holds {quoted(cell)}, not {' or '.join(FLAG_VALUES[name])}")
        elif name in MEASURE_COLUMNS and _number(cell) is None:
            misfits.append(f"{name} holds {quoted(cell)}, not a number")
        elif name in NAME_COLUMNS and not could_name_a_kernel(cell):
            misfits.append(f"{name} holds {quoted(cell)}, not a name")
    return misfits


def _blank_columns(row: TableRow) -> list[str]:
    has_one_kernel = runs_in_one_stage(row) or row.shape.kind == "router"
    return [
        name
        for name in FILLED_COLUMNS
        if name in row.cells
        and is_blank(row.cells[name])
        and not (name == "kernelName2" and has_one_kernel)
    ]


def _high_errors(cells: Cells) -> list[str]:
    high = []
    for name in ("err1", "err2"):
        number = _number(cell := cells.get(name, "")) or 0.0
        # With no percent sign, AITER's tuner writes a fraction.
        share = number / 100 if cell.endswith("%") or number > 1 else number
        if share > HIGHEST_ERROR:
            high.append(f"{name} is {share:.1%}")
    return high


def _number(cell: str) -> float | None:
    try:
        return float(cell.removesuffix("%"))
    except ValueError:
        return None
