"""Starts a real `vllm serve` with the plug-in, asks for a completion, and profiles its steps.

    python -m tests.bench.vllm_serve FOLDER

The model is Qwen3-30B-A3B cut to two layers, with dummy weights and a toy tokenizer. FOLDER
receives it, the server's log and the profile. moetune must be installed.
"""

import gzip
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import httpx

from tests.bench.seeded_models import OFFLINE, QWEN3_30B, graph_options, write_config

WORDS, START_UP_S = 1024, 300
STOCK_KERNELS = re.compile(r"fused_moe|moe_align|moe_sum|topk.?(gating|softmax)|act_and_mul", re.I)


def write_model(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    write_config(folder, {**QWEN3_30B, "num_hidden_layers": 2, "vocab_size": WORDS})
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(WORDS)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1").save_pretrained(folder)


def start_server(folder, port):
    profiler = {"profiler": "torch", "torch_profiler_dir": str(folder / "profile")}
    command = [
        *(sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder / "model")),
        *("--host", "127.0.0.1", "--port", str(port), "--served-model-name", "toy"),
        *("--load-format", "dummy", "--max-model-len", "4096"),
        *("--gpu-memory-utilization", "0.02", "--kv-cache-memory-bytes", str(2**30)),
        *("--compilation-config", json.dumps(graph_options(None))),
        *("--profiler-config", json.dumps({**profiler, "torch_profiler_with_stack": False})),
    ]
    environment = {**os.environ, **OFFLINE, "MOETUNE_VLLM": "1"}
    with (folder / "server.log").open("w") as log:
        return subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, start_new_session=True
        )


def wait_until_healthy(server, client):
    deadline = time.monotonic() + START_UP_S
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.HTTPError):
            return client.get("/health").raise_for_status()
        time.sleep(0.5)
    raise SystemExit("the server did not start: see server.log")


def complete(client, prompts):
    request = {"model": "toy", "prompt": prompts, "max_tokens": 8, "ignore_eos": True}
    return client.post("/v1/completions", json=request).raise_for_status().json()


def profiled_kernels(folder):
    traces = (json.loads(gzip.decompress(path.read_bytes())) for path in folder.rglob("*.json.gz"))
    events = (event for trace in traces for event in trace["traceEvents"])
    return Counter(event["name"] for event in events if event.get("cat") == "kernel")


def main(folder):
    write_model(folder / "model")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = start_server(folder, port)
    try:
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False
        ) as client:
            wait_until_healthy(server, client)
            print("completion:", complete(client, "w5 w6 w7")["choices"][0]["text"])
            client.post("/start_profile").raise_for_status()
            for batch in (1, 20, 100):
                complete(client, [f"w{n} w9 w8 w7 w6 w5" for n in range(batch)])
            client.post("/stop_profile").raise_for_status()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
    print(*re.findall(r"moetune: .*", (folder / "server.log").read_text()), sep="\n")
    kernels = profiled_kernels(folder / "profile")
    for name, launches in kernels.most_common():
        print(f"{launches:6} {name[:110]}")
    if "moetune_moe_gate_up" not in kernels or any(map(STOCK_KERNELS.search, kernels)):
        raise SystemExit("the profile lacks our kernels, or holds vLLM's own")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
