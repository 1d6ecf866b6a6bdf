"""vLLM: the keys that it asks for, the tuner of its Triton kernel, and our plug-in."""

import re
from typing import ClassVar

from moetune.kernels.backends.engines import Peer
from moetune.kernels.engines.base import Engine
from moetune.kernels.engines.common.keys import Checkpoint, Layer, Rule
from moetune.kernels.engines.vllm.allow_list import GATED_MODELS
from moetune.kernels.engines.vllm.file_names import NAMING
from moetune.kernels.engines.vllm.keys import aiter_key, fuses_shared, own_key, plugin_key
from moetune.kernels.engines.vllm.plugin import PLUGIN

# `max_num_batched_tokens` is at most this, unless the user raises it.
LARGEST_BATCH = 16384
RULES = {"vllm": own_key, "aiter": aiter_key, "triton": plugin_key, "cpu": plugin_key}


class Vllm(Engine):
    name = "vllm"
    title = "vLLM"
    log_signs = re.compile(
        rb"\((?:Worker|VllmWorker|EngineCore|APIServer)[\w =]{0,40} pid=|vLLM API server|/vllm/"
        rb"|routed by (?:vLLM|moetune)"
    )
    spreads_remainder = True
    splits_both_ways = False
    redundancy_needs_ep = True
    # Mamba's and LoRA's.
    other_tuned_files = re.compile(
        r"(headdim=\d+,dstate=.*|.*_(SHRINK|EXPAND(_TRUE|_FALSE|_NONE)?))\.json"
    )
    refusals: ClassVar = {"sglang": "vLLM does not read SGLang's files; use --backend vllm"}
    naming = NAMING
    plugin = PLUGIN

    def rule(self, backend: str) -> Rule | None:
        return RULES.get(backend)

    def usual_backend(self, arch: str | None) -> str:
        return "aiter" if (arch or "").startswith("gfx") else "vllm"

    def fuses_shared(self, layer: Layer) -> bool:
        return fuses_shared(layer)

    def yields_gate(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.is_of(*GATED_MODELS)

    def usual_tokens(self, backend: str) -> tuple[int, ...] | None:
        powers = tuple(2**power for power in range(LARGEST_BATCH.bit_length()))
        return powers if self.rule(backend) is plugin_key else None

    def padded_batches(self, bucket: int) -> tuple[int, ...]:
        """The smallest and the middle CUDA graph size below `bucket` that run on its row.

        vLLM pads a batch to a graph's size: 1, 2, 4, then every 8 tokens, and from 256 every 16.
        """
        smallest = bucket // 2 + (8 if bucket <= 256 else 16)
        return tuple(sorted({smallest, bucket * 3 // 4})) if smallest < bucket else ()

    def peer(self) -> Peer:
        from moetune.kernels.engines.vllm.peer import VllmPeer

        return VllmPeer()


ENGINE = Vllm()
