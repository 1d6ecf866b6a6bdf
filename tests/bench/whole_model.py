"""Whole models in vLLM's default mode on one GPU, with and without the plug-in.

    python -m tests.bench.whole_model OUT_DIR [--distinct-layers 1] [--any-order TABLE]

moetune must be installed, since vLLM finds the plug-in by its entry point. The weights are
seeded, so nothing is downloaded. Entrants start side by side, and are then timed in turns.
OUT_DIR receives whole_models.csv, the times of every round, and each entrant's log.
"""

import argparse
import csv
import json
import math
import multiprocessing
import os
import re
import signal
import time
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from statistics import fmean, geometric_mean, median, stdev

from tests.bench import vllm_process
from tests.bench.seeded_models import MODELS, write_config

ENTRANTS = ("stock", "moetune", "any-order")
# How many full-size copies of each model fit on an 80 GB card.
AT_ONCE = {"gpt-oss-20b": 3, "qwen3-30b-fp8": 2, "deepseek-v3-rank": 2}
# A turn takes about a second, so an entrant that needs this long has hung.
TURN_LIMIT_S = 12
DECODES = [f"decode_{batch}" for batch in vllm_process.BATCHES]
TIMES = [*DECODES, "prefill"]
COLUMNS = [
    "model", "entrant", "experts", "distinct_layers", "loaded_gib", "reserved_gib",
    "start_up_s", "late_compiles", "prompt_repeats", "decode_repeats", "gap", "rounds",
    *(f"{name}_{part}" for name in TIMES for part in ("ms", "spread")),
    "host_1_ms", "decode_gain", "decode_gain_error", "prefill_gain", "failure", "plugin_log",
]  # fmt: skip
PRINTED = {
    "decode_gain": "decode",
    "decode_gain_error": "+-",
    "prefill_gain": "prefill",
    "prompt_repeats": "prompt=",
    "decode_repeats": "decode=",
    "gap": "gap",
    "late_compiles": "compiles",
    "start_up_s": "start s",
}


class Entrant:
    """One engine in a process of its own. If it fails or hangs, it is ended and says why."""

    def __init__(self, model, name, given):
        self.model, self.name, self.log = model, name, given.out / f"{model}-{name}.log"
        self.row = {"model": model, "entrant": name, "distinct_layers": given.distinct_layers}
        self.rounds, self.logprobs, self.is_running = [], [], True
        context = multiprocessing.get_context("spawn")
        self.connection, far_end = context.Pipe()
        arguments = far_end, environment_of(model, name, given), self.log
        self._process = context.Process(target=vllm_process.answer_calls, args=arguments)
        self._process.start()
        far_end.close()

    def send(self, function, *arguments):
        self._step = function.__name__
        with suppress(OSError):  # `receive` reports a process that has died.
            self.connection.send((function, arguments))

    def receive(self, seconds=0):
        """The result of the last call, or None if the entrant has failed."""
        result, error = None, "out of time"
        try:
            if self.connection.poll(max(seconds, 0)):
                result, error = self.connection.recv()
        except (EOFError, OSError):
            error = "the process died"
        if error:
            self.fail(f"{self._step}: {error}")
        return result

    def call(self, deadline, function, *arguments):
        if not self.is_running or time.monotonic() > deadline:
            return None
        self.send(function, *arguments)
        return self.receive(min(TURN_LIMIT_S, deadline - time.monotonic()))

    def plugin_lines(self):
        text = self.log.read_text(errors="replace") if self.log.exists() else ""
        return re.findall(r"moetune: .*", text)

    def fail(self, reason):
        self.row["failure"] = " ".join(reason.split())[:400]
        print(f"{self.model} {self.name} failed: {self.row['failure']}", flush=True)
        self.stop()

    def stop(self):
        if self.is_running:
            self.is_running = False
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.join(TURN_LIMIT_S)


def environment_of(model, name, given):
    environment = {
        "VLLM_CACHE_ROOT": given.caches / f"{model}-{name}",
        "TRITON_CACHE_DIR": given.caches / "triton",
        "DG_JIT_CACHE_DIR": given.caches / "deep_gemm",
    }
    if name != "stock":
        environment["MOETUNE_VLLM"] = "strict"
    if name == "moetune" and given.table:
        environment["MOETUNE_CONFIG_FMOE"] = given.table
    if name == "any-order":
        environment |= {"MOETUNE_CONFIG_FMOE": given.any_order, "MOETUNE_DETERMINISTIC": 0}
    return {variable: str(value) for variable, value in environment.items()}


