"""Checks and times router plans on an H100, for `tests.bench.router_fit`.

    python -m tests.bench.router_survey OUT.csv [--seconds 60] [--rivals FILE.py]

It screens many plans for each shipped size, and the default's shortlist for each training size.
The shipped sizes' fastest plans then race again, so that a lucky timing cannot win. Rows are
written as they come. FILE.py may define RIVALS: functions to time beside `run_router`, by name.
"""

import argparse
import csv
import multiprocessing
import os
import runpy
import time
from pathlib import Path

from moetune.kernels.harness.compiling import compile_only
from moetune.kernels.harness.problems import RouterProblem
from moetune.kernels.ops.router.launch import run_router
from moetune.kernels.shapes import RouterShape
from tests.bench.router_sizes import SHIPPED
from tests.bench.router_timer import Timer, as_router
from tests.bench.router_trials import H100, OURS, TORCH, Trial, batches

PLAN_COLUMNS = ("entrant", "kernelName1", "ksplit")
COLUMNS = (*RouterShape.KEY_COLUMNS, *PLAN_COLUMNS, "method", "us", "error", "failure")
FINALISTS = 8
FINALS_S = 5
# Forked processes inherit this, so that a rival need not be picklable.
ENTRANTS = {OURS: run_router}


def compile_batch(trials):
    """Fills Triton's cache on disk, and gives the trials that failed, each with the reason."""
    failures = {}
    for trial in trials:
        weights, inputs = RouterProblem(trial.shape, "meta").outline(trial.shape.token)
        try:
            with compile_only(H100.arch) as kernels:
                if trial.entrant != TORCH:
                    as_router(trial, ENTRANTS)(*inputs, *weights)
            if any(kernel.metadata.shared > H100.shared_bytes for kernel in kernels):
                failures[trial] = "it needs too much shared memory"
        except Exception as error:
            failures[trial] = repr(error)[-200:]
    return failures


def as_compiled(pool, waiting, deadline):
    """Each batch with its failures. Of those that are ready, the most valuable comes first."""
    jobs = {pool.apply_async(compile_batch, (batch,)): batch for batch in waiting}
    while jobs and time.monotonic() < deadline:
        if job := next((job for job in jobs if job.ready()), None):
            yield jobs.pop(job), job.get()
        else:
            time.sleep(0.01)
    print(f"Screened {len(waiting) - len(jobs)} of {len(waiting)} batches")


def survey(deadline):
    """Each trial with its method and its cells."""
    timer, times = Timer(ENTRANTS, deadline), {}
    # The timing process is the one that must never wait for a core.
    compilers = max(len(os.sched_getaffinity(0)) - 1, 1)
    try:
        with multiprocessing.get_context("fork").Pool(compilers, os.nice, (10,)) as pool:
            waiting = batches([name for name in ENTRANTS if name != OURS])
            for batch, failures in as_compiled(pool, waiting, deadline - FINALS_S):
                for trial, reason in failures.items():
                    yield trial, "compile", {"failure": reason}
                compiled = [trial for trial in batch if trial not in failures]
                for trial, cells in timer.results("screen", compiled):
                    if "us" in cells and trial.entrant == OURS:
                        times[trial] = cells["us"]
                    yield trial, "screen", cells
        for shape in SHIPPED:
            fastest = sorted((trial for trial in times if trial.shape == shape), key=times.get)
            finalists = [Trial(shape, None, TORCH), *fastest[:FINALISTS]]
            for trial, cells in timer.results("race", finalists):
                yield trial, "race", cells
    finally:
        timer.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, default=60, help="with the imports' CPU time")
    parser.add_argument("--rivals")
    arguments = parser.parse_args()
    started = time.monotonic() - time.process_time()
    if arguments.rivals:
        ENTRANTS.update(runpy.run_path(arguments.rivals)["RIVALS"])
    timed = failed = 0
    with arguments.out.open("w", newline="", buffering=1) as file:
        table = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        table.writeheader()
        for (shape, plan, entrant), method, cells in survey(started + arguments.seconds):
            kernel = {"kernelName1": plan.variant.name, "ksplit": plan.ksplit} if plan else {}
            row = {**shape.key(), "entrant": entrant, **kernel, "method": method, **cells}
            table.writerow(row)
            timed, failed = timed + ("us" in cells), failed + ("failure" in cells)
            if "failure" in cells and failed <= 10:
                print(*row.values(), flush=True)
    print(f"{timed} timings and {failed} failures in {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
