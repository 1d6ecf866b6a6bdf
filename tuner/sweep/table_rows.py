"""The rows of `--try` and `--baseline` tables that belong to a sweep's shapes."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from moetune.db import Target
from moetune.kernels import backends
from moetune.kernels.backends.formats import TunedTable
from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape, Shape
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
    for pairs in tries:
        layers: defaultdict[Hashable, dict[int, list[Candidate]]] = defaultdict(dict)
        for shape, candidate in pairs:
            layers[_layer_key(shape)].setdefault(shape.token, []).append(candidate)
        for shape, target in targets.items():
            backend = backends.dialect(target.backend)
            key = shape if backend.columns_not_in_file_name else backend.table_key(shape)
            found = layers[_sought_key(key, backend)].get(shape.token, [])
            if backend.columns_not_in_file_name:  # Such a file has an entry for every token count.
                by_token = layers[_sought_key(backend.table_key(shape), backend)]
                found = found + by_token.get(
                    backend.serving_bucket(shape.token, by_token) or 0, []
                )
            for candidate in found:
                requested[shape][candidate] = None
    if tries and not requested:
        notice("none of the rows to try is for a shape of this sweep")
    return {shape: tuple(candidates) for shape, candidates in requested.items()}


def serving_rows(
    named: Sequence[NamedRow], targets: Mapping[Shape, Target]
) -> dict[Shape, NamedRow]:
    """For each planned shape, the row that its engine would look up in a table."""
    by_layer = grouped(named, lambda each: _layer_key(each.row.shape))
    serving = {}
    for shape, target in targets.items():
        backend = backends.dialect(target.backend)
        layer = by_layer[_sought_key(backend.table_key(shape), backend)]
        own = [each for each in layer if backend.is_for(each.row, target.device)]
        by_token = {each.row.shape.token: each for each in reversed(own)}  # The first row wins.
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


def _layer_key(shape: Shape) -> Hashable:
    """A shape's table key, less its token count. Tables have no workload columns but a clamp."""
    return *{**shape.key(), "token": None}.items(), getattr(shape, "swiglu_limit", 0)


def _sought_key(shape: Shape, backend: Dialect) -> Hashable:
    """The `_layer_key` of the rows that serve a shape. Few engines keep clamped layers apart."""
    if isinstance(shape, MoeShape) and not any(f.second_file_name for f in backend.formats()):
        shape = replace(shape, swiglu_limit=0)
    return _layer_key(shape)
