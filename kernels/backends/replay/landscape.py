"""Reads landscapes: CSV files, gzipped or not, that time each config at each token count."""

import csv
import gzip
import hashlib
import io
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from math import inf
from os import PathLike
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from moetune.kernels.backends.protocol import Settings
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import LARGEST_SIZE, MoeShape, quant_columns
from moetune.kernels.table import flag, whole_number
from moetune.kernels.table.text import gunzipping

CONFIG_COLUMNS = (
    "BLOCK_SIZE_M",
    "BLOCK_SIZE_N",
    "BLOCK_SIZE_K",
    "GROUP_SIZE_M",
    "num_warps",
    "num_stages",
)
SHAPE_COLUMNS = (*MoeShape.SIZE_COLUMNS, "quant")
COLUMNS = (*SHAPE_COLUMNS, *CONFIG_COLUMNS, "is_default", "us1", "us2")
LARGEST_FILE = 256 * 2**20  # once unpacked; vLLM's whole grid at 18 token counts is 3 MiB

Config = tuple[int, ...]  # in the order of CONFIG_COLUMNS


class Samples(NamedTuple):
    """The recorded times of the two GEMMs. A config that cannot run lacks some."""

    us1: tuple[float, ...]
    us2: tuple[float, ...]

    @property
    def runs(self) -> bool:
        return bool(self.us1 and self.us2)

    @property
    def true_us(self) -> float:
        return median(self.us1) + median(self.us2) if self.runs else inf


@dataclass
class Recording:
    """One shape's rows."""

    samples: dict[Config, Samples] = field(default_factory=dict)
    default: Config = ()


class Landscape(NamedTuple):
    """Each shape's recording. `digest` names the content, to keep landscapes' trials apart."""

    recordings: Mapping[MoeShape, Recording]
    digest: str


def replay_inputs(paths: Iterable[str | PathLike[str]]) -> tuple[list[MoeShape], Settings]:
    """The shapes that landscapes hold, and the settings under which a runner replays them."""
    files = list(dict.fromkeys(paths))
    shapes = list(read_landscape(files).recordings)
    return shapes, {"landscapes": [str(Path(file).resolve()) for file in files]}


def read_landscape(paths: Iterable[str | PathLike[str]]) -> Landscape:
    recordings: dict[MoeShape, Recording] = {}
    digests = []
    for path in paths:
        try:
            content = _content(Path(path))
            found = _recordings(content)
            if twice := [shape for shape in found if shape in recordings]:
                raise InputError(f"an earlier landscape also holds {twice[0]}")
        except InputError as error:
            raise error.at(source=str(path)) from None
        recordings.update(found)
        digests.append(hashlib.sha256(content).digest())
    return Landscape(recordings, hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:12])


def _content(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = gunzipping(file).read(LARGEST_FILE + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"is a damaged gzip file: {error}") from None
    except OSError as error:
        raise InputError(f"cannot be read as a landscape: {error.strerror}") from None
    if len(content) > LARGEST_FILE:
        raise InputError(f"is larger than {LARGEST_FILE >> 20} MiB")
    return content


def _recordings(content: bytes) -> dict[MoeShape, Recording]:
    recordings: dict[MoeShape, Recording] = {}
    # Shapes and configs repeat thousands of times, so each spelling is parsed once.
    by_spelling: dict[tuple[str, ...], Recording] = {}
    configs: dict[tuple[str, ...], Config] = {}
    for line, cells in _rows(content):
        shape_cells = tuple(cells[name] for name in SHAPE_COLUMNS)
        config_cells = tuple(cells[name] for name in CONFIG_COLUMNS)
        try:
            if shape_cells not in by_spelling:
                by_spelling[shape_cells] = recordings.setdefault(_shape(cells), Recording())
            if config_cells not in configs:
                configs[config_cells] = tuple(_positive(cells, name) for name in CONFIG_COLUMNS)
            recording, config = by_spelling[shape_cells], configs[config_cells]
            if config in recording.samples:
                raise InputError("repeats an earlier row's shape and config")
            recording.samples[config] = Samples(_times(cells, "us1"), _times(cells, "us2"))
            if flag(cells, "is_default"):
                if recording.default:
                    raise InputError("marks a second default for this shape", "is_default")
                recording.default = config
        except InputError as error:
            raise error.at(line=line) from None
    if not recordings:
        raise InputError("has no rows")
    for shape, recording in recordings.items():
        if not recording.default:
            raise InputError(f"marks no default for {shape}", "is_default")
    return recordings


def _rows(content: bytes) -> Iterator[tuple[int, dict[str, str]]]:
    reader = csv.reader(io.StringIO(content.decode("utf-8-sig", "replace"), newline=""))
    try:
        header = [name.strip() for name in next(reader, [])]
        if missing := [name for name in COLUMNS if name not in header]:
            raise InputError(f"is no landscape: it lacks the columns {', '.join(missing)}")
        for row in filter(None, reader):
            if len(row) != len(header):
                raise InputError(f"has {len(row)} cells, not {len(header)}", line=reader.line_num)
            yield reader.line_num, dict(zip(header, row, strict=True))
    except csv.Error as error:
        raise InputError(f"is no CSV: {error}", line=reader.line_num) from None


def _shape(cells: Mapping[str, str]) -> MoeShape:
    columns: dict[str, Any] = {name: whole_number(cells, name) for name in MoeShape.SIZE_COLUMNS}
    columns.update(quant_columns(cells["quant"].strip()))
    return MoeShape(**columns)


def _positive(cells: Mapping[str, str], name: str) -> int:
    value = whole_number(cells, name)
    if not 0 < value <= LARGEST_SIZE:
        raise InputError(f"must be from 1 to {LARGEST_SIZE}, not {value}", name)
    return value


def _times(cells: Mapping[str, str], name: str) -> tuple[float, ...]:
    try:
        times = tuple(map(float, cells[name].split()))
        if all(0 < us < inf for us in times):
            return times
    except ValueError:
        pass
    raise InputError(f"{cells[name]!r} is no list of positive microseconds", name)
