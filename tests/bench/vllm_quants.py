"""Tunes three quantised layers for the installed vLLM, and times each file through its loader.

    python -m tests.bench.vllm_quants OUT_DIR

It runs the real `moetune shapes` and `moetune sweep`. Then vLLM's own lookup picks each config,
with and without the exported folder, at the tuned token counts and at those between them.
OUT_DIR gets `vllm_quants.csv`, with one row for each layer and token count, and the sweep's JSON.
"""

import argparse
import csv
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import geometric_mean

from moetune.kernels.backends.json_configs.configs import TOKENS
from moetune.kernels.engines.vllm.backend import DIALECT
from moetune.tuner.sources import ShapeOptions, read_sources
from tests.bench.vllm_live import MOETUNE, Stage

CASES = Path(__file__).parents[1] / "data/cases"
LAYERS = {
    "Qwen3-235B FP8, TP 8": ("qwen3-235b-fp8.json", "--tp", "8"),
    "Qwen3.5-35B AWQ, TP 2": ("qwen35-awq.json", "--tp", "2"),
    "Qwen3-30B per-tensor FP8": ("qwen3-30b-bf16.json", "--quant", "fp8_tensor"),
}
COLUMNS = ("layer", "file", "token", "tuned", "same_config", "without_us", "us")


def listed(name, tokens, scratch):
    """A file of one layer's keys, as `moetune shapes` prints them."""
    model, *options = LAYERS[name]
    path = scratch / f"{model}.csv"
    options += ["--backend", "vllm", "--device", "sm_90", "--tokens", ",".join(map(str, tokens))]
    path.write_bytes(subprocess.check_output([*MOETUNE, "shapes", CASES / model, *options]))
    return path


def through_the_loader(stage, layer, tokens, export):
    """Rows of the CSV. Where the file changes no config, one timing serves for both sides."""
    from tests.bench.peers import use_tuned_folder

    between = {(low + high) // 2 + side for low, high in pairwise(tokens) for side in (0, 1)}
    shapes = [layer.with_token(token) for token in sorted({*tokens, *between, 5, 2 * tokens[-1]})]
    chosen = {}
    for folder in (None, export):
        use_tuned_folder(folder)
        chosen[folder] = {shape: stage.vllm.chosen(shape) for shape in shapes}
    file = export / stage.vllm.untuned(layer).file_name
    for token, config in json.loads(file.read_text()).items():
        if stage.vllm.chosen(layer.with_token(int(token))) != config:
            sys.exit(f"vLLM's loader did not pick up {file.name} at {token} tokens")
    stage.compile([job for configs in chosen.values() for job in configs.items()])
    for shape in shapes:
        is_same = chosen[None][shape] == chosen[export][shape]
        stopwatches = []
        for folder in [None] if is_same else chosen:
            use_tuned_folder(folder)
            stopwatches.append(stage.stopwatch(shape))
        times = [round(us, 2) for us in stage.race(*stopwatches)]
        yield file.name, shape.token, shape.token in tokens, is_same, times[0], times[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("out", type=Path, metavar="OUT_DIR")
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=LAYERS)
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS, help="ascending")
    parser.add_argument("--time-limit", default="600", help="of the sweep, in seconds")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    os.environ.pop("VLLM_TUNED_CONFIG_FOLDER", None)
    with tempfile.TemporaryDirectory() as folder:
        scratch, export = Path(folder), Path(folder, "export")
        lists = {name: listed(name, arguments.tokens, scratch) for name in arguments.layers}
        options = ("--backend", "vllm", "--time-limit", arguments.time_limit, "-o", export)
        command = [*MOETUNE, "sweep", *lists.values(), *options, "--json", "--db", scratch / "db"]
        start = time.perf_counter()
        with (arguments.out / "sweep.json").open("w") as result:
            sweep = subprocess.Popen(command, stdout=result)
            # Meanwhile, this process imports what it needs. It leaves the GPU alone until then.
            runner = DIALECT.runner({})
            compilers = multiprocessing.get_context("fork").Pool()
            print(f"vLLM {runner.vllm.version}")
            print(f"the sweep exited with {sweep.wait()} in {time.perf_counter() - start:.0f} s")
        with compilers, (arguments.out / "vllm_quants.csv").open("w", buffering=1) as file:
            table = csv.writer(file, lineterminator="\n")
            table.writerow(COLUMNS)
            for name, path in lists.items():
                layer = read_sources([path], print).shapes(ShapeOptions(), None, print)[0].layer()
                stage, ratios = Stage(layer, runner, compilers), {}
                for row in through_the_loader(stage, layer, arguments.tokens, export):
                    table.writerow((name, *row))
                    ratios[row[1]] = row[-1] / row[-2]
                tuned = geometric_mean(ratios[token] for token in arguments.tokens)
                worst = max(ratios, key=ratios.get)
                print(f"{name}: with the file over without, {tuned:.3f} at the tuned counts;")
                print(
                    f"  {min(ratios.values()):.3f} at best, {ratios[worst]:.3f} at {worst} tokens"
                )
    return sweep.returncode


if __name__ == "__main__":
    sys.exit(main())
