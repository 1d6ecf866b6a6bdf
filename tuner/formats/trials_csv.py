"""`trials.csv`: one row per trial, written in pieces so that memory stays level."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from moetune.db import Database, Selection, Trial
from moetune.kernels.candidates import Candidate
from moetune.kernels.table import MOE_COLUMNS, ROUTER_COLUMNS
from moetune.tuner.best import NothingFound, SeveralMatches, named_filters, spelled
from moetune.tuner.formats.protocol import Export
from moetune.tuner.formats.tuned_csv import csv_bytes

HEADER = (
    *dict.fromkeys((*MOE_COLUMNS, *ROUTER_COLUMNS)),
    *Candidate().columns(),
    *("backend", "status", "us", "error", "reason"),
    *("gfx", "cu_num", "device_name", "software", "sweep"),
)
ROWS_PER_PIECE = 5000


def write_trials(database: Database, filters: Selection) -> Export:
    present = sorted({target.backend for target in database.trials.targets(filters)})
    if len(present) > 1:
        reason = "an export holds one backend's trials"
        raise SeveralMatches(reason, [{"backend": name} for name in present])
    if not present:
        named = named_filters(filters)
        raise NothingFound(f"there are no trials {f'with {spelled(named)}' if named else 'yet'}")
    install = "No engine reads {path}: it is for pandas or a spreadsheet, and needs no install."
    return Export({"trials.csv": _pieces(database.trials.stream(filters))}, install)


def _pieces(trials: Iterator[Trial]) -> Iterator[bytes]:
    yield csv_bytes([], HEADER)
    while rows := [_cells(trial) for trial in islice(trials, ROWS_PER_PIECE)]:
        yield csv_bytes(rows, HEADER, with_header=False)


def _cells(trial: Trial) -> dict[str, Any]:
    device, outcome = trial.target.device, trial.outcome
    return {
        **trial.shape.columns(),
        **trial.candidate.columns(),
        "use_non_temporal_load": int(trial.candidate.use_non_temporal_load),
        "params": json.dumps(dict(trial.candidate.params)),
        "backend": trial.target.backend,
        "status": outcome.status.value,
        "us": outcome.us,
        "error": outcome.error,
        "reason": " ".join(outcome.reason.split()),
        "gfx": device.arch,
        "cu_num": device.cu_num,
        "device_name": device.name,
        "software": device.software,
        "sweep": trial.sweep_id,
    }
