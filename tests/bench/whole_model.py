"""Whole models in real vLLM on one GPU, with and without the plug-in: speed, memory, accuracy.

    python -m tests.bench.whole_model OUT.csv [MODEL...] [--table TABLE] [--skip ENTRANT...]

moetune must be installed, since vLLM finds the plug-in by its entry point. The weights are
seeded, so nothing is downloaded. Entrants that fit on the card together take turns.
"""

import argparse
import multiprocessing
import os
import tempfile
import traceback
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean, geometric_mean, median

from tests.bench import graphs, vllm_process
from tests.bench.seeded_models import MODELS, write_config

ROUNDS = 5
# How many copies of each model fit on an 80 GB card.
AT_ONCE = {"gpt-oss-20b": 4, "qwen3-30b-fp8": 2, "qwen3-30b": 1}
# vLLM's second choice for a quantised model. It shows how far two right answers lie apart.
SECOND_BACKEND = "humming"
# The mean gap in log-probability that is allowed in bf16, which has no second backend here.
BF16_GAP = 0.015
PLUGIN = {"MOETUNE_VLLM": "strict"}
ENVIRONMENTS = {
    "stock": {},
    "moetune": PLUGIN,
    SECOND_BACKEND: {},
    "deterministic": {**PLUGIN, "MOETUNE_DETERMINISTIC": "1"},
}
DECODES = [f"decode_{batch}" for batch in vllm_process.BATCHES]
TIMES = [*DECODES, "prefill"]
COLUMNS = [
    *("model", "entrant", "experts", "loaded_gib", "start_up_s", "late_compiles"),
    *(f"{name}_{part}" for name in TIMES for part in ("ms", "spread")),
    *("decode_gain", "prefill_gain", "gap", "swapped_gap", "no_bias_gap"),
]


class Entrant:
    """A process that imports vLLM at once, and loads its model when there is room."""

    def __init__(self, model, name, table):
        self.name, self.is_timed = name, name != SECOND_BACKEND
        self.row, self.rounds, self.logprobs = {"model": model, "entrant": name}, [], {}
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.submit = self._process.submit
        settings = {"MOETUNE_VLLM": "", "MOETUNE_CONFIG_FMOE": table, **ENVIRONMENTS[name]}
        self.submit(vllm_process.start, settings)

    def stop(self):
        # vLLM's own clean-up needs a newer torch than its kernels do.
        with suppress(BrokenExecutor):
            self.submit(os._exit, 0).result()
        self._process.shutdown()


@contextmanager
def surviving():
    """One entrant's failure is printed, and costs the others nothing."""
    try:
        yield
    except Exception:
        traceback.print_exc()


def measure(entrants, folder, layers):
    loading = {}
    for entrant in entrants:
        backend = "auto" if entrant.is_timed else entrant.name
        loading[entrant] = entrant.submit(
            vllm_process.load, folder, layers, backend, entrant.is_timed
        )
    for entrant, future in loading.items():
        with surviving():
            found, entrant.logprobs["gap"] = future.result()
            entrant.row |= found
    timed = [entrant for entrant in entrants if entrant.is_timed and entrant.logprobs]
    for turn in range(ROUNDS):
        for entrant in timed[:: -1 if turn % 2 else 1]:
            with surviving():
                entrant.rounds.append(entrant.submit(vllm_process.time_round, turn).result())
    for entrant in (entrant for entrant in timed if entrant.name == "moetune"):
        with surviving():
            entrant.row["late_compiles"] = entrant.submit(vllm_process.late_compiles).result()
        with surviving():
            faults = entrant.submit(vllm_process.planted_faults).result()
            entrant.logprobs |= {f"{fault}_gap": scored for fault, scored in faults.items()}


def row_of(entrant, stock):
    """A spread is the range of the rounds, over their median. A gain is stock's time over ours."""
    row = entrant.row
    for name in TIMES if entrant.rounds else ():
        times = [taken[name] for taken in entrant.rounds]
        row[f"{name}_ms"] = round(median(times), 3)
        row[f"{name}_spread"] = round((max(times) - min(times)) / median(times), 3)
    if entrant.rounds and stock.rounds:
        gains = {name: stock.row[f"{name}_ms"] / row[f"{name}_ms"] for name in TIMES}
        row["decode_gain"] = round(geometric_mean(gains[name] for name in DECODES), 3)
        row["prefill_gain"] = round(gains["prefill"], 3)
    for name, scored in entrant.logprobs.items() if stock.logprobs else ():
        pairs = zip(scored, stock.logprobs["gap"], strict=True)
        row[name] = round(fmean(abs(ours - theirs) for ours, theirs in pairs), 4)
    return row


def run(by_model, layers):
    for model, entrants in by_model.items():
        config = {**MODELS[model], **({"num_hidden_layers": layers} if layers else {})}
        at_once = len(entrants) if layers else AT_ONCE[model]
        with tempfile.TemporaryDirectory() as folder:
            write_config(Path(folder), config)
            for first in range(0, len(entrants), at_once):
                wave = entrants[first : first + at_once]
                measure(wave, folder, config["num_hidden_layers"])
                for entrant in wave:
                    entrant.stop()
                    yield row_of(entrant, entrants[0])


def is_accurate(rows):
    """Whether the plug-in's gap is within the limit, and each planted fault's is beyond it."""
    ours, second = (rows.get(name, {"gap": BF16_GAP / 2}) for name in ("moetune", SECOND_BACKEND))
    if "swapped_gap" not in ours or "gap" not in second:
        return False
    return (
        ours["gap"] <= 2 * second["gap"] < min(ours["swapped_gap"], ours.get("no_bias_gap", 1e9))
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--table", default="", help="a tuned_fmoe.csv; else the shipped rows run")
    parser.add_argument("--layers", type=int, help="fewer layers, for a quick trial")
    parser.add_argument("--skip", nargs="+", default=[], choices=list(ENVIRONMENTS)[1:])
    given = parser.parse_args()
    by_model = {
        model: [
            Entrant(model, name, given.table)
            for name in ENVIRONMENTS
            if name not in given.skip
            if name != SECOND_BACKEND or "quantization_config" in MODELS[model]
        ]
        for model in given.models
    }
    rows = graphs.record(given.out, COLUMNS, run(by_model, given.layers))
    failed = [
        model
        for model in given.models
        if not is_accurate({row["entrant"]: row for row in rows if row["model"] == model})
    ]
    raise SystemExit(f"failed the test of accuracy: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
