"""A server with vLLM's or SGLang's HTTP API, and a toy model whose speed and faults are scripted.

STAND_IN_SCRIPT is JSON. Its `room` is how many servers fit at once. The server's own part is
under the value of `--moe-backend`, or else under `table` or `stock`, and is a `Script`.
Starts and requests are appended to the file `journal` in STAND_IN_FOLDER.
"""

import argparse
import fcntl
import json
import os
import random
import subprocess
import sys
import time
import zlib
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from socketserver import TCPServer

VOCABULARY = 1000
CONFIG_FILE = os.environ.get("STAND_IN_CONFIG", "E=8,N=256,device_name=Toy.json")
FOLDER = Path(os.environ["STAND_IN_FOLDER"])
TABLE_VARIABLES = ("MOETUNE_VLLM", "MOETUNE_SGLANG", "AITER_CONFIG_FMOE")
TABLE_VARIABLES += ("VLLM_TUNED_CONFIG_FOLDER", "SGLANG_MOE_CONFIG_DIR")


class Script:
    step_s = 0.004
    first_start_slowness = 1.0
    delay_s = 0.0  # before a request for more than one token starts
    sleeps = False  # Otherwise each event only says when it would have come.
    noise = 0.01  # in log-probabilities, from how the tokens are batched
    fault = None  # [phase, batch, error in log-probability]
    repeats = True
    log = ""
    start = "up"  # or "crash" or "hang"
    timed_request = "answer"  # or "crash" or "hang"
    leaves_daemon = False


def note(**entry):
    with (FOLDER / "journal").open("a") as file:
        print(json.dumps({"pid": os.getpid(), **entry}), file=file)


def uniform(*key):
    return zlib.crc32(repr(key).encode()) / 2**32


