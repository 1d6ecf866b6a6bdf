"""The folder that SGLANG_MOE_CONFIG_DIR names: what an export puts in it, and how it is read."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import PurePath, PurePosixPath

from moetune.kernels.backends.formats import (
    COPIES,
    Export,
    ExportRequest,
    TableFile,
    list_of_copies,
)
from moetune.kernels.backends.json_configs.audit import audit
from moetune.kernels.backends.json_configs.configs import Config
from moetune.kernels.backends.json_configs.export import ConfigFormat, json_file
from moetune.kernels.backends.json_configs.untuned import Untuned
from moetune.kernels.candidates import Candidate
from moetune.kernels.engines.sglang.backend import pairs
from moetune.kernels.engines.sglang.backend.shipped import shipped_files
from moetune.kernels.engines.sglang.backend.table import LOADER, PairedFiles, pairing_faults
from moetune.kernels.engines.sglang.file_names import (
    CONFIGS,
    NAMING,
    SglangName,
    down_file,
    version_of,
)
from moetune.kernels.shapes import MoeShape
from moetune.kernels.table.faults import Fault

# SGLang looks in every Triton's folder before it gives up, so any will do where none is known.
ANY_TRITON = "triton_0_0_0"
NO_SHIPPED_FILES = (
    "this folder lacks the files that SGLang ships, which SGLANG_MOE_CONFIG_DIR hides: every "
    "other layer would run SGLang's default. Export after a sweep, or where SGLang is installed"
)
_ANY_VERSION = "triton_[0-9]*"
_TRITON_VERSION = re.compile(r"\btriton=(\d+)\.(\d+)\.(\d+)")


class SglangFormat(ConfigFormat):
    name = "sglang"
    file_name = "sglang.zip"
    loader = LOADER
    subfolders = (f"{CONFIGS}/{_ANY_VERSION}", _ANY_VERSION)
    install = (
        "SGLang reads this folder, under its Triton MoE runner: "
        "SGLANG_MOE_CONFIG_DIR={path} python -m sglang.launch_server --model-path MODEL. "
        "A file's name holds neither hidden size nor top-k, so keep one folder for each model."
    )

    def write(self, request: ExportRequest) -> Export:
        """An up and a `_down` file for each layer, beside copies of SGLang's for all others."""
        tables, warnings = self.tables(request)
        folders, files = self._folders(request), {}
        for name, table in tables.items():
            halves = {token: pairs.entries_of(pair) for token, pair in table.items()}
            for half, file in enumerate((name, down_file(name))):
                entries = {token: both[half] for token, both in halves.items()}
                files[f"{CONFIGS}/{folders[name]}/{file}"] = json_file(entries)
        # A shipped file of the same name would win under the Triton that its folder names.
        replaced = {PurePosixPath(path).name for path in files}
        shipped = _shipped(request)
        copies = {
            path: _mended(path, text)
            for path, text in shipped.items()
            if PurePosixPath(path).name not in replaced
        }
        if not shipped:
            warnings.append(NO_SHIPPED_FILES)
        files |= copies | {COPIES: list_of_copies(copies)}
        return Export(dict(sorted(files.items())), self.install, tuple(warnings))

    def entry_of(self, candidate: Candidate, layer: MoeShape) -> Config:
        return pairs.config_of(candidate)

    def candidate_of(self, entry: Config, layer: MoeShape) -> Candidate:
        return pairs.candidate_of(entry)

    def recognises(self, file: TableFile) -> bool:
        path = PurePath(file.name)
        in_its_folder = path.parent.match(_ANY_VERSION)
        return (in_its_folder or NAMING.spells(path.name)) and super().recognises(file)

    def parts(self, name: str) -> Sequence[str]:
        up = re.sub(r"_down\.json$", ".json", name)
        return (up, down_file(up)) if self.recognises(TableFile(name, b"")) else ()

    def read(self, file: TableFile) -> PairedFiles:
        return PairedFiles.of(file)

    def audit(self, file: TableFile) -> Iterable[Fault]:
        return audit(self.read(file).up)

    def audit_together(self, files: Sequence[TableFile]) -> Iterable[tuple[str, Fault]]:
        return pairing_faults(files)

    def _folders(self, request: ExportRequest) -> dict[str, str]:
        """Each up file's folder: that of the Triton that measured it, or where it was imported."""
        folders = {}
        for rows in reversed(self.imported_tables(request)):
            folder = rows[0].cells.get("folder", "")
            folders[rows[0].cells["file"]] = folder if version_of(folder) else ANY_TRITON
        measured = {(each.layer_notes, each.device): None for each in request.winners}
        for notes, device in reversed(measured):
            version = _TRITON_VERSION.search(device.software)
            folder = f"triton_{'_'.join(version.groups())}" if version else ANY_TRITON
            folders[Untuned.from_json(notes or "").file_name] = folder
        return folders


def _shipped(request: ExportRequest) -> Mapping[str, str]:
    """The files that the sweep's SGLang ships. With no sweep, those of the one installed here."""
    if request.shipped_table is not None:
        return json.loads(request.shipped_table)
    return {} if request.winners else shipped_files()


def _mended(path: str, text: str) -> bytes:
    """A shipped file as it is, unless a K tile is above its block and so computes wrongly."""
    name = SglangName.parse(PurePosixPath(path).name)
    if name and name.block:
        with suppress(ValueError, TypeError, AttributeError):  # SGLang raises on such a file.
            entries = json.loads(text)
            mended = {key: pairs.within_block(e, name.block[1]) for key, e in entries.items()}
            if mended != entries:
                return json_file(mended)
    return text.encode()
