"""SGLang's server, as `moetune bench` starts it and talks to it."""

import math
import re
import sys
from collections.abc import Sequence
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

# SGLang takes any unambiguous prefix of an option, and these short ones are in common use.
TP = ("--tp", "--tp-size", "--tensor-parallel-size")
PP = ("--pp", "--pp-size", "--pipeline-parallel-size")
DP = ("--dp", "--dp-size", "--data-parallel-size")
# A checkpoint's generation_config.json may otherwise supply these.
PLAIN_SAMPLING = {
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "ignore_eos": True,
}


class SglangServer(Server):
    generate_route = "/generate"
    config_variable = "SGLANG_MOE_CONFIG_DIR"
    # SGLang tries the folders of all other Tritons after its own.
    config_subfolder = "configs/triton_0_0_0"
    config_hit = re.compile(r"(?:Using|use) MoE kernel config from (.+?\.json)")
    triton_switch = "--moe-runner-backend triton"
    aiter_switch = "SGLANG_USE_AITER=1"
    out_of_memory = re.compile(
        r"leave no GPU memory|Not enough memory|memory capacity is unbalanced"
        r"|state cache is too small"
    )
    shrunk_cache = re.compile(r"max_total_tokens=\d+ is larger than the profiled value")
    cache_option = "--max-total-tokens"
    tokenizer_option = "--tokenizer-path"

    def command(self, setup: ServerSetup) -> list[str]:
        # The second also sizes a hybrid model's state cache, and the largest CUDA graph.
        wanted = {
            self.cache_option: setup.cache_tokens,
            "--max-running-requests": setup.largest_batch,
        }
        required = ["--host", LOOPBACK, "--port", str(setup.port)]
        required += ["--disable-radix-cache", "--log-level", "info"]
        if setup.shares_gpus:
            # SGLang counts a neighbour's weights as its own. The cache is capped all the same.
            required += ["--mem-fraction-static", "0.95"]
        serve = [sys.executable, "-m", "sglang.launch_server", "--model-path", setup.model]
        return [*serve, *defaults(setup.arguments, wanted), *setup.arguments, *required]

    def environment(self, setup: ServerSetup) -> dict[str, str]:
        variables = {"SGLANG_HOST_IP": LOOPBACK}
        if _replicas(setup.arguments) == 1 and option(setup.arguments, "--config") is None:
            # torch's TCP store would listen on every interface. Replicas cannot share a file.
            variables["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{setup.scratch}/store"
        return variables

    def gpu_count(self, arguments: Sequence[str]) -> int | None:
        if option(arguments, "--config", "--base-gpu-id", "--gpu-id-step") is not None:
            return None
        return size_option(arguments, *TP) * size_option(arguments, *PP) * _replicas(arguments)

    def timed_request(self, prompts: Sequence[Tokens], new_tokens: int, interval: int) -> Json:
        sampling = {"max_new_tokens": new_tokens, "temperature": 0.0, "stream_interval": interval}
        return {"input_ids": prompts, "sampling_params": sampling | PLAIN_SAMPLING, "stream": True}

    def progress(self, event: Json) -> tuple[int, int] | None:
        return event.get("index", 0), event["meta_info"]["completion_tokens"]

    def scored_request(
        self, prompts: Sequence[Tokens], tail: int, new_tokens: int, temperature: float
    ) -> Json:
        sampling = {"max_new_tokens": new_tokens, "temperature": temperature}
        return {
            "input_ids": prompts,
            "sampling_params": sampling | PLAIN_SAMPLING,
            "return_logprob": True,
            # The token at this place is listed, but has no score.
            "logprob_start_len": [max(len(prompt) - tail - 1, 0) for prompt in prompts],
            "top_logprobs_num": 1,
        }

    def scores(self, reply: Any, prompts: Sequence[Tokens], tail: int) -> list[Scores]:
        found = []
        for sequence in reply if isinstance(reply, list) else [reply]:
            meta = sequence["meta_info"]
            prompt = _scores(meta["input_token_logprobs"][1:], meta["input_top_logprobs"][1:])
            generated = _scores(meta["output_token_logprobs"], meta["output_top_logprobs"])
            found.append(Scores(prompt, generated))
        return found


def _replicas(arguments: Sequence[str]) -> int:
    """Data-parallel attention divides the ranks that tensor parallelism has already."""
    if option(arguments, "--enable-dp-attention") is not None:
        return 1
    return size_option(arguments, *DP)


def _scores(tokens: Sequence[Any], tops: Sequence[Any]) -> list[Score]:
    """Each entry is a log-probability, a token and its text. A NaN arrives as null."""
    return [
        Score(token, math.nan if logprob is None else logprob, top[0][1])
        for (logprob, token, _), top in zip(tokens, tops, strict=True)
    ]


SERVER = SglangServer()
