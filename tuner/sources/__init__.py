"""From what users have (a table, a model, a server log or a preset) to shapes."""

import os
from collections.abc import Sequence

from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.shapes import Shape
from moetune.tuner.sources.keys import Keys, Sources, engine_shapes
from moetune.tuner.sources.options import Notice, ShapeOptions, parse_tokens
from moetune.tuner.sources.presets import PRESETS
from moetune.tuner.sources.reading import read_content, read_sources
from moetune.tuner.sources.shape_lists import shapes_csv

__all__ = [
    "PRESETS",
    "Keys",
    "Notice",
    "ShapeOptions",
    "Sources",
    "engine_shapes",
    "load_shapes",
    "parse_tokens",
    "read_content",
    "read_sources",
    "shapes_csv",
]


def load_shapes(
    sources: Sequence[str | os.PathLike[str]],
    options: ShapeOptions,
    dialect: Dialect | None,
    notice: Notice,
) -> list[Shape]:
    """The shapes of paths, presets, model ids and `-`, each once, as the sources give them."""
    return read_sources(sources, notice, dialect).shapes(options, dialect, notice)
