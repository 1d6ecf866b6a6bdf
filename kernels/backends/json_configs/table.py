"""One of vLLM's JSON files, read as a tuned table. Imports no torch."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any, NamedTuple

from moetune.kernels.backends.formats import TableFile
from moetune.kernels.backends.json_configs import configs
from moetune.kernels.candidates import Candidate
from moetune.kernels.engines.vllm.file_names import FileName, arch_of
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import LARGEST_SIZE
from moetune.kernels.table import TableRow
from moetune.kernels.table.text import decode, parse_json

# vLLM drops this key unread. Any other must be a token count.
VERSION_KEY = "triton_version"
_HEAD_BYTES = 4096
_AN_ENTRY = re.compile(r'\s*\{.{0,200}?"\d+"\s*:\s*\{[^{}]*"BLOCK_SIZE_', re.DOTALL)
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*"(\s*:)?|[{}\[\]]')


class Entry(NamedTuple):
    """One key of a file, as it is written."""

    key: str
    config: Any
    line: int

    @property
    def token(self) -> int | None:
        try:
            return int(self.key)
        except ValueError:
            return None


def is_config_file(file: TableFile) -> bool:
    name = PurePath(file.name).name
    head = file.content[:_HEAD_BYTES]
    text = head if isinstance(head, str) else head.decode(errors="replace")
    return (name.startswith("E=") and name.endswith(".json")) or bool(_AN_ENTRY.match(text))


@dataclass(frozen=True)
class ConfigFile:
    file: TableFile

    @property
    def source(self) -> str:
        return self.file.name

    @property
    def file_name(self) -> str:
        return PurePath(self.file.name).name

    @cached_property
    def name(self) -> FileName | None:
        return FileName.parse(self.file_name)

    @cached_property
    def entries(self) -> list[Entry]:
        """In file order, repeated keys included. Raises InputError if this is no JSON object."""
        try:
            document = parse_json(self.file.content)
        except InputError as error:
            raise error.at(source=self.source) from None
        if not isinstance(document, dict):
            raise InputError("is not a JSON object of token counts", source=self.source)
        keys = _top_level_keys(decode(self.file.content))
        return [Entry(key, document[key], line) for key, line in keys if key != VERSION_KEY]

    def name_fault(self) -> str | None:
        """Why vLLM's Triton kernels never ask for a file of this name, if they never do."""
        if self.name is None:
            return (
                "vLLM finds a file by its name, and asks only for names such as "
                "E=128,N=768,device_name=NVIDIA_H200.json"
            )
        return self.name.why_unasked(self.file_name)

    def entry_fault(self, entry: Entry) -> str | None:
        """Why vLLM fails on an entry, as it loads the file or launches the kernel."""
        if entry.token is None:
            return "is no token count, so vLLM raises as it loads the file"
        if not isinstance(entry.config, Mapping):
            return "is not an object of kernel settings"
        if self.name is None:
            return configs.launch_fault(entry.config, None, "")
        if not self.name.drives_both_gemms:
            return None
        return configs.launch_fault(entry.config, self.name.dtype, arch_of(self.name.device))

    def tuned_rows(self) -> tuple[list[TableRow], list[InputError]]:
        """A row's cells hold the file's name, and the entry's JSON."""
        entries, name = self.entries, self.name
        if name is None or self.name_fault() or not name.quants:
            unusable = self.name_fault() or "no backend tunes the kernel that reads this file"
            return [], [InputError(unusable, line=1, source=self.source)]
        layer, card = name.layer(), name.device.replace("_", " ")
        rows: dict[int, TableRow] = {}
        faults = []
        for entry in entries:
            token, reason = entry.token or 0, self.entry_fault(entry)
            if reason or not 1 <= token <= LARGEST_SIZE:
                reason = reason or "is no token count that a call can have"
                faults.append(
                    InputError(reason, f"key {entry.key!r:.40}", entry.line, self.source)
                )
                continue
            # Any other file's entries are kept for export and comparison, and are never run.
            candidate = Candidate(params=(("entry", json.dumps(entry.config, sort_keys=True)),))
            if name.drives_both_gemms:
                candidate = configs.candidate_of(configs.as_read(entry.config, layer))
            cells = {"file": self.file_name, "entry": json.dumps(entry.config)}
            where = (arch_of(name.device), 0, None, entry.line, cells, "vllm", card)
            rows[token] = TableRow(layer.with_token(token), candidate, *where)
        return list(rows.values()), faults


def _top_level_keys(text: str) -> Iterator[tuple[str, int]]:
    """The keys of a valid JSON object, with their lines."""
    depth, line, counted = 0, 1, 0
    for match in _STRING_OR_BRACKET.finditer(text):
        if match[0] in "{[}]":
            depth += 1 if match[0] in "{[" else -1
        elif depth == 1 and match[1]:
            line, counted = line + text.count("\n", counted, match.start()), match.start()
            yield json.loads(match[0].removesuffix(match[1])), line
