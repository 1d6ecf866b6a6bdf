"""Fits the rates of the default's cost model to recorded timings, and prints them.

    python -m tests.bench.cost_model

The recording has the shortlisted plans of 27 layers on an H100. A time is the geometric mean of
two: a bucket's tokens routed uniformly, and three quarters of them routed by Zipf's law.
"""

from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.family import Workload
from moetune.kernels.ops.moe.plans import MoePlan
from moetune.kernels.ops.moe.specs import LayerSpec
from moetune.kernels.ops.moe.tuning.cost_model import RATES, estimate_us
from moetune.kernels.ops.moe.variants import GemmVariant

RECORDING = Path(__file__).parents[1] / "data/shortlists_h100.csv.gz"
H100 = Chip("sm_90", 132)
LAYER = ["model_dim", "inter_dim", "expert", "topk", "quant", "block", "ep"]
# How much a case's common error counts beside the errors that change its ranking.
LEVEL_WEIGHT = 0.15
# Holds a rate that the timings say little about near its present value.
PRIOR_WEIGHT = 0.05


def recorded_cases():
    """For each workload, its plans' times."""
    cases = {}
    for (*sizes, block, ep, token), rows in pd.read_csv(RECORDING).groupby([*LAYER, "token"]):
        *widths, quant = sizes
        layer = LayerSpec(*map(int, widths), quant, block=int(block))
        workload = Workload(layer, H100, layer.prepacks(H100), int(token), int(layer.experts * ep))
        cases[workload] = {
            MoePlan(
                *map(GemmVariant.parse, (row.kernelName1, row.kernelName2)), row.ksplit
            ): row.us
            for row in rows.itertuples()
        }
    return cases


def losses(cases, rates=RATES):
    """For each case, the time of the plan that the model ranks first, over the best one's."""
    return [
        times[min(times, key=lambda plan: estimate_us(plan, workload, rates))]
        / min(times.values())
        for workload, times in cases.items()
    ]


def fit(cases):
    def residuals(logs):
        rates, parts = dict(zip(RATES, np.exp(logs).tolist(), strict=True)), []
        for workload, times in cases.items():
            errors = np.log([estimate_us(plan, workload, rates) / times[plan] for plan in times])
            parts.append(errors - (1 - LEVEL_WEIGHT) * errors.mean())
        return np.concatenate([*parts, PRIOR_WEIGHT * (logs - start)])

    start = np.log(list(RATES.values()))
    logs = least_squares(residuals, start, loss="soft_l1", f_scale=0.04, max_nfev=20).x
    return {name: float(f"{rate:.2g}") for name, rate in zip(RATES, np.exp(logs), strict=True)}


if __name__ == "__main__":
    cases = recorded_cases()
    rates = fit(cases)
    print(*(f'"{name}": {rate:g},' for name, rate in rates.items()), sep="\n")
    for name, each in ("Now", losses(cases)), ("Fitted", losses(cases, rates)):
        print(f"{name}: {geometric_mean(each):.3f}x the best plan, and {max(each):.2f}x at worst")
