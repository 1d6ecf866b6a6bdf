import optuna
import pytest

from moetune.db import Selection
from moetune.kernels.backends import dialect
from moetune.kernels.matches import NothingFound
from moetune.tuner import sweep
from moetune.tuner.formats.export import export
from moetune.tuner.pools import open_pool
from moetune.tuner.sources import read_sources
from moetune.tuner.sweep.options import SweepOptions
from moetune.tuner.sweep.request import SweepRequest
from tests.tuner.search.recorded import LANDSCAPES


def test_a_layer_is_a_study_whose_parameters_have_real_names_and_importances(database, tmp_path):
    sources = read_sources([LANDSCAPES[0]], print, dialect("replay"))
    request = SweepRequest(sources, SweepOptions(backend="replay", tokens=[16, 4096]))
    with open_pool() as pool:
        sweep.run(database, sweep.plan(request, pool, print), pool, print)
    (path := tmp_path / "optuna.db").write_bytes(
        export(database, "optuna", Selection()).files[path.name]
    )

    study = optuna.load_study(study_name=None, storage=f"sqlite:///{path}")
    evaluator = optuna.importance.PedAnovaImportanceEvaluator()
    importances = optuna.importance.get_param_importances(study, evaluator=evaluator)
    assert (len(study.trials), study.best_value) == (40, 1)
    assert {"token", "block_m", "BLOCK_SIZE_N", "num_stages"} <= importances.keys()
    assert sum(importances.values()) == pytest.approx(1)


def test_an_export_with_no_trials_is_an_error(database):
    with pytest.raises(NothingFound, match="no trials"):
        export(database, "optuna", Selection())
