"""A worker's memory over thousands of real candidates: `python -m tests.bench.worker_memory`."""

import argparse
import tempfile
from pathlib import Path

import psutil

from moetune.db import Database
from moetune.kernels.shapes import MoeShape
from moetune.tuner import sweep
from moetune.tuner.pools import open_pool
from moetune.tuner.sweep.options import SweepOptions
from moetune.tuner.sweep.planning import as_sources
from moetune.tuner.sweep.request import SweepRequest

MIB = 2**20
EVERY = 500


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--trials", type=int, default=4000)
    options = parser.parse_args()
    shapes = tuple(MoeShape(token, 512, 256, 4, 2) for token in (2, 4, 8, 16, 32))
    this, due = psutil.Process(), EVERY

    def sample(running):
        nonlocal due
        if running.trials >= due and (children := this.children()):
            due += EVERY
            worker = max(child.memory_info().rss for child in children) / MIB
            own = this.memory_info().rss / MIB
            print(f"{running.trials:6}  {worker:10.0f}  {own:15.0f}", flush=True)
        if running.trials >= options.trials:
            database.sweeps.request_cancel(running.id)

    with (
        tempfile.TemporaryDirectory() as folder,
        Database(Path(folder) / "moetune.db") as database,
        open_pool() as pool,
    ):
        exhaustive = SweepOptions(backend=options.backend, budget="all")
        plan = sweep.plan(SweepRequest(as_sources(shapes), exhaustive), pool, print)
        print("trials  worker MiB  coordinator MiB")
        sweep.run(database, plan, pool, print, on_progress=sample)


if __name__ == "__main__":
    main()
