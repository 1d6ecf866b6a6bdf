"""Times the default's shortlists again, for `cost_model`. It needs an H100.

    python -m tests.bench.shortlists OUT.csv.gz [--changed]

OUT is the whole recording. With `--changed`, a case whose plans are all in it keeps its times.
"""

import argparse
from concurrent.futures import wait
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean, median

import pandas as pd
import torch

from moetune.kernels.harness.timing import GraphClock
from moetune.kernels.ops.moe.tuning.heuristics import shortlist
from tests.bench.cost_model import H100, recorded_cases
from tests.bench.shipped_timer import FILLS, Compilers, LayerTimer

ROUNDS = 3


def timed(timer, workload):
    """Each shortlisted plan's time: the geometric mean over the routings."""
    times = {}
    for plan in shortlist(workload):
        stopwatches = (timer.stopwatch(plan, workload.tokens, routing) for routing in FILLS)
        times[plan] = geometric_mean(median(each() for _ in range(ROUNDS)) for each in stopwatches)
    return times


def write(path, cases):
    rows = (
        {
            "model_dim": workload.layer.model_dim,
            "inter_dim": workload.layer.inter_dim,
            "expert": workload.layer.experts,
            "topk": workload.layer.topk,
            "quant": workload.layer.quant,
            "block": workload.layer.block,
            "ep": workload.global_experts // workload.layer.experts,
            "token": workload.tokens,
            "kernelName1": plan.gate_up.name,
            "kernelName2": plan.down.name,
            "ksplit": plan.ksplit,
            "us": round(us, 1),
        }
        for workload, times in cases.items()
        for plan, us in times.items()
    )
    pd.DataFrame(rows).to_csv(path, index=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--changed", action="store_true")
    arguments, cases, layers = parser.parse_args(), recorded_cases(), []
    wanted = [
        workload
        for workload, times in cases.items()
        if not (arguments.changed and set(shortlist(workload)) <= set(times))
    ]
    with Compilers(H100) as compilers:
        for first, (*workloads,) in groupby(wanted, lambda each: replace(each, tokens=1)):
            layer = first.layer.shape(1, first.global_experts)
            plans = [plan for workload in workloads for plan in shortlist(workload)]
            buckets = [workload.tokens for workload in workloads]
            layers.append((layer, workloads, compilers.start(layer, plans, buckets)))
        for layer, workloads, compiles in layers:
            timer = LayerTimer(layer, workloads[-1].tokens, "cuda", GraphClock())
            wait(compiles)
            cases |= {workload: timed(timer, workload) for workload in workloads}
            write(arguments.out, cases)
            del timer
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
