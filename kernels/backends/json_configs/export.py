"""The format of JSON config files, and what an export puts in them."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import PurePath

from moetune.kernels.backends.formats import (
    Export,
    ExportRequest,
    FileEntry,
    Format,
    Importable,
    TableFile,
)
from moetune.kernels.backends.json_configs import configs
from moetune.kernels.backends.json_configs.audit import audit
from moetune.kernels.backends.json_configs.configs import TOKENS, Config
from moetune.kernels.backends.json_configs.table import ConfigFile, Loader
from moetune.kernels.backends.json_configs.untuned import Untuned
from moetune.kernels.buckets import nearest_bucket
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError, MoetuneError
from moetune.kernels.results import Device
from moetune.kernels.shapes import MoeShape, Shape
from moetune.kernels.table import TableRow
from moetune.kernels.table.faults import Fault

DOWN_FILE = (
    "{engine} has a _down file beside {name}. A server may run the second GEMM from it, "
    "which the measured call never does: compare in serving before you keep this file"
)
_HEAD_BYTES = 4096
_AN_ENTRY = re.compile(r'\s*\{.{0,200}?"\d+"\s*:\s*\{[^{}]*"BLOCK_SIZE_', re.DOTALL)

Tuned = tuple[Device, Shape]  # a layer, and where it was measured


class ConfigFormat(Format):
    """A folder of JSON config files. An engine's subclass sets its names and its `loader`."""

    loader: Loader
    writes_folder = True
    names_cards = True
    imports = True
    takes_merge = True

    def write(self, request: ExportRequest) -> Export:
        """Writes a file for each layer. Merged and imported ones change only where winners are."""
        engine = self.loader.naming.title
        imported = self._imported_files(request)
        tables = dict(imported)
        owners: dict[str, Tuned] = {}
        warnings: list[str] = []
        for tuned, (winners, notes) in _measured_layers(request).items():
            if notes is None:
                raise MoetuneError(f"no sweep recorded what {engine} ran before on {tuned[1]}")
            untuned = _fallback(notes, imported)
            owner = owners.setdefault(untuned.file_name, tuned)
            if owner == tuned:
                tables[untuned.file_name] = entries(winners, untuned)
                if untuned.has_down_file:
                    warnings.append(DOWN_FILE.format(engine=engine, name=untuned.file_name))
            else:
                warnings.append(_collision(engine, untuned.file_name, owner, tuned))
        files = {
            name: f"{json.dumps(tables[name], indent=4)}\n".encode() for name in sorted(tables)
        }
        return Export(files, self.install, tuple(warnings))

    def entry(self, request: ExportRequest, token: int) -> FileEntry | None:
        imported = self._imported_files(request)
        if not request.winners:
            table, row = next(iter(imported.values())), request.imports[0][0]
            key = _nearest_key(table, token)
            return FileEntry(key, _candidate(table[key], row.shape))
        if (notes := request.winners[0].layer_notes) is None:
            return None
        (_, layer), (winners, _) = next(iter(_measured_layers(request).items()))
        untuned = _fallback(notes, imported)
        table = entries(winners, untuned)
        key = _nearest_key(table, token)
        # Filler keys repeat a winner or an older file's entry, so report the key that they repeat.
        sources = (
            dict(sorted(winners.items())),
            {old: untuned.at(old) for old in untuned.shipped_tokens},
        )
        nearest = ((_nearest_key(each, token), each) for each in sources if each)
        source = next((old for old, each in nearest if each[old] == table[key]), key)
        is_default = not untuned.shipped_tokens and table[key] == untuned.at(token)
        return FileEntry(source, _candidate(table[key], layer), is_default)

    def recognises(self, file: TableFile) -> bool:
        name = PurePath(file.name).name
        head = file.content[:_HEAD_BYTES]
        text = head if isinstance(head, str) else head.decode(errors="replace")
        return (name.startswith("E=") and name.endswith(".json")) or bool(_AN_ENTRY.match(text))

    def read(self, file: TableFile) -> ConfigFile:
        return ConfigFile(file, self.loader)

    def importable(self, file: TableFile) -> Importable:
        rows, skipped = self.read(file).tuned_rows()
        idle = (place for place, row in enumerate(rows) if not row.candidate.kernel_name1)
        return Importable(rows, frozenset(idle), skipped)

    def audit(self, file: TableFile) -> Iterable[Fault]:
        return audit(self.read(file))

    def _imported_files(self, request: ExportRequest) -> dict[str, dict[int, Config]]:
        """For each name, the merged file or else the newest import. An engine never mixes two."""
        files: dict[str, dict[int, Config]] = {}
        for rows in filter(None, [*map(self._merged_rows, request.merge), *request.imports]):
            table = {row.shape.token: json.loads(row.cells["entry"]) for row in rows}
            files.setdefault(rows[0].cells["file"], table)
        return files

    def _merged_rows(self, file: TableFile) -> Sequence[TableRow]:
        if not self.recognises(file):
            engine = self.loader.naming.title
            raise InputError(f"{file.name} is none of {engine}'s JSON files", "merge")
        rows, faults = self.read(file).tuned_rows()
        if faults:
            raise faults[0]
        return rows


