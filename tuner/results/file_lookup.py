"""Looks up a call as the engine would, for backends that write one file for each layer.

Such a file leaves some of a shape's columns out, and its engine takes the nearest token count.
So an import applies to every layer that fits it, and counts that nobody tuned have an answer too.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from moetune.db import Database, Origin, Selection, Winner
from moetune.kernels import backends
from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import FP16, UNQUANTISED, MoeShape, Shape
from moetune.tuner.results.active import active_winners
from moetune.tuner.results.ambiguity import file_of
from moetune.tuner.results.engine_entries import with_stand_ins
from moetune.tuner.results.grouping import grouped
from moetune.tuner.results.rows import export_request


def fitting_imports(
    database: Database, filters: Selection, columns: Mapping[str, Any], quant: str | None
) -> Iterator[Winner]:
    """The imported rows whose files fit a call, with the call's columns filled in."""
    for dialect in backends.dialects():
        if dialect.columns_not_in_file_name and filters.backend in (None, dialect.name):
            sizes = set(MoeShape.SIZE_COLUMNS) - {"token", *dialect.columns_not_in_file_name}
            stated = {name: columns[name] for name in sizes}
            # Imported rows hold 1 for the omitted sizes, and the index needs every size.
            stated |= dict.fromkeys(dialect.columns_not_in_file_name, 1)
            wanted = replace(filters, backend=dialect.name, kind=MoeShape.kind, columns=stated)
            for row in database.winners.imported_rows(wanted):
                shape = _as_called(row.shape, columns, quant)
                is_sound = dialect.candidate_of(row.row)
                if shape and is_sound and dialect.table_key(shape) == row.shape:
                    yield replace(row, shape=shape)


def through_files(
    database: Database, filters: Selection, winners: Sequence[Winner], token: int
) -> Iterator[Winner]:
    """One answer for each layer and card, from winners in order of precedence."""
    layers = grouped(active_winners(w for w in winners if w.origin is Origin.MEASURED), _place)
    measured = list(layers.values())
    for row in (winner for winner in winners if winner.origin is Origin.IMPORTED):
        own = [layer for layer in measured if _is_for(row, layer[0])]
        for layer in own or [layers[_place(row)]]:
            layer.append(row)
    for layer in layers.values():
        answer = _answer(database, _file_holder(database, filters, layer), token)
        yield replace(answer, shape=layer[0].shape.with_token(answer.shape.token))


def _file_holder(database: Database, filters: Selection, layer: list[Winner]) -> list[Winner]:
    """The winners that fill a layer's file: its own, unless a newer layer has the same name."""
    if not (file := file_of(layer[0])):
        return layer
    unstated = ("token", *_dialect(layer[0]).columns_not_in_file_name)
    sizes = {name: size for name, size in layer[0].shape.sizes().items() if name not in unstated}
    alike = replace(filters, backend=layer[0].target.backend, kind=MoeShape.kind, columns=sizes)
    sharing = [w for w in active_winners(database.winners.usable(alike)) if file_of(w) == file]
    if not sharing or _place(sharing[0]) == _place(layer[0]):
        return layer
    newest = [winner for winner in sharing if _place(winner) == _place(sharing[0])]
    return [*newest, *(winner for winner in layer if winner.origin is Origin.IMPORTED)]


def _answer(database: Database, layer: Sequence[Winner], token: int) -> Winner:
    """The decision behind the file's entry, or else a record of what the engine ran before."""
    imported = [winner for winner in layer if winner.origin is Origin.IMPORTED]
    mended = with_stand_ins(layer, database.bars.standing(layer[0].shape))
    request = export_request(database, Selection(), mended, imported, shipped=False)
    entry = _dialect(layer[0]).formats()[0].entry(request, token)
    if entry is None:
        return min(layer, key=lambda w: (abs(w.shape.token - token), w.shape.token))
    # Precedence breaks a tie between equal candidates at one token count.
    behind = (w for w in layer if (w.shape.token, w.candidate) == (entry.token, entry.candidate))
    if found := next(behind, None):
        return found
    shape = layer[0].shape.with_token(entry.token)
    return Winner(0, layer[0].target, shape, entry.candidate, None, is_default=entry.is_default)


def _as_called(shape: Shape, columns: Mapping[str, Any], quant: str | None) -> Shape | None:
    """A row's shape with the call's columns. None if no shape has both."""
    assert isinstance(shape, MoeShape)
    if quant is None and shape.q_type == UNQUANTISED and columns.get("dtype") == FP16:
        quant = "fp16"
    least_ep = -(-columns["topk"] // shape.expert)
    try:
        return replace(shape.with_quant(quant) if quant else shape, **{"ep": least_ep, **columns})
    except InputError:
        return None


def _is_for(row: Winner, measured: Winner) -> bool:
    dialect = _dialect(row)
    return (
        row.target.backend == measured.target.backend
        and dialect.is_for(row.row, measured.target.device)
        and dialect.table_key(row.shape.layer()) == dialect.table_key(measured.shape.layer())
    )


def _dialect(winner: Winner) -> Dialect:
    return backends.dialect(winner.target.backend)


def _place(winner: Winner) -> tuple[Any, ...]:
    key = winner.shape.layer().key()
    return winner.target.backend, winner.target.device.name, *key.values()
