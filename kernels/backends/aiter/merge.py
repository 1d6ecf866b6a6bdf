"""Merges AITER's tables, and finds the lookups that would get another key's row."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from moetune.kernels.backends.aiter import limits
from moetune.kernels.backends.aiter.rows import TAG, is_fallback, is_foreign, is_heuristic, key_of
from moetune.kernels.buckets import LARGE_BUCKET, LARGEST_BUCKET
from moetune.kernels.table import TableRow


def merged(tables: Iterable[Sequence[TableRow]], rowless: Sequence[TableRow]) -> list[TableRow]:
    """The tables' rows, each key's from the first table that has it. `rowless` keys get none.

    Rows keep their order, which decides between activations. Rows that differ in their tag
    all stay, since versions of AITER disagree on which of them is live.
    """
    taken = {key for row in rowless for key in _keys_covered(row)}
    kept: dict[tuple[Any, ...], TableRow] = {}
    for table in tables:
        for row in table:
            if key_of(row) not in taken:
                kept.setdefault((key_of(row), row.cells.get(TAG, "")), row)
        taken.update(key for row in table if not is_fallback(row) for key in _keys_covered(row))
    return list(kept.values())


def outranked_by_clamps(claims: Sequence[TableRow]) -> list[TableRow]:
    """The plain rows and decisions that must give way to a clamped layer's, among `claims`.

    Where the two layers share a row, the clamped one takes it: its kernel is right for both, and
    the other's may drop the clamp. Where a clamped FP8 layer should have no row, AITER would use
    the plain layer's if it could.
    """
    shared: set[tuple[Any, ...]] = set()
    rowless: set[tuple[Any, ...]] = set()
    decided: dict[tuple[Any, ...], TableRow] = {}
    for row in claims:
        if limits.tag(row.shape) and decided.setdefault(key_of(row), row) is row:
            if not limits.has_own_table(row.shape):
                shared.update(_keys_covered(row))
            elif is_heuristic(row.candidate):
                rowless.update(key[:-1] for key in _keys_covered(row))  # The last is its tag.
    return [
        row
        for row in claims
        if not limits.tag(row.shape)
        and (
            key_of(row) in shared
            or (key_of(row) in rowless and limits.is_unsplit_ck(row.candidate))
        )
    ]


def captured_lookups(
    written: Sequence[TableRow], rowless: Sequence[TableRow]
) -> Iterator[tuple[TableRow, TableRow]]:
    """Each key for which AITER v0.1.20 finds another key's row, with that row."""
    live = [row for row in written if not is_fallback(row) and not is_foreign(row)]
    first = {_key_but_activation(row): row for row in reversed(live)}
    for row in (*rowless, *live):
        found = first.get(_key_but_activation(row))
        if found is None and row.shape.token == LARGEST_BUCKET:
            smaller = replace(row, shape=row.shape.with_token(LARGE_BUCKET))
            found = first.get(_key_but_activation(smaller))
        if found is not None and key_of(found) != key_of(row):
            yield row, found


def clashing_architectures(written: Sequence[TableRow]) -> set[str]:
    """The architectures whose rows are duplicates to an AITER that ignores `gfx`."""
    first = {key_of(row)[1:]: row.gfx for row in reversed(written)}
    pairs = ({row.gfx, first[key_of(row)[1:]]} for row in written)
    return {gfx or "0" for pair in pairs if len(pair) > 1 for gfx in pair}


def _keys_covered(row: TableRow) -> tuple[tuple[Any, ...], ...]:
    """The row's key, and the same with no `gfx`, which holds for any GPU of that CU count."""
    return key_of(row), ("", *key_of(row)[1:])


def _key_but_activation(row: TableRow) -> tuple[Any, ...]:
    """What AITER v0.1.20 looks a row up by."""
    return row.gfx, row.cu_num, *{**row.shape.key(), "act_type": None}.values()
