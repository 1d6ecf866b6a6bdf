"""A JSON config file, read as a tuned table. Imports no torch."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any, NamedTuple

from moetune.kernels.backends.formats import TableFile
from moetune.kernels.backends.json_configs import configs
from moetune.kernels.backends.json_configs.naming import FileName, Naming
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import LARGEST_SIZE, MoeShape
from moetune.kernels.table import TableRow
from moetune.kernels.table.faults import Fault
from moetune.kernels.table.text import decode, parse_json

_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*"(\s*:)?|[{}\[\]]')


class Loader(ABC):
    """Which files and entries one engine accepts."""

    naming: Naming
    unread_keys: tuple[str, ...] = ()  # Any other key of a file must be a token count.

    @abstractmethod
    def why_unasked(self, name: FileName, written: str) -> str | None:
        """Why the engine never asks for this name, as it is `written`, if it never does."""

    @abstractmethod
    def launch_fault(self, entry: Mapping[str, Any], name: FileName | None) -> str | None:
        """Why the kernel raises or errs on an entry of the named file, if it does."""

    def why_unaudited(self, name: FileName) -> str | None:
        """Why `check` skips this file, if it does."""
        return None

    def name_warning(self, name: FileName) -> str | None:
        """Why the engine may overlook a file whose name is well formed, if it may."""
        return None

    def place_fault(self, path: PurePath) -> Fault | None:
        """What is wrong with the folder that a file lies in, if anything."""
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
        return self.loader.naming.name_type.parse(self.file_name)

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
        unread = self.loader.unread_keys
        return [Entry(key, document[key], line) for key, line in keys if key not in unread]

    @cached_property
    def layer(self) -> MoeShape | None:
        """The layer that the name stands for, if the engine asks for it and a backend tunes it."""
        return (
            self.name.layer() if self.name and self.name.quants and not self.name_fault() else None
        )

    def name_fault(self) -> str | None:
        """Why the engine never asks for a file of this name, if it never does."""
        if self.name is None:
            return (
                f"{self.engine} finds a file by its name, and asks only for names such as "
                "E=128,N=768,device_name=NVIDIA_H200.json"
            )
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

    def sound_entries(self) -> tuple[dict[int, Entry], list[InputError]]:
        """The entries that can serve, by token count, and an error for each other one."""
        entries = self.entries
        if self.layer is None:
            unusable = self.name_fault() or "no backend tunes the kernel that reads this file"
            return {}, [InputError(unusable, line=1, source=self.source)]
        sound, faults = {}, []
        for entry in entries:
            token, reason = entry.token or 0, self.entry_fault(entry)
            if reason or not 1 <= token <= LARGEST_SIZE:
                reason = reason or "is no token count that a call can have"
                faults.append(
                    InputError(reason, f"key {entry.key!r:.40}", entry.line, self.source)
                )
            else:
                sound[token] = entry
        return sound, faults

    def tuned_rows(self) -> tuple[list[TableRow], list[InputError]]:
        """The sound rows, with one config for both GEMMs, and the errors."""
        entries, faults = self.sound_entries()
        rows = []
        for token, (_, config, line) in entries.items():
            # Any other file's entries are kept for export and comparison, and are never run.
            candidate = Candidate(params=(("entry", json.dumps(config, sort_keys=True)),))
            if self.name and self.layer and self.name.drives_both_gemms:
                candidate = configs.candidate_of(configs.as_read(config, self.layer))
            rows.append(self.row(token, line, config, candidate))
        return rows, faults

    def row(
        self, token: int, line: int, config: Any, candidate: Candidate, **cells: str
    ) -> TableRow:
        """A row whose cells hold the file's name and the config, for an export to write again."""
        assert self.name is not None
        assert self.layer is not None
        return TableRow(
            self.layer.with_token(token),
            candidate,
            gfx=self.name.arch,
            cu_num=0,
            us=None,
            line=line,
            cells={"file": self.file_name, "entry": json.dumps(config), **cells},
            backend=self.loader.naming.backend,
            device_name=self.name.device.replace("_", " "),
        )


def nearest_key(keys: Iterable[int], token: int) -> int:
    """The key that an engine picks: the nearest, and on a tie the one that comes first."""
    return min(keys, key=lambda key: abs(key - token))


def _top_level_keys(text: str) -> Iterator[tuple[str, int]]:
    """The keys of a valid JSON object, with their lines."""
    depth, line, counted = 0, 1, 0
    for match in _STRING_OR_BRACKET.finditer(text):
        if match[0] in "{[}]":
            depth += 1 if match[0] in "{[" else -1
        elif depth == 1 and match[1]:
            line, counted = line + text.count("\n", counted, match.start()), match.start()
            yield json.loads(match[0].removesuffix(match[1])), line
