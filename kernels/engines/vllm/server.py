"""vLLM's server, as `moetune bench` starts it and talks to it."""

import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from moetune.kernels.engines.common.server import (
    LOOPBACK,
    Json,
    Score,
    Scores,
    Server,
    ServerSetup,
    Tokens,
    defaults,
    option,
    size_option,
)

# By default, vLLM runs at least this many sequences at once, and takes so many in one request.
USUAL_SEQUENCES, USUAL_PROMPTS = 256, 1024
PARALLEL_SIZES = (
    ("--tensor-parallel-size", "-tp"),
    ("--pipeline-parallel-size", "-pp"),
    ("--data-parallel-size", "-dp"),
    ("--prefill-context-parallel-size", "-pcp"),
)
# A checkpoint's generation_config.json would otherwise supply these.
PLAIN_SAMPLING = {"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1, "ignore_eos": True}


class VllmServer(Server):
    generate_route = "/v1/completions"
    config_variable = "VLLM_TUNED_CONFIG_FOLDER"
    config_subfolder = ""
    config_hit = re.compile(r"Using configuration from (.+?\.json) for MoE layer")
    triton_switch = "--moe-backend triton"
    aiter_switch = "VLLM_ROCM_USE_AITER=1"
    out_of_memory = re.compile(
        r"Free memory on device .* is less than|Cannot auto-fit max_model_len"
        r"|larger than the available KV cache memory|No available memory for the cache"
    )
    cache_option = "--kv-cache-memory-bytes"
    tokenizer_option = "--tokenizer"
    api_key_variable = "VLLM_API_KEY"

    def command(self, setup: ServerSetup) -> list[str]:
        wanted: dict[str, object] = {}
        required = ["--host", LOOPBACK, "--port", str(setup.port), "--no-enable-prefix-caching"]
        required += ["--middleware", f"{__package__}.admission.WholeBatches"]
        if setup.largest_batch > USUAL_SEQUENCES:
            wanted["--max-num-seqs"] = setup.largest_batch
        if setup.shares_gpus:
            wanted[self.cache_option] = setup.cache_bytes
            # Given its cache's size, vLLM only checks that this share of the GPU is free. It
            # also refuses a longest sequence that the cache cannot hold.
            required += ["--gpu-memory-utilization", "0.02", "--max-model-len", "auto"]
        serve = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", setup.model]
        return [*serve, *defaults(setup.arguments, wanted), *setup.arguments, *required]

    def environment(self, setup: ServerSetup) -> dict[str, str]:
        variables = {
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": LOOPBACK,
            "VLLM_LOGGING_LEVEL": "INFO",
        }
        caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        root = Path(os.environ.get("VLLM_CACHE_ROOT") or f"{caches}/vllm").expanduser()
        # Left to itself, vLLM would compile the same kernels anew for each server.
        kernel_caches = {
            "TRITON_CACHE_DIR": Path(os.environ.get("TRITON_HOME") or "~", ".triton/cache"),
            "DG_JIT_CACHE_DIR": root / "deep_gemm",
        }
        for name, folder in kernel_caches.items():
            variables[name] = os.environ.get(name) or str(folder.expanduser())
        if setup.largest_batch > USUAL_PROMPTS:  # Setting it also changes the compile cache's key.
            variables["VLLM_MAX_COMPLETION_PROMPTS"] = str(setup.largest_batch)
        if setup.name:
            # No entrant may load a graph that another compiled, or write beside it at once.
            variables["VLLM_CACHE_ROOT"] = str(root / "moetune" / setup.name)
        return variables

    def gpu_count(self, arguments: Sequence[str]) -> int | None:
        if option(arguments, "--config") is not None:
            return None
        return math.prod(size_option(arguments, *names) for names in PARALLEL_SIZES)

    def timed_request(self, prompts: Sequence[Tokens], new_tokens: int, interval: int) -> Json:
        return {
            "prompt": prompts,
            "max_tokens": new_tokens,
            "temperature": 0,
            **PLAIN_SAMPLING,
            "stream": True,
            "stream_interval": interval,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }

    def progress(self, event: Json) -> tuple[int, int] | None:
        if not event["choices"]:
            return None
        return event["choices"][0]["index"], event["usage"]["completion_tokens"]

    def scored_request(
        self, prompts: Sequence[Tokens], tail: int, new_tokens: int, temperature: float
    ) -> Json:
        return {
            "prompt": prompts,
            "max_tokens": new_tokens,
            "temperature": temperature,
            **PLAIN_SAMPLING,
            "logprobs": 1,
            "prompt_logprobs": 1,
            "return_tokens_as_token_ids": True,
        }

    def scores(self, reply: Any, prompts: Sequence[Tokens], tail: int) -> list[Scores]:
        found = []
        for prompt, choice in zip(prompts, reply["choices"], strict=True):
            places = list(zip(prompt, choice["prompt_logprobs"], strict=True))[1:][-tail:]
            scored = [
                _score(token, {int(other): each["logprob"] for other, each in place.items()})
                for token, place in places
            ]
            steps = choice["logprobs"]
            generated = [
                _score(_token_id(token), {_token_id(other): each for other, each in top.items()})
                for token, top in zip(steps["tokens"], steps["top_logprobs"], strict=True)
            ]
            found.append(Scores(scored, generated))
        return found


def _token_id(placeholder: str) -> int:
    return int(placeholder.removeprefix("token_id:"))


def _score(token: int, logprobs: Mapping[int, float]) -> Score:
    """vLLM gives the log-probabilities of the token itself and of the likeliest one."""
    return Score(token, logprobs[token], max(logprobs, key=logprobs.__getitem__))


SERVER = VllmServer()
