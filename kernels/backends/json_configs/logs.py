"""The log lines in which an engine says whether it found a MoE config file."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from moetune.kernels.backends.json_configs.naming import Naming
from moetune.kernels.backends.logs import Log, LogLines, MissingFile

# The dense GEMM's warning has the same words, and a name that starts with N. A log that was
# pasted from a terminal may be wrapped anywhere after those words.
_MISS = re.compile(
    rb"found\s{1,40}at\s((?:(?!\.json|found\s).){0,900}?"
    rb"E\s{0,40}=(?:(?!E\s{0,40}=|found\s)[^/]){1,400}?\.\s{0,40}j\s{0,40}s\s{0,40}o\s{0,40}n)",
    re.DOTALL,
)
_HIT = rb"(?:%b) (?:(?! from )[^\n]){0,900}?E=\d+,N="
_OTHER_TRITON = re.compile(rb"\.\s+Fallback\s+to\s+triton\s+version\s+(\d[\d.]{0,20})")
_UP_FILE = re.compile(rb";\s+reusing")
_WRAP = re.compile(r"[ \t]*(?:\n|\\n)\s*")


class ConfigLines(LogLines):
    """Engines word a miss alike. It is `own`'s, unless another of the `namings` spells it."""

    def __init__(self, own: Naming, namings: Sequence[Naming]) -> None:
        whose = " or ".join(f"{each.title}'s" for each in namings)
        self.example = f"{whose} `Config file not found`"
        self._own, self._namings = own, namings
        self._hit = re.compile(_HIT % b"|".join(re.escape(each.hit_line) for each in namings))
        self._missing_file = lru_cache(maxsize=4096)(self._read_path)

    def occur_in(self, text: bytes) -> bool:
        return any(map(self._missing_file, _MISS.findall(text))) or bool(self._hit.search(text))

    def read(self, log: Log, text: bytes, end: int, lines_before: int) -> None:
        for match in _MISS.finditer(text):
            file = self._missing_file(match[1])
            if file and file not in log.missing_files:
                file = replace(file, stand_in=_stand_in(text[match.end() : match.end() + 200]))
                log.missing_files[file] = lines_before + text.count(b"\n", 0, match.start()) + 1
        log.has_hits = log.has_hits or bool(self._hit.search(text))

    def _read_path(self, written: bytes) -> MissingFile | None:
        path = _WRAP.sub("", written.decode())
        naming = next((each for each in self._namings if each.spells(path)), self._own)
        name = naming.name_type.parse(path[path.rfind("E=", 0, path.find(",N=")) :])
        return naming.missing_file(name) if name else None


def _stand_in(rest_of_line: bytes) -> str:
    """SGLang says after the path whether it reads another file."""
    if other := _OTHER_TRITON.match(rest_of_line):
        return f"the file that was tuned for Triton {other[1].decode()}"
    return "the up GEMM's file for both GEMMs" if _UP_FILE.match(rest_of_line) else ""
