"""`trials.csv`: one row per trial, written in pieces so that memory use stays flat."""

import csv
import io
import json
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import chain, islice

from moetune.db import Database, Selection, Target
from moetune.db.trials import TrialSummary
from moetune.db.values import target_row
from moetune.kernels.backends.formats import Export
from moetune.kernels.candidates import Candidate
from moetune.kernels.shapes import MoeShape, Shape
from moetune.kernels.table import MOE_COLUMNS, ROUTER_COLUMNS
from moetune.kernels.table.writing import inert
from moetune.tuner.formats.catalog import TRIALS
from moetune.tuner.results.active import none_selected, require_one_backend

SHAPE_COLUMNS = tuple(dict.fromkeys((*MOE_COLUMNS, *ROUTER_COLUMNS)))
RESULT_COLUMNS = ("backend", "status", "us", "error", "reason")
DEVICE_COLUMNS = ("gfx", "cu_num", "device_name", "software")
HEADER = (*SHAPE_COLUMNS, *Candidate().columns(), *RESULT_COLUMNS, *DEVICE_COLUMNS, "sweep")
ROWS_PER_PIECE = 5000
CACHED_VALUES = 4096


def selected_targets(database: Database, filters: Selection) -> list[Target]:
    """The targets of the selected trials. Raises NothingFound if there are none."""
    if not (targets := database.trials.targets(filters)):
        raise none_selected("trials", filters)
    return targets


def write_trials(database: Database, filters: Selection) -> Export:
    present = [target.backend for target in selected_targets(database, filters)]
    require_one_backend(present, "an export holds one backend's trials")
    rare = tuple(name for name in MoeShape.SPARSE_COLUMNS if _is_used(database, filters, name))
    pieces = _pieces(database.trials.summaries(filters), rare)
    return Export({TRIALS.file_name: pieces}, TRIALS.install)


def _is_used(database: Database, filters: Selection, column: str) -> bool:
    """Whether some trial's shape sets a column that is 0 for most."""
    return any(database.trials.targets(replace(filters, columns={column: n})) for n in (1, -1))


def _pieces(trials: Iterator[TrialSummary], rare: tuple[str, ...]) -> Iterator[bytes]:
    rows = chain([(*HEADER, *rare)], (_row(trial, rare) for trial in trials))
    while piece := list(islice(rows, ROWS_PER_PIECE)):
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(piece)
        yield text.getvalue().encode(errors="replace")


def _row(trial: TrialSummary, rare: tuple[str, ...]) -> tuple[object, ...]:
    sweep_id, target, shape, candidate, status, us, error, reason = trial
    backend, *device = _target_cells(target)
    result = backend, status, us, error, reason and inert(" ".join(reason.split()))
    more = [getattr(shape, name, "") for name in rare]
    return *_shape_cells(shape), *_candidate_cells(candidate), *result, *device, sweep_id, *more


# A million trials share few shapes, candidates and targets, so each one's cells are cached.
@lru_cache(CACHED_VALUES)
def _shape_cells(shape: Shape) -> list[object]:
    return list(map(inert, map(shape.columns().get, SHAPE_COLUMNS)))


@lru_cache(CACHED_VALUES)
def _candidate_cells(candidate: Candidate) -> list[object]:
    cells = candidate.columns()
    cells["use_non_temporal_load"] = int(candidate.use_non_temporal_load)
    cells["params"] = json.dumps(cells["params"])
    return list(map(inert, cells.values()))


@lru_cache(CACHED_VALUES)
def _target_cells(target: Target) -> list[object]:
    return list(map(inert, target_row(target).values()))
