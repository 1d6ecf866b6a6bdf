"""A JSON config file, read as a tuned table. Imports no torch."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any, NamedTuple

from moetune.kernels.backends.formats import TableFile
from moetune.kernels.backends.json_configs import configs
from moetune.kernels.backends.json_configs.naming import FileName, Naming
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import LARGEST_SIZE
from moetune.kernels.table import TableRow
from moetune.kernels.table.text import decode, parse_json

# A loader drops this key unread. Any other must be a token count.
VERSION_KEY = "triton_version"
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*"(\s*:)?|[{}\[\]]')


class Loader(ABC):
    """Which files and entries one engine accepts. `namings` are those of all engines."""

    naming: Naming
    namings: Sequence[Naming]

    @abstractmethod
    def why_unasked(self, name: FileName, written: str) -> str | None:
        """Why the engine never asks for this name, as it is `written`, if it never does."""

    @abstractmethod
    def launch_fault(self, entry: Mapping[str, Any], name: FileName | None) -> str | None:
        """Why the kernel's launch raises on an entry of the named file, if it does."""

    def why_unaudited(self, name: FileName) -> str | None:
        """Why `check` skips this file, if it does."""
        return None

    def name_warning(self, name: FileName) -> str | None:
        """Why the engine may overlook a file whose name is well formed, if it may."""
        return None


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


@dataclass(frozen=True)
class ConfigFile:
    file: TableFile
    loader: Loader

    @property
    def engine(self) -> str:
        return self.loader.naming.title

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
        """The entries in file order, repeats included. Raises InputError for bad JSON."""
        try:
            document = parse_json(self.file.content)
        except InputError as error:
            raise error.at(source=self.source) from None
        if not isinstance(document, dict):
            raise InputError("is not a JSON object of token counts", source=self.source)
        keys = _top_level_keys(decode(self.file.content))
        return [Entry(key, document[key], line) for key, line in keys if key != VERSION_KEY]

    def name_fault(self) -> str | None:
        """Why the engine never asks for a file of this name, if it never does."""
        if self.name is None:
            return (
                f"{self.engine} finds a file by its name, and asks only for names such as "
                "E=128,N=768,device_name=NVIDIA_H200.json"
            )
        for other in self.loader.namings:
            if other is not self.loader.naming and other.spells(self.file_name):
                spelling = f"which is spelled as {other.title}'s files are"
                return f"{self.engine} never asks for this name, {spelling}"
        return self.loader.why_unasked(self.name, self.file_name)

    def entry_fault(self, entry: Entry) -> str | None:
        """Why the engine fails on an entry, as it loads the file or launches the kernel."""
        if entry.token is None:
            return f"is no token count, so {self.engine} raises as it loads the file"
        if not isinstance(entry.config, Mapping):
            return "is not an object of kernel settings"
        if self.name and not self.name.drives_both_gemms:
            return None
        return self.loader.launch_fault(entry.config, self.name)

    def tuned_rows(self) -> tuple[list[TableRow], list[InputError]]:
        """The sound rows, whose cells hold the file's name and the entry, and the errors."""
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
            rows[token] = TableRow(
                layer.with_token(token),
                candidate,
                gfx=name.arch,
                cu_num=0,
                us=None,
                line=entry.line,
                cells=cells,
                backend=self.loader.naming.backend,
                device_name=card,
            )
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
