"""What `check` finds in a JSON config file."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import PurePath

from moetune.kernels.backends.json_configs import configs
from moetune.kernels.backends.json_configs.naming import FileName
from moetune.kernels.backends.json_configs.table import ConfigFile, Entry
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import MoeShape
from moetune.kernels.table.faults import Fault, error, quoted, warning

HOPPER_SHARED_BYTES = 227 * 1024


def audit(file: ConfigFile) -> Iterator[Fault]:
    name, engine = file.name, file.engine
    if name and (reason := file.loader.why_unaudited(name)):
        yield warning(1, f"{reason}, so it is not audited")
        return
    if file.source == "stdin":
        yield warning(1, f"{engine} finds a file by its name, which standard input does not give")
    elif reason := file.name_fault():
        yield error(1, reason)
    elif name and (reason := file.loader.name_warning(name)):
        yield warning(1, reason)
    elif misplaced := file.loader.place_fault(PurePath(file.source)):
        yield misplaced
    try:
        entries = file.entries
    except InputError as fault:
        yield error(fault.line or 1, f"the file {fault.reason}, so {engine} raises as it loads it")
        return
    if not _is_plain_json(file.file.content):
        yield error(
            1, f"{engine} reads only UTF-8 with no byte-order mark, and raises on this file"
        )
    if not entries:
        yield warning(1, f"has no entry, so {engine} runs its default")
    yield from _entry_faults(file, entries)


def _entry_faults(file: ConfigFile, entries: list[Entry]) -> Iterator[Fault]:
    last_places = {entry.token: place for place, entry in enumerate(entries)}
    asked_name = file.name if file.layer else None
    for place, entry in enumerate(entries):
        key, last = f"the key {quoted(entry.key)}", last_places[entry.token]
        if entry.token is not None and place != last:
            yield warning(
                entry.line, f"{key} comes again on line {entries[last].line}, which wins"
            )
        elif reason := file.entry_fault(entry) or overflow(entry.config, asked_name):
            yield error(entry.line, f"{key} {reason}")
        elif (entry.token or 0) < 1:
            yield warning(entry.line, f"{key} is no token count that a call can have")


def overflow(entry: Mapping[str, int], name: FileName | None) -> str | None:
    """Why an entry's tiles overflow shared memory, if they do. Only Hopper's bound is tested."""
    if not (name and name.quants and name.drives_both_gemms and name.arch == "sm_90"):
        return None
    layer = _square_layer(name)
    config = configs.as_read(entry, layer)
    if not config.keys() >= {*configs.TILE_KEYS, "num_stages"}:
        return None
    if (needed := configs.least_shared_memory(config, layer, "sm_90")) <= HOPPER_SHARED_BYTES:
        return None
    return f"needs {needed:,} bytes of shared memory, and the card has {HOPPER_SHARED_BYTES:,}"


@lru_cache
def _square_layer(name: FileName) -> MoeShape:
    """The name's layer, whose unknown hidden size is taken to be as aligned as its width."""
    return replace(name.layer(), model_dim=name.width)


def _is_plain_json(content: bytes | str) -> bool:
    try:
        json.loads(content if isinstance(content, str) else content.decode())
    except ValueError:
        return False
    return True
