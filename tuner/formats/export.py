"""The entry point of every export: choose the rows, then hand them to a backend's format."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pkgutil import resolve_name

from moetune.db import Database, Selection, Winner
from moetune.db.winners import top_rows
from moetune.kernels import backends
from moetune.kernels.backends.formats import Export, ExportRequest, Format, TableFile
from moetune.kernels.errors import InputError, MoetuneError
from moetune.kernels.matches import NothingFound, spelled
from moetune.kernels.shapes import RouterShape
from moetune.kernels.table import FMOE_HEADER
from moetune.kernels.table.writing import csv_bytes
from moetune.tuner.formats import export_warnings
from moetune.tuner.formats.barred_rows import without_barred, without_barred_copies
from moetune.tuner.formats.catalog import DATABASE_FORMATS, TRIALS, file_names
from moetune.tuner.results import active
from moetune.tuner.results.ambiguity import (
    alike_cards,
    format_of,
    kind_of,
    mixes_cards,
    only_backend,
    require_distinct_cards,
)
from moetune.tuner.results.engine_entries import with_stand_ins
from moetune.tuner.results.grouping import grouped
from moetune.tuner.results.rows import export_request


def export(
    database: Database,
    format_name: str | None,
    filters: Selection,
    *,
    merge: Sequence[tuple[str, bytes]] = (),
    patched: bool = False,
    shipped: bool = True,
) -> Export:
    """The selected winners or trials as files. With no format, the backend's own.

    `merge` holds more tables, as (name, content). `shipped` keeps the engine's own rows. No barred
    row is written, wherever it comes from. The same stored results always give the same bytes.
    Raises NothingFound for no rows, unless they are those of a label that has had some.
    """
    if format_name is not None and format_name not in file_names():
        raise InputError(f"{format_name!r} is not one of {', '.join(file_names())}", "format")
    active.check_filters(filters)
    if format_name in DATABASE_FORMATS:
        if merge:
            raise InputError(f"adds rows to a tuned table, not to {format_name}", "merge")
        return resolve_name(DATABASE_FORMATS[format_name].writer)(database, filters)

    filters = replace(filters, kind=kind_of(format_name))
    stored = active.installed(database.winners.table_rows(filters))
    usable = [row for row in stored if not row.failure]
    found = top_rows(usable, patched=patched)
    if is_emptied := not (backend := only_backend(found, format_name)):
        former = _former_rows(database, filters, format_name)
        if not former:
            raise NothingFound(_nothing_to_export(database, filters, format_name, stored))
        backend = former[0].target.backend
    stored, usable, found = (
        [row for row in rows if row.target.backend == backend] for rows in (stored, usable, found)
    )
    table_format = format_of(backend, filters.kind, format_name)
    if table_format is None:
        return export(database, TRIALS.name, replace(filters, backend=backend), merge=merge)
    if merge:
        _require_merge(table_format)
    if patched:
        _require_patched_tier(backend, found)
    warnings = [
        *export_warnings.of_sweep(database, filters.sweep_id),
        *export_warnings.of_import(database, filters.import_id),
        *export_warnings.failed_checks(stored, patched=patched),
    ]
    if (cards := alike_cards(found, table_format)) and mixes_cards(database, filters):
        warnings.append(export_warnings.of_mixed_cards(filters.label, cards))
        found = active.on_any_card(found)
    require_distinct_cards(found, table_format)

    bars = database.bars.standing()
    winners = with_stand_ins(active.active_winners(found), bars, warnings.append)
    imported = [row for row in usable if row.import_id]
    request = export_request(
        database, filters, former if is_emptied else winners, imported, shipped
    )
    # Such a folder hides the engine's own files. A label's must not change with later sweeps.
    if shipped and table_format.subfolders and not (request.shipped_table or filters.label):
        request = replace(request, shipped_table=database.sweeps.newest_shipped_table(backend))
    tables = [*_kept_baselines(usable), *(TableFile(*table) for table in merge)]
    request = replace(request, merge=tables, patched=patched)
    request = without_barred(request, backend, table_format, bars, warnings.append)
    if is_emptied:
        warnings.append(f"{filters.label} has no rows left, so the engine makes its own choices")
        request = replace(request, winners=())
    written = _written(table_format, request, may_be_empty=filters.label is not None)
    written = without_barred_copies(written, backend, bars, warnings.append)
    warnings += (
        *export_warnings.lost_to_peers(winners),
        *export_warnings.in_any_order(winners),
        *export_warnings.displaced(found, winners),
        *written.warnings,
        *export_warnings.audit_errors(written, table_format),
    )
    return replace(
        written,
        install=export_warnings.advice(winners) + written.install,
        warnings=tuple(dict.fromkeys(warnings)),
        folder=table_format.writes_folder,
        is_table=True,
    )


def check_merge(backend: str, kind: str, table: tuple[str, bytes]) -> None:
    """Raises InputError if a table cannot be merged into this backend's export."""
    table_format = _require_merge(format_of(backend, kind, None))
    with suppress(NothingFound):
        table_format.write(ExportRequest(winners=(), merge=[TableFile(*table)]))


