"""Finds the row for a call. A table is read once in a process."""

import logging
import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

from moetune.kernels.buckets import rounded_bucket
from moetune.kernels.errors import InputError, InvalidCandidate
from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.specs import LayerSpec
from moetune.kernels.shapes import MoeShape, Shape
from moetune.kernels.specs import ACTIVATIONS
from moetune.kernels.table import OWN_KERNEL_PREFIX, TABLE_VARIABLES, TableRow, read_rows

TablePath = str | os.PathLike[str] | None

SHIPPED = {
    "moe": Path(__file__).with_name("shipped") / "tuned_fmoe.csv",
    "router": Path(__file__).with_name("shipped") / "tuned_router.csv",
}

log = logging.getLogger("moetune")


def table_path(kind: str, table: TablePath) -> str:
    """The argument, else the environment's table, else the one that comes with moetune."""
    return os.fspath(table or os.environ.get(TABLE_VARIABLES[kind]) or SHIPPED[kind])


def find_row(path: str, chip: Chip, shape: Shape) -> tuple[TableRow | None, str]:
    """The row for a shape, if there is one, and the table that holds it.

    A key that the table at `path` lacks takes the shipped row. A table with no rows at all
    turns the shipped ones off.
    """
    layers = _index(path, shape.kind, chip)
    if layers is None:
        return None, path
    rows, shipped = layers.get(_layer_key(shape), {}), os.fspath(SHIPPED[shape.kind])
    bucket = rounded_bucket(shape.token, rows)
    if bucket is not None:
        return rows[bucket], path
    return (None, path) if path == shipped else find_row(shipped, chip, shape)


@contextmanager
def blaming(path: str, row: TableRow) -> Iterator[None]:
    """Turns an invalid candidate into an InputError that names its table and line."""
    try:
        yield
    except InvalidCandidate as error:
        raise InputError(str(error), line=row.line, source=path) from None


@cache
def _index(path: str, kind: str, chip: Chip) -> dict[Hashable, dict[int, TableRow]] | None:
    """A table's rows for a chip, by layer and token count. None if it has only a header."""
    rows = read_rows(path)
    if not rows:
        return None
    layers: dict[Hashable, dict[int, TableRow]] = {}
    for row in rows:
        if not row.candidate.kernel_name1.startswith(OWN_KERNEL_PREFIX):
            reason = "is not one of moetune's kernels; is this a table for AITER?"
            raise InputError(reason, "kernelName1", row.line, path)
        if row.shape.kind != kind:
            reason = f"holds {row.shape.kind} rows, where {kind} rows are needed"
            raise InputError(reason, line=row.line, source=path)
        if (row.gfx, row.cu_num) == (chip.arch, chip.cu_num):
            layers.setdefault(_layer_key(row.shape), {}).setdefault(row.shape.token, row)
    if not layers and Path(path) != SHIPPED[kind]:
        log.warning("%s has no row for %s with cu_num %d", path, chip.arch, chip.cu_num)
    return layers


def _layer_key(shape: Shape) -> Hashable:
    if isinstance(shape, MoeShape):
        # A row serves its activation under any constants, which hardly change a kernel's speed.
        return LayerSpec.of(shape.with_act(ACTIVATIONS[shape.activation]))
    # A call with no grounding cannot tell the model's width.
    return replace(shape, token=1, model_dim=shape.model_dim if shape.grounded else 1)