def start_side_by_side(wave, given, deadline, save):
    """Returns when each entrant has started and scored its text, or has failed."""
    for entrant in wave:
        layers = MODELS[entrant.model]["num_hidden_layers"]
        entrant.send(
            vllm_process.start, given.caches / entrant.model, layers, given.distinct_layers
        )
    busy = {entrant.connection: entrant for entrant in wave}
    while busy:
        # Past the deadline nothing is ready, and all that are left fail in `receive`.
        for connection in wait(busy, max(deadline - time.monotonic(), 0)) or list(busy):
            entrant = busy.pop(connection)
            if (result := entrant.receive()) is None:
                continue
            if "experts" in entrant.row:
                note_scores(entrant, *result)
                continue
            entrant.row |= result
            print(entrant.model, entrant.name, "is up:", result, flush=True)
            kinds = result["experts"].split("+")
            if entrant.name != "stock" and not all("Moetune" in kind for kind in kinds):
                reasons = "; ".join(entrant.plugin_lines()) or "the plug-in logged nothing"
                entrant.fail(f"{result['experts']} served: {reasons}")
                continue
            entrant.send(vllm_process.score_twice)
            busy[connection] = entrant
        save()


def note_scores(entrant, first, second):
    entrant.logprobs = first["prompt"]
    entrant.row |= {f"{part}_repeats": first[part] == second[part] for part in first}


def time_in_turns(rivals, rounds, share_ends, deadline, save):
    """Each round starts with the next entrant. No round starts that would outlast the share."""
    round_s = 0
    for entrant in rivals if rounds else ():
        # This takes back the memory for activations, so that no timed prefill allocates.
        entrant.call(deadline, vllm_process.time_prefill, -1)
    for number in range(rounds):
        started, first = time.monotonic(), number % len(rivals)
        if started + round_s > share_ends:
            break
        for entrant in rivals[first:] + rivals[:first]:
            if times := entrant.call(deadline, vllm_process.time_round, number):
                entrant.rounds.append(times)
        if all(entrant.is_running for entrant in rivals):
            round_s = time.monotonic() - started
        save()
    for entrant in rivals:
        entrant.row |= entrant.call(deadline, vllm_process.finish) or {}
    save()


def measure(wave, given, deadline, save):
    start_by = deadline - (given.timing_seconds if given.rounds else 0)
    start_side_by_side(wave, given, start_by, save)
    while given.wait_for and not given.wait_for.exists() and time.monotonic() < start_by:
        time.sleep(0.2)
    if given.wait_for and not given.wait_for.exists():
        print(f"{given.wait_for} has not appeared: another job may disturb the times", flush=True)
    models = list(dict.fromkeys(entrant.model for entrant in wave if entrant.is_running))
    for done, model in enumerate(models):
        rivals = [entrant for entrant in wave if entrant.model == model and entrant.is_running]
        share = (deadline - time.monotonic()) / (len(models) - done)
        # The rest of the share is for the count of late compiles.
        time_in_turns(rivals, given.rounds, time.monotonic() + 0.9 * share, deadline, save)


def row_of(entrant, stock):
    """A spread is the range of the rounds, over their median. A gain is stock's time over ours."""
    row = {**entrant.row, "rounds": len(entrant.rounds)}
    row["plugin_log"] = " | ".join(entrant.plugin_lines())
    if entrant.rounds:
        row["host_1_ms"] = round(median(taken["host_1"] for taken in entrant.rounds), 3)
        for name in TIMES:
            times = [taken[name] for taken in entrant.rounds]
            row[f"{name}_ms"] = round(median(times), 3)
            row[f"{name}_spread"] = round((max(times) - min(times)) / median(times), 3)
    if stock and entrant.rounds and stock.rounds:
        row |= gains(entrant.rounds, stock.rounds)
    if stock and entrant.logprobs and stock.logprobs:
        pairs = zip(entrant.logprobs, stock.logprobs, strict=True)
        row["gap"] = round(fmean(abs(ours - theirs) for ours, theirs in pairs), 4)
    return row


