"""Trials a second against the number of simulated GPUs: `python -m tests.bench.scaling`.

Each GPU is a real worker process that sleeps through its trials, and has one layer to tune.
The search, the calls and the database are real, so what falls short of linear is their cost.
"""

import argparse
import os
import sys
import tempfile
import time

from moetune.db import SweepStatus
from moetune.kernels.backends.protocol import Dialect
from moetune.tuner.pools import open_pool
from tests.tuner.simulated.workbench import PLUGIN_FOLDER, Workbench, environment, layer

KERNELS = 500


def measure(gpus, tokens, trial_s):
    """Trials a second, and the coordinator's CPU seconds for each. Start-up is left out."""
    counts = Dialect.default_tokens[:tokens]
    shapes = sum((layer(*counts, model_dim=64 * (1 + gpu)) for gpu in range(gpus)), ())
    script = {"kernels": KERNELS, "trial_s": trial_s, "journal": ""}
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(environment(folder, gpus))
        rig = Workbench(folder)
        with open_pool() as pool:
            plan = rig.plan(pool, shapes, script)
            start, cpu_start = time.perf_counter(), time.process_time()
            ended = rig.run(pool, plan)
            seconds, cpu_s = time.perf_counter() - start, time.process_time() - cpu_start
        rig.database.close()
    assert ended.status is SweepStatus.DONE, ended.message
    return ended.trials / seconds, cpu_s / ended.trials


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, nargs="+", default=[2, 4, 8, 16, 32])
    parser.add_argument("--trial-ms", type=float, default=50)
    parser.add_argument("--tokens", type=int, default=14, help="token counts in a layer")
    options = parser.parse_args()
    sys.path.append(str(PLUGIN_FOLDER))

    measure(1, 1, 0)  # The first search pays for its imports.
    print("GPUs  trials/s  against one  coordinator CPU ms/trial")
    single = None
    for gpus in [1, *options.gpus]:
        rate, cpu_s = measure(gpus, options.tokens, options.trial_ms / 1e3)
        single = single or rate
        print(f"{gpus:4}  {rate:8.1f}  {rate / single:10.2f}x  {cpu_s * 1e3:24.2f}", flush=True)


if __name__ == "__main__":
    main()
