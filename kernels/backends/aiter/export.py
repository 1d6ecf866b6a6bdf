"""Writes AITER's two self-contained tables, with their install line and warnings."""

import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from moetune.kernels import buckets
from moetune.kernels.backends.aiter import keys, limits, merge, names, rows, software
from moetune.kernels.backends.aiter.table import is_limit_table, is_number, read_aiter_table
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


class _Merged(NamedTuple):
    """The rows of both tables. `ours` are the live ones that AITER does not ship."""

    ordinary: list[TableRow]
    clamped: list[TableRow]
    ours: list[TableRow]
    rowless: list[TableRow]
    has_shipped: bool
    variables: dict[str, str]
    warnings: tuple[str, ...]


def write(request: ExportRequest) -> Export:
    """`tuned_fmoe.csv`, and the table for clamped SiLU if the request has a say in that."""
    tables = _merged(request)
    needs_limits = any(limits.has_own_table(row.shape) for row in (*tables.ours, *tables.rowless))
    if not tables.ordinary and not (needs_limits and tables.clamped):
        won = "AITER's heuristic won everywhere"
        reason = won if tables.rowless else "no row runs on stock AITER"
        raise NothingFound(f"there are no rows to write: {reason}")
    files = {FILE_NAME: _as_csv(tables.ordinary, patched=request.patched)}
    clamped = _as_csv(tables.clamped, patched=False, tagged=True)
    # A table with no row would only take AITER's shipped rows away.
    places = {keys.TABLE_VARIABLE: "{path}"} if tables.ordinary else {}
    if needs_limits:
        files[limits.FILE_NAME] = clamped
        places[limits.VARIABLE] = f"{{{limits.FILE_NAME}}}"
    install = _install(places, tables, patched=request.patched)
    spare = {} if needs_limits else {limits.FILE_NAME: clamped.decode()}
    return Export(files, install, tables.warnings, spare_files=spare)


def write_limit_table(request: ExportRequest) -> Export:
    """The table for clamped SiLU alone. It may be empty, so that a deployment can poll it."""
    tables = _merged(request)
    content = _as_csv(tables.clamped, patched=False, tagged=True)
    install = _install({limits.VARIABLE: "{path}"}, tables, patched=False)
    return Export({limits.FILE_NAME: content}, install, tables.warnings)


def server_variables(files: Mapping[str, bytes]) -> dict[str, str]:
    """The variables that make a server read these tables, which are given by path."""
    variables = {}
    for path, content in files.items():
        is_clamped = path.endswith(limits.FILE_NAME) or is_limit_table(TableFile(path, content))
        variables[limits.VARIABLE if is_clamped else keys.TABLE_VARIABLE] = path
    return variables


def _merged(request: ExportRequest) -> _Merged:
    """Measured rows go before imported (newest first), merged and shipped ones."""
    winners = request.winners
    _require_one_aiter(winners)
    warnings: list[str] = []
    decided = [_row(winner, request.patched) for winner in winners]
    given = [*request.imports, *(_sound_rows(file, warnings) for file in request.merge)]
    given = _without_refused(given, warnings)
    if not request.patched:
        given = _for_stock_aiter(given, warnings)
    shipped = _shipped_rows(request, warnings)
    shipped_ids, given_ids = set(map(id, shipped)), set(map(id, chain(*given)))

    outranked = merge.outranked_by_clamps([*decided, *chain(*given), *shipped])
    warnings += _outranked_warnings([row for row in outranked if id(row) not in shipped_ids])
    dropped = set(map(id, outranked))
    decided, *others = (
        [row for row in table if id(row) not in dropped] for table in (decided, *given, shipped)
    )
    # Layers with different limits may share a row too, and then the newest takes it.
    decided = list({rows.key_of(row): row for row in reversed(decided)}.values())
    decided.sort(key=lambda row: layer_order(row.lookup_key()))
    rowless = [row for row in decided if rows.is_heuristic(row.candidate)]
    measured = [row for row in decided if not rows.is_heuristic(row.candidate)]

    written = merge.merged([measured, *others], rowless)
    ordinary = [row for row in written if not limits.has_own_table(row.shape)]
    clamped = [row for row in written if limits.has_own_table(row.shape)]
    live = [row for row in written if not rows.is_fallback(row) and not rows.is_foreign(row)]
    ours = [row for row in live if id(row) not in shipped_ids]
    unmeasured = [row for row in ours if id(row) in given_ids]

    # The variables should also reach the keys where the heuristic won, unless that loses a row.
    variables, conflicts = keys.needed_variables(map(_shape, (*ours, *rowless)))
    if conflicts:
        variables, conflicts = keys.needed_variables(map(_shape, ours))
    plainly_rowless = [row for row in rowless if not limits.has_own_table(row.shape)]
    warnings += [*conflicts, *_capture_warnings(ordinary, plainly_rowless, shipped_ids)]
    warnings += _version_warnings(ordinary, unmeasured, winners)
    if any(_shape(row).ep > 1 for row in measured):
        warnings.append(_EP_WARNING)
    if winners:
        variables |= software.variables(winners[0].device.software)
    unique = tuple(dict.fromkeys(warnings))
    return _Merged(ordinary, clamped, ours, rowless, bool(shipped), variables, unique)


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


