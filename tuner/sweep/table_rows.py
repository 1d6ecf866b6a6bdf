"""The rows of `--try` and `--baseline` tables that belong to a sweep's shapes."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from moetune.db import Target
from moetune.kernels import backends
from moetune.kernels.backends.formats import TunedTable
from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import Shape
from moetune.kernels.table import TableRow
from moetune.tuner.results.grouping import grouped
from moetune.tuner.sources import Notice
from moetune.tuner.sweep.request import Rows

Tried = Sequence[tuple[Shape, Candidate]]


class NamedRow(NamedTuple):
    """A table's row, and the candidate that it asks for."""

    row: TableRow
    candidate: Candidate


def named_rows(table: TunedTable) -> tuple[list[NamedRow], list[InputError]]:
    """The rows that name a candidate, and an error for each damaged one."""
    rows, faults = table.tuned_rows()
    named = []
    for row in rows:
        try:
            if candidate := backends.dialect_of(row).candidate_of(row):
                named.append(NamedRow(row, candidate))
        except InputError as error:
            faults.append(error.at(source=table.source, line=row.line))
    return named, faults


def read_tries(tries: Sequence[TunedTable], notice: Notice) -> list[Tried]:
    """The candidates of each table and card. A damaged row is passed over, with a warning."""
    groups: defaultdict[Hashable, list[tuple[Shape, Candidate]]] = defaultdict(list)
    for place, table in enumerate(tries):
        named, faults = named_rows(table)
        if not named:
            raise faults[0] if faults else InputError("has no rows to try", source=table.source)
        for fault in faults:
            notice(f"warning: not tried: {fault}")
        for row, candidate in named:
            groups[place, row.device_name].append((row.shape, candidate))
    return list(groups.values())


def read_baseline(table: TunedTable | None) -> list[NamedRow]:
    """A baseline's rows. A damaged one is refused, since its gain would be over another row."""
    named, faults = named_rows(table) if table else ([], [])
    if faults:
        raise faults[0]
    return named


def requested_rows(
    tries: Sequence[Tried], targets: Mapping[Shape, Target], notice: Notice
) -> Rows:
    """Each planned shape's rows to try, whatever device they are for."""
    requested: defaultdict[Shape, dict[Candidate, None]] = defaultdict(dict)
    for pairs, (backend, shapes) in product(tries, _by_backend(targets).items()):
        layers: defaultdict[Hashable, dict[int, list[Candidate]]] = defaultdict(dict)
        for shape, candidate in pairs:
            layers[_layer_key(shape, backend)].setdefault(shape.token, []).append(candidate)
        for shape in shapes:
            found = layers[_layer_key(shape, backend)].get(shape.token, [])
            if backend.columns_not_in_file_name:  # Such a file has an entry for every token count.
                by_token = layers[_layer_key(backend.table_key(shape), backend)]
                nearest = backend.serving_bucket(shape.token, by_token)
                found = found + by_token.get(nearest or 0, [])
            for candidate in found:
                requested[shape][candidate] = None
    if tries and not requested:
        notice("none of the rows to try is for a shape of this sweep")
    return {shape: tuple(candidates) for shape, candidates in requested.items()}


def serving_rows(
    named: Sequence[NamedRow], targets: Mapping[Shape, Target]
) -> dict[Shape, NamedRow]:
    """For each planned shape, the row that its engine would look up in a table."""
    serving = {}
    for backend, shapes in _by_backend(targets).items():
        device = targets[shapes[0]].device
        layers: defaultdict[Hashable, dict[int, NamedRow]] = defaultdict(dict)
        for each in named:
            if backend.is_for(each.row, device):  # The first row of a key wins.
                layers[_layer_key(each.row.shape, backend)].setdefault(each.row.shape.token, each)
        for shape in shapes:
            by_token = layers[_layer_key(backend.table_key(shape), backend)]
            if token := backend.serving_bucket(shape.token, by_token):
                serving[shape] = by_token[token]
    return serving


def require_launchable(
    baseline: Mapping[Shape, NamedRow], targets: Mapping[Shape, Target], source: str | None
) -> None:
    """Refuse a baseline's row that cannot run, since that shape's gain would be over another."""
    for shape, (row, _) in baseline.items():
        for table_format in backends.dialect(targets[shape].backend).formats():
            if table_format.kind == shape.kind and (reason := table_format.why_unlaunchable(row)):
                raise InputError(f"cannot run: {reason}", "baseline", row.line, source)


def _layer_key(shape: Shape, backend: Dialect) -> Hashable:
    """What a backend's tables tell a shape's row apart by, less its token count."""
    variant = backend.row_variant(backend.table_key(shape))
    return *{**shape.key(), "token": None}.items(), variant


def _by_backend(targets: Mapping[Shape, Target]) -> dict[Dialect, list[Shape]]:
    return grouped(targets, lambda shape: backends.dialect(targets[shape].backend))
