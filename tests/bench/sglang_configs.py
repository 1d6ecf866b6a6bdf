"""Tunes one layer for the installed SGLang from cold, and times the export through its loader.

    python -m tests.bench.sglang_configs OUT_DIR [-- SWEEP ARGUMENTS]

The sweep starts with an empty database and empty compile caches. Then SGLang's own lookup picks
each config, with and without the exported folder, at the tuned token counts and between them.
The two sides take turns in CUDA graphs, on routings that the sweep has not seen.
OUT_DIR gets `sglang_configs.csv`, with a row for each token count, and the sweep's own records.
"""

import argparse
import json
import logging
import math
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import geometric_mean, median

from moetune.db import Database, Selection
from moetune.tuner.formats.table_files import files_of

QWEN3_30B = Path(__file__).parents[1] / "data/cases/qwen3-30b-bf16.json"
MOETUNE = (sys.executable, "-m", "moetune")
COLUMNS = ("sglang", "token", "tuned", "same_config", "without_us", "us", "error")
ROUNDS, ROUTINGS, FIRST_SEED = 15, 16, 100
LARGE_BATCHES = (6000, 8192, 12_000, 16_384)


def cold_sweep(arguments, scratch, out):
    """The sweep's exit status. Its files go to `scratch / "tuned"`."""
    caches = ("TRITON_CACHE_DIR", "SGLANG_CACHE_DIR", "SGLANG_JIT_CACHE_DIR")
    os.environ.update({name: str(scratch / name) for name in caches})
    os.environ.pop("SGLANG_MOE_CONFIG_DIR", None)
    command = [*MOETUNE, "sweep", *arguments, "--backend", "sglang", "-o", f"{scratch}/tuned/"]
    start = time.perf_counter()
    with (out / "sweep.json").open("w") as result:
        done = subprocess.run([*command, "--json", "--db", out / "moetune.db"], stdout=result)
    print(f"The sweep exited with {done.returncode} in {time.perf_counter() - start:.1f} s")
    return done.returncode


def counts_around(tuned):
    """The tuned counts, both sides of each midpoint, the quarters, and larger batches."""
    counts = {*tuned, *LARGE_BATCHES}
    for low, high in pairwise(tuned):
        middle = (low + high) // 2
        counts |= {middle, middle + 1, (3 * low + high) // 4, math.ceil((low + 3 * high) / 4)}
    return sorted(counts)


def compile_as_served(arch, shape, pair):
    from moetune.kernels.backends.json_configs.precompile import installed_kernel
    from moetune.kernels.engines.sglang.backend import precompile

    kernel = installed_kernel(precompile.KERNEL_MODULE, precompile.kernel_name(shape))
    precompile.precompile(shape, pair, arch, kernel=kernel)


def require_loaded(sglang, layer, folder):
    """Exits unless SGLang's loader picks each entry of the two files. Shows its log lines."""
    from moetune.kernels.engines.sglang.backend import pairs
    from moetune.kernels.engines.sglang.backend.installed import PACKAGE

    up, down = (json.loads(Path(name).read_text()) for name in files_of(folder, every=True))
    logging.basicConfig(format="SGLang: %(message)s")
    logging.getLogger(PACKAGE).setLevel(logging.INFO)
    sglang.use_folder(folder)
    for token in up:
        if pairs.entries_of(sglang.chosen(layer.with_token(int(token)))) != (
            up[token],
            down[token],
        ):
            sys.exit(f"SGLang's loader did not pick up the export at {token} tokens")
    logging.getLogger(PACKAGE).setLevel(logging.ERROR)


def through_the_loader(layer, tuned, folder, compilers, device="cuda"):
    from moetune.kernels.engines.sglang.backend import DIALECT
    from moetune.kernels.engines.sglang.backend.installed import InstalledSglang
    from moetune.kernels.engines.sglang.backend.weights import sglang_weights
    from moetune.kernels.harness.problems import MoeProblem, Routes
    from moetune.kernels.harness.timing import GraphClock
    from moetune.kernels.ops.gpus import architecture

    sglang, shapes = InstalledSglang(), [layer.with_token(t) for t in counts_around(tuned)]
    require_loaded(sglang, layer, folder)
    chosen = {}
    for side in (None, folder):
        sglang.use_folder(side)
        chosen[side] = {shape: sglang.chosen(shape) for shape in shapes}
    jobs = [(architecture(), *job) for pairs in chosen.values() for job in pairs.items()]
    compilers.starmap(compile_as_served, jobs)
    problem, clock = MoeProblem(layer, device), GraphClock()
    plain, numerics = problem.weights(), DIALECT.runner({}).numerics(layer, None)
    weights = sglang_weights(layer, plain)
    for shape in shapes:
        seeds = range(FIRST_SEED, FIRST_SEED + ROUTINGS)
        cycle = [problem.inputs(shape.token, Routes.UNEQUAL, seed) for seed in seeds]
        calls = [partial(sglang.fused_experts, shape, weights, inputs) for inputs in cycle]
        judge, errors, times = problem.judge(plain, cycle[-1], numerics), [], {}
        for side in chosen:
            sglang.use_folder(side)
            errors.append(judge(calls[-1]()))
            times[clock.stopwatch(calls, judge)] = []
        for turn in range(ROUNDS):
            for stopwatch in list(times)[:: -1 if turn % 2 else 1]:
                times[stopwatch].append(stopwatch())
        without_us, us = (round(median(taken), 2) for taken in times.values())
        is_same = chosen[None][shape] == chosen[folder][shape]
        row = shape.token, shape.token in tuned, is_same, without_us, us, round(errors[-1], 4)
        yield dict(zip(COLUMNS, (sglang.version, *row), strict=True))


def summarise(rows):
    gains = {row["token"]: row["without_us"] / row["us"] for row in rows}
    tuned = geometric_mean(gains[row["token"]] for row in rows if row["tuned"])
    worst, best = (pick(gains, key=gains.get) for pick in (min, max))
    print(f"Time without the folder over with it: {tuned:.3f} at the tuned counts,")
    print(f"  {gains[best]:.3f} at best ({best} tokens), {gains[worst]:.3f} at worst ({worst})")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("out", type=Path, metavar="OUT_DIR")
    parser.add_argument("sweep", nargs="*", help="one layer; by default Qwen3-30B-A3B in FP8")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    if (arguments.out / "moetune.db").exists():
        sys.exit(f"{arguments.out} holds an earlier run, so this one would not be cold")
    with tempfile.TemporaryDirectory() as name:
        scratch, folder = Path(name), f"{name}/tuned"
        sweep = arguments.sweep or [QWEN3_30B, "--quant", "fp8_block"]
        if status := cold_sweep(sweep, scratch, arguments.out):
            return status
        for file, half in zip(files_of(folder, every=True), ("up", "down"), strict=True):
            shutil.copy(file, arguments.out / f"{half}.json")
        with Database(arguments.out / "moetune.db") as database:
            shapes = [winner.shape for winner in database.winners.find(Selection())]
        from tests.bench.graphs import record  # It imports torch, which the compilers inherit.

        with multiprocessing.get_context("fork").Pool() as compilers:  # before any use of the GPU
            tuned = sorted(shape.token for shape in shapes)
            rows = through_the_loader(shapes[0].layer(), tuned, folder, compilers)
            summarise(record(arguments.out / "sglang_configs.csv", COLUMNS, rows))
    return 0


if __name__ == "__main__":
    sys.exit(main())
