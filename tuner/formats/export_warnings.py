"""The warnings of an export that apply to every backend."""

import hashlib
from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from moetune.db import Database, SweepStatus, Winner
from moetune.kernels.backends import dialect
from moetune.kernels.backends.formats import Export, Format, TableFile, own_files
from moetune.kernels.errors import InputError
from moetune.kernels.matches import spelled
from moetune.kernels.table.text import MAX_DOCUMENT_BYTES
from moetune.tuner.formats.audit import errors
from moetune.tuner.results.active import row_key
from moetune.tuner.results.grouping import grouped

NAMED_SHAPES = 5
REMEMBERED_AUDITS = 64

# An audit costs more than the export, and deployments poll for the same file again and again.
_audited: dict[tuple[object, ...], list[str]] = {}


def of_import(database: Database, import_id: int | None) -> Iterator[str]:
    for stored in database.imports.newest_first() if import_id else ():
        if stored.id == import_id and stored.withdrawn:
            yield f"import {import_id} is withdrawn, so its rows no longer serve"


def of_sweep(database: Database, sweep_id: int | None) -> Iterator[str]:
    """Warnings for an export of a sweep that is withdrawn or unfinished."""
    if sweep_id is None:
        return
    sweep = database.sweeps.get(sweep_id)
    if sweep.withdrawn:
        yield f"sweep {sweep_id} is withdrawn, so its winners no longer serve"
    if sweep.status is not SweepStatus.DONE:
        yield f"sweep {sweep_id} is {sweep.status.value}, so these are only its winners so far"


def of_mixed_cards(label: str | None, cards: Sequence[str]) -> str:
    return (
        f"{label} holds rows of {' and of '.join(cards)}, as it did before the upgrade, and each "
        "key has the newest. Add --device for one card's rows, and give each card a label"
    )


def failed_checks(rows: Sequence[Winner], *, patched: bool) -> Iterator[str]:
    """A warning for each barred row that would have served, from rows in order of precedence."""
    if not any(row.failure for row in rows):
        return
    served = set()
    for row in rows:
        if row.serves and (patched or not row.patched) and row_key(row) not in served:
            if row.failure:
                reason = f"its kernel has failed a check ({row.failure})"
                yield f"the {row.origin.value} row for {row.shape} is left out: {reason}"
            else:
                served.add(row_key(row))


def lost_to_peers(winners: Sequence[Winner]) -> Iterator[str]:
    """Warnings for the shapes on which the serving engine's own kernels are faster."""
    for peer, own in grouped(filter(_loses, winners), lambda winner: winner.peer).items():
        named = [f"{w.shape} ({w.us:.1f} us against {w.peer_us:.1f})" for w in own[:NAMED_SHAPES]]
        more = f"; and {len(own) - NAMED_SHAPES} more" if own[NAMED_SHAPES:] else ""
        yield (
            f"the engine's own kernels ({peer}) are faster, so do not deploy this table for: "
            f"{'; '.join(named)}{more}"
        )


def in_any_order(winners: Sequence[Winner]) -> Iterator[str]:
    """A warning for winners that sum atomically, which the runtime replaces by default."""
    atomic = [
        w for w in winners if dialect(w.target.backend).in_fixed_order(w.candidate) != w.candidate
    ]
    if atomic:
        yield (
            f"{len(atomic)} of the {len(winners)} winners sum in any order, so their fixed-order "
            "twins run in their place, and may be slower. Sweep them again in fixed order, or "
            "serve with MOETUNE_DETERMINISTIC=0"
        )


def advice(winners: Sequence[Winner]) -> str:
    """A sentence to precede the install line, if the engine's own kernels win overall."""
    ratios = [w.us / w.peer_us for w in winners if w.us and w.peer_us]
    if not any(map(_loses, winners)) or geometric_mean(ratios) <= 1:
        return ""
    return (
        f"Do not deploy it: the engine's own kernels are {geometric_mean(ratios):.2f}x as fast "
        "over these shapes. "
    )


def _loses(winner: Winner) -> bool:
    if not winner.us or not winner.peer_us:
        return False
    return winner.us > winner.peer_us * (1 + (winner.noise or 0))


def displaced(found: Sequence[Winner], written: Sequence[Winner]) -> Iterator[str]:
    """A warning for each row that also stands for another workload."""
    if len(found) == len(written):
        return
    holders = {(row_key(winner), winner.target.device.name): winner for winner in written}
    for winner in found:
        holder = holders.get((row_key(winner), winner.target.device.name), winner)
        if holder.shape != winner.shape:
            ours, theirs = vars(holder.shape), vars(winner.shape)
            differing = {name: value for name, value in ours.items() if value != theirs[name]}
            yield (
                f"two workloads share the key of {holder.shape}; "
                f"the newest is written ({spelled(differing)})"
            )


def audit_errors(written: Export, table_format: Format) -> Iterator[str]:
    """The rows that `check` calls errors, which imported, merged and shipped ones can be."""
    for name in own_files(written.files):
        content = written.files[name]
        if not isinstance(content, bytes) or len(content) > MAX_DOCUMENT_BYTES:
            yield f"{name} is too large for `moetune check`, so its rows were not audited"
            continue
        key = (type(table_format), name, hashlib.sha256(content).digest())
        if (found := _audited.get(key)) is None:
            if len(_audited) >= REMEMBERED_AUDITS:
                _audited.clear()
            found = _audited[key] = _errors(TableFile(name, content), table_format)
        yield from found


def _errors(file: TableFile, table_format: Format) -> list[str]:
    try:
        return list(map(str, errors(file, table_format))) if table_format.recognises(file) else []
    except InputError as error:
        return [f"{file.name} cannot be audited: {error.reason}"]
