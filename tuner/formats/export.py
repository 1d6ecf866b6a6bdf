"""The entry point of every export: choose the winners, then hand them to a format's writer."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from typing import NamedTuple

from moetune.db import Database, Selection, Winner
from moetune.kernels.backends import dialect
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape, RouterShape
from moetune.tuner import best
from moetune.tuner.best import NothingFound, SeveralMatches
from moetune.tuner.formats import FORMATS, WRITERS
from moetune.tuner.formats.protocol import Export, ExportRequest, Writer
from moetune.tuner.formats.trials_csv import write_trials


class Offer(NamedTuple):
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

    The same stored results always give the same bytes. Raises NothingFound for no rows.
    """
    if format_name is not None and format_name not in FORMATS:
        raise InputError(f"{format_name!r} is not one of {', '.join(FORMATS)}", "format")
    best.check_filters(filters)
    if merge and format_name == "trials":
        raise InputError("adds rows to a tuned table, not to trials", "merge")
    if format_name == "trials":
        return write_trials(database, filters)

    kind = RouterShape.kind if format_name == "router" else MoeShape.kind
    filters = replace(filters, kind=kind)
    found = database.winners.find(filters, patched=patched)
    backend = _only_backend(database, found, format_name, filters)
    format_name = format_name or dialect(backend).export_format
    if format_name == "trials":
        return write_trials(database, replace(filters, backend=backend))
    if merge and format_name == "vllm":
        raise InputError("adds rows to a tuned table, not to vLLM's files", "merge")
    if patched and backend != "aiter":
        raise InputError(f"is for the aiter backend, and these winners are {backend}'s", "patched")

    found = [winner for winner in found if winner.target.backend == backend]
    winners = best.serving(found)
    filters = replace(filters, backend=backend)
    request = ExportRequest(
        database, backend, filters, tuple(winners), tuple(merge), patched, shipped
    )
    written = _writer(format_name, backend)(request)
    warnings = (*_shared_keys(found, winners), *written.warnings)
    return replace(written, warnings=warnings, folder=format_name == "vllm")


def offered(database: Database, filters: Selection) -> list[Offer]:
    """Each export that has something to hold: the tables first, then the trials."""
    best.check_filters(filters)
    offers: dict[Offer, None] = {}
    for winner in database.winners.find(filters, patched=True):
        backend = winner.target.backend
        is_router = winner.shape.kind == RouterShape.kind
        format_name = "router" if is_router else dialect(backend).export_format
        offers[Offer(format_name, backend)] = None
        offers[Offer(format_name, backend, winner.patched)] = None
    for target in database.trials.targets(filters):
        offers[Offer("trials", target.backend)] = None
    return sorted(offers, key=lambda offer: (FORMATS.index(offer.format_name), offer))


def _only_backend(
    database: Database, found: Sequence[Winner], format_name: str | None, filters: Selection
) -> str:
    present = sorted({winner.target.backend for winner in found})
    if not present:
        raise NothingFound(_nothing_to_export(database, filters))
    fitting = [
        name for name in present if format_name in (None, "router", dialect(name).export_format)
    ]
    if not fitting:
        own = "; ".join(f"{name}'s go in {dialect(name).export_format}" for name in present)
        raise NothingFound(f"there are no winners for the format {format_name}: {own}")
    if len(fitting) > 1:
        reason = "an export holds one backend's winners"
        raise SeveralMatches(reason, [{"backend": name} for name in fitting])
    return fitting[0]


def _nothing_to_export(database: Database, filters: Selection) -> str:
    kind = "router" if filters.kind == RouterShape.kind else "MoE"
    if named := best.named_filters(filters):
        return f"there are no {kind} winners with {best.spelled(named)}"
    if kind == "MoE" and database.winners.find(Selection(kind=RouterShape.kind)):
        return "there are no MoE winners, only routers; their format is router"
    remedy = (
        "sweep some with --with-router" if kind == "router" else "run a sweep or import a table"
    )
    return f"there are no {kind} winners yet; {remedy}"


def _shared_keys(found: Sequence[Winner], written: Sequence[Winner]) -> list[str]:
    """A warning for each key whose row stands for other workloads too."""
    if len(found) == len(written):
        return []
    newest = {(best.row_key(w), w.target.device.name): w.shape for w in written}
    warnings = []
    for winner in found:
        shape = newest.get((best.row_key(winner), winner.target.device.name), winner.shape)
        if shape != winner.shape:
            theirs = winner.shape.columns()
            differing = {k: value for k, value in shape.columns().items() if value != theirs[k]}
            warnings.append(
                f"two workloads share the key of {shape}; "
                f"the newest is written ({best.spelled(differing)})"
            )
    return list(dict.fromkeys(warnings))


def _writer(format_name: str, backend: str) -> Writer:
    module, name = WRITERS.get(f"{format_name} {backend}", WRITERS[format_name]).split(":")
    return getattr(import_module(module), name)
