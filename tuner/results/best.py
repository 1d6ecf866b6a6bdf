"""Looks up the stored winner for one call."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from heapq import nsmallest
from math import log2
from typing import Any

from moetune.db import Database, Origin, Selection, Winner
from moetune.kernels.backends import dialect
from moetune.kernels.errors import InputError
from moetune.kernels.matches import CALL_COLUMNS, NothingFound, SeveralMatches, spelled
from moetune.kernels.shapes import LARGEST_SIZE, MoeShape, RouterShape, Shape, quant_columns
from moetune.kernels.specs import FORMATS
from moetune.kernels.table import ROUTER_COLUMNS, parse_shape
from moetune.kernels.table.spelling import respell
from moetune.tuner.results.active import (
    active_winners,
    check_filters,
    installed,
    named_filters,
    on_any_card,
    row_key,
)
from moetune.tuner.results.ambiguity import mixes_cards
from moetune.tuner.results.file_lookup import fitting_imports, through_files
from moetune.tuner.results.grouping import grouped

NEARBY_LAYERS = 5
_QUANT_COLUMNS = tuple(quant_columns("bf16"))


def find_best(
    database: Database, filters: Selection, call: Mapping[str, Any], *, patched: bool = False
) -> Winner:
    """The winner of a call's bucket, for shapes of `filters.kind`.

    `call` holds the sizes, and any other columns or `quant`, in any spelling; None means any.
    Raises NothingFound or SeveralMatches.
    """
    kind = RouterShape if filters.kind == RouterShape.kind else MoeShape
    # With expert parallelism, topk may exceed a rank's experts, so only a miss checks that.
    columns, quant = _wanted(kind, call, ep=LARGEST_SIZE)
    token = columns.pop("token")
    check_filters(filters)
    found = installed(
        database.winners.usable(replace(filters, kind=kind.kind, columns=columns), patched=patched)
    )
    if quant:
        found = [w for w in found if isinstance(w.shape, MoeShape) and w.shape.quant == quant]

    if kind is MoeShape:
        found += fitting_imports(database, filters, columns, quant)
    in_files = [w for w in found if dialect(w.target.backend).columns_not_in_file_name]
    in_tables = [w for w in found if not dialect(w.target.backend).columns_not_in_file_name]
    rows = active_winners(_in_bucket(in_tables, token))
    if len(rows) > 1 and mixes_cards(database, filters):
        mixed = {row.id for row in active_winners(_in_bucket(on_any_card(in_tables), token))}
        rows = [row for row in in_tables if row.id in mixed]
    holders = (_holder(database, filters, row, patched=patched) for row in rows)
    rows = list({holder.id: holder for holder in holders}.values())
    matches = [*through_files(database, filters, in_files, token), *rows]
    if len(matches) > 1:
        raise SeveralMatches(f"{len(matches)} winners match", _telling_apart(matches))
    if not matches:
        if not found:
            _wanted(kind, call, ep=1)
        asked = {"token": token, **columns, **({"quant": quant} if quant else {})}
        reason = f"nothing is tuned for {spelled({**asked, **named_filters(filters)})}"
        raise NothingFound(reason, _nearby(database, kind, columns))
    return matches[0]


def _holder(database: Database, filters: Selection, winner: Winner, *, patched: bool) -> Winner:
    """The winner whose row an export gives this one's calls, such as a clamped layer's."""
    rules = dialect(winner.target.backend)
    if not rules.has_row_variants:
        return winner
    same_key = replace(filters, kind=winner.shape.kind, columns=winner.shape.key())
    for rival in active_winners(installed(database.winners.usable(same_key, patched=patched))):
        cards = {rival.target.device.name, winner.target.device.name} - {""}
        is_beside = row_key(rival)[:-1] == row_key(winner)[:-1] and len(cards) <= 1
        claims = ((each.shape, each.candidate) for each in (rival, winner))
        if is_beside and rules.takes_row(*claims):
            return rival
    return winner


def _wanted(
    kind: type[Shape], call: Mapping[str, Any], ep: int
) -> tuple[dict[str, Any], str | None]:
    """The call's columns, each checked and spelled as it is stored, and its quantisation."""
    cells = respell({name: str(value) for name, value in call.items() if value is not None})
    for name, cell in cells.items():
        if name not in (ROUTER_COLUMNS if kind is RouterShape else (*CALL_COLUMNS, "quant")):
            raise InputError(f"is not a column of a {kind.kind} shape", name)
        if not cell:
            raise InputError("is blank", name)
    quant = cells.pop("quant", None)
    if quant is not None and quant not in FORMATS:
        raise InputError(f"{quant!r} is not one of {', '.join(FORMATS)}", "quant")
    # Omitted columns get valid values, so that an error can only name a column that was given.
    unsaid = {**quant_columns("bf16"), "ep": str(ep)} if kind is MoeShape else {}
    shape = parse_shape({**unsaid, **cells}, kind)
    return {name: getattr(shape, name) for name in cells}, quant


