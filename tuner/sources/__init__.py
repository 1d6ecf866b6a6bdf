"""Turns tables, models, server logs and presets into shapes."""

from moetune.tuner.sources.keys import Keys, Sources, engine_shapes
from moetune.tuner.sources.options import Notice, ShapeOptions, parse_tokens
from moetune.tuner.sources.presets import PRESETS
from moetune.tuner.sources.reading import Document, read_sources
from moetune.tuner.sources.shape_lists import shapes_csv

__all__ = [
    "PRESETS",
    "Document",
    "Keys",
    "Notice",
    "ShapeOptions",
    "Sources",
    "engine_shapes",
    "parse_tokens",
    "read_sources",
    "shapes_csv",
]
