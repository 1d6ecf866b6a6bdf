"""The format of JSON config files, and what an export puts in them."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import PurePath
from typing import Any

from moetune.kernels.backends import formats_of
from moetune.kernels.backends.formats import (
    Export,
    ExportRequest,
    FileEntry,
    Format,
    Importable,
    TableFile,
    TunedTable,
)
from moetune.kernels.backends.json_configs import configs
from moetune.kernels.backends.json_configs.audit import audit
from moetune.kernels.backends.json_configs.configs import TOKENS, Config
from moetune.kernels.backends.json_configs.table import ConfigFile, Loader, nearest_key
from moetune.kernels.backends.json_configs.untuned import Untuned
from moetune.kernels.buckets import nearest_bucket
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError, MoetuneError
from moetune.kernels.results import Device
from moetune.kernels.shapes import MoeShape
from moetune.kernels.specs import ACTIVATIONS
from moetune.kernels.table import TableRow
from moetune.kernels.table.faults import Fault

DOWN_FILE = (
    "{engine} has a _down file beside {name}. A server may run the second GEMM from it, "
    "which the measured call never does: compare in serving before you keep this file"
)
_HEAD_BYTES = 4096
_AN_ENTRY = re.compile(r'\s*\{.{0,200}?"\d+"\s*:\s*\{[^{}]*"BLOCK_SIZE_', re.DOTALL)

Tuned = tuple[Device, MoeShape]  # a layer, and where it was measured
Winners = tuple[dict[int, Config], str | None]  # a layer's by token count, and its notes


class ConfigFormat(Format):
    """A folder of JSON config files. An engine's subclass sets its names and its `loader`."""

    loader: Loader
    writes_folder = True
    names_cards = True
    imports = True
    takes_merge = True

    def write(self, request: ExportRequest) -> Export:
        tables, warnings = self.tables(request)
        files = {name: json_file(tables[name]) for name in sorted(tables)}
        return Export(files, self.install, tuple(warnings))

    def tables(self, request: ExportRequest) -> tuple[dict[str, dict[int, Config]], list[str]]:
        """Each file's entries, and warnings. Imported ones change only where winners are."""
        engine = self.loader.naming.title
        imported = self._imported_files(request)
        tables = dict(imported)
        owners: dict[str, Tuned] = {}
        warnings: list[str] = []
        for tuned, (winners, notes) in self._measured_layers(request).items():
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
        return tables, warnings

    def entry_of(self, candidate: Candidate, layer: MoeShape) -> Config:
        return configs.as_launched(configs.config_of(candidate), layer)

    def candidate_of(self, entry: Config, layer: MoeShape) -> Candidate:
        return configs.candidate_of(configs.as_read(entry, layer))

    def entry(self, request: ExportRequest, token: int) -> FileEntry | None:
        imported = self._imported_files(request)
        if not request.winners:
            table, row = next(iter(imported.values())), request.imports[0][0]
            key = nearest_key(table, token)
            assert isinstance(row.shape, MoeShape)
            return FileEntry(key, self.candidate_of(table[key], row.shape))
        if (notes := request.winners[0].layer_notes) is None:
            return None
        (_, layer), (winners, _) = next(iter(self._measured_layers(request).items()))
        untuned = _fallback(notes, imported)
        table = entries(winners, untuned)
        key = nearest_key(table, token)
        # Filler keys repeat a winner or an older file's entry, so report the key that they repeat.
        sources = (
            dict(sorted(winners.items())),
            {old: untuned.at(old) for old in untuned.shipped_tokens},
        )
        nearest = ((nearest_key(each, token), each) for each in sources if each)
        source = next((old for old, each in nearest if each[old] == table[key]), key)
        is_default = not untuned.shipped_tokens and table[key] == untuned.at(token)
        return FileEntry(source, self.candidate_of(table[key], layer), is_default)

    def recognises(self, file: TableFile) -> bool:
        name = PurePath(file.name).name
        head = file.content[:_HEAD_BYTES]
        text = head if isinstance(head, str) else head.decode(errors="replace")
        return (name.startswith("E=") and name.endswith(".json")) or bool(_AN_ENTRY.match(text))

    def read(self, file: TableFile) -> TunedTable:
        return ConfigFile(file, self.loader)

    def importable(self, file: TableFile) -> Importable:
        rows, skipped = self.read(file).tuned_rows()
        idle = (place for place, row in enumerate(rows) if not row.candidate.kernel_name1)
        return Importable(rows, frozenset(idle), skipped)

    def audit(self, file: TableFile) -> Iterable[Fault]:
        return audit(ConfigFile(file, self.loader))

    def imported_tables(self, request: ExportRequest) -> list[Sequence[TableRow]]:
        """The rows of each merged file and then of each import, in order of precedence."""
        return [*filter(None, [*map(self._merged_rows, request.merge), *request.imports])]

    def _measured_layers(self, request: ExportRequest) -> dict[Tuned, Winners]:
        """The newest layer comes first."""
        layers: dict[Tuned, Winners] = {}
        for each in request.winners:
            shape = each.shape
            assert isinstance(shape, MoeShape)
            # Layers that differ only in their activation run the same GEMMs.
            layer = shape.layer().with_act(ACTIVATIONS["silu"])
            winners, _ = layers.setdefault((each.device, layer), ({}, each.layer_notes))
            winners.setdefault(shape.token, self.entry_of(each.candidate, shape))
        return layers

    def _imported_files(self, request: ExportRequest) -> dict[str, dict[int, Config]]:
        """For each name, the merged file or else the newest import. An engine never mixes two."""
        files: dict[str, dict[int, Config]] = {}
        for rows in self.imported_tables(request):
            table = {row.shape.token: json.loads(row.cells["entry"]) for row in rows}
            files.setdefault(rows[0].cells["file"], table)
        return files

    def _merged_rows(self, file: TableFile) -> Sequence[TableRow]:
        if next(formats_of(file))[1].name != self.name:
            engine = self.loader.naming.title
            raise InputError(f"{file.name} is none of {engine}'s JSON files", "merge")
        rows, faults = self.read(file).tuned_rows()
        if faults:
            raise faults[0]
        return rows


