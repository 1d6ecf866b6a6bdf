"""When rows cannot go into one table, and which exports of a label a change would break."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import NamedTuple

from moetune.db import Database, Origin, Selection, Winner
from moetune.db.values import rules_of
from moetune.kernels import backends
from moetune.kernels.backends.formats import ExportRequest, Format
from moetune.kernels.errors import MoetuneError
from moetune.kernels.matches import SeveralMatches, spelled
from moetune.kernels.shapes import MoeShape, Shape
from moetune.tuner.results.active import installed, on_any_card, require_one_backend
from moetune.tuner.results.grouping import grouped
from moetune.tuner.results.rows import measured


class _Export(NamedTuple):
    """An export of a label, by its filters."""

    format: str | None
    backend: str | None
    device: str | None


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


def only_backend(rows: Iterable[Winner], format_name: str | None) -> str | None:
    """The one backend whose rows a format can hold, if there is any. Raises SeveralMatches."""
    present = {(row.target.backend, row.shape.kind) for row in rows}
    fitting = [
        name for name, kind in present if not format_name or format_of(name, kind, format_name)
    ]
    require_one_backend(fitting, "an export holds one backend's winners")
    return next(iter(fitting), None)


def alike_cards(rows: Iterable[Winner], table_format: Format) -> list[str]:
    """The names of some cards among these rows that the format would give the same key."""
    cards = {row.target.device for row in rows if row.target.device.name}
    for _, alike in sorted(grouped(cards, lambda card: (card.arch, card.cu_num)).items()):
        if not table_format.names_cards and len(names := sorted({c.name for c in alike})) > 1:
            return names
    return []


def require_distinct_cards(rows: Iterable[Winner], table_format: Format) -> None:
    """Raises SeveralMatches for two cards that the format would give the same key."""
    if names := alike_cards(rows, table_format):
        reason = f"a table cannot tell {' from '.join(names)}"
        raise SeveralMatches(reason, [{"device": name} for name in names])


def mixes_cards(database: Database, filters: Selection) -> bool:
    """Whether the selected rows are an old label's, whose table took the newest of any card."""
    return filters.label is not None and database.labels.is_inherited(filters.label)


def file_of(winner: Winner) -> tuple[str, str, Shape] | None:
    """What names a measured winner's file, if its engine reads one file for several layers."""
    rules = rules_of(winner.target.backend)
    if winner.origin is not Origin.MEASURED or not rules.columns_not_in_file_name:
        return None
    return rules.name, winner.target.device.name, rules.table_key(winner.shape.layer())


def conflicts(
    before: Sequence[Winner], after: Sequence[Winner], *, was_mixed: bool = False
) -> Iterator[str]:
    """What would stop working if a label's rows changed so. Only the first export is named.

    If the label `was_mixed`, two cards with one key did not make its exports ambiguous.
    """
    old, new = _samples(before), _samples(after)
    for export in _exports(old):
        reason = _why_ambiguous(export, new)
        if reason and not _why_ambiguous(export, old, mixes=was_mixed):
            filters = {name: value for name, value in export._asdict().items() if value}
            which = f"its export with {spelled(filters)}" if filters else "its export"
            yield f"{which} would become ambiguous: {reason}"
            break
    shared = _layers_by_file(before)
    for file, layers in _layers_by_file(after).items():
        if len(layers) > 1 and not layers <= shared.get(file, set()):
            named = " and ".join(sorted(str(layer).partition(", ")[2] for layer in layers))
            yield f"two layers would share one of {file[0]}'s files: {named}"


def clashing(serving: Sequence[Winner], dormant: Iterable[Winner]) -> Iterator[Winner]:
    """The `dormant` rows that would be a conflict if they came to serve beside the others."""

    def kind(row: Winner) -> Hashable:
        return row.target, row.shape.kind, file_of(row) and row.shape.layer()

    present = {kind(row): row for row in serving if row.serves}
    samples = list(present.values())
    for key, rows in grouped(dormant, kind).items():
        if key not in present and any(conflicts(samples, [*samples, rows[0]])):
            yield from rows


def _samples(rows: Sequence[Winner]) -> list[Winner]:
    """One row of each target and kind, which is all that makes an export ambiguous."""
    live = (row for row in rows if row.serves)
    return installed({(row.target, row.shape.kind): row for row in live}.values())


def _exports(rows: Sequence[Winner]) -> Iterator[_Export]:
    """Each export that gives some of these rows, those with the fewest filters first."""
    found: set[tuple[str | None, ...]] = set()
    for row in rows:
        backend, device, kind = row.target.backend, row.target.device, row.shape.kind
        names = [each.name for each in backends.dialect(backend).formats() if each.kind == kind]
        formats = [None, *names] if kind == MoeShape.kind else names
        found.update(product(formats, (None, backend), (None, device.arch, device.name)))
    by_length = sorted(found, key=lambda filters: (sum(map(bool, filters)), str(filters)))
    return (_Export(*filters) for filters in by_length)


def _why_ambiguous(export: _Export, rows: Sequence[Winner], *, mixes: bool = False) -> str | None:
    kind = kind_of(export.format)
    rows = [
        row
        for row in rows
        if row.shape.kind == kind
        and export.backend in (None, row.target.backend)
        and export.device in (None, "", row.target.device.arch, row.target.device.name)
    ]
    with suppress(MoetuneError):  # Any other fault is the export's to report.
        try:
            backend = only_backend(rows, export.format)
            if backend and (table_format := format_of(backend, kind, export.format)):
                own = [row for row in rows if row.target.backend == backend]
                require_distinct_cards(on_any_card(own) if mixes else own, table_format)
                table_format.write(ExportRequest([measured(row) for row in own if row.sweep_id]))
        except SeveralMatches as several:
            choices = ", ".join(map(spelled, several.choices))
            return f"{several.reason.partition('; add the filters')[0]} ({choices})"
    return None


def _layers_by_file(rows: Sequence[Winner]) -> dict[tuple[str, str, Shape], set[Shape]]:
    files = grouped(rows, file_of).items()
    return {file: {row.shape.layer() for row in own} for file, own in files if file}
