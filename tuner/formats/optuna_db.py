"""Trials as an Optuna database, which optuna-dashboard opens: one study for each layer."""

import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import optuna
from optuna.trial import FrozenTrial, TrialState, create_trial

from moetune.db import Database, Selection, Target
from moetune.db.trials import TrialSummary
from moetune.kernels.backends.formats import Export
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import Shape
from moetune.tuner.formats.catalog import OPTUNA
from moetune.tuner.formats.trials_csv import selected_targets
from moetune.tuner.search.parameters import distributions_of, parameters_of

# Optuna stores a trial in several transactions, and its dashboard loads a study whole.
MOST_TRIALS = 20_000


def write_studies(database: Database, filters: Selection) -> Export:
    selected_targets(database, filters)
    layers: defaultdict[tuple[Target, Shape], list[TrialSummary]] = defaultdict(list)
    for count, trial in enumerate(database.trials.summaries(filters)):
        if count == MOST_TRIALS:
            raise InputError(f"there are over {MOST_TRIALS:,} trials; choose one sweep", "sweep")
        layers[trial.target, trial.shape.layer()].append(trial)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "optuna.db")
        storage = optuna.storages.RDBStorage(f"sqlite:///{path}")
        for number, ((target, layer), trials) in enumerate(layers.items(), 1):
            sizes = str(layer).partition(", ")[2]
            name = f"{number}. {sizes} ({target.backend} on {target.device.name})"
            study = optuna.create_study(storage=storage, study_name=name)
            study.set_user_attr("software", target.device.software)
            study.add_trials(_frozen(trials))
        storage.engine.dispose()
        return Export({path.name: path.read_bytes()}, OPTUNA.install)


def _frozen(trials: Sequence[TrialSummary]) -> list[FrozenTrial]:
    """Optuna's trials. Times are relative to the shape's best, so that token counts compare."""
    fastest: dict[Shape, float] = {}
    for trial in trials:
        if trial.us:
            fastest[trial.shape] = min(trial.us, fastest.get(trial.shape, trial.us))
    rows = [parameters_of(trial.shape.token, trial.candidate) for trial in trials]
    distributions = distributions_of(rows)
    return [
        create_trial(
            state=TrialState.COMPLETE if trial.us else TrialState.FAIL,
            value=trial.us / fastest[trial.shape] if trial.us else None,
            params={name: row.get(name) for name in distributions},
            distributions=distributions,
            user_attrs={"us": trial.us, "status": trial.status, "sweep": trial.sweep_id},
        )
        for trial, row in zip(trials, rows, strict=True)
    ]
