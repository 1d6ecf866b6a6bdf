"""Runs the README's example of the plug-in: a sweep, and then `vllm serve` with the sweep's table.

    python -m tests.bench.vllm_serve OUT_DIR [--only sweep|serve] [SWEEP OPTIONS]

The model is a local checkpoint of gpt-oss-20b with fewer layers, seeded weights and a toy
tokenizer. OUT_DIR receives it, the table and both logs. moetune must be installed.
Only completions are asked for: vLLM loads gpt-oss's harmony vocabulary on the first chat request.
"""

import argparse
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from tests.bench.seeded_models import GPT_OSS_20B, OFFLINE, write_config, write_gpt_oss_checkpoint

WORDS, DECODED = 1024, 16
# Each of these runs another row of the table.
PROMPT_LENGTHS = (8, 128, 2048)
# Without these, vLLM fills the card with its KV cache.
SMALL_SERVER = [
    "--max-model-len=4096",
    "--gpu-memory-utilization=0.02",
    f"--kv-cache-memory-bytes={2**28}",
]


def write_tokenizer(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(WORDS)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0").save_pretrained(folder)


def console_script(name):
    """Its command. A script in a copied `pip --target` folder names another machine's Python."""
    folders = [Path(entry, "bin") for entry in sys.path] + [Path(sys.executable).parent]
    script = shutil.which(name, path=os.pathsep.join([*map(str, folders), *os.get_exec_path()]))
    if script is None:
        raise SystemExit(f"the command {name} is not installed")
    return [sys.executable, script]


@contextmanager
def running(command, log, **variables):
    """Starts a command with no setting of moetune's but those given, and ends it on leaving."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("MOETUNE_")}
    print(*(f"{key}={value}" for key, value in variables.items()), *command, flush=True)
    with log.open("w") as file:
        process = subprocess.Popen(
            [*console_script(command[0]), *command[1:]],
            env={**inherited, **OFFLINE, **variables},
            stdout=file,
            stderr=file,
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()


def fail(reason, log):
    last_lines = log.read_text(errors="replace").splitlines()[-30:]
    raise SystemExit("\n".join([*last_lines, f"{reason}: see {log}"]))


def sweep(model, table, options, deadline):
    command = ["moetune", "sweep", model, "--backend", "triton", "--engine", "vllm", "-o", table]
    log, database = table.with_name("sweep.log"), table.with_name("moetune.db")
    # A sweep refuses a GPU that another job keeps busy, unless the caller has set this.
    ignore_load = os.environ.get("MOETUNE_IGNORE_LOAD", "")
    variables = {"MOETUNE_DB": database, "MOETUNE_IGNORE_LOAD": ignore_load}
    with running([*command, *options], log, **variables) as process:
        with suppress(subprocess.TimeoutExpired):
            process.wait(deadline - time.monotonic())
        if process.returncode != 0:
            fail("the sweep failed or ran out of time", log)


def serve(model, table, deadline):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["vllm", "serve", model, "--host=127.0.0.1", f"--port={port}", *SMALL_SERVER]
    log, started = table.with_name("server.log"), time.monotonic()
    with (
        running(command, log, MOETUNE_VLLM="1", MOETUNE_CONFIG_FMOE=table) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client,
    ):
        while not is_healthy(client):
            if server.poll() is not None or time.monotonic() > deadline:
                fail("the server did not start", log)
            time.sleep(0.5)
        print(f"the server is up after {time.monotonic() - started:.0f} s")
        lines = re.findall(r"moetune: .*", log.read_text(errors="replace"))
        print(*lines, sep="\n", flush=True)
        repeats = [is_repeatable(client, length, deadline) for length in PROMPT_LENGTHS]
    if not any(serves_from(table, line) for line in lines):
        raise SystemExit(f"the log does not say that moetune serves every layer from {table}")
    if not all(repeats):
        raise SystemExit("a repeated request gave other log-probabilities")
    print("moetune served from the table, and every repeat was identical")


def is_healthy(client):
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


def serves_from(table, line):
    return table.name in line and re.search(r"serving (\d+) of \1 MoE layers.* tuned=\d", line)


def is_repeatable(client, length, deadline):
    # Asking for the prompt's log-probabilities also keeps the repeat out of the prefix cache.
    request = {
        "prompt": " ".join(f"w{n}" for n in random.Random(0).choices(range(2, WORDS), k=length)),
        "max_tokens": DECODED,
        "temperature": 0,
        "ignore_eos": True,
        "echo": True,
        "logprobs": 0,
    }
    answers = []
    for _ in range(2):
        seconds = max(deadline - time.monotonic(), 1)
        response = client.post("/v1/completions", json=request, timeout=seconds)
        if not response.is_success:
            raise SystemExit(f"the server answered {response.status_code}: {response.text}")
        answers.append(response.json()["choices"][0]["logprobs"])
    first, second = answers
    count, text = len(first["token_logprobs"][1:]), "".join(first["tokens"][-DECODED:])
    print(f"{count} log-probabilities, identical in a repeat: {first == second}; text: {text}")
    return first == second


def main():
    parser = argparse.ArgumentParser(
        description=__doc__.partition("\n")[0],
        epilog="Any other option goes to `moetune sweep`.",
        allow_abbrev=False,
    )
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", choices=("sweep", "serve"), help="run one of the two steps")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1800, help="the limit for the whole run")
    given, sweep_options = parser.parse_known_args()
    deadline = time.monotonic() + given.seconds
    model, table = given.out.resolve() / "model", given.out.resolve() / "tuned_fmoe.csv"
    config = {**GPT_OSS_20B, "num_hidden_layers": given.layers, "vocab_size": WORDS}
    write_config(model, config)
    if given.only != "serve":
        sweep(model, table, sweep_options, deadline)
    if given.only != "sweep":
        if not table.is_file():
            raise SystemExit(f"there is no {table}: run the sweep first")
        write_tokenizer(model)
        write_gpt_oss_checkpoint(model, config)
        serve(model, table, deadline)


if __name__ == "__main__":
    main()
