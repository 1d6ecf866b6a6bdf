"""The summary line that an engine's plug-in logs at start-up: its writer and its reader."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from moetune.kernels.backends.engines import serving_engines
from moetune.kernels.backends.logs import Log, LogLines
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import ACTIVATION_COLUMNS, MoeShape, quant_columns
from moetune.kernels.specs import ACTIVATIONS

_START = re.compile(rb"moetune: serving \d+ of \d+ MoE layers")
_LINE = re.compile(
    _START.pattern + rb" \(model_dim=(\d{1,9}) inter_dim=(\d{1,9}) expert=(\d{1,9}) "
    rb"topk=(\d{1,9}) ep=(\d{1,9}) gated=([01]) quant=(\w+) dtype=(\w+) activation=(\w+)"
    rb"(?: block=(\d{1,3}))?((?: \w{1,30}=-?\d{1,30}(?:\.\d{1,30})?(?:e[-+]\d{1,3})?){0,9})"
    rb"\); token counts ([a-z0-9,= ]{1,400});"
)
# The columns that a summary names only where they are not 0.
_OPTIONAL_COLUMNS = ("zero_points", "shared_experts", *ACTIVATION_COLUMNS)


def summary_line(
    layer: MoeShape,
    count: int,
    total: int,
    rows: Mapping[str, Sequence[int]],
    notes: Sequence[str],
) -> str:
    """The line for `count` equal layers. `rows` has their buckets, by the source of the row."""
    sizes = " ".join(f"{name}={getattr(layer, name)}" for name in (*layer.SIZE_COLUMNS[1:], "ep"))
    dtype = layer.dtype.removeprefix("torch.")
    kind = (
        f"gated={layer.use_g1u1} quant={layer.quant} dtype={dtype} activation={layer.activation}"
    )
    if layer.quant_block != layer.format.usual_block:
        kind += f" block={layer.quant_block}"
    for name in _OPTIONAL_COLUMNS:
        if value := getattr(layer, name):
            kind += f" {name}={value}"
    tokens = " ".join(f"{name}={','.join(map(str, of)) or 'none'}" for name, of in rows.items())
    return (
        f"moetune: serving {count} of {total} MoE layers ({sizes} {kind}); "
        f"token counts {tokens}; {', '.join(notes)}"
    )


def gate_line(count: int, total: int, buckets: Sequence[int], table: str) -> str:
    """The line for `count` layers whose gate our kernels run at these token counts."""
    tokens = ",".join(map(str, buckets))
    layers = f"{count} of {total} MoE layers"
    return f"moetune: running the gate of {layers}; token counts {tokens}; {table_note(table)}"


def table_note(path: str) -> str:
    """Names a table by its file, and by the first digits that `sha256sum` prints for it."""
    return f"table {path} sha256={hashlib.sha256(Path(path).read_bytes()).hexdigest()[:12]}"


class PluginLines(LogLines):
    """Reads summaries. Tuned token counts are misses too, so that a new table is complete."""

    def __init__(self) -> None:
        titles = (each.title for each in serving_engines().values() if each.plugin_variable)
        self.example = f"the {' or '.join(titles)} plug-in's `moetune: serving`"

    def occur_in(self, text: bytes) -> bool:
        return bool(_START.search(text))

    def read(self, log: Log, text: bytes, end: int, lines_before: int) -> None:
        line, counted = lines_before + 1, 0
        for start in _START.finditer(text):
            if start.start() >= end:
                break
            line, counted = line + text.count(b"\n", counted, start.start()), start.start()
            try:
                for shape in _shapes(_LINE.match(text, start.start())):
                    log.misses.setdefault(((), shape), line)
            except InputError as error:
                log.damaged += 1
                log.first_damage = log.first_damage or error.at(line=line)


def _shapes(match: re.Match[bytes] | None) -> list[MoeShape]:
    if match is None:
        raise InputError("the plug-in's summary is cut short or changed")
    model_dim, inter_dim, expert, topk, ep, gated = map(int, match.groups()[:6])
    quant, dtype, activation, block, optional, tokens = (
        word.decode() for word in match.groups(b"")[6:]
    )
    others: dict[str, Any] = {
        name: int(value) if value.isdecimal() else float(value)
        for name, value in (pair.split("=") for pair in optional.split())
    }
    if not others.keys() <= {*_OPTIONAL_COLUMNS}:
        raise InputError("the plug-in's summary is from a newer moetune")
    layer = MoeShape(
        token=1,
        model_dim=model_dim,
        inter_dim=inter_dim,
        expert=expert,
        topk=topk,
        act_type=known.act_type if (known := ACTIVATIONS.get(activation)) else activation,
        use_g1u1=gated,
        ep=ep,
        **others,
        **quant_columns(quant, f"torch.{dtype}", int(block) if block else None),  # type: ignore[arg-type]
    )
    return [layer.with_token(token) for token in sorted(map(int, re.findall(r"\d+", tokens)))]