def _in_bucket(winners: Sequence[Winner], token: int) -> list[Winner]:
    """The winners whose bucket holds `token`, among those tuned for their layer."""
    buckets = {
        key: dialect(key[0]).serving_bucket(token, {winner.shape.token for winner in layer})
        for key, layer in grouped(winners, _layer_key).items()
    }
    return [winner for winner in winners if winner.shape.token == buckets[_layer_key(winner)]]


def _layer_key(winner: Winner) -> tuple[Any, ...]:
    return (*row_key(replace(winner, shape=winner.shape.layer())), winner.target.device.name)


def _telling_apart(matches: Sequence[Winner]) -> list[dict[str, Any]]:
    """For each match, the filters in which it differs from the others."""
    named = len({w.target.device.name for w in matches if w.target.device.name}) > 1
    by_quant = all(getattr(winner.shape, "quant", None) for winner in matches)
    choices = []
    for winner in matches:
        device, key = winner.target.device, winner.shape.key()
        del key["token"]
        if variant := dialect(winner.target.backend).row_variant(winner.shape):
            key.update(word.partition("=")[::2] for word in variant.split())
        if by_quant and isinstance(winner.shape, MoeShape):
            key = {name: key[name] for name in key if name not in _QUANT_COLUMNS[1:]}
            key["quant"] = winner.shape.quant
        where = {"device": (named and device.name) or device.arch, "cu_num": device.cu_num}
        choices.append({"backend": winner.target.backend, **where, **key})
    names = dict.fromkeys(name for choice in choices for name in choice)
    # A column that is left out is 0.
    differing = [name for name in names if len({choice.get(name, 0) for choice in choices}) > 1]
    if not differing:  # One quantisation in both fp8 flavours.
        return [{name: getattr(w.shape, name) for name in _QUANT_COLUMNS} for w in matches]
    return [{name: choice.get(name, 0) for name in differing} for choice in choices]


def _nearby(database: Database, kind: type[Shape], columns: Mapping[str, Any]) -> list[str]:
    """The tuned layers that are most like `columns`, whatever the filters were."""

    def distance(sizes: Mapping[str, int]) -> float:
        return sum(abs(log2(sizes[name] / columns[name])) for name in sizes if name in columns)

    nearest = nsmallest(NEARBY_LAYERS, database.winners.layer_sizes(kind.kind), distance)
    wanted = (Selection(kind=kind.kind, columns=sizes) for sizes in nearest)
    found = installed(w for each in wanted for w in database.winners.find(each))
    layers = grouped(found, _layer_key)
    return [_describe(layer) for layer in list(layers.values())[:NEARBY_LAYERS]]


def _describe(layer: Sequence[Winner]) -> str:
    shape, target = layer[0].shape, layer[0].target
    columns: dict[str, Any] = shape.sizes()
    columns["token"] = ",".join(map(str, sorted({winner.shape.token for winner in layer})))
    if isinstance(shape, MoeShape):
        columns |= {"quant": shape.quant or shape.q_dtype_w, "act_type": shape.activation}
        for name in ("dtype", "use_g1u1", "doweight_stage1"):
            if getattr(shape, name) != getattr(MoeShape, name):  # The class holds the default.
                columns[name] = getattr(shape, name)
    else:
        columns |= {"dtype": shape.dtype, "grounded": shape.grounded}
    where = {"device": target.device.arch, "cu_num": target.device.cu_num}
    if layer[0].origin is Origin.IMPORTED and (
        unstated := dialect(target.backend).columns_not_in_file_name
    ):
        columns = {name: columns[name] for name in columns if name not in unstated}
        where = {"device": target.device.name}
    return spelled({**columns, "backend": target.backend, **where})