class Handler(BaseHTTPRequestHandler):
    name, script, key = "", Script(), None

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.reply({}, 200 if self.path == "/health" else 404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.key and self.headers["Authorization"] != f"Bearer {self.key}":
            self.reply({"error": "Unauthorized"}, 401)
        elif self.path == "/tokenize" and "--skip-tokenizer-init" not in sys.argv:
            words = body["prompt"].split()
            self.reply({"tokens": [int(VOCABULARY * uniform(word)) for word in words]})
        elif self.path != self.route:
            self.reply({"error": "Not Found"}, 404)
        elif body.get("stream"):
            self.stream(*self.timed(body))
        else:
            self.reply(self.scored(body))

    def reply(self, value, status=200):
        try:
            content = json.dumps(value, allow_nan=False).encode()
        except ValueError as error:
            content, status = json.dumps({"error": {"message": str(error)}}).encode(), 400
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def stream(self, prompts, new_tokens, interval):
        batch, script = len(prompts), self.script
        if new_tokens > 1:
            note(timed=self.name, batch=batch, prompts=zlib.crc32(repr(prompts).encode()))
        if script.timed_request == "crash":
            print("RuntimeError: CUDA error: an illegal memory access was encountered")
            os._exit(3)
        self.send_response(200)
        self.end_headers()
        while script.timed_request == "hang":
            self.wfile.write(b": keep-alive\n\n")
            time.sleep(0.1)
        step_s = script.step_s * (1 + batch / 32) * (1 + 0.004 * uniform(self.name, prompts))
        began = time.monotonic()
        for tokens in sorted({*range(1, new_tokens, interval), new_tokens}):
            due_s = step_s * (4 + tokens) + script.delay_s * (new_tokens > 1)
            if script.sleeps:
                time.sleep(max(began + due_s - time.monotonic(), 0))
            events = "".join(
                f"data: {json.dumps(self.event(i, tokens))}\n\n" for i in range(batch)
            )
            self.wfile.write(f": at {due_s}\n\n{events}".encode())
        self.wfile.write(b"data: [DONE]\n\n")

    def generate(self, prompt, new_tokens, temperature, batch):
        """Each token but the first, with its log-probability; and the same for the top token."""
        tokens, script = list(prompt), self.script
        for _ in range(new_tokens):
            sampled = int(VOCABULARY * uniform(self.name, tokens[-2:]))
            tokens.append(sampled if temperature else (tokens[-1] + 1) % VOCABULARY)
        for place in range(1, len(tokens)):
            last, token = tokens[place - 1 : place + 1]
            phase = "prefill" if place <= len(prompt) else "decode"
            error = script.noise * (3 * uniform(self.name, last, token, phase, batch) - 1.5)
            error += 0 if script.repeats else 1e-6 * random.random()
            if script.fault and script.fault[:2] == [phase, batch]:
                error += float(script.fault[2])
            top = (last + 1) % VOCABULARY
            logprob = -1 if token == top else -3 - 4 * uniform(last, token)
            yield (token, logprob + error), (top, -1 + error)


class VllmHandler(Handler):
    route = "/v1/completions"

    @staticmethod
    def look_for_config():
        path = Path(os.environ.get("VLLM_TUNED_CONFIG_FOLDER", "/vllm/configs"), CONFIG_FILE)
        if path.exists():
            return f"Using configuration from {path} for MoE layer."
        return f"Using default MoE config. Config file not found at {path}"

    def timed(self, body):
        return body["prompt"], body["max_tokens"], body["stream_interval"]

    def event(self, index, tokens):
        return {"choices": [{"index": index, "text": "a"}], "usage": {"completion_tokens": tokens}}

    def scored(self, body):
        choices, new = [], body["max_tokens"]
        for prompt in body["prompt"]:
            places = list(self.generate(prompt, new, body["temperature"], len(body["prompt"])))
            steps = places[-new:]
            given = [{token: {"logprob": p} for token, p in place} for place in places[:-new]]
            logprobs = {
                "tokens": [f"token_id:{token}" for (token, _), _ in steps],
                "top_logprobs": [{f"token_id:{token}": p for token, p in step} for step in steps],
            }
            choices.append({"prompt_logprobs": [None, *given], "logprobs": logprobs})
        return {"choices": choices}


class SglangHandler(Handler):
    route = "/generate"

    @staticmethod
    def look_for_config():
        root = Path(os.environ.get("SGLANG_MOE_CONFIG_DIR", "/sglang"), "configs")
        for path in root.glob(f"triton_*/{CONFIG_FILE}"):
            return f"Using MoE kernel config from {path}."
        return f"Config file not found at {root}/triton_3_8_0/{CONFIG_FILE}, you can create them"

    def timed(self, body):
        sampling = body["sampling_params"]
        return body["input_ids"], sampling["max_new_tokens"], sampling["stream_interval"]

    def event(self, index, tokens):
        return {"index": index, "text": "a", "meta_info": {"completion_tokens": tokens}}

    def scored(self, body):
        def entry(token, logprob):
            return [logprob if logprob == logprob else None, token, None]

        replies, sampling, batch = [], body["sampling_params"], len(body["input_ids"])
        new = sampling["max_new_tokens"]
        for prompt, start in zip(body["input_ids"], body["logprob_start_len"], strict=True):
            places = list(self.generate(prompt, new, sampling["temperature"], batch))
            own, tops = [entry(*own) for own, _ in places], [[entry(*top)] for _, top in places]
            meta = {
                "input_token_logprobs": [[None, prompt[start], None], *own[start:-new]],
                "input_top_logprobs": [None, *tops[start:-new]],
                "output_token_logprobs": own[-new:],
                "output_top_logprobs": tops[-new:],
            }
            replies.append({"meta_info": meta})
        return replies


def take_memory(room):
    """Holds one of `room` locks until the process ends."""
    for number in range(room):
        try:
            descriptor = os.open(FOLDER / f"memory-{number}", os.O_CREAT | os.O_RDONLY)
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            continue
    sys.exit("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.")


def serve(handler):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ("--host", "--port", "--moe-backend", "--api-key"):
        parser.add_argument(name)
    given, _ = parser.parse_known_args()
    scripts = json.loads(os.environ["STAND_IN_SCRIPT"])
    has_table = any(name in os.environ for name in TABLE_VARIABLES)
    handler.name = given.moe_backend or ("table" if has_table else "stock")
    handler.key, script = given.api_key, handler.script
    vars(script).update(scripts.get(handler.name, {}))
    if not (seen := FOLDER / f"seen-{handler.name}").exists():
        seen.touch()
        script.step_s *= script.first_start_slowness
    kept = ("MOETUNE_", "VLLM_", "SGLANG_", "AITER_", "CUDA_", "TRITON_", "DG_")
    variables = {name: value for name, value in os.environ.items() if name.startswith(kept)}
    note(started=handler.name, arguments=sys.argv[1:], variables=variables)
    if script.leaves_daemon:
        # It leaves our process group and is orphaned, so no simple kill would find it.
        daemon = "import os, time; os.fork() or (print(os.getpid(), flush=True), time.sleep(600))"
        command = [sys.executable, "-c", daemon]
        child = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
        note(daemon=int(child.stdout.readline()))
    take_memory(scripts.get("room", 9))
    print(script.log, handler.look_for_config(), sep="\n")
    if script.start == "crash":
        print("ValueError: no such backend", *(f"  frame {n}" for n in range(50)), sep="\n")
        sys.exit("RuntimeError: Engine core initialization failed.")
    if script.start == "hang":
        time.sleep(600)
    assert given.host == "127.0.0.1"
    HTTPServer.server_bind = TCPServer.server_bind  # Its own looks up the host's name.
    HTTPServer((given.host, int(given.port)), handler).serve_forever()
