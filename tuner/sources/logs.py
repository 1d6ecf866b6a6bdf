"""The MoE lookups that missed in a server log. Logs are streamed, so any size will do."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from moetune.kernels import backends
from moetune.kernels.backends.logs import Log, LogLines
from moetune.kernels.engines import ENGINES
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape
from moetune.tuner.sources.limits import MAX_SHAPES, too_many_shapes
from moetune.tuner.sources.logged_ranks import LoggedRanks

# Dropping these removes stray bytes, and turns UTF-16 into ASCII too.
_NOT_ASCII = bytes(byte for byte in range(256) if not (32 <= byte < 127 or byte in b"\n\x1b"))
_COLOUR = re.compile(rb"\x1b\[[0-9;]{0,40}[A-Za-z]")
# JSON wrappers, Python reprs and syslog each spell the escape byte their own way.
_ESCAPED_ESCAPE = re.compile(rb"\\\\{0,7}(?:u001[bB]|x1[bB]|033)")
# Longer than any line that is looked for, so that one cut by a chunk's end is seen whole.
_OVERLAP = 4096
# A server's first lines show which engine it is, so only this much is searched for signs.
_SIGNED_BYTES = 2**22


@dataclass
class ServerLog(Log):
    """A log, with what its other lines show of the server's ranks."""

    ranks: LoggedRanks = field(default_factory=LoggedRanks)


def has_moe_line(content: bytes) -> bool:
    text = _plain(content)
    return any(lines.occur_in(text) for lines in _known_lines().values())


def read_log(chunks: Iterable[bytes], source: str) -> ServerLog:
    """A log's missed lookups. Raises InputError if it leaves nothing to tune."""
    log, known = ServerLog(source), _known_lines()
    lines_before = read = 0
    for text, end in _windows(chunks):
        for backend, lines in known.items():
            lines.read(log, text, end, lines_before)
            log.backend = (log.backend or backend) if log.misses else None
        if not log.engine and read < _SIGNED_BYTES:
            log.engine = _engine_of(text)
        if read < _SIGNED_BYTES or not log.ranks.likely_ep:
            log.ranks.read(text)
        read += end
        lines_before += text.count(b"\n", 0, end)
        if len(log.misses) + len(log.missing_files) > MAX_SHAPES:
            raise too_many_shapes()
    if log.misses or log.missing_files:
        return log
    if log.first_damage:
        raise log.first_damage
    if log.has_hits:
        raise InputError("every MoE lookup in this log found a tuned config: nothing to tune")
    examples = ", or ".join(lines.example for lines in known.values())
    header = ",".join(MoeShape.SIZE_COLUMNS)
    raise InputError(f"has no MoE line ({examples}), and no table header such as {header}")


def _engine_of(text: bytes) -> str | None:
    """The engine that wrote a log: the one with most signs, since one may import another."""
    signs = {name: len(engine.log_signs.findall(text)) for name, engine in ENGINES.items()}
    return max(signs, key=signs.__getitem__) if any(signs.values()) else None


def _known_lines() -> dict[str, LogLines]:
    return {each.name: lines for each in backends.dialects() if (lines := each.log_lines())}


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
