"""The lines in which AITER logs each MoE lookup."""

import re
from functools import lru_cache

from moetune.kernels.backends.logs import Log, LoggedDevice, LogLines
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape
from moetune.kernels.table import parse_shape, spelling, whole_number

# A key may be wrapped over several lines, as in a log that was pasted from a terminal.
_LINE = re.compile(
    rb"\[fused_moe\] +(?:using(?: [12]stage[ a-z0-9]{0,20}?)?"
    rb"(?: default|(?P<hit> \([^()]{0,900}\)| '[^']{1,200}'))"
    rb"|no tuned FlyDSL config)\sfor\s{0,40}(?:\((?P<key>[^()]{0,900})\))?"
)
_ESCAPED_CHARACTER = re.compile(r"\\+u00([0-9a-fA-F]{2})")


class AiterLines(LogLines):
    example = "AITER's `[fused_moe] using 2stage default for`"

    def occur_in(self, text: bytes) -> bool:
        return bool(_LINE.search(text))

    def read(self, log: Log, text: bytes, end: int, lines_before: int) -> None:
        """Adds the misses. A key's last line counts, since a restart may find its row."""
        line, counted = lines_before + 1, 0
        for match in _LINE.finditer(text):
            if match.start() >= end:
                break
            key = _parse_key(match["key"] or b"")
            if match["hit"]:
                log.has_hits = True
                if not isinstance(key, InputError):
                    log.misses.pop(key, None)
            elif key not in log.misses:
                line, counted = line + text.count(b"\n", counted, match.start()), match.start()
                if isinstance(key, InputError):
                    log.damaged += 1
                    log.first_damage = log.first_damage or key.at(line=line)
                else:
                    log.misses[key] = line


@lru_cache(maxsize=4096)
def _parse_key(written: bytes) -> tuple[LoggedDevice, MoeShape] | InputError:
    """A logged key's device and shape. Old versions log no CU count, and new ones a `gfx` too."""
    text = _ESCAPED_CHARACTER.sub(lambda match: chr(int(match[1], 16)), written.decode())
    items = [item.strip(" '\"\\") for item in text.replace("\n", "").split(",")]
    count = len(MoeShape.KEY_COLUMNS)
    device = tuple(items[:-count])
    if not count <= len(items) <= count + 2 or (device and not device[-1].isdigit()):
        return InputError(f"the key is cut short, or is not a device and {count} shape columns")
    try:
        cells = spelling.respell(dict(zip(MoeShape.KEY_COLUMNS, items[-count:], strict=True)))
        if not all(cells.values()):
            raise InputError("the key has a gap")
        # Only one of several expert-parallel ranks has fewer experts than a token chooses.
        least_ep = -(-whole_number(cells, "topk") // max(whole_number(cells, "expert"), 1))
        shape = parse_shape({**cells, "ep": str(least_ep)}, MoeShape)
    except InputError as error:
        return error.with_traceback(None)
    assert isinstance(shape, MoeShape)
    return device[-1:], shape
