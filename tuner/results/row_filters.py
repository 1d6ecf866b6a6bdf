"""The shape filters that choose some rows of a sweep or an import."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Any

from moetune.db import Winner
from moetune.db.history import Part
from moetune.kernels.errors import InputError
from moetune.kernels.matches import spelled
from moetune.kernels.shapes import SHAPE_KINDS
from moetune.kernels.table.spelling import respell

_COLUMNS = (each.name for kind in SHAPE_KINDS.values() for each in fields(kind))
_NAMES = {"kind", "quant", "device", "cu_num", *_COLUMNS}


def part_of(columns: Mapping[str, Any]) -> Part | None:
    """The rows with these columns, in any spelling, or this `device`. None if none is given."""
    given = {name: str(value) for name, value in columns.items() if value is not None}
    if unknown := given.keys() - _NAMES:
        raise InputError("is not a column of a shape", min(unknown)[:80])
    cells = respell({name: cell for name, cell in given.items() if name != "device"})

    def includes(row: Winner) -> bool:
        card = row.target.device
        if "device" in given and _plain(given["device"]) not in map(
            _plain, (card.arch, card.name)
        ):
            return False
        return all(
            _is_equal(getattr(card if name == "cu_num" else row.shape, name, None), cell)
            for name, cell in cells.items()
        )

    return Part(includes, spelled(given)) if given else None


def _plain(name: str) -> str:
    """File names spell a card with underscores."""
    return name.lower().replace("_", " ")


def _is_equal(value: object, cell: str) -> bool:
    with suppress(ValueError):
        return value == (float(cell) if isinstance(value, int | float) else cell)
    return False
