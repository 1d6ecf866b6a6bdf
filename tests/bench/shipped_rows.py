"""Tunes the MoE table that is shipped with moetune. It needs an H100, and a few minutes.

    python -m tests.bench.shipped_rows OUT_DIR [--layers NAME ...] [--most-tokens N]

A sweep of all its rows would mostly wait for compiles. So each layer compiles one pool of
kernels, and each bucket takes the best pair from it. A pair must beat the untuned default in two
separate races. OUT_DIR gets the whole table after each layer, and every timing.
"""

import argparse
import math
import sys
from concurrent.futures import wait
from pathlib import Path
from statistics import geometric_mean, median

import torch

from moetune.kernels.backends.formats import ExportRequest, Measured, TableFile
from moetune.kernels.backends.runtime_table import RuntimeTable
from moetune.kernels.backends.triton import DIALECT
from moetune.kernels.errors import InvalidCandidate, WrongResult
from moetune.kernels.harness.compiling import invalid_if_triton_refuses
from moetune.kernels.harness.gpu import describe_gpu
from moetune.kernels.harness.timing import GraphClock
from moetune.kernels.ops.chips import Chip
from moetune.kernels.runtime.tables import SHIPPED
from moetune.kernels.table import read_rows
from moetune.kernels.table.writing import csv_bytes
from tests.bench.shipped_candidates import BUCKETS, LAYERS, KernelPool
from tests.bench.shipped_timer import FILLS, Compilers, LayerTimer

FINALISTS, HEAT_ROUNDS, FINAL_ROUNDS = 3, 2, 5
# A plan that takes this much longer than the best under the first routing is dropped.
HOPELESS = 1.12
# The best start of another height is varied too, if it is this near the best of all.
CLOSE = 1.05
# A plan that is faster overall may take this much longer than the default under Zipf routing.
ZIPF_NOISE = 1.02


class BucketRace:
    """The search for one row. `timings` gets every plan's times under each routing."""

    def __init__(self, timer, pool, bucket):
        self._timer, self._pool, self._bucket = timer, pool, bucket
        self._stopwatches, self.timings = {}, {}

    def winner(self):
        pool, default = self._pool, self._pool.default(self._bucket)
        self._heat(pool.starts(self._bucket))
        best, *others = self._ranked()
        rivals = [
            plan
            for plan in others
            if plan.down.block_m != best.down.block_m
            and self._score(plan) < CLOSE * self._score(best)
        ]
        for start in (best, *rivals[:1]):
            self._heat(pool.alternatives(start, 2))
        self._heat(pool.alternatives(self._ranked()[0], 1))

        finalists = list(dict.fromkeys([default, *self._ranked()[:FINALISTS]]))
        self._time(finalists, FINAL_ROUNDS)
        winner = min((plan for plan in finalists if self._beats(plan, default)), key=self._score)
        # The best of several timings is partly luck, so the winner meets the default afresh.
        self._time(list({default, winner}), FINAL_ROUNDS)
        return winner if self._beats(winner, default) else default

    def _heat(self, plans):
        for plan in plans:
            if plan not in self._stopwatches:
                try:
                    with invalid_if_triton_refuses():
                        self._enter(plan)
                except (InvalidCandidate, WrongResult) as error:
                    print(f"{plan.candidate()} at {self._bucket}: {error!r}", file=sys.stderr)

    def _enter(self, plan):
        stopwatches, times = self._stopwatches.setdefault(plan, []), []
        for nth, routing in enumerate(FILLS):
            stopwatches.append(self._timer.stopwatch(plan, self._bucket, routing))
            times.append(min(stopwatches[-1]() for _ in range(HEAT_ROUNDS)))
            best = min((each[nth] for each in self.timings.values()), default=math.inf)
            if times[-1] > HOPELESS * best and nth == 0:
                return
        self.timings[plan] = times

    def _time(self, plans, rounds):
        taken = {plan: [] for plan in plans}
        for turn in range(rounds):
            for plan in plans[:: -1 if turn % 2 else 1]:
                taken[plan].append([stopwatch() for stopwatch in self._stopwatches[plan]])
        for plan, times in taken.items():
            self.timings[plan] = [median(each) for each in zip(*times, strict=True)]

    def _beats(self, plan, other):
        (uniform, zipf), (other_uniform, other_zipf) = self.timings[plan], self.timings[other]
        is_no_slower = uniform <= other_uniform and zipf <= ZIPF_NOISE * other_zipf
        return is_no_slower and self._score(plan) <= self._score(other)

    def _score(self, plan):
        return geometric_mean(self.timings[plan])

    def _ranked(self):
        return sorted(self.timings, key=self._score)


def tuned_rows(name, pool, timer, device):
    """Each bucket's winner, and the rows of `timings.csv`."""
    for bucket in pool.buckets:
        race = BucketRace(timer, pool, bucket)
        winner = race.winner()
        us, first_stage = race.timings[winner][0], timer.first_stage_stopwatch(winner, bucket)
        us1 = min(median(first_stage() for _ in range(FINAL_ROUNDS)), us)
        shape, error = pool.layer.with_token(bucket), timer.errors[winner, bucket, "uniform"]
        timings = [
            {"layer": name, "token": bucket, **plan.candidate().columns()}
            | {"use_non_temporal_load": int(plan.non_temporal)}
            | {routing: round(each, 2) for routing, each in zip(FILLS, times, strict=True)}
            | {"is_default": int(plan == pool.default(bucket)), "is_winner": int(plan == winner)}
            for plan, times in race.timings.items()
        ]
        yield Measured(shape, winner.candidate(), device, us, (us1, us - us1), error), timings


def write(folder, winners, timings):
    """Layers that have not been tuned keep their present rows."""
    present = TableFile(SHIPPED["moe"].name, SHIPPED["moe"].read_bytes())
    export = RuntimeTable(DIALECT, "moe").write(ExportRequest(winners, merge=[present]))
    (folder / "tuned_fmoe.csv").write_bytes(*export.files.values())
    (folder / "timings.csv").write_bytes(csv_bytes(timings, list(timings[0])))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--neighbours", type=int, default=2, help="of each present second stage")
    parser.add_argument("--most-tokens", type=int, default=BUCKETS[-1], help="larger rows stay")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    device, rows = describe_gpu("triton"), read_rows(SHIPPED["moe"])
    chip, winners, timings = Chip(device.arch, device.cu_num), [], []
    with Compilers(chip) as compilers:
        layers = []
        for name in arguments.layers:
            pool = KernelPool(
                LAYERS[name], chip, rows, arguments.neighbours, arguments.most_tokens
            )
            if pool.buckets:
                layers.append((name, pool, compilers.start(pool.layer, pool.plans, pool.buckets)))
        for name, pool, compiles in layers:
            timer = LayerTimer(pool.layer, pool.buckets[-1], "cuda", GraphClock())
            wait(compiles)
            for winner, taken in tuned_rows(name, pool, timer, device):
                winners.append(winner)
                timings += taken
            write(arguments.folder, winners, timings)
            print(f"{name}: {len(compiles)} kernels", file=sys.stderr)
            del timer
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
