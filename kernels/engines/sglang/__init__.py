"""SGLang: the keys that it asks for, the tuner of its Triton kernel, and our plug-in."""

import re
from typing import ClassVar

from moetune.kernels.backends.engines import Peer
from moetune.kernels.engines.base import Engine
from moetune.kernels.engines.common.keys import Layer, Rule
from moetune.kernels.engines.sglang import fusion, keys
from moetune.kernels.engines.sglang.file_names import NAMING
from moetune.kernels.engines.sglang.plugin import PLUGIN


class Sglang(Engine):
    name = "sglang"
    title = "SGLang"
    # A line starts with the time and any ranks, such as TP0 or ATTN_CP0. Other programs write a
    # bare time alike, so that counts only before words of SGLang's own.
    log_signs = re.compile(
        rb"\[\d{4}-\d\d-\d\d [\d:.]{8,15}"
        rb"(?:(?: (?:[A-Z]{3,4}_)?[A-Z]{2}\d{1,4}){1,7}\]"
        rb"|\] (?:Load weight|Prefill batch|Decode batch|Capture |The server is fired up))"
        rb"|server_args=(?:ServerArgs\(|\{)|MoE kernel config|routed by SGLang|/sglang/"
    )
    spreads_remainder = False
    splits_both_ways = True
    refusals: ClassVar = {"vllm": "SGLang does not read vLLM's files; use --backend sglang"}
    other_tuned_files = re.compile(r"(causal_conv1d|update_sconv_cache|minimax_m3)_.*\.json")
    naming = NAMING
    plugin = PLUGIN

    def rule(self, backend: str) -> Rule | None:
        return keys.RULES.get(backend)

    def fuses_shared(self, layer: Layer) -> bool:
        return fusion.fuses_shared(layer)

    def usual_backend(self, arch: str | None) -> str:
        return "aiter" if (arch or "").startswith("gfx") else "sglang"

    def padded_batches(self, bucket: int) -> tuple[int, ...]:
        """The smallest and the middle CUDA graph size below `bucket` that run on its row.

        SGLang pads a decode batch to 1, 2, 4, 8, 12, then every 8 tokens, and from 256 every 16.
        """
        smallest = bucket // 2 + (4 if bucket <= 16 else 8 if bucket <= 256 else 16)
        return tuple(sorted({smallest, bucket * 3 // 4})) if smallest < bucket else ()

    def peer(self) -> Peer:
        from moetune.kernels.engines.sglang.peer import SglangPeer

        return SglangPeer()


ENGINE = Sglang()
