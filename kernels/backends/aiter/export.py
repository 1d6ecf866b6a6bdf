"""Writes one self-contained `tuned_fmoe.csv` for AITER, with its install line and warnings."""

import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain

from moetune.kernels.backends.aiter import keys, merge, names, rows, software
from moetune.kernels.backends.aiter.table import is_number, read_aiter_table
from moetune.kernels.backends.formats import Export, ExportRequest, Measured, TableFile
from moetune.kernels.backends.plain_table import fmoe_cells, layer_order
from moetune.kernels.matches import NothingFound, SeveralMatches
from moetune.kernels.shapes import MoeShape
from moetune.kernels.table import FMOE_HEADER, TableRow
from moetune.kernels.table.writing import csv_bytes

FILE_NAME = "tuned_fmoe.csv"
SHOWN_CAPTURES = 5
_EP_WARNING = (
    "under expert parallelism the top-k that AITER looks up can be one off, by whether the engine "
    "adds a dummy slot. If the server still logs 'default for' these shapes, sweep that log"
)


def write(request: ExportRequest) -> Export:
    """The table. Measured rows go before imported (newest first), merged and shipped ones."""
    winners = request.winners
    _require_one_aiter(winners)
    warnings: list[str] = []
    decided = [_row(winner, request.patched) for winner in winners]
    decided.sort(key=lambda row: layer_order(row.lookup_key()))
    rowless = [row for row in decided if rows.is_heuristic(row.candidate)]
    measured = [row for row in decided if not rows.is_heuristic(row.candidate)]
    given = [*request.imports, *(_sound_rows(file, warnings) for file in request.merge)]
    if not request.patched:
        given = _for_stock_aiter(given, warnings)
    shipped = _shipped_rows(request, warnings)

    written = merge.merged([measured, *given, shipped], rowless)
    if not written:
        reason = "AITER's heuristic won everywhere" if rowless else "no row runs on stock AITER"
        raise NothingFound(f"there are no rows to write: {reason}")
    shipped_ids, given_ids = set(map(id, shipped)), set(map(id, chain(*given)))
    live = [row for row in written if not rows.is_fallback(row) and not rows.is_foreign(row)]
    ours = [row for row in live if id(row) not in shipped_ids]
    unmeasured = [row for row in ours if id(row) in given_ids]

    # The variables should also reach the keys where the heuristic won, unless that loses a row.
    variables, conflicts = keys.needed_variables(map(_shape, (*ours, *rowless)))
    if conflicts:
        variables, conflicts = keys.needed_variables(map(_shape, ours))
    warnings += [*conflicts, *_capture_warnings(written, rowless, shipped_ids)]
    warnings += _version_warnings(written, unmeasured, winners)
    if any(_shape(row).ep > 1 for row in measured):
        warnings.append(_EP_WARNING)
    if winners:
        variables |= software.variables(winners[0].device.software)

    content = _as_csv(written, patched=request.patched)
    install = _install(variables, measured, has_shipped=bool(shipped), patched=request.patched)
    return Export({FILE_NAME: content}, install, tuple(dict.fromkeys(warnings)))


def _require_one_aiter(winners: Sequence[Measured]) -> None:
    stacks = dict.fromkeys(winner.device.software for winner in winners)
    if len(set(map(software.engine, stacks))) > 1:
        reason = (
            "the winners were measured on different versions of AITER, or under different "
            "variables, and one's rows do not hold for another"
        )
        raise SeveralMatches(reason, [{"software": stack} for stack in stacks])


def _row(winner: Measured, patched: bool) -> TableRow:
    shape, device = winner.shape, winner.device
    assert isinstance(shape, MoeShape)
    measures = fmoe_cells(winner)
    cells = {name: str(measures[name]) for name in FMOE_HEADER}
    cells |= rows.dispatch_cells(shape, winner.candidate, device.arch, device.cu_num)
    # A stock winner has the flag only where its AITER reads this column.
    if patched or not winner.candidate.use_non_temporal_load:
        del cells[rows.NT]
    return TableRow(shape, winner.candidate, device.arch, device.cu_num, winner.us, 0, cells)


def _as_csv(written: Sequence[TableRow], *, patched: bool) -> bytes:
    """The rows under the union of their columns."""
    own = {*FMOE_HEADER, *rows.PATCH_COLUMNS, rows.TAG}
    others = [
        name for name in dict.fromkeys(chain(*(r.cells for r in written))) if name not in own
    ]
    header = [*FMOE_HEADER, *others, *(rows.PATCH_COLUMNS if patched else ())]
    if any(row.cells.get(rows.TAG) for row in written):
        header.append(rows.TAG)
    # AITER's own merge puts 0 where a table lacks a column, and a blank may count as true.
    zeros = {
        name: "0" for name in others if any(is_number(r.cells.get(name, "")) for r in written)
    }
    return csv_bytes(({**zeros, **vars(row.shape), **row.cells} for row in written), header)


def _sound_rows(file: TableFile, warnings: list[str]) -> Sequence[TableRow]:
    table = read_aiter_table(file)
    warnings += [f"{fault}; the row is left out" for fault in table.skipped]
    return table.rows


def _for_stock_aiter(
    tables: Sequence[Sequence[TableRow]], warnings: list[str]
) -> list[Sequence[TableRow]]:
    patched = (
        rows.needs_patch(row.candidate, reads_nt=row.cells[rows.NON_TEMPORAL] == "0")
        for row in chain(*tables)
    )
    if count := sum(patched):
        warnings.append(
            f"{_counted(count)} from a patched table: without --patched their extra columns "
            "are dropped, and those with an unregistered tile are left out"
        )
    return [[row for row in table if row.cells[rows.EXTRA_TILE] == "0"] for table in tables]


def _shipped_rows(request: ExportRequest, warnings: list[str]) -> list[TableRow]:
    """The rows that the newest sweep's AITER ships, for the devices that the filters leave."""
    if request.shipped_table is None:
        return []
    file = TableFile("AITER's shipped tables", request.shipped_table)
    return [
        row
        for row in _sound_rows(file, warnings)
        if request.cu_num in (None, row.cu_num)
        and (request.architectures is None or row.gfx in {"", *request.architectures})
    ]


def _capture_warnings(
    written: Sequence[TableRow], rowless: Sequence[TableRow], shipped_ids: Collection[int]
) -> list[str]:
    warnings = []
    for row, captor in merge.captured_lookups(written, rowless):
        if id(row) in shipped_ids and id(captor) in shipped_ids:
            continue  # AITER does the same without this table.
        shape, theirs = _shape(row), _shape(captor)
        if theirs.token == shape.token:
            found = f"ignores the activation, so the {theirs.activation} row"
        else:
            found = f"falls back to a smaller bucket, so the row for {theirs.token} tokens"
        lost = (
            "where the heuristic won" if rows.is_heuristic(row.candidate) else "from its own row"
        )
        warnings.append(
            f"AITER v0.1.20 {found} captures the {shape.activation} lookup "
            f"of {shape} on {row.cu_num} CUs, {lost}"
        )
    if (more := len(warnings) - SHOWN_CAPTURES) > 0:
        verb = "is" if more == 1 else "are"
        warnings[SHOWN_CAPTURES:] = [f"{more} more {verb} captured likewise; see `moetune check`"]
    return warnings


def _version_warnings(
    written: Sequence[TableRow], unmeasured: Sequence[TableRow], winners: Sequence[Measured]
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
            yield f"{_counted(count)} overridden by AITER v0.1.20 and later: {instead}"
    if clashing := merge.clashing_architectures(written):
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
