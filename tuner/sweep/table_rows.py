"""The rows of `--try` and `--baseline` tables that belong to a sweep's shapes."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from moetune.db import Target
from moetune.kernels import backends
from moetune.kernels.backends.formats import TunedTable
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError
from moetune.kernels.results import Device
from moetune.kernels.shapes import Shape
from moetune.kernels.table import TableRow
from moetune.tuner.sources import Notice
from moetune.tuner.sweep.options import Rows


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


def is_for(row: TableRow, device: Device) -> bool:
    return row.gfx in ("", device.arch) and row.cu_num == device.cu_num


def read_tries(
    tries: Sequence[TunedTable | tuple[Shape, Candidate]], notice: Notice
) -> list[tuple[Shape, Candidate]]:
    """Each shape and candidate to try. A damaged row is passed over, with a warning."""
    pairs = [each for each in tries if isinstance(each, tuple)]
    for table in (each for each in tries if not isinstance(each, tuple)):
        named, faults = named_rows(table)
        if not named:
            raise faults[0] if faults else InputError("has no rows to try", source=table.source)
        for fault in faults:
            notice(f"warning: not tried: {fault}")
        pairs += [(row.shape, candidate) for row, candidate in named]
    return pairs


def read_baseline(table: TunedTable | None) -> list[NamedRow]:
    """A baseline's rows. A damaged one is refused, since its key would race the wrong rival."""
    named, faults = named_rows(table) if table else ([], [])
    if faults:
        raise faults[0]
    return named


def requested_rows(
    tries: Sequence[tuple[Shape, Candidate]], targets: Mapping[Shape, Target], notice: Notice
) -> Rows:
    """Each planned shape's rows to try, whatever device they are for."""
    by_key = defaultdict(list)
    for shape, candidate in tries:
        by_key[_layer_key(shape), shape.token].append(candidate)
    requested = {
        shape: tuple(dict.fromkeys(candidates))
        for shape in targets
        if (candidates := by_key.get((_layer_key(shape), shape.token)))
    }
    if tries and not requested:
        notice("none of the rows to try is for a shape of this sweep")
    return requested


def serving_rows(
    named: Sequence[NamedRow], targets: Mapping[Shape, Target]
) -> dict[Shape, NamedRow]:
    """For each planned shape, the row that its engine would look up in a table."""
    by_layer: defaultdict[Hashable, list[NamedRow]] = defaultdict(list)
    for each in named:
        by_layer[_layer_key(each.row.shape)].append(each)
    serving = {}
    for shape, target in targets.items():
        own = [each for each in by_layer[_layer_key(shape)] if is_for(each.row, target.device)]
        by_token = {each.row.shape.token: each for each in reversed(own)}  # The first row wins.
        if token := backends.dialect(target.backend).serving_bucket(shape.token, by_token):
            serving[shape] = by_token[token]
    return serving


def _layer_key(shape: Shape) -> Hashable:
    """A table knows keys, and no workloads."""
    return tuple({**shape.key(), "token": None}.items())
