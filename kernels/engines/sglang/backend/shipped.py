"""The config files that come with the installed SGLang, read without importing it."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

from moetune.kernels.backends.json_configs.configs import Config
from moetune.kernels.backends.json_configs.naming import FileName
from moetune.kernels.buckets import nearest_bucket
from moetune.kernels.engines.sglang.backend import pairs
from moetune.kernels.engines.sglang.file_names import (
    CONFIGS,
    SglangName,
    file_name,
    version_of,
)
from moetune.kernels.shapes import MoeShape

_ROOT = "srt/layers/moe/moe_runner/triton_utils"


@cache
def shipped_files() -> dict[str, str]:
    """Each file's text by its path from `configs` on, the oldest Triton's first."""
    spec = find_spec("sglang")
    if spec is None or spec.origin is None:
        return {}
    root = Path(spec.origin).parent / _ROOT
    paths = sorted(
        root.glob(f"{CONFIGS}/triton_*/*.json"), key=lambda p: (version_of(p.parent.name), p.name)
    )
    return {path.relative_to(root).as_posix(): path.read_text("utf-8") for path in paths}


def borrowed(shape: MoeShape, card: str) -> Iterator[Config]:
    """The pairs of the most similar layer, and of the most similar one that has a `_down` file."""
    block = pairs.scale_block(shape)
    for files in _similar_files(shape.layer(), card):
        with suppress(ValueError, LookupError, TypeError):  # A damaged file only lends nothing.
            up, down = (pairs.within_block(_entry(text, shape.token), block) for text in files)
            yield pairs.pair_of(up, down, shape)


@cache
def _similar_files(layer: MoeShape, card: str) -> list[tuple[str, str]]:
    """Up and down files for the same format and architecture. One may stand for both."""
    own = file_name(layer, card)
    names = ((SglangName.parse(PurePosixPath(p).name), t) for p, t in shipped_files().items())
    alike = {name: text for name, text in names if name and _is_alike(name, own)}
    ups = sorted(
        (name for name in alike if not name.is_down and name != own),
        key=lambda name: (own.distance(name), name.device != own.device),
    )
    downs = {name: alike.get(replace(name, is_down=True)) for name in ups}
    chosen = dict.fromkeys([*ups[:1], *[name for name in ups if downs[name]][:1]])
    return [(alike[name], downs[name] or alike[name]) for name in chosen]


def _is_alike(name: FileName, own: FileName) -> bool:
    same_kind = name.arch == own.arch if own.arch else name.device == own.device
    same_format = (name.dtype, name.block, name.rest) == (own.dtype, own.block, own.rest)
    return same_kind and same_format and min(name.expert, name.inter_dim) > 0


def _entry(text: str, token: int) -> Config:
    entries = {int(key): entry for key, entry in json.loads(text).items()}
    return entries[nearest_bucket(token, entries) or token]
