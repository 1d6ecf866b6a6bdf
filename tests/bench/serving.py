"""Runs every row of a tuned_fmoe.csv through `runtime.fused_moe`, beside its recorded time.

    python -m tests.bench.serving TABLE [--shared-experts N]

Also times the table lookup on the host.
"""

import argparse
import timeit
from dataclasses import replace
from functools import partial
from itertools import groupby
from unittest.mock import patch

from moetune.kernels.harness.problems import Routes
from moetune.kernels.ops.moe.layer import MoeLaunch
from moetune.kernels.runtime import moe
from moetune.kernels.table import read_rows
from tests.bench import graphs
from tests.support.layers import Layer


def host_us(call):
    return min(timeit.repeat(call, number=200, repeat=5)) / 200 * 1e6


def host_times(call):
    """The whole call, and the part of it that finds the row."""
    with patch.object(moe, "_run") as checked:
        call()
    with (
        patch.object(MoeLaunch, "__init__", lambda *_: None),
        patch.object(MoeLaunch, "run", lambda _: None),
    ):
        lookup_us = host_us(partial(moe._run, *checked.call_args.args))
        return f"host: lookup {lookup_us:.1f} us, with the argument checks {host_us(call):.1f} us"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("table")
    parser.add_argument("--shared-experts", type=int, default=0, help="which a table omits")
    arguments = parser.parse_args()
    ratios = []
    for shape, rows in groupby(read_rows(arguments.table), lambda row: row.shape.layer()):
        layer = Layer(replace(shape, shared_experts=arguments.shared_experts), "cuda")
        run = partial(layer.run, table=arguments.table, **layer.prepared())
        for row in rows:
            errors = []
            for routing in Routes:
                layer.inputs = layer.problem.inputs(row.shape.token, routing, seed=7)
                errors.append(layer.error(run()))
            calls = layer.problem.timing_inputs(row.shape.token, 8)
            us = graphs.race({"us": graphs.capture([partial(run, **c._asdict()) for c in calls])})[
                "us"
            ]
            ratios.append(us / row.us)
            print(f"{row.shape}: {us} us, {ratios[-1]:.3f}x the record, error {max(errors):.4f}")
    print(f"{min(ratios):.3f}x to {max(ratios):.3f}x the records")
    print(host_times(partial(moe.fused_moe, **layer.arguments(**run.keywords))))


if __name__ == "__main__":
    main()
