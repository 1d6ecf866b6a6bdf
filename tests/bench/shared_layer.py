"""One recorded layer on several simulated GPUs, beside one: `python -m tests.bench.shared_layer`.

Each GPU is a real worker process that replays a landscape, and sleeps through each check. The
time is the sweep's, from its plan to its last winner, the workers' start-up included.
"""

import argparse
import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

from moetune.db import Database, Selection
from moetune.kernels.backends.replay import ReplayDialect
from moetune.kernels.backends.replay.runner import ReplayRunner, config_of
from moetune.tuner import sweep
from moetune.tuner.pools import open_pool
from moetune.tuner.sources import Sources
from moetune.tuner.sweep.options import SweepOptions
from moetune.tuner.sweep.request import SweepRequest
from tests.tuner.search.recorded import LANDSCAPES, Recorded

MODULE = "tests.bench.shared_layer"


class SlowRunner(ReplayRunner):
    def device(self):
        return replace(super().device(), uuid=os.environ["CUDA_VISIBLE_DEVICES"])

    def check(self, shape, candidate, *, thorough=False):
        time.sleep(self.settings["trial_s"])
        return super().check(shape, candidate, thorough=thorough)


class SlowDialect(ReplayDialect):
    name, runner_path, needs_gpu = "slow_replay", f"{MODULE}:SlowRunner", True


DIALECT = SlowDialect()


def measure(landscape, gpus, trial_s, folder):
    """The seconds, each winner's true time over the best, and the configs that were compiled."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(gpus)))
    settings = {"landscapes": [str(landscape.path)], "trial_s": trial_s}
    sources = Sources((), own_inputs=lambda: (landscape.shapes, settings))
    request = SweepRequest(sources, SweepOptions(backend=DIALECT.name))
    with Database(folder / f"{landscape.path.name}-{gpus}.db") as database, open_pool() as pool:
        plan = sweep.plan(request, pool, lambda _: None)
        start = time.perf_counter()
        sweep.run(database, plan, pool, lambda _: None)
        seconds = time.perf_counter() - start
        winners = database.winners.find(Selection())
        configs = {trial.candidate for trial in database.trials.summaries(Selection())}
    return seconds, [landscape.ratio(w.shape, config_of(w.candidate)) for w in winners], configs


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpus", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--trial-ms", type=float, default=50)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        (plugin := Path(name, "slow_replay-0.dist-info")).mkdir()
        (plugin / "METADATA").write_text("Metadata-Version: 2.1\nName: slow_replay\nVersion: 0\n")
        entry = f"[moetune.backends]\n{DIALECT.name} = {MODULE}:DIALECT\n"
        (plugin / "entry_points.txt").write_text(entry)
        sys.path.append(name)
        os.environ["MOETUNE_LOCK_DIR"] = name
        print("layer,gpus,seconds,loss_percent,configs")
        for landscape in map(Recorded, LANDSCAPES):
            for gpus in options.gpus * options.repeats:
                seconds, ratios, configs = measure(
                    landscape, gpus, options.trial_ms / 1e3, Path(tempfile.mkdtemp(dir=name))
                )
                loss = 100 * (geometric_mean(ratios) - 1)
                layer = landscape.path.name.split(".")[0]
                print(f"{layer},{gpus},{seconds:.2f},{loss:.3f},{len(configs)}", flush=True)


if __name__ == "__main__":
    main()
