"""The checks of a tuned CSV's rows that hold for every engine, for backends' audits to call."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping

from moetune.kernels.table.faults import Fault, error, quoted, warning
from moetune.kernels.table.rows import OWN_KERNEL_PREFIX, Cells, TableRow
from moetune.kernels.table.spelling import MEASURE_COLUMNS

HIGHEST_ERROR = 0.1
NAME_COLUMNS = ("kernelName1", "kernelName2")
# pandas reads these as blank too.
BLANKS = frozenset({"", "nan", "n/a", "na", "none", "null", "#n/a"})
BLANK_EFFECTS = {
    "kernelName1": "only a missing row leaves the choice to the engine",
    "kernelName2": "a two-stage row needs both kernels",
}

# The values that each of an engine's flag columns takes.
Flags = Mapping[str, Collection[int]]


def cell_faults(
    row: TableRow,
    *,
    one_kernel: bool,
    flags: Flags,
    effects: Mapping[str, str] = BLANK_EFFECTS,
    unread: Collection[str] = (),
) -> Iterator[Fault]:
    """Shifted and blank cells, and a high recorded error.

    `effects` say what a blank does. It does nothing in a column that is `unread`.
    """
    if misfits := _misfits(row.cells, flags):
        yield error(row.line, f"shifted or damaged cells: {'; '.join(misfits)}")
        return
    columns = (*NAME_COLUMNS[: 2 - one_kernel], *flags, *MEASURE_COLUMNS)
    filled = [name for name in columns if name not in unread]
    if blank := [name for name in filled if name in row.cells and is_blank(row.cells[name])]:
        said = [effects[name] for name in blank if name in effects]
        yield error(row.line, "; ".join([f"blank cells: {', '.join(blank)}", *said]))
    if high := _high_errors(row.cells):
        yield warning(row.line, f"recorded error above {HIGHEST_ERROR:.0%}: {', '.join(high)}")


def duplicate_keys(
    rows: Iterable[TableRow], key: Callable[[TableRow], Hashable] = TableRow.lookup_key
) -> Iterator[Fault]:
    first_of_key: dict[Hashable, TableRow] = {}
    for row in rows:
        if (first := first_of_key.setdefault(key(row), row)) is not row:
            yield error(row.line, f"duplicate key: line {first.line} has it too")


def unreached_tokens(rows: Iterable[TableRow], bucket: Callable[[int], int]) -> Iterator[Fault]:
    for row in rows:
        if (sought := bucket(token := row.shape.token)) != token:
            reason = f"no lookup reaches token {token}: such a call looks for the row of {sought}"
            yield error(row.line, reason)


def kernel_names(row: TableRow) -> list[str]:
    pair = (row.candidate.kernel_name1, row.candidate.kernel_name2)
    return [name for name in pair if not is_blank(name)]


def runs_in_one_stage(row: TableRow) -> bool:
    return row.cells.get("run_1stage") == "1"


def is_own(kernel_name: str) -> bool:
    return kernel_name.startswith(OWN_KERNEL_PREFIX)


def could_name_a_kernel(cell: str) -> bool:
    return cell.isascii() and cell.replace(":", "").isidentifier()


def is_blank(cell: str) -> bool:
    return cell.lower() in BLANKS


def _misfits(cells: Cells, flags: Flags) -> list[str]:
    """The cells that hold what belongs in another kind of column."""
    misfits = []
    for name, cell in cells.items():
        if is_blank(cell):
            continue
        if name in flags and cell not in (allowed := list(map(str, flags[name]))):
            misfits.append(f"{name} holds {quoted(cell)}, not {allowed[0]} to {allowed[-1]}")
        elif name in MEASURE_COLUMNS and _number(cell) is None:
            misfits.append(f"{name} holds {quoted(cell)}, not a number")
        elif name in NAME_COLUMNS and not could_name_a_kernel(cell):
            misfits.append(f"{name} holds {quoted(cell)}, not a name")
    return misfits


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
