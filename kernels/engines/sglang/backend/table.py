"""An up file and its `_down` file, read and audited as one tuned table. Imports no torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from moetune.kernels.backends.formats import TableFile
from moetune.kernels.backends.json_configs.table import ConfigFile, Entry, nearest_key
from moetune.kernels.engines.sglang.backend import pairs
from moetune.kernels.engines.sglang.backend.loader import SglangLoader
from moetune.kernels.engines.sglang.file_names import down_file
from moetune.kernels.errors import InputError
from moetune.kernels.table import TableRow
from moetune.kernels.table.faults import Fault, error, warning

LOADER = SglangLoader()


@dataclass(frozen=True)
class PairedFiles:
    up: ConfigFile
    down: ConfigFile

    @classmethod
    def of(cls, file: TableFile) -> "PairedFiles":
        """With no `_down` file, SGLang runs the up file's entries for both GEMMs."""
        up, down = file.parts[0], file.parts[-1]
        files = TableFile(file.name, up), TableFile(down_file(file.name), down)
        return cls(*(ConfigFile(each, LOADER) for each in files))

    @property
    def source(self) -> str:
        return self.up.source

    def tuned_rows(self) -> tuple[list[TableRow], list[InputError]]:
        """A row for each token count of either file, and the errors."""
        name = self.up.name
        if name and name.is_down:
            reason = "is a _down file, which is read only beside its up file: give their folder"
            return [], [InputError(reason, line=1, source=self.source)]
        ups, faults = self.up.sound_entries()
        if not (ups and self.up.layer):
            return [], faults
        downs, down_faults = self.down.sound_entries()
        if self.down.file.content == self.up.file.content:  # A fault is reported once, and here.
            lines = {fault.line for fault in faults}
            down_faults = [f.at(source=self.source) for f in down_faults if f.line not in lines]
        rows, folder = [], PurePath(self.source).parent.name
        # SGLang takes an empty `_down` file for none, and then runs the down GEMM without TMA.
        for token in {**ups, **downs} if downs or not down_faults else ():
            up = ups[nearest_key(ups, token)]
            down = (
                downs[nearest_key(downs, token)].config if downs else {**up.config, pairs.TMA: 0}
            )
            pair = pairs.pair_of(up.config, down, self.up.layer)
            rows.append(self.up.row(token, up.line, pair, pairs.candidate_of(pair), folder=folder))
        return rows, faults + down_faults


def pairing_faults(files: Sequence[TableFile]) -> Iterator[tuple[str, Fault]]:
    """What is wrong between up files and their `_down` files, by file name."""
    contents = {file.name: file.content for file in files}
    for file in files:
        paired = PairedFiles.of(file)
        if paired.up.name is None or paired.up.name.is_down or not (ups := _sound(paired.up)):
            continue
        if (content := contents.get(paired.down.source)) is None:
            yield from ((file.name, fault) for fault in _as_down_faults(paired, ups))
        elif downs := _sound(ConfigFile(TableFile(paired.down.source, content), LOADER)):
            yield from ((paired.down.source, fault) for fault in _mismatches(ups, downs))


def _sound(file: ConfigFile) -> dict[int, Entry]:
    try:
        return file.sound_entries()[0]
    except InputError:  # The file's own audit reports this.
        return {}


def _as_down_faults(paired: PairedFiles, ups: dict[int, Entry]) -> Iterator[Fault]:
    for entry in ups.values():
        if reason := paired.down.entry_fault(entry):
            lone = f"with no _down file beside it, the key {entry.key!r} runs both GEMMs"
            yield error(entry.line, f"{lone}, and {reason}")


def _mismatches(ups: dict[int, Entry], downs: dict[int, Entry]) -> Iterator[Fault]:
    for token, down in downs.items():
        own, used = (e.config["BLOCK_SIZE_M"] for e in (down, ups[nearest_key(ups, token)]))
        if own != used:
            reason = f"has BLOCK_SIZE_M {own}, which SGLang replaces with the up file's {used}"
            yield warning(down.line, f"the key {down.key!r} {reason}")
