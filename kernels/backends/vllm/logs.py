"""The lines in which vLLM says whether it found a MoE config file."""

import re

from moetune.kernels.backends.logs import Log, LogLines, MissingFile

# The dense GEMM's warning has the same words, and a name that starts with N.
_MISS = re.compile(
    rb"Config file not found at (?:(?!\.json| not found)[^\n]){0,900}?"
    rb"E=(\d{1,9}),N=(\d{1,9}),device_name=([^\n]{0,300}?)\.json"
)
_HIT = re.compile(
    rb"Using (?:configuration|MoE kernel config) from (?:(?! from )[^\n]){0,900}?E=\d+,N="
)
# The quantisations that a file name's `dtype` and `block_shape` stand for, the likeliest first.
_QUANTS_OF_FILE = {
    (None, False): ("bf16", "fp16", "int8_token", "mxfp4", "mxfp4_a8", "mxfp4_w"),
    ("fp8_w8a8", False): ("fp8_tensor", "fp8_token"),
    ("fp8_w8a8", True): ("fp8_block",),
    ("int8_w8a8", False): ("int8_token",),
}


class VllmLines(LogLines):
    example = "vLLM's `Config file not found`"

    def occur_in(self, text: bytes) -> bool:
        return bool(_MISS.search(text) or _HIT.search(text))

    def read(self, log: Log, text: bytes, end: int, lines_before: int) -> None:
        for expert, inter_dim, rest in dict.fromkeys(_MISS.findall(text)):
            log.missing_files[_missing_file(int(expert), int(inter_dim), rest.decode())] = None
        log.has_hits = log.has_hits or bool(_HIT.search(text))


def _missing_file(expert: int, inter_dim: int, rest: str) -> MissingFile:
    """`rest` is what follows `device_name=` in the file's name."""
    named = re.search(r",dtype=(\w+)", rest)
    dtype, is_blocked = named[1] if named else None, "block_shape" in rest
    quants = _QUANTS_OF_FILE.get((dtype, is_blocked), ())
    if "per_channel_quant=True" in rest:
        quants = tuple(quant for quant in quants if quant.endswith("_token")) or quants
    words = (dtype or "no dtype") + " in blocks" * is_blocked
    return MissingFile("vLLM", expert, inter_dim, quants, words)
