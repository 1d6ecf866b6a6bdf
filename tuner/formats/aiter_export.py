"""One self-contained `tuned_fmoe.csv` for AITER, and what it takes for its rows to run."""

import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, groupby

from moetune.db import Origin, Winner
from moetune.kernels.backends.aiter import keys, names, rows, software
from moetune.kernels.shapes import MoeShape
from moetune.kernels.table import FMOE_HEADER, TableRow
from moetune.tuner.best import NothingFound, SeveralMatches
from moetune.tuner.formats import aiter_merge
from moetune.tuner.formats.aiter_table import lookup_key, read_aiter_table
from moetune.tuner.formats.protocol import Export, ExportRequest
from moetune.tuner.formats.tuned_csv import csv_bytes, fmoe_cells

SHOWN_CAPTURES = 5
_EP_WARNING = (
    "under expert parallelism the top-k that AITER looks up can be one off, by whether the engine "
    "adds a dummy slot. If the server still logs 'default for' these shapes, sweep that log"
)


def write(request: ExportRequest) -> Export:
    """Rows in order of precedence: measured, imported (newest table first), merged, shipped."""
    winners = [winner for winner in request.winners if winner.origin is Origin.MEASURED]
    _require_one_aiter(winners)
    warnings: list[str] = []
    decided = _measured_rows(winners, warnings)
    rowless = [row for row in decided if rows.is_heuristic(row.candidate)]
    measured = [row for row in decided if not rows.is_heuristic(row.candidate)]
    given = [*_imported_tables(request), *_merge_tables(request, warnings)]
    if not request.patched:
        given = _for_stock_aiter(given, warnings)
    shipped = _shipped_rows(request, winners, warnings)

    written = aiter_merge.merged([measured, *given, shipped], rowless)
    if not written:
        reason = "AITER's heuristic won everywhere" if rowless else "no row runs on stock AITER"
        raise NothingFound(f"there are no rows to write: {reason}")
    shipped_ids, given_ids = set(map(id, shipped)), set(map(id, chain(*given)))
    ours = [row for row in written if id(row) not in shipped_ids and not rows.is_fallback(row)]
    unmeasured = [row for row in ours if id(row) in given_ids]

    # Where the heuristic won, it should be reached too, but not at a row's expense.
    variables, conflicts = keys.needed_variables(map(_shape, (*ours, *rowless)))
    if conflicts:
        variables, conflicts = keys.needed_variables(map(_shape, ours))
    warnings += [*conflicts, *_capture_warnings(written, rowless, shipped_ids)]
    warnings += _version_warnings(written, unmeasured, winners)
    if any(_shape(row).ep > 1 for row in measured):
        warnings.append(_EP_WARNING)
    if winners:
        variables |= software.variables(winners[0].target.device.software)

    header = [*FMOE_HEADER, *rows.PATCH_COLUMNS * request.patched]
    header += [rows.TAG] * any(row.cells.get(rows.TAG) for row in written)
    content = csv_bytes((row.cells for row in written), header)
    install = _install(variables, measured, has_shipped=bool(shipped), patched=request.patched)
    return Export({"tuned_fmoe.csv": content}, install, tuple(dict.fromkeys(warnings)))


def _require_one_aiter(winners: Sequence[Winner]) -> None:
    stacks = dict.fromkeys(winner.target.device.software for winner in winners)
    if len(set(map(software.engine, stacks))) > 1:
        reason = (
            "the winners were measured on different versions of AITER, or under different "
            "variables, and one's rows do not hold for another"
        )
        raise SeveralMatches(reason, [{"software": stack} for stack in stacks])


def _measured_rows(winners: Sequence[Winner], warnings: list[str]) -> list[TableRow]:
    """The newest decision for each key, layer by layer."""
    newest: dict[tuple[object, ...], tuple[TableRow, str]] = {}
    for winner in winners:
        row, card = _row(winner), winner.target.device.name
        _, kept = newest.setdefault(lookup_key(row), (row, card))
        if kept != card:
            warnings.append(
                f"AITER cannot tell {kept} from {card}; where both are tuned, the newest is "
                "written. Choose one with the device filter"
            )
    order = sorted(newest, key=lambda key: (key[:2], key[3:], key[2]))
    return [newest[key][0] for key in order]


def _row(winner: Winner) -> TableRow:
    shape, device, cells = winner.shape, winner.target.device, winner.cells
    assert isinstance(shape, MoeShape)
    if winner.origin is Origin.MEASURED:
        cells = {name: str(cell) for name, cell in fmoe_cells(winner).items()}
        cells |= rows.dispatch_cells(shape, winner.candidate, device.arch, device.cu_num)
    line = winner.line or 0
    return TableRow(shape, winner.candidate, device.arch, device.cu_num, winner.us, line, cells)


