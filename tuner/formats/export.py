"""The entry point of every export: choose the winners, then hand them to a backend's format."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pkgutil import resolve_name

from moetune.db import Database, Selection, ShapeState, Winner
from moetune.kernels import backends
from moetune.kernels.backends.formats import Export, ExportRequest, Format, TableFile
from moetune.kernels.errors import InputError, MoetuneError
from moetune.kernels.matches import NothingFound, spelled
from moetune.kernels.shapes import MoeShape, RouterShape
from moetune.kernels.table.writing import csv_bytes
from moetune.tuner.formats import export_warnings
from moetune.tuner.formats.catalog import DATABASE_FORMATS, TRIALS, file_names
from moetune.tuner.results import active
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

    `merge` holds more tables, as (name, content). `shipped` keeps the engine's own rows.
    The same stored results always give the same bytes. Raises NothingFound for no rows.
    """
    if format_name is not None and format_name not in file_names():
        raise InputError(f"{format_name!r} is not one of {', '.join(file_names())}", "format")
    active.check_filters(filters)
    if format_name in DATABASE_FORMATS:
        if merge:
            raise InputError(f"adds rows to a tuned table, not to {format_name}", "merge")
        return resolve_name(DATABASE_FORMATS[format_name].writer)(database, filters)

    filters = replace(filters, kind=kind_of(format_name))
    found = database.winners.find(filters, patched=patched)
    filters = replace(filters, backend=_only_backend(database, found, format_name, filters))
    found = [winner for winner in found if winner.target.backend == filters.backend]
    table_format = format_of(found[0].target.backend, found[0].shape.kind, format_name)
    if table_format is None:
        return export(database, TRIALS.name, filters, merge=merge)
    if merge:
        _require_merge(table_format)
    if patched:
        _require_patched_tier(found)

    winners = active.active_winners(found, by_card=table_format.names_cards)
    imported = database.winners.imported_rows(filters)
    request = export_request(database, filters, winners, imported, shipped=shipped)
    tables = [*_kept_baselines(database, filters), *(TableFile(*table) for table in merge)]
    written = _written(table_format, replace(request, merge=tables, patched=patched))
    warnings = (
        *export_warnings.of_sweep(database, filters.sweep_id),
        *export_warnings.failed_checks(winners, imported),
        *export_warnings.lost_to_peers(winners),
        *export_warnings.in_any_order(winners),
        *export_warnings.displaced(found, winners, table_format),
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


def kind_of(format_name: str | None) -> str:
    """The kind of shape that a format holds."""
    formats = (each for dialect in backends.dialects() for each in dialect.formats())
    return next((each.kind for each in formats if each.name == format_name), MoeShape.kind)


def format_of(backend: str, kind: str | None, name: str | None) -> Format | None:
    """The backend's format of that name, or with no name its first for that kind of shape."""
    formats = backends.dialect(backend).formats()
    return next(
        (each for each in formats if each.kind == kind and name in (None, each.name)), None
    )


def _only_backend(
    database: Database, found: Sequence[Winner], format_name: str | None, filters: Selection
) -> str:
    present = sorted({winner.target.backend for winner in found})
    if not present:
        raise NothingFound(_nothing_to_export(database, filters))
    fitting = [
        name for name in present if not format_name or format_of(name, filters.kind, format_name)
    ]
    if not fitting:
        own = "; ".join(
            f"{name}'s go in {(format_of(name, filters.kind, None) or TRIALS).name}"
            for name in present
        )
        raise NothingFound(f"there are no winners for the format {format_name}: {own}")
    active.require_one_backend(fitting, "an export holds one backend's winners")
    return fitting[0]


def _nothing_to_export(database: Database, filters: Selection) -> str:
    kind = "router" if filters.kind == RouterShape.kind else "MoE"
    if named := active.named_filters(filters):
        return f"there are no {kind} winners with {spelled(named)}"
    if kind == "MoE" and database.winners.find(Selection(kind=RouterShape.kind)):
        return "there are no MoE winners, only routers; their format is router"
    remedy = (
        "sweep some with --with-router" if kind == "router" else "run a sweep or import a table"
    )
    return f"there are no {kind} winners yet; {remedy}"


def _kept_baselines(database: Database, filters: Selection) -> Iterator[TableFile]:
    """The `--baseline` rows for the shapes on which a selected sweep found no winner."""
    labelled = database.history.labels().get(filters.label, []) if filters.label else []
    for sweep_id in [filters.sweep_id] if filters.sweep_id else labelled:
        if not database.sweeps.get(sweep_id).failed_shapes:
            continue
        from moetune.tuner.sweep.request import baseline_rows  # That package is slow to import.

        stored = database.sweeps.options(sweep_id)
        failed = [
            part.shape
            for part in database.sweeps.progress(sweep_id)
            if part.state is ShapeState.FAILED and part.shape.kind == filters.kind
        ]
        if cells := [row.cells for row in baseline_rows(stored, failed)]:
            header = list(dict.fromkeys(name for row in cells for name in row))
            yield TableFile(f"the baseline of sweep {sweep_id}", csv_bytes(cells, header))


def _written(table_format: Format, request: ExportRequest) -> Export:
    """Run a format's writer. It can fail on a plug-in's bug, or on notes from a bundle."""
    try:
        return table_format.write(request)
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


def _require_patched_tier(found: Sequence[Winner]) -> None:
    backend = found[0].target.backend
    if not backends.dialect(backend).has_patched_tier and not any(w.patched for w in found):
        able = " or ".join(each.name for each in backends.dialects() if each.has_patched_tier)
        raise InputError(
            f"is for the {able} backend, and these winners are {backend}'s", "patched"
        )
