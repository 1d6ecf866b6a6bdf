"""The search's loss against the exhaustive best, beside random search and plain TPE.

    python -m tests.bench.search_loss [LANDSCAPE...] [--budgets 10 20 40] [--seeds 3]

moetune runs as `moetune sweep --backend replay` on an empty database, and has to pick its
winners from noisy timings. The peers start from the default, skip the tiles that moetune rules
out, see true times, and are credited with the best config that they tried.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
from functools import cache
from math import log
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import optuna

from moetune.kernels.backends.replay.landscape import CONFIG_COLUMNS
from moetune.kernels.backends.replay.runner import config_of
from tests.tuner.search.driver import tune
from tests.tuner.search.recorded import LANDSCAPES, Recorded, without_estimates

MOETUNE = (sys.executable, "-m", "moetune")
NEAR = 1.025
FAILURE_US = 1e9


class Run(NamedTuple):
    """One layer, tuned once. `ratios` are its winners' true times over the best."""

    ratios: list[float]
    configs: int


def moetune(landscape, budget, seed, sampler="gp"):
    with tempfile.TemporaryDirectory() as folder:

        def run(*words):
            command = [*MOETUNE, *map(str, words), "--db", f"{folder}/bench.db"]
            return subprocess.run(command, check=True, capture_output=True, text=True).stdout

        options = ("--backend", "replay", "--budget", budget, "--seed", seed, "--json")
        winners = json.loads(run("sweep", landscape.path, "--sampler", sampler, *options))[
            "winners"
        ]
        run("export", "--format", "trials", "-o", f"{folder}/trials.csv")
        trials = csv.DictReader(Path(folder, "trials.csv").read_text().splitlines())
        configs = {trial["params"] for trial in trials}
    params = {winner["token"]: winner["params"] for winner in winners}
    ratios = [
        landscape.ratio(shape, tuple(params[shape.token][name] for name in CONFIG_COLUMNS))
        for shape in landscape.shapes
    ]
    return Run(ratios, len(configs))


def moetune_with_tpe(landscape, budget, seed):
    return moetune(landscape, budget, seed, "tpe")


def moetune_without_roofline(landscape, budget, seed):
    run = tune(without_estimates(landscape.runner()), landscape.shapes, budget, seed)
    return Run(
        [landscape.ratio(d.shape, config_of(d.candidate)) for d in run.decisions], len(run.keys)
    )


def random_search(landscape, budget, seed):
    chance = random.Random(seed)
    trials = {
        shape: [default, *chance.sample(sorted(grid - {default}), min(budget, len(grid)) - 1)]
        for shape, (default, grid) in _spaces(landscape).items()
    }
    return _best_tried(landscape, trials)


def plain_tpe(landscape, budget, seed):
    """Optuna's default sampler, with one study a token count."""
    trials = {}
    for shape, (default, grid) in _spaces(landscape).items():
        axes = [sorted(set(values)) for values in zip(*grid, default, strict=True)]
        axes = dict(zip(CONFIG_COLUMNS, axes, strict=True))
        study = optuna.create_study(
            sampler=optuna.samplers.TPESampler(seed=seed + 100 * shape.token % 2**31)
        )
        study.enqueue_trial({n: axes[n].index(v) for n, v in zip(axes, default, strict=True)})
        tried = trials[shape] = set()
        # A repeat or a tile that is ruled out costs no trial.
        while len(tried) < budget and len(study.get_trials(deepcopy=False)) < 5 * budget:
            trial = study.ask()
            config = tuple(
                axis[trial.suggest_int(n, 0, len(axis) - 1)] for n, axis in axes.items()
            )
            us = FAILURE_US
            if config in grid or config == default:
                tried.add(config)
                us = min(landscape.true_us(shape, config), FAILURE_US)
            study.tell(trial, log(us))
    return _best_tried(landscape, trials)


@cache
def _spaces(landscape):
    runner = landscape.runner()
    spaces = {shape: runner.space(shape) for shape in landscape.shapes}
    return {shape: (config_of(s.default), set(map(config_of, s))) for shape, s in spaces.items()}


def _best_tried(landscape, trials):
    ratios = [min(landscape.ratio(shape, c) for c in tried) for shape, tried in trials.items()]
    return Run(ratios, len(set().union(*trials.values())))


METHODS = {
    method.__name__: method
    for method in (moetune, moetune_without_roofline, moetune_with_tpe, plain_tpe, random_search)
}


def report(name, budget, runs_by_layer):
    runs = [run for own in runs_by_layer for run in own]
    ratios = [ratio for run in runs for ratio in run.ratios]
    layers = (geometric_mean(r for run in own for r in run.ratios) - 1 for own in runs_by_layer)
    near = sum(ratio <= NEAR for ratio in ratios) / len(ratios)
    shares = [geometric_mean(ratios) - 1, near, max(ratios) - 1, *layers]
    percents = [f"{100 * share:.2f}" for share in shares]
    print(name, budget, max(run.configs for run in runs), *percents, sep=",", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("landscapes", nargs="*", type=Path, default=LANDSCAPES)
    parser.add_argument("--budgets", nargs="+", type=int, default=[10, 20, 40])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    landscapes = [Recorded(path) for path in arguments.landscapes]
    names = (landscape.path.name.split(".")[0] for landscape in landscapes)
    print("method,budget,configs,loss_percent,within_2.5_percent,worst_percent", *names, sep=",")
    seeds = range(arguments.seeds)
    for name in arguments.methods:
        for budget in arguments.budgets:
            runs = [[METHODS[name](each, budget, seed) for seed in seeds] for each in landscapes]
            report(name, budget, runs)


if __name__ == "__main__":
    main()
