"""Times our MoE kernels beside each of vLLM's backends, on routings that no sweep has seen.

    python -m tests.bench.ladder shapes [--suites ...] [--quants ...]
    python -m tests.bench.ladder compare OUT.csv [--suites ...] [--table CSV] [--vllm-folder DIR]
    python -m tests.bench.ladder summary LADDER.csv

`shapes` prints the cases as a list for `moetune sweep -`. `compare` needs a Hopper GPU and vLLM.
It writes a row for each case, routing and entrant. A peer that cannot run a layer, or whose
output is wrong, gets the reason and no time.
"""

import argparse
import os
import sys
import tempfile
from itertools import product
from pathlib import Path
from statistics import geometric_mean

import pandas as pd

from moetune.kernels.harness.timing import GraphClock
from moetune.kernels.runtime.tables import SHIPPED
from moetune.kernels.table.writing import csv_bytes
from tests.bench import graphs, peers
from tests.bench.ladder_cases import SUITES, ZIPF_EXPONENTS, as_vllm_runs, drawn_inputs, floor_us
from tests.bench.ladder_race import ANY_ORDER, LayerRace
from tests.bench.seeded_models import OFFLINE

TUNED, UNTUNED = "moetune", "moetune_untuned"
OURS = TUNED, UNTUNED, ANY_ORDER
BEST_PEER = "best peer"
CASE = ("suite", "layer", "quant", "token", "routing")
COLUMNS = (*CASE, "entrant", "us", "floor_us", "error", "failure")


def chosen_layers(suites, quants=None):
    return [
        (suite, name, layer, tokens)
        for suite in suites
        for name, layer, tokens in SUITES[suite]
        if not quants or layer.quant in quants
    ]


def shape_list(layers):
    rows = [layer.with_token(token).columns() for *_, layer, tokens in layers for token in tokens]
    return csv_bytes(rows, list(dict.fromkeys(column for row in rows for column in row)))


def measure(layers, device, clock, ceilings, tables, vllm_folder=None, only=None):
    """The CSV's rows. `ceilings` are the card's, and `only` names the entrants that take part."""

    def chosen(entrants):
        return {name: each for name, each in entrants.items() if not only or name in only}

    for suite, name, layer, tokens in layers:
        theirs = peers.entrants(as_vllm_runs(layer).quant, device, vllm_folder)
        race = LayerRace(layer, device, chosen(tables), chosen(theirs))
        for shape, routing in product(map(layer.with_token, tokens), ZIPF_EXPONENTS):
            cycle = drawn_inputs(shape, routing, clock.cycle, device)
            case = dict(zip(CASE, (suite, name, layer.quant, shape.token, routing), strict=True))
            case["floor_us"] = floor_us(shape, cycle, *ceilings)
            for entrant, result in race.run(shape, cycle, clock).items():
                yield {**case, "entrant": entrant, **result}


def times_by_case(rows):
    """A column of times for each entrant, for the best peer and for the floor."""
    timed = rows.dropna(subset="us")
    times = timed.pivot_table("us", list(CASE), "entrant", sort=False)
    times[BEST_PEER] = times.drop(columns=list(OURS), errors="ignore").min(axis=1)
    times["floor"] = timed.groupby(list(CASE))["floor_us"].first()
    return times


def summary(rows):
    """Our gain over each peer and the best of them, and our time over the floor."""
    lines = []
    for (suite, routing), times in times_by_case(rows).groupby(["suite", "routing"], sort=False):
        ours = [name for name in OURS if name in times]
        for name, other in product(ours, times.columns.drop(ours)):
            gains = (times[other] / times[name]).dropna()
            if gains.empty:
                continue
            figure, values, worst = f"gain over {other}", gains, gains.min()
            if other == "floor":
                figure, values, worst = "time over the floor", 1 / gains, 1 / gains.min()
            lines.append((suite, routing, name, figure, len(gains), geometric_mean(values), worst))
    columns = ("suite", "routing", "entrant", "figure", "cases", "geometric mean", "worst")
    return pd.DataFrame(lines, columns=columns).round(3)


def compare(arguments):
    os.environ.update(OFFLINE)
    layers = chosen_layers(arguments.suites, arguments.quants)
    with tempfile.TemporaryDirectory() as folder:
        header_only = Path(folder, "untuned.csv")
        header_only.write_text(SHIPPED["moe"].read_text().partition("\n")[0] + "\n")
        tables = {TUNED: arguments.table, UNTUNED: header_only}
        if arguments.any_order:
            tables[ANY_ORDER] = arguments.any_order
        setting = "cuda", GraphClock(), graphs.ceilings()
        rows = measure(layers, *setting, tables, arguments.vllm_folder, arguments.entrants)
        graphs.record(arguments.csv, COLUMNS, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    commands = parser.add_subparsers(dest="command", required=True)
    listing, comparing, summing = map(commands.add_parser, ("shapes", "compare", "summary"))
    for command in (listing, comparing):
        command.add_argument("--suites", nargs="+", choices=SUITES, default=["main"])
        command.add_argument("--quants", nargs="+", help="only the layers in these")
    for command in (comparing, summing):
        command.add_argument("csv", type=Path)
    comparing.add_argument("--table", help="of our tuned entrant; by default the shipped one")
    comparing.add_argument("--any-order", help="adds an entrant: this table, with atomic sums")
    comparing.add_argument("--vllm-folder", help="of a sweep with --backend vllm")
    comparing.add_argument("--entrants", nargs="+", choices=(*OURS, *peers.NAMES))
    arguments = parser.parse_args()
    if arguments.command == "shapes":
        sys.stdout.buffer.write(shape_list(chosen_layers(arguments.suites, arguments.quants)))
        return
    if arguments.command == "compare":
        compare(arguments)
    rows = pd.read_csv(arguments.csv)
    print(summary(rows).to_string(index=False))
    failed = rows.dropna(subset="failure").value_counts(["layer", "quant", "entrant", "failure"])
    for (layer, quant, entrant, failure), count in failed.items():
        print(f"Not timed in {count} cases of {layer} ({quant}): {entrant}, {failure}")


if __name__ == "__main__":
    main()
