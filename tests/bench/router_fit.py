"""Turns the router's survey into the shipped table, or into the rates of the default's cost model.

    python -m tests.bench.router_fit table SURVEY.csv [--write]
    python -m tests.bench.router_fit rates SURVEY.csv [--write]

With `--write`, the result replaces the shipped table, or the rates in `router/cost_model.py`.
"""

import argparse
import re
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from moetune.kernels.ops.router import cost_model
from moetune.kernels.ops.router.cost_model import RATES, estimate_us
from moetune.kernels.ops.router.heuristics import shortlist
from moetune.kernels.ops.router.variants import RouterPlan, RouterVariant
from moetune.kernels.runtime import tables
from moetune.kernels.shapes import GATE
from tests.bench.router_sizes import SHIPPED, shape_of
from tests.bench.router_trials import H100, OURS, TORCH

# How much a case's common error counts beside the errors that change its ranking.
LEVEL_WEIGHT = 0.15
# Holds a rate that the timings say little about near its present value.
PRIOR_WEIGHT = 0.05


def recorded(path, entrant=OURS, method="screen"):
    """For each size, its plans' times. torch's plan is None."""
    cases = {}
    for row in pd.read_csv(path).dropna(subset="us").to_dict("records"):
        if (row["entrant"], row["method"]) == (entrant, method):
            plan = None
            if entrant != TORCH:
                plan = RouterPlan(RouterVariant.parse(row["kernelName1"]), int(row["ksplit"]))
            cases.setdefault(shape_of(row), {})[plan] = row["us"]
    return cases


def shortlisted(cases):
    """The cases with only their shortlists' times."""
    kept = {
        shape: {plan: times[plan] for plan in shortlist(shape, H100) if plan in times}
        for shape, times in cases.items()
    }
    return {shape: times for shape, times in kept.items() if times}


def chosen_us(shape, times, rates):
    return times[min(times, key=lambda plan: estimate_us(plan, shape, H100, rates))]


def fit(cases):
    def residuals(logs):
        rates, parts = dict(zip(RATES, np.exp(logs).tolist(), strict=True)), []
        for shape, times in cases.items():
            errors = np.log(
                [estimate_us(plan, shape, H100, rates) / times[plan] for plan in times]
            )
            # Only plans near the best can change the choice, so they count for more.
            weights = min(times.values()) / np.array(list(times.values()))
            level = np.average(errors, weights=weights)
            parts.append(weights * (errors - (1 - LEVEL_WEIGHT) * level))
        return np.concatenate([*parts, PRIOR_WEIGHT * (logs - start)])

    start = np.log(list(RATES.values()))
    logs = least_squares(residuals, start, loss="soft_l1", f_scale=0.04, max_nfev=20).x
    return {name: float(f"{rate:.2g}") for name, rate in zip(RATES, np.exp(logs), strict=True)}


def fit_rates(path, write):
    cases, with_torch = shortlisted(recorded(path)), recorded(path, TORCH)
    fitted = fit(cases)
    lines = "".join(f'    "{name}": {rate:g},\n' for name, rate in fitted.items())
    print(lines, end="")
    for name, rates in ("Now", RATES), ("Fitted", fitted):
        chosen = {shape: chosen_us(shape, times, rates) for shape, times in cases.items()}
        losses = {shape: us / min(cases[shape].values()) for shape, us in chosen.items()}
        worst = max(losses, key=losses.get)
        print(
            f"{name}: {geometric_mean(losses.values()):.3f}x the best plan of {len(cases)} sizes"
        )
        print(f"  At worst {losses[worst]:.2f}x, for {worst}")
        _print_gains({s: with_torch[s][None] / us for s, us in chosen.items() if s in with_torch})
    if write:
        source = Path(cost_model.__file__)
        source.write_text(
            re.sub(r'(?m)(^    "[\w.]+": \S+,\n)+', lines, source.read_text(), count=1)
        )


def make_table(path, write):
    """Each shipped size's winner of the race, or of the screening if there was no race."""
    ours, with_torch = (
        recorded(path, entrant) | recorded(path, entrant, "race") for entrant in (OURS, TORCH)
    )
    rows, gains = [], {}
    for shape in SHIPPED:
        plan, us = min(ours[shape].items(), key=lambda entry: entry[1])
        rows.append(
            {
                "gfx": H100.arch,
                "cu_num": H100.cu_num,
                **shape.key(),
                "block_m": plan.variant.block_m,
                "ksplit": plan.ksplit,
                "kernelName1": plan.variant.name,
                "use_non_temporal_load": 0,
                "us": us,
            }
        )
        if shape in with_torch:
            gains[shape] = with_torch[shape][None] / us
    # The gates' rows come from a sweep, and not from the survey.
    rows += pd.read_csv(tables.SHIPPED["router"]).query(f"grounded == {GATE}").to_dict("records")
    text = pd.DataFrame(rows).to_csv(index=False, lineterminator="\n")
    print(text, end="")
    _print_gains(gains)
    _print_rivals(path)
    if write:
        Path(tables.SHIPPED["router"]).write_text(text)


def _print_gains(gains):
    if gains:
        worst = min(gains, key=gains.get)
        print(f"  {geometric_mean(gains.values()):.2f}x torch; {gains[worst]:.2f}x for {worst}")


def _print_rivals(path):
    """Each rival's time over ours, for each plan that both ran."""
    ours = recorded(path)
    for rival in sorted(set(pd.read_csv(path).entrant) - {OURS, TORCH}):
        theirs = recorded(path, rival)
        ratios = (
            "/".join(
                f"{us / ours[shape][plan]:.2f}"
                for plan, us in theirs.get(shape, {}).items()
                if plan in ours[shape]
            )
            for shape in SHIPPED
        )
        print(f"{rival:>24}", *(f"{cell:>10}" for cell in ratios))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("result", choices=("table", "rates"))
    parser.add_argument("survey", type=Path)
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    {"table": make_table, "rates": fit_rates}[arguments.result](arguments.survey, arguments.write)


if __name__ == "__main__":
    main()