def json_file(entries: Mapping[Any, Config]) -> bytes:
    return f"{json.dumps(entries, indent=4)}\n".encode()


def _fallback(notes: str, imported: Mapping[str, Mapping[int, Config]]) -> Untuned:
    """What runs where nothing new has won: an imported file, or else what the sweep found."""
    untuned = Untuned.from_json(notes)
    if not (table := imported.get(untuned.file_name)):
        return untuned
    old = Untuned.probe(untuned.file_name, lambda token: table[nearest_key(table, token)], table)
    return replace(
        untuned, starts=old.starts, configs=old.configs, shipped_tokens=old.shipped_tokens
    )


def entries(winners: Mapping[int, Config], untuned: Untuned) -> dict[int, Config]:
    """A file that changes what runs only around the token counts where something else won.

    The engine takes the nearest key and never falls back. So every usual token count gets a key.
    Where those keys would move a change in the engine's old choice, both sides of it get one too.
    A winner serves only calls like those that it was timed on: see `Untuned.serving_count`.
    """
    grid = sorted({*TOKENS, *untuned.shipped_tokens, *winners})
    gains = {token: config for token, config in winners.items() if config != untuned.at(token)}

    def wanted(token: int) -> Config:
        return gains.get(untuned.serving_count(token, grid) or 0) or untuned.at(token)

    def misserved(token: int) -> bool:
        return table[nearest_bucket(token, table) or token] != wanted(token)

    table = {token: wanted(token) for token in grid}
    midpoints = ((low + high) // 2 + 1 for low, high in pairwise(grid))
    starts = {*untuned.starts, *untuned.borders, untuned.sorts_from, *midpoints} - {1}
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
