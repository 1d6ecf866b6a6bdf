"""The MoE lookups that missed in a server log. Logs are streamed, so any size will do."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape
from moetune.kernels.table import parse_shape, whole_number
from moetune.tuner.sources import spelling
from moetune.tuner.sources.limits import MAX_SHAPES

# Dropping these removes stray bytes, and turns UTF-16 into ASCII too.
_NOT_ASCII = bytes(byte for byte in range(256) if not (32 <= byte < 127 or byte in b"\n\x1b"))
_COLOUR = re.compile(rb"\x1b\[[0-9;]{0,40}[A-Za-z]")
# JSON wrappers, Python reprs and syslog each spell the escape byte their own way.
_ESCAPED_ESCAPE = re.compile(rb"\\\\{0,7}(?:u001[bB]|x1[bB]|033)")
_ESCAPED_CHARACTER = re.compile(r"\\+u00([0-9a-fA-F]{2})")
# Longer than any line that is looked for, so that one cut by a chunk's end is seen whole.
_OVERLAP = 4096

# A key may be wrapped over several lines, as in a log that was pasted from a terminal.
_AITER_LINE = re.compile(
    rb"\[fused_moe\] +(?:using [12]stage[ a-z0-9]{0,20}?(?: default|(?P<hit> \([^()]{0,900}\)))"
    rb"|no tuned FlyDSL config)\sfor\s{0,40}(?:\((?P<key>[^()]{0,900})\))?"
)
# The dense GEMM's warning has the same words, and a name that starts with N.
_VLLM_LINE = re.compile(
    rb"Config file not found at (?:(?!\.json| not found)[^\n]){0,900}?"
    rb"E=(\d{1,9}),N=(\d{1,9}),device_name=([^\n]{0,300}?)\.json"
)
_VLLM_HIT = re.compile(
    rb"Using (?:configuration|MoE kernel config) from (?:(?! from )[^\n]){0,900}?E=\d+,N="
)

# A key starts with the CU count, which new versions put after the architecture and old ones omit.
_Device = tuple[str, ...]


@dataclass(frozen=True)
class MissingFile:
    """What the name of a config file that vLLM did not find says about its layer."""

    expert: int
    inter_dim: int
    dtype: str | None
    is_blocked: bool
    is_per_channel: bool

    def __str__(self) -> str:
        return f"E={self.expert},N={self.inter_dim}"


@dataclass
class Log:
    """`misses` are AITER's. `damaged` counts its lines that could not be read."""

    source: str
    misses: dict[tuple[_Device, MoeShape], None] = field(default_factory=dict)
    missing_files: dict[MissingFile, None] = field(default_factory=dict)
    has_hits: bool = False
    damaged: int = 0
    first_damage: InputError | None = None


def has_moe_line(content: bytes) -> bool:
    text = _plain(content)
    return any(pattern.search(text) for pattern in (_AITER_LINE, _VLLM_LINE, _VLLM_HIT))


def read_log(chunks: Iterable[bytes], source: str) -> Log:
    """Raises InputError if the log leaves nothing to tune."""
    log = Log(source)
    lines_before = 0
    for text, end in _windows(chunks):
        _read_aiter_lines(log, text, end, lines_before)
        _read_vllm_lines(log, text)
        lines_before += text.count(b"\n", 0, end)
        if len(log.misses) + len(log.missing_files) > MAX_SHAPES:
            raise InputError(f"more than {MAX_SHAPES:,} shapes, the limit for a sweep")
    if log.misses or log.missing_files:
        return log
    if log.first_damage:
        raise log.first_damage
    if log.has_hits:
        raise InputError("every MoE lookup in this log found a tuned config: nothing to tune")
    raise InputError(
        "has no MoE line (AITER's `[fused_moe] using 2stage default for`, or vLLM's "
        "`Config file not found`), and no table header such as " + ",".join(MoeShape.SIZE_COLUMNS)
    )


def _windows(chunks: Iterable[bytes]) -> Iterator[tuple[bytes, int]]:
    """Plain text, and the position from which the next window repeats it."""
    text = b""
    for chunk in chunks:
        text = _plain(text + chunk)
        if len(text) > _OVERLAP:
            yield text, len(text) - _OVERLAP
            text = text[-_OVERLAP:]
    yield text, len(text)


def _plain(content: bytes) -> bytes:
    text = content.translate(None, _NOT_ASCII).replace(b"#033[", b"\x1b[")
    return _COLOUR.sub(b"", _ESCAPED_ESCAPE.sub(b"\x1b", text))


def _read_aiter_lines(log: Log, text: bytes, end: int, lines_before: int) -> None:
    """A key's last line counts: a restart may find a row, and a found row may be overridden."""
    for match in _AITER_LINE.finditer(text):
        if match.start() >= end:
            break
        key = _parse_key(match["key"] or b"")
        if match["hit"]:
            log.has_hits = True
            if not isinstance(key, InputError):
                log.misses.pop(key, None)
        elif isinstance(key, InputError):
            log.damaged += 1
            if not log.first_damage:
                line = lines_before + text.count(b"\n", 0, match.start()) + 1
                log.first_damage = key.at(line=line)
        else:
            log.misses[key] = None


@lru_cache(maxsize=4096)
def _parse_key(written: bytes) -> tuple[_Device, MoeShape] | InputError:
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


def _read_vllm_lines(log: Log, text: bytes) -> None:
    for expert, inter_dim, rest in dict.fromkeys(_VLLM_LINE.findall(text)):
        dtype = re.search(r",dtype=(\w+)", rest.decode())
        scaling = (b"block_shape" in rest, b"per_channel_quant=True" in rest)
        file = MissingFile(int(expert), int(inter_dim), dtype and dtype[1], *scaling)
        log.missing_files[file] = None
    log.has_hits = log.has_hits or bool(_VLLM_HIT.search(text))
