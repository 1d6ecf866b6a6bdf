"""`trials.csv`: one row per trial, written in pieces so that memory stays level."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import islice

from moetune.db import Database, Selection, Target
from moetune.db.trials import TrialSummary
from moetune.kernels.backends.formats import Export
from moetune.kernels.candidates import Candidate
from moetune.kernels.matches import NothingFound, SeveralMatches, spelled
from moetune.kernels.shapes import MoeShape, Shape
from moetune.kernels.table import MOE_COLUMNS, ROUTER_COLUMNS
from moetune.kernels.table.writing import inert
from moetune.tuner.formats.catalog import TRIALS
from moetune.tuner.results.active import named_filters

SHAPE_COLUMNS = tuple(dict.fromkeys((*MOE_COLUMNS, *ROUTER_COLUMNS)))
HEADER = (
    *SHAPE_COLUMNS,
    *Candidate().columns(),
    *("backend", "status", "us", "error", "reason"),
    *("gfx", "cu_num", "device_name", "software", "sweep"),
)
ROWS_PER_PIECE = 5000
SPELLED_VALUES = 4096


def selected_targets(database: Database, filters: Selection) -> list[Target]:
    """The targets of the selected trials. Raises NothingFound if there are none."""
    if not (targets := database.trials.targets(filters)):
        named = named_filters(filters)
        raise NothingFound(f"there are no trials {f'with {spelled(named)}' if named else 'yet'}")
    return targets


def write_trials(database: Database, filters: Selection) -> Export:
    present = sorted({target.backend for target in selected_targets(database, filters)})
    if len(present) > 1:
        reason = "an export holds one backend's trials"
        raise SeveralMatches(reason, [{"backend": name} for name in present])
    rare = tuple(name for name in MoeShape.SPARSE_COLUMNS if _is_used(database, filters, name))
    return Export(
        {"trials.csv": _pieces(database.trials.summaries(filters), rare)}, TRIALS.install
    )


def _is_used(database: Database, filters: Selection, column: str) -> bool:
    """Whether some trial's shape sets a column that is 0 for most."""
    return any(database.trials.targets(replace(filters, columns={column: n})) for n in (1, -1))


def _pieces(trials: Iterator[TrialSummary], rare: tuple[str, ...]) -> Iterator[bytes]:
    yield f"{_joined((*HEADER, *rare))}\n".encode()
    while piece := "".join(_line(trial, rare) for trial in islice(trials, ROWS_PER_PIECE)):
        yield piece.encode(errors="replace")


def _line(trial: TrialSummary, rare: tuple[str, ...]) -> str:
    """A million trials share few shapes, candidates and targets, so each is spelled once."""
    sweep_id, target, shape, candidate, status, us, error, reason = trial
    backend, device = _target_cells(target)
    numbers = f"{'' if us is None else us},{'' if error is None else error}"
    reason = reason and _joined([" ".join(reason.split())])
    tried = f"{_shape_cells(shape)},{_candidate_cells(candidate)},{backend}"
    more = "".join(f",{getattr(shape, name, '')}" for name in rare) if rare else ""
    return f"{tried},{status},{numbers},{reason},{device},{sweep_id}{more}\n"


@lru_cache(SPELLED_VALUES)
def _shape_cells(shape: Shape) -> str:
    return _joined(map(shape.columns().get, SHAPE_COLUMNS))


@lru_cache(SPELLED_VALUES)
def _candidate_cells(candidate: Candidate) -> str:
    cells = candidate.columns()
    cells["use_non_temporal_load"] = int(candidate.use_non_temporal_load)
    cells["params"] = json.dumps(cells["params"])
    return _joined(cells.values())


@lru_cache(SPELLED_VALUES)
def _target_cells(target: Target) -> tuple[str, str]:
    device = target.device
    where = (device.arch, device.cu_num, device.name, device.software)
    return _joined([target.backend]), _joined(where)


def _joined(cells: Iterable[object]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(map(inert, cells))
    return text.getvalue().removesuffix("\r\n")
