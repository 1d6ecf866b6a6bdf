"""Runs `moetune bench` on public models' configs with seeded weights, so nothing is downloaded.

    python -m tests.bench.whole_model OUT_DIR --engine vllm [BENCH OPTIONS] [-- SERVER ARGS]

moetune must be installed, since an engine finds the plug-in by its entry point. OUT_DIR receives
each model's result and logs, and whole_models.csv with a row for each result and batch size.
"""

import argparse
import csv
import os
import subprocess
import sys
from pathlib import Path

from moetune.api.service.bench_report import markdown
from moetune.tuner.bench.results import Bench
from tests.bench.seeded_models import MODELS, OFFLINE, write_config
from tests.bench.seeded_plugin.seeded_engines import SEEDED_LINE

MOETUNE = (sys.executable, "-m", "moetune")
PLUGIN_FOLDER = Path(__file__).with_name("seeded_plugin")
ROOT = Path(__file__).parents[2]


def split_arguments(arguments):
    """Those before `--`, and the server's."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    return arguments[:end], arguments[end + 1 :]


def run_bench(result, options, server_arguments, **variables):
    """The Bench, or None if the command failed. It is saved as `result`.json, beside its logs."""
    search_path = filter(None, [os.environ.get("PYTHONPATH"), str(PLUGIN_FOLDER), str(ROOT)])
    printed = subprocess.run(
        [*MOETUNE, "bench", *options, "--json", "--logs", result, "--", *server_arguments],
        env={**OFFLINE, **os.environ, "PYTHONPATH": os.pathsep.join(search_path), **variables},
        stdout=subprocess.PIPE,
        check=False,
    ).stdout
    if not printed:
        return None
    Path(f"{result}.json").write_bytes(printed)
    bench = Bench.model_validate_json(printed)
    print(*markdown(bench), f"It took {bench.seconds:.0f} s.", sep="\n", flush=True)
    return bench


def bench_seeded(name, given, options, server_arguments):
    # The folder's path is part of vLLM's cache key.
    model, result = given.configs / name, given.out / f"{given.engine}-{name}"
    write_config(model, MODELS[name])
    bench = run_bench(
        result,
        [model, *options, "--engine", given.engine],
        ["--load-format", "dummy", *server_arguments],
        SEEDED_LAYERS=str(MODELS[name]["num_hidden_layers"]),
    )
    # An engine only logs a plug-in that fails, and its own dummy weights all take one expert.
    if bench and SEEDED_LINE not in (result / "baseline.1.log").read_text(errors="replace"):
        Path(f"{result}.json").unlink()
        raise SystemExit(f"the weights were not seeded, so the result is void: see {result}")
    return bench


def rows_of(bench):
    for entrant in bench.entrants:
        for result in entrant.batches:
            row = {
                "engine": f"{bench.engine} {bench.engine_version}",
                "gpu": " ".join(dict.fromkeys(bench.gpus)),
                "model": Path(bench.model).name,
                "server": entrant.name,
                "batch": result.batch,
                "rounds": result.rounds,
            }
            for name in ("tpot_ms", "ttft_ms", "throughput"):
                gain_name = f"{name.removesuffix('_ms')}_gain"
                gain = getattr(result, gain_name)
                row[name] = round(getattr(result, name), 3)
                for end, suffix in (("value", ""), ("low", "_low"), ("high", "_high")):
                    row[gain_name + suffix] = gain and round(getattr(gain, end), 3)
            yield row | {"gap": round(entrant.answers.gap, 4), "repeatable": entrant.repeatable}


def write_table(folder):
    """Every result in the folder, so that runs of several engines add up."""
    benches = (Bench.model_validate_json(path.read_bytes()) for path in folder.glob("*.json"))
    rows = [row for bench in benches for row in rows_of(bench)]
    with (folder / "whole_models.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, list(rows[0]) if rows else [], lineterminator="\n")
        table.writeheader()
        table.writerows(sorted(rows, key=lambda row: (row["engine"], row["model"])))


def main(arguments):
    own, server_arguments = split_arguments(arguments)
    parser = argparse.ArgumentParser(
        description=__doc__.partition("\n")[0],
        epilog="Any other argument goes to `moetune bench`.",
        allow_abbrev=False,
    )
    parser.add_argument("out", type=Path)
    parser.add_argument("--engine", required=True)
    parser.add_argument("--model", dest="models", action="append", choices=MODELS)
    parser.add_argument("--configs", type=Path, help="name it again for a warm start")
    given, options = parser.parse_known_args(own)
    given.configs = (given.configs or given.out / "configs").resolve()
    given.out.mkdir(parents=True, exist_ok=True)
    benches = [
        bench_seeded(name, given, options, server_arguments) for name in given.models or MODELS
    ]
    write_table(given.out)
    return 0 if all(bench and bench.verdict.passes for bench in benches) else 1


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