def _imported_tables(request: ExportRequest) -> list[list[TableRow]]:
    imported = request.database.winners.imported_rows(request.filters)
    return [list(map(_row, table)) for _, table in groupby(imported, lambda row: row.import_id)]


def _merge_tables(request: ExportRequest, warnings: list[str]) -> Iterator[Sequence[TableRow]]:
    for name, content in request.merge:
        table = read_aiter_table(content, name)
        warnings += [f"{fault}; the row is left out" for fault in table.skipped]
        yield table.rows


def _for_stock_aiter(
    tables: Sequence[Sequence[TableRow]], warnings: list[str]
) -> list[Sequence[TableRow]]:
    if count := sum(rows.needs_patch(row.candidate) for row in chain(*tables)):
        warnings.append(
            f"{_counted(count)} from a patched table: without --patched their extra columns "
            "are dropped, and those with an unregistered tile are left out"
        )
    return [[row for row in table if row.cells[rows.EXTRA_TILE] == "0"] for table in tables]


def _shipped_rows(
    request: ExportRequest, winners: Sequence[Winner], warnings: list[str]
) -> list[TableRow]:
    """Those of the newest sweep's AITER, for the devices that the filters leave."""
    sweeps = sorted({w.sweep_id for w in winners if w.sweep_id is not None}, reverse=True)
    stored = filter(None, map(request.database.sweeps.shipped_table, sweeps))
    if not request.shipped or (content := next(stored, None)) is None:
        return []
    table = read_aiter_table(content, "AITER's shipped tables")
    warnings += [f"{fault}; the row is left out" for fault in table.skipped]
    filters, architectures = request.filters, {"", *(w.target.device.arch for w in winners)}
    return [
        row
        for row in table.rows
        if filters.cu_num in (None, row.cu_num)
        and (not filters.device or row.gfx in architectures)
    ]


def _capture_warnings(
    written: Sequence[TableRow], rowless: Sequence[TableRow], shipped_ids: Collection[int]
) -> list[str]:
    warnings = []
    for row, captor in aiter_merge.captured_lookups(written, rowless):
        if id(row) in shipped_ids and id(captor) in shipped_ids:
            continue  # as it is without this table
        shape, theirs = _shape(row), _shape(captor)
        if theirs.token == shape.token:
            found = f"ignores the activation, so the {theirs.activation} row"
        else:
            found = f"falls back to a smaller bucket, so the row for {theirs.token} tokens"
        lost = (
            "where the heuristic won" if rows.is_heuristic(row.candidate) else "from its own row"
        )
        warnings.append(
            f"AITER since August 2026 {found} captures the {shape.activation} lookup "
            f"of {shape} on {row.cu_num} CUs, {lost}"
        )
    if (more := len(warnings) - SHOWN_CAPTURES) > 0:
        warnings[SHOWN_CAPTURES:] = [f"{more} more are captured likewise; see `moetune check`"]
    return warnings


def _version_warnings(
    written: Sequence[TableRow], unmeasured: Sequence[TableRow], winners: Sequence[Winner]
) -> Iterator[str]:
    if winners and unmeasured:
        yield (
            f"{_counted(len(unmeasured))} imported or merged, and may name another AITER "
            "version's kernels; `moetune verify` tries them on this one"
        )
    overrides = Counter(
        names.overridden(_shape(row), row.candidate, run_1stage=row.cells["run_1stage"] == "1")
        for row in unmeasured
    )
    for instead, count in overrides.items():
        if instead:
            yield f"{_counted(count)} overridden since August 2026: {instead}"
    if clashing := aiter_merge.clashing_architectures(written):
        yield (
            f"an AITER that ignores the gfx column cannot load the same key for "
            f"{' and '.join(sorted(clashing))}; for one of those, export a single device"
        )


def _install(
    variables: Mapping[str, str], measured: Sequence[TableRow], *, has_shipped: bool, patched: bool
) -> str:
    holds = (
        "which it includes" if has_shipped else "which it lacks unless you import or merge them"
    )
    settings = "".join(
        f" {name}={shlex.quote(value)}" for name, value in sorted(variables.items())
    )
    sentences = [f"AITER reads this table in place of its shipped ones, {holds}."]
    if any(_shape(row).gate_mode == "interleave" for row in measured):
        sentences.append("Its a8w4 and a16w4 rows were measured with gate_mode='interleave'.")
    if patched:
        sentences.append(
            "It needs the patch: before the first MoE call, have each server process run "
            "moetune.kernels.aiter_patch.apply(os.environ['AITER_CONFIG_FMOE'])."
        )
    return " ".join([*sentences, f"Install it with: export AITER_CONFIG_FMOE={{path}}{settings}"])


def _shape(row: TableRow) -> MoeShape:
    assert isinstance(row.shape, MoeShape)
    return row.shape


def _counted(count: int) -> str:
    return "1 row is" if count == 1 else f"{count} rows are"
