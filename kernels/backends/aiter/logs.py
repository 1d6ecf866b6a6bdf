"""The lines in which AITER logs each MoE lookup."""

import re
from dataclasses import replace
from functools import lru_cache

from moetune.kernels.backends.logs import Log, LoggedDevice, LogLines
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape
from moetune.kernels.table import parse_shape, spelling, whole_number

# A key may be wrapped over several lines, as in a log that was pasted from a terminal.
_LINE = re.compile(
    rb"\[fused_moe\] +(?:using(?: [12]stage[ a-z0-9]{0,20}?)?"
    rb"(?: default|(?P<hit> \([^()]{0,900}\)| '[^']{1,200}'))"
    rb"|no tuned FlyDSL config|(?P<clamps>no FlyDSL a16w16 config)|(?P<no_row>no row)"
    rb"|(?P<discarded>discarding tuned config) '[^']{0,200}')"
    rb"\sfor\s{0,40}(?:\((?P<key>[^()]{0,900})\))?"
    rb"(?:(?:\s{1,40}with|:\s{1,40}it cannot apply)\s{1,40}swiglu_limit=(?P<limit>[-+.\w]{1,30}))?"
)
_NAME = re.compile(r"['\"]([^'\"\\]+)\\*['\"]")
_ESCAPED_CHARACTER = re.compile(r"\\+u00([0-9a-fA-F]{2})")

_Key = tuple[LoggedDevice, MoeShape]


class AiterLines(LogLines):
    example = "AITER's `[fused_moe] using 2stage default for`"

    def occur_in(self, text: bytes) -> bool:
        return bool(_LINE.search(text))

    def read(self, log: Log, text: bytes, end: int, lines_before: int) -> None:
        """Adds the misses. A key's last line counts, since a restart may find its row.

        Only the line that reports a clamped key's miss gives its limit. The same call then logs
        what it falls back to under the bare key, so such a key's other lines say nothing.
        """
        line, counted = lines_before + 1, 0
        clamped = {_unclamped(key) for key in log.misses if key[1].swiglu_limit}
        for match in _LINE.finditer(text):
            if match.start() >= end:
                break
            key = _key_of(match)
            if not isinstance(key, InputError) and key[1].swiglu_limit:
                clamped.add(_unclamped(key))
            elif key in clamped:
                continue
            if match["clamps"] and not isinstance(key, InputError):
                log.clamped_layers.add(key[1].layer())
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


def served_rows(text: bytes) -> dict[MoeShape, tuple[str, str]]:
    """Each key whose row AITER used, with the row's kernels. The shapes have no clamp.

    AITER logs a row as found even if it then runs its heuristic, which it logs next.
    """
    served = {}
    for match in _LINE.finditer(text):
        if isinstance(key := _parse_key(match["key"] or b""), InputError):
            continue
        if match["hit"]:
            first, second, *_ = (*_NAME.findall(match["hit"].decode(errors="replace")), "", "")
            served[key[1]] = first, "" if b"using 1stage" in match[0] else second
        elif not match["no_row"]:  # A clamped call may go on to use the ordinary row.
            served.pop(key[1], None)
    return served


def _key_of(match: re.Match[bytes]) -> _Key | InputError:
    key = _parse_key(match["key"] or b"")
    if isinstance(key, InputError) or not (match["no_row"] or match["discarded"]):
        return key
    try:
        return key[0], replace(key[1], swiglu_limit=float(match["limit"] or b""))
    except (ValueError, InputError):
        return InputError("the line's swiglu_limit is cut short, or is no limit")


def _unclamped(key: _Key) -> _Key:
    return key[0], replace(key[1], swiglu_limit=0.0)


@lru_cache(maxsize=4096)
def _parse_key(written: bytes) -> _Key | InputError:
    """A logged key's device and shape. Old versions log no CU count, and new ones a `gfx` too."""
    text = _ESCAPED_CHARACTER.sub(
        lambda match: chr(int(match[1], 16)), written.decode(errors="replace")
    )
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