def _as_csv(written: Sequence[TableRow], *, patched: bool, tagged: bool = False) -> bytes:
    """The rows under the union of their columns."""
    own = {*FMOE_HEADER, *rows.PATCH_COLUMNS, rows.TAG}
    others = [
        name for name in dict.fromkeys(chain(*(r.cells for r in written))) if name not in own
    ]
    header = [*FMOE_HEADER, *others, *(rows.PATCH_COLUMNS if patched else ())]
    if tagged or any(row.cells.get(rows.TAG) for row in written):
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


def _without_refused(
    tables: Sequence[Sequence[TableRow]], warnings: list[str]
) -> list[Sequence[TableRow]]:
    kept: list[Sequence[TableRow]] = [
        [row for row in table if not limits.is_refused(row.shape, row.candidate)]
        for table in tables
    ]
    if count := sum(map(len, tables)) - sum(map(len, kept)):
        warnings.append(
            f"{_counted(count)} left out, since AITER would raise: {limits.NEEDS_UNSPLIT_CK}"
        )
    return kept


def _outranked_warnings(outranked: Sequence[TableRow]) -> list[str]:
    if not outranked:
        return []
    return [
        f"{_counted(len(outranked))} left out, such as that for {outranked[0].shape}: AITER would "
        "use it for a clamped layer of the same key too. To serve both, export each model alone"
    ]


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
    """The rows that the newest sweep's AITER ships, for the devices that the filters leave.

    A few are for token counts that no lookup reaches. Those would only fail `moetune check`.
    """
    if request.shipped_table is None:
        return []
    file = TableFile("AITER's shipped tables", request.shipped_table)
    return [
        row
        for row in _sound_rows(file, warnings)
        if buckets.round_up(row.shape.token) == row.shape.token
        and request.cu_num in (None, row.cu_num)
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


def _install(places: Mapping[str, str], tables: _Merged, *, patched: bool) -> str:
    """`places` has each table's variable, with the placeholder for its path."""
    holds = "which it includes"
    if not tables.has_shipped:
        holds = "which it lacks unless you import or merge them"
    quoted = {name: shlex.quote(value) for name, value in sorted(tables.variables.items())}
    settings = " ".join(f"{name}={value}" for name, value in {**places, **quoted}.items())
    sentences = []
    if keys.TABLE_VARIABLE in places:
        sentences.append(f"AITER reads this table in place of its shipped ones, {holds}.")
    if limits.VARIABLE in places:
        sentences.append(
            f"For clamped FP8 layers, AITER reads {limits.FILE_NAME} in place of its shipped "
            f"rows, {holds}."
        )
    if any(_shape(row).gate_mode == "interleave" for row in tables.ours):
        sentences.append("Its a8w4 and a16w4 rows were measured with gate_mode='interleave'.")
    if patched:
        sentences.append(
            "It needs the patch: before the first MoE call, have each server process run "
            "moetune.kernels.aiter_patch.apply(os.environ['AITER_CONFIG_FMOE'])."
        )
    return " ".join([*sentences, f"Install it with: export {settings}"])


def _shape(row: TableRow) -> MoeShape:
    assert isinstance(row.shape, MoeShape)
    return row.shape


def _counted(count: int) -> str:
    return "1 row is" if count == 1 else f"{count} rows are"
