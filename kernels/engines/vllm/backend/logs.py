"""The lines in which vLLM, or SGLang, says whether it found a MoE config file."""

import re
from functools import lru_cache

from moetune.kernels.backends.logs import Log, LogLines, MissingFile
from moetune.kernels.engines.vllm.file_names import FileName
from moetune.kernels.shapes import MXFP4_QUANTS

# The dense GEMM's warning has the same words, and a name that starts with N. A log that was
# pasted from a terminal may be wrapped anywhere after those words.
_MISS = re.compile(
    rb"found\s{1,40}at\s((?:(?!\.json|found\s).){0,900}?"
    rb"E\s{0,40}=(?:(?!E\s{0,40}=|found\s)[^/]){1,400}?\.\s{0,40}j\s{0,40}s\s{0,40}o\s{0,40}n)",
    re.DOTALL,
)
_HIT = re.compile(
    rb"Using (?:configuration|MoE kernel config) from (?:(?! from )[^\n]){0,900}?E=\d+,N="
)
_WRAP = re.compile(r"[ \t]*(?:\n|\\n)\s*")
_SGLANG_PATH = re.compile(r"/triton_\d+_\d+_\d+/|/sglang/|block_shape=\[\d+, \d|per_channel_quant")
# These run on emulated kernels, which ask for a 16-bit layer's file.
_EMULATED = (*MXFP4_QUANTS, "mxfp8", "nvfp4_w")


class VllmLines(LogLines):
    example = "vLLM's `Config file not found`"

    def occur_in(self, text: bytes) -> bool:
        return any(map(_missing_file, _MISS.findall(text))) or bool(_HIT.search(text))

    def read(self, log: Log, text: bytes, end: int, lines_before: int) -> None:
        for match in _MISS.finditer(text):
            file = _missing_file(match[1])
            if file and file not in log.missing_files:
                log.missing_files[file] = lines_before + text.count(b"\n", 0, match.start()) + 1
        log.has_hits = log.has_hits or bool(_HIT.search(text))


@lru_cache(maxsize=4096)
def _missing_file(written: bytes) -> MissingFile | None:
    path = _WRAP.sub("", written.decode())
    name = FileName.parse(path[path.rfind("E=", 0, path.find(",N=")) :])
    if name is None:
        return None
    quants, block = name.quants, name.block[1] if name.block else 0
    words = (name.dtype or "no dtype") + (f" in blocks of {block}" if block else "")
    if name.dtype is None:
        quants += _EMULATED
    if not _SGLANG_PATH.search(path):
        return MissingFile("vLLM", name.expert, name.inter_dim, quants, words, block, "vllm")
    # SGLang names int8 and per-channel scales, and gives int4's width in bytes.
    if name.dtype == "int8_w8a8" and not block:
        quants = ("int8_token",)
    if "per_channel_quant=True" in name.rest:
        quants = tuple(quant for quant in quants if quant.endswith("_token")) or quants
    width = name.inter_dim * (2 if name.dtype == "int4_w4a16" else 1)
    return MissingFile("SGLang", name.expert, width, quants, words, block, "vllm")