def _measured_layers(request: ExportRequest) -> dict[Tuned, tuple[dict[int, Config], str | None]]:
    """Each layer's winners by token count, and its notes. The newest layer comes first."""
    layers: dict[Tuned, tuple[dict[int, Config], str | None]] = {}
    for winner in request.winners:
        shape = winner.shape
        assert isinstance(shape, MoeShape)
        winners, _ = layers.setdefault((winner.device, shape.layer()), ({}, winner.layer_notes))
        winners[shape.token] = configs.as_launched(configs.config_of(winner.candidate), shape)
    return layers


def _fallback(notes: str, imported: Mapping[str, Mapping[int, Config]]) -> Untuned:
    """What runs where nothing new has won: an imported file, or else what the sweep found."""
    untuned = Untuned.from_json(notes)
    if not (table := imported.get(untuned.file_name)):
        return untuned
    old = Untuned.probe(untuned.file_name, lambda token: table[_nearest_key(table, token)], table)
    return replace(old, has_down_file=untuned.has_down_file, sorts_from=untuned.sorts_from)


def _nearest_key(table: Mapping[int, Config], token: int) -> int:
    """The key that an engine picks: the nearest, and on a tie the one that comes first."""
    return min(table, key=lambda key: abs(key - token))


def _candidate(entry: Config, layer: Shape) -> Candidate:
    assert isinstance(layer, MoeShape)
    return configs.candidate_of(configs.as_read(entry, layer))


def entries(winners: Mapping[int, Config], untuned: Untuned) -> dict[int, Config]:
    """A file that changes what runs only around the token counts where something else won.

    The engine takes the nearest key and never falls back. So every usual token count gets a key.
    Where those keys would move a change in the engine's old choice, both sides of it get one too.
    A winner stays on its own side of where the engine starts to sort, as it was timed only there.
    """
    grid = sorted({*TOKENS, *untuned.shipped_tokens, *winners})
    gains = {token: config for token, config in winners.items() if config != untuned.at(token)}

    def wanted(token: int) -> Config:
        tuned = nearest_bucket(token, grid) or token
        is_alike = (token < untuned.sorts_from) == (tuned < untuned.sorts_from)
        return gains[tuned] if tuned in gains and is_alike else untuned.at(token)

    def misserved(token: int) -> bool:
        return table[nearest_bucket(token, table) or token] != wanted(token)

    table = {token: wanted(token) for token in grid}
    midpoints = ((low + high) // 2 + 1 for low, high in pairwise(grid))
    starts = {*untuned.starts, untuned.sorts_from, *midpoints} - {1}
    edges = [(start - 1, start) for start in sorted(starts)]
    while edge := next((edge for edge in edges if any(map(misserved, edge))), None):
        table.update({token: wanted(token) for token in edge})
    return dict(sorted(table.items()))


def _collision(engine: str, file_name: str, written: Tuned, left_out: Tuned) -> str:
    ours, theirs = (
        {**vars(layer), "device": device.name, "software": device.software}
        for device, layer in (written, left_out)
    )
    differing = [name for name in ours if ours[name] != theirs[name]]
    first, second = (
        ", ".join(f"{name}={columns[name]}" for name in differing) for columns in (ours, theirs)
    )
    return (
        f"two layers share the file name {file_name}: it holds the newest ({first}), "
        f"which {engine} would also run on the other ({second}); choose with --sweep or --label"
    )