def gains(our_rounds, stock_rounds):
    """Medians of the rounds' ratios, and the standard error of decode's gain over the rounds."""
    pairs = zip(our_rounds, stock_rounds, strict=False)
    ratios = [{name: stock[name] / ours[name] for name in TIMES} for ours, stock in pairs]
    medians = {name: median(each[name] for each in ratios) for name in TIMES}
    found = {
        "decode_gain": geometric_mean(medians[name] for name in DECODES),
        "prefill_gain": medians["prefill"],
    }
    if len(ratios) > 1:
        by_round = [geometric_mean(each[name] for name in DECODES) for each in ratios]
        found["decode_gain_error"] = stdev(by_round) / math.sqrt(len(ratios))
    return {name: round(value, 3) for name, value in found.items()}


def write_results(folder, entrants):
    stocks = {entrant.model: entrant for entrant in entrants if entrant.name == "stock"}
    rows = [row_of(entrant, stocks.get(entrant.model)) for entrant in entrants]
    with (folder / "whole_models.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        table.writeheader()
        table.writerows(rows)
    rounds = {entrant.log.stem: entrant.rounds for entrant in entrants}
    (folder / "rounds.json").write_text(json.dumps(rounds))
    return rows


def print_results(rows):
    for row in rows:
        if row["plugin_log"]:
            print(f"{row['model']} {row['entrant']}: {row['plugin_log']}")
    print(f"{'':27}", *(f"{title:>8}" for title in PRINTED.values()))
    for row in rows:
        cells = (f"{row.get(column, '')!s:>8}" for column in PRINTED)
        print(f"{row['model']:17} {row['entrant']:9}", *cells, row.get("failure", ""))


def has_passed(row, is_timed):
    repeats = row.get("prompt_repeats") and row.get("decode_repeats")
    return (
        "failure" not in row
        and row.get("late_compiles") == 0
        and (row["rounds"] > 0 or not is_timed)
        and (repeats or row["entrant"] != "moetune")
    )


def waves(given):
    """The models and entrants that are on the card together."""
    names = [name for name in given.entrants if name != "any-order" or given.any_order]
    if given.distinct_layers:
        return [[(model, name) for model in given.models for name in names]]
    return [
        [(model, name) for name in names[first : first + AT_ONCE[model]]]
        for model in given.models
        for first in range(0, len(names), AT_ONCE[model])
    ]


def parse_arguments(arguments):
    def path(text):
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("out", type=path)
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add("--entrants", nargs="+", choices=ENTRANTS, default=ENTRANTS)
    add("--table", type=path, help="the moetune entrant's table; else the shipped rows run")
    add("--any-order", type=path, help="adds an entrant: this table, with sums in any order")
    add("--distinct-layers", type=int, help="layers share this many sets of experts, so all fit")
    add("--caches", type=path, help="name it again for a warm start; default: OUT/caches")
    add("--rounds", type=int, default=6, help="0 starts and checks the engines, and times nothing")
    add("--seconds", type=float, default=3600, help="the limit for the whole run")
    add("--timing-seconds", type=float, default=70, help="the part of it that no start-up may use")
    add("--wait-for", type=path, help="time only once this file exists, as after another GPU job")
    given = parser.parse_args(arguments)
    for table in (given.table, given.any_order):
        if table and not table.is_file():
            parser.error(f"{table} is not a file")
    given.caches = given.caches or given.out / "caches"
    return given


def main(arguments=None):
    given, entrants = parse_arguments(arguments), []
    deadline = time.monotonic() + given.seconds
    given.out.mkdir(parents=True, exist_ok=True)
    for model in given.models:
        # The folder's path is part of vLLM's cache key.
        write_config(given.caches / model, MODELS[model])
    for members in waves(given):
        wave = [Entrant(model, name, given) for model, name in members]
        entrants.extend(wave)
        try:
            measure(wave, given, deadline, lambda: write_results(given.out, entrants))
        finally:
            for entrant in wave:
                entrant.stop()
    rows = write_results(given.out, entrants)
    print_results(rows)
    return 0 if all(has_passed(row, given.rounds > 0) for row in rows) else 1


if __name__ == "__main__":
    raise SystemExit(main())
