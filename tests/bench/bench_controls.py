"""Checks `moetune bench` on a GPU, with cases whose verdicts are known.

    python -m tests.bench.bench_controls MODEL_DIR OUT_DIR --engine vllm [--only CASE]...
        [BENCH OPTIONS] [-- SERVER ARGS]

MODEL_DIR holds a checkpoint with bf16 experts, such as ibm-granite/granite-3.1-1b-a400m-instruct.
moetune must be installed. OUT_DIR receives each case's result and logs.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from moetune.kernels.engines import ENGINES
from moetune.tuner.bench.request import server_of
from tests.bench.whole_model import MOETUNE, run_bench, split_arguments

SOUND = ("faster", "no different")
EXPECTED = {
    "shipped": SOUND,
    "stock": ("no different",),
    "wrong-kernel": ("answers differ",),
    "slow-table": ("slower",),
    "other-shape": ("not used",),
    # These two sweep first: for the plug-in, and for the engine's own Triton kernel.
    "swept": SOUND,
    "swept-folder": SOUND,
}
# Each expert's few tokens are padded to 128 rows, and nothing is pipelined.
SLOW_CONFIG = {
    "BLOCK_SIZE_M": 128,
    "BLOCK_SIZE_N": 32,
    "BLOCK_SIZE_K": 32,
    "GROUP_SIZE_M": 1,
    "num_warps": 2,
    "num_stages": 1,
}


def write_slow_config(given, more_experts):
    import torch

    config = json.loads((given.model / "config.json").read_text())
    experts = (config.get("num_local_experts") or config["num_experts"]) + more_experts
    width = config.get("moe_intermediate_size") or config["intermediate_size"]
    card = torch.cuda.get_device_name().replace(" ", "_")
    path = given.out / "tables" / f"E={experts},N={width},device_name={card}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"1": SLOW_CONFIG}))
    return path


def sweep(given, backend):
    """Tunes the model, and gives the arguments that bench that sweep."""
    database = given.out / f"{given.engine}-{backend}.db"
    if not database.exists():
        options = ["--backend", backend, "--engine", given.engine, "--db", database]
        options += ["--tokens", given.tokens, "--time-limit", given.sweep_seconds]
        subprocess.run([*MOETUNE, "sweep", given.model, *options], check=False)
    return ["sweep:1", "--db", database]


def case_of(name, given):
    """A case's arguments for the bench and for the server, and its variables."""
    on_triton = server_of(ENGINES[given.engine]).triton_switch.split()
    match name:
        case "wrong-kernel":
            return ["shipped"], [], {"PLANTED_FAULT": given.fault}
        case "slow-table" | "other-shape":
            return [write_slow_config(given, int(name == "other-shape"))], on_triton, {}
        case "swept":
            return [*sweep(given, "triton"), "--baseline", "shipped"], [], {}
        case "swept-folder":
            return sweep(given, given.engine), on_triton, {}
    return [name], [], {}


def main(arguments):
    own, server_arguments = split_arguments(arguments)
    parser = argparse.ArgumentParser(
        description=__doc__.partition("\n")[0],
        epilog="Any other option goes to `moetune bench`.",
        allow_abbrev=False,
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--engine", required=True, choices=ENGINES)
    parser.add_argument("--only", action="append", choices=EXPECTED)
    parser.add_argument("--fault", default="0.5", help="the wrong kernel's output, over the right")
    parser.add_argument("--tokens", default="1,8,32,128", help="the token counts to sweep")
    parser.add_argument("--sweep-seconds", default="60")
    given, options = parser.parse_known_args(own)
    given.out.mkdir(parents=True, exist_ok=True)
    verdicts = {}
    for name in given.only or EXPECTED:
        table, more, variables = case_of(name, given)
        bench = run_bench(
            given.out / f"{given.engine}-{name}",
            [given.model, *table, *options, "--engine", given.engine],
            [*server_arguments, *more],
            **variables,
        )
        verdicts[name] = bench.verdict.value if bench else "failed"
    for name, verdict in verdicts.items():
        print(f"{name}: {verdict}", "" if verdict in EXPECTED[name] else "(NOT AS EXPECTED)")
    return 0 if all(verdict in EXPECTED[name] for name, verdict in verdicts.items()) else 1


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