def _former_rows(database: Database, filters: Selection, format_name: str | None) -> list[Winner]:
    """Rows that tell which table a label had, for one that has lost all that the filters name."""
    if filters.label is None or database.labels.release_of(filters.label) is None:
        return []
    rows = active.installed(database.winners.former_rows(filters))
    fitting = [row for row in rows if format_of(row.target.backend, filters.kind, format_name)]
    return [row for row in fitting if row.target.backend == fitting[0].target.backend]


def _nothing_to_export(
    database: Database, filters: Selection, format_name: str | None, stored: Sequence[Winner]
) -> str:
    if present := sorted({row.target.backend for row in stored if row.serves and not row.failure}):
        own = "; ".join(
            f"{name}'s go in {(format_of(name, filters.kind, None) or TRIALS).name}"
            for name in present
        )
        return f"there are no winners for the format {format_name}: {own}"
    kind = "router" if filters.kind == RouterShape.kind else "MoE"
    if barred := next(export_warnings.failed_checks(stored, patched=True), None):
        return f"no {kind} winner is left to export: {barred}"
    if named := active.named_filters(filters):
        return f"there are no {kind} winners with {spelled(named)}"
    if kind == "MoE" and database.winners.find(Selection(kind=RouterShape.kind)):
        return "there are no MoE winners, only routers; their format is router"
    remedy = (
        "sweep some with --with-router" if kind == "router" else "run a sweep or import a table"
    )
    return f"there are no {kind} winners yet; {remedy}"


def _kept_baselines(rows: Sequence[Winner]) -> Iterator[TableFile]:
    """The `--baseline` rows for the shapes on which a sweep found no winner."""
    for sweep_id, kept in grouped(rows, lambda row: row.kept_for).items():
        if sweep_id is not None:
            cells = [row.cells for row in kept]
            header = list(dict.fromkeys(name for row in cells for name in row))
            yield TableFile(f"the baseline of sweep {sweep_id}", csv_bytes(cells, header))


def _written(table_format: Format, request: ExportRequest, *, may_be_empty: bool) -> Export:
    """Run a format's writer. It can fail on a plug-in's bug, or on notes from a bundle."""
    try:
        return table_format.write(request)
    except NothingFound:
        if not may_be_empty:
            raise
        # A deployment that polls a label must get a table, or it keeps the one that it has.
        header = csv_bytes((), FMOE_HEADER)
        second = table_format.second_file_name
        spare = {second: header.decode()} if second else {}
        return Export({table_format.file_name: header}, table_format.install, spare_files=spare)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        reason = f"{type(error).__name__}: {error}"
        raise MoetuneError(
            f"these winners cannot be written as {table_format.name}: {reason}"
        ) from error


def _require_merge(table_format: Format | None) -> Format:
    if table_format is None or not table_format.takes_merge:
        what = f"{table_format.name}'s files" if table_format else TRIALS.name
        raise InputError(f"adds rows to a tuned table, not to {what}", "merge")
    return table_format


def _require_patched_tier(backend: str, found: Sequence[Winner]) -> None:
    if not backends.dialect(backend).has_patched_tier and not any(w.patched for w in found):
        able = " or ".join(each.name for each in backends.dialects() if each.has_patched_tier)
        raise InputError(
            f"is for the {able} backend, and these winners are {backend}'s", "patched"
        )
