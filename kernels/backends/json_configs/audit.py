"""What `check` finds in a JSON config file."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath

from moetune.kernels.backends.json_configs import configs
from moetune.kernels.backends.json_configs.table import ConfigFile, Entry
from moetune.kernels.errors import InputError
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
    for place, entry in enumerate(entries):
        key, last = f"the key {quoted(entry.key)}", last_places[entry.token]
        if entry.token is not None and place != last:
            yield warning(
                entry.line, f"{key} comes again on line {entries[last].line}, which wins"
            )
        elif reason := file.entry_fault(entry) or _overflow(file, entry):
            yield error(entry.line, f"{key} {reason}")
        elif (entry.token or 0) < 1:
            yield warning(entry.line, f"{key} is no token count that a call can have")


def _overflow(file: ConfigFile, entry: Entry) -> str | None:
    """Why an entry's tiles overflow shared memory, if they do. Only Hopper's bound is tested."""
    name, layer = file.name, file.layer
    if not (name and layer and name.drives_both_gemms and name.arch == "sm_90"):
        return None
    config = configs.as_read(entry.config, layer)
    if not config.keys() >= {*configs.TILE_KEYS, "num_stages"}:
        return None
    needed = configs.least_shared_memory(
        config, replace(layer, model_dim=layer.inter_dim), "sm_90"
    )
    if needed <= HOPPER_SHARED_BYTES:
        return None
    return f"needs {needed:,} bytes of shared memory, and the card has {HOPPER_SHARED_BYTES:,}"


def _is_plain_json(content: bytes | str) -> bool:
    try:
        json.loads(content if isinstance(content, str) else content.decode())
    except ValueError:
        return False
    return True
