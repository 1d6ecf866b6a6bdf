"""Which stored winner is active for a key. Every lookup and every export uses this rule."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from moetune.db import Database, Origin, Selection, Target, Winner, values
from moetune.kernels.backends import dialect, dialects
from moetune.kernels.matches import NothingFound, SeveralMatches, spelled


def active_winners(winners: Iterable[Winner]) -> list[Winner]:
    """The first winner of each backend, card and key, from winners in order of precedence.

    An import that names no card gives way to a measurement on any card of its kind.
    """
    chosen: dict[tuple[Any, ...], Winner] = {}
    measured = set()
    for winner in winners:
        key, card = row_key(winner), winner.target.device.name
        if winner.origin is Origin.MEASURED:
            measured.add(key)
        elif not card and key in measured:
            continue
        chosen.setdefault((key, card), winner)
    return list(chosen.values())


def on_any_card(winners: Iterable[Winner]) -> list[Winner]:
    """The winners without their cards' names, so that cards with one key displace each other."""

    def unnamed(target: Target) -> Target:
        return replace(target, device=replace(target.device, name=""))

    return [replace(winner, target=unnamed(winner.target)) for winner in winners]


def successors(database: Database, winners: Sequence[Winner]) -> list[Winner | None]:
    """For each of one sweep's winners, the measured one now active for its key, if any."""
    if not winners or winners[0].sweep_id is None:
        return [None] * len(winners)
    patched = any(winner.patched for winner in winners)
    rivals = active_winners(database.winners.rivals(winners[0].sweep_id, patched=patched))
    by_key = {(row_key(rival), rival.target.device.name): rival for rival in rivals}
    return [by_key.get((row_key(winner), winner.target.device.name)) for winner in winners]


def row_key(winner: Winner) -> tuple[Any, ...]:
    """The key of a winner's row in a table, which omits the workload and the card's name."""
    device = winner.target.device
    key = values.row_key(values.rules_of(winner.target.backend), winner.shape)
    return (winner.target.backend, device.arch, device.cu_num, *key)


def installed(winners: Iterable[Winner]) -> list[Winner]:
    """The winners whose backend is installed here. A bundle may have brought others."""
    names = {each.name for each in dialects()}
    return [winner for winner in winners if winner.target.backend in names]


def check_filters(filters: Selection) -> None:
    if filters.backend is not None:
        dialect(filters.backend)


def require_one_backend(names: Iterable[str], reason: str) -> None:
    if len(present := sorted(set(names))) > 1:
        raise SeveralMatches(reason, [{"backend": name} for name in present])


def named_filters(filters: Selection) -> dict[str, Any]:
    """The filters that are set, under the names that users know."""
    named = {
        "backend": filters.backend,
        "device": filters.device,
        "cu_num": filters.cu_num,
        "sweep": filters.sweep_id,
        "import_id": filters.import_id,
        "label": filters.label,
        "software": filters.software,
    }
    return {name: value for name, value in named.items() if value is not None}


def none_selected(what: str, filters: Selection) -> NothingFound:
    """The error for filters that select no `what`, such as "trials"."""
    named = named_filters(filters)
    return NothingFound(f"there are no {what} {f'with {spelled(named)}' if named else 'yet'}")
