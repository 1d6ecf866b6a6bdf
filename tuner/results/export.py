"""The entry point of every export: choose the winners, then hand them to a backend's format."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby
from pkgutil import resolve_name
from typing import NamedTuple

from moetune.db import Database, Origin, Selection, Winner
from moetune.kernels import backends
from moetune.kernels.backends.formats import Export, ExportRequest, Format, Measured, TableFile
from moetune.kernels.errors import InputError
from moetune.kernels.matches import NothingFound, SeveralMatches, spelled
from moetune.kernels.shapes import MoeShape, RouterShape
from moetune.kernels.table import TableRow
from moetune.tuner.results.catalog import DATABASE_FORMATS, TRIALS, file_names
from moetune.tuner.results.serving import check_filters, named_filters, row_key, serving


class Offer(NamedTuple):
    """An export that has something to hold."""

    format_name: str
    backend: str
    patched: bool = False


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
    check_filters(filters)
    if format_name in DATABASE_FORMATS:
        if merge:
            raise InputError(f"adds rows to a tuned table, not to {format_name}", "merge")
        return resolve_name(DATABASE_FORMATS[format_name].writer)(database, filters)

    filters = replace(filters, kind=_kind(format_name))
    found = database.winners.find(filters, patched=patched)
    filters = replace(filters, backend=_only_backend(database, found, format_name, filters))
    found = [winner for winner in found if winner.target.backend == filters.backend]
    table_format = _format(found[0].target.backend, found[0].shape.kind, format_name)
    if table_format is None:
        return export(database, TRIALS.name, filters, merge=merge)
    if merge and not table_format.takes_merge:
        raise InputError(
            f"adds rows to a tuned table, not to {table_format.name}'s files", "merge"
        )
    if patched:
        _require_patched_tier(found)

    winners = serving(found, by_card=table_format.names_cards)
    request = _request(database, filters, winners, shipped=shipped)
    tables = [TableFile(name, content) for name, content in merge]
    written = table_format.write(replace(request, merge=tables, patched=patched))
    warnings = dict.fromkeys([*_displaced(found, winners, table_format), *written.warnings])
    return replace(written, warnings=tuple(warnings), folder=table_format.writes_folder)


def offered(database: Database, filters: Selection) -> list[Offer]:
    """Each export that has something to hold: the tables first, then the trials."""
    check_filters(filters)
    offers = {Offer(TRIALS.name, target.backend) for target in database.trials.targets(filters)}
    found = database.winners.find(filters, patched=True)
    for backend, kind, patched in {(w.target.backend, w.shape.kind, w.patched) for w in found}:
        for each in backends.dialect(backend).formats():
            if each.kind == kind:
                offers |= {Offer(each.name, backend), Offer(each.name, backend, patched)}
    order = list(file_names())
    return sorted(offers, key=lambda offer: (order.index(offer.format_name), offer))


def _kind(format_name: str | None) -> str:
    formats = (each for dialect in backends.dialects() for each in dialect.formats())
    return next((each.kind for each in formats if each.name == format_name), MoeShape.kind)


def _format(backend: str, kind: str | None, name: str | None) -> Format | None:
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
        name for name in present if not format_name or _format(name, filters.kind, format_name)
    ]
    if not fitting:
        own = "; ".join(
            f"{name}'s go in {(_format(name, filters.kind, None) or TRIALS).name}"
            for name in present
        )
        raise NothingFound(f"there are no winners for the format {format_name}: {own}")
    if len(fitting) > 1:
        reason = "an export holds one backend's winners"
        raise SeveralMatches(reason, [{"backend": name} for name in fitting])
    return fitting[0]


def _nothing_to_export(database: Database, filters: Selection) -> str:
    kind = "router" if filters.kind == RouterShape.kind else "MoE"
    if named := named_filters(filters):
        return f"there are no {kind} winners with {spelled(named)}"
    if kind == "MoE" and database.winners.find(Selection(kind=RouterShape.kind)):
        return "there are no MoE winners, only routers; their format is router"
    remedy = (
        "sweep some with --with-router" if kind == "router" else "run a sweep or import a table"
    )
    return f"there are no {kind} winners yet; {remedy}"


def _require_patched_tier(found: Sequence[Winner]) -> None:
    backend = found[0].target.backend
    if not backends.dialect(backend).has_patched_tier and not any(w.patched for w in found):
        able = " or ".join(each.name for each in backends.dialects() if each.has_patched_tier)
        raise InputError(
            f"is for the {able} backend, and these winners are {backend}'s", "patched"
        )


def _request(
    database: Database, filters: Selection, winners: Sequence[Winner], *, shipped: bool
) -> ExportRequest:
    """What the database holds for these winners, as plain values."""
    measured = [winner for winner in winners if winner.origin is Origin.MEASURED]
    notes = cache(database.sweeps.layer_notes)
    imported = groupby(database.winners.imported_rows(filters), lambda row: row.import_id)
    sweeps = sorted({w.sweep_id for w in measured if w.sweep_id is not None}, reverse=True)
    shipped_tables = filter(None, map(database.sweeps.shipped_table, sweeps if shipped else ()))
    architectures = frozenset(winner.target.device.arch for winner in measured)
    return ExportRequest(
        winners=[_measured(w, notes(w.target, w.shape.layer())) for w in measured],
        imports=[[table_row(row) for row in table] for _, table in imported],
        shipped_table=next(shipped_tables, None),
        cu_num=filters.cu_num,
        architectures=architectures if filters.device else None,
    )


def _measured(winner: Winner, layer_notes: str | None) -> Measured:
    return Measured(
        winner.shape,
        winner.candidate,
        winner.target.device,
        winner.us or 0.0,
        winner.stage_us,
        winner.error,
        winner.is_default,
        layer_notes,
    )


def table_row(winner: Winner) -> TableRow:
    device = winner.target.device
    return TableRow(
        winner.shape,
        winner.candidate,
        device.arch,
        device.cu_num,
        winner.us,
        winner.line or 0,
        winner.cells,
        winner.target.backend,
        device.name,
    )


def _displaced(
    found: Sequence[Winner], written: Sequence[Winner], table_format: Format
) -> Iterator[str]:
    """A warning for each row that also stands for another card, or another workload."""
    if len(found) == len(written):
        return

    def place(winner: Winner) -> tuple[object, ...]:
        return row_key(winner), table_format.names_cards and winner.target.device.name

    holders = {place(winner): winner for winner in written}
    for winner in found:
        holder = holders.get(place(winner), winner)
        kept, card = holder.target.device.name, winner.target.device.name
        if card == kept and holder.shape != winner.shape:
            ours, theirs = vars(holder.shape), vars(winner.shape)
            differing = {name: value for name, value in ours.items() if value != theirs[name]}
            yield (
                f"two workloads share the key of {holder.shape}; "
                f"the newest is written ({spelled(differing)})"
            )
        elif card and card != kept:
            yield (
                f"the table cannot tell {kept} from {card}; where both are tuned, the newest is "
                "written. Choose one with the device filter"
            )
