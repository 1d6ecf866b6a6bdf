"""What a label serves after each kind of change. These rules read no database and no clock.

A line-up is a label's rows, newest promotion first, with the rows that they replaced behind them.
For each key, the first row that is neither barred nor withdrawn serves.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence

from moetune.db import values
from moetune.db.changes import RowChange
from moetune.db.records import Winner


def serving(lineup: Iterable[Winner], trusted: Collection[int] = ()) -> list[Winner]:
    """The rows that serve. Those whose ids are `trusted` count even if barred or withdrawn."""
    holders, passed_over, rows = _Holders(), _Holders(), []
    versions: dict[str, Hashable] = {}
    for row in lineup:
        if not (row.is_usable or row.id in trusted):
            passed_over.add(row)
        elif not holders.hide(row):
            version = _table_version(row)
            fits = not version or versions.setdefault(row.target.backend, version) == version
            # A row for another version of the engine cannot stand in: no table could hold both.
            if fits or not passed_over.have(row):
                holders.add(row)
                rows.append(row)
    return rows


def promoted(lineup: Sequence[Winner], given: Sequence[Winner], *, replace: bool) -> list[Winner]:
    """The line-up with the `given` rows in front. With `replace`, the other keys are dropped.

    A row that a sweep kept from its baseline only fills a key that the label has never had.
    """
    front = [row for row in given if row.kept_for is None]
    ids, holders = {row.id for row in front}, _Holders(given)
    behind = [row for row in lineup if row.id not in ids and (not replace or holders.hide(row))]
    known = _Holders([*front, *behind])
    return [*front, *behind, *(row for row in given if row.kept_for and not known.have(row))]


def serving_only(
    lineup: Sequence[Winner], wanted: Collection[int], trusted: Collection[int] = ()
) -> list[Winner]:
    """The line-up without the rows that would serve although they are not `wanted`.

    After a rollback, those were barred or withdrawn then and no longer are. After a promotion,
    they are another card's, which an import hid until the promoted rows took its place.
    """
    while any(row.id not in wanted for row in lineup) and (
        revived := {row.id for row in serving(lineup, trusted) if row.id not in wanted}
    ):
        lineup = [row for row in lineup if row.id not in revived]
    return list(lineup)


def dormant(
    lineup: Sequence[Winner], rows: Sequence[Winner], given: Sequence[Winner]
) -> list[Winner]:
    """What waits behind the `rows` that serve, other than what a `given` winner has replaced."""
    served = {row.id for row in rows}
    holders = _Holders(row for row in given if row.id in served and row.sweep_id)
    return [row for row in lineup if row.id not in served and not holders.hide(row)]


def replacements(before: Sequence[Winner], after: Sequence[Winner]) -> list[RowChange]:
    """Each row that starts to serve, with the one that it replaces; then each dropped row."""
    old, new = {row.id for row in before}, {row.id for row in after}
    leaving = _Holders(row for row in before if row.id not in new and row.serves)
    coming = [row for row in after if row.id not in old and row.serves]
    pairs = [RowChange(leaving.same_key(row), row) for row in coming]
    replaced = {pair.old.id for pair in pairs if pair.old}
    gone = (row for row in before if row.serves and row.id not in new and row.id not in replaced)
    return [*pairs, *(RowChange(row, None) for row in gone)]


class _Holders:
    """Rows by their keys, to tell which later rows of a line-up they hide."""

    def __init__(self, rows: Iterable[Winner] = ()) -> None:
        self._by_key = defaultdict[Hashable, list[Winner]](list)
        # An engine that reads a file for each layer takes an imported one whole.
        self._files = defaultdict[Hashable, dict[Hashable, Winner]](dict)
        for row in rows:
            self.add(row)

    def add(self, row: Winner) -> None:
        self._by_key[_key(row)].append(row)
        if _file_name(row):
            self._files[_layer(row)].setdefault((_file_name(row), row.source, row.serves), row)

    def hide(self, row: Winner) -> bool:
        """Whether a row of another sweep or import serves in this one's place."""
        files = self._files.get(_layer(row), {}).values() if self._files else ()
        if name := _file_name(row):
            return any(_file_name(file) == name and file.source != row.source for file in files)
        rules = values.rules_of(row.target.backend)
        if any(file.serves and rules.is_for(file.row, row.target.device) for file in files):
            return True
        return any(
            holder.serves
            and holder.source != row.source
            and (row.patched or not holder.patched)
            # A table's fallback rows stay beside a measured row.
            and (row.serves or holder.import_id is not None)
            for holder in self._alike(row)
        )

    def have(self, row: Winner) -> bool:
        return bool(self._alike(row))

    def same_key(self, row: Winner) -> Winner | None:
        return next((each for each in self._alike(row) if each.patched == row.patched), None)

    def _alike(self, row: Winner) -> list[Winner]:
        """The rows with this one's key on its card. A table that names no card is for any."""
        ours = row.target.device
        return [
            holder
            for holder in self._by_key.get(_key(row), ())
            if _agree(holder.target.device.arch, ours.arch)
            and _agree(holder.target.device.name, ours.name)
        ]


def _key(row: Winner) -> Hashable:
    backend = row.target.backend
    key = values.row_key(values.rules_of(backend), row.shape)
    return backend, row.target.device.cu_num, _file_name(row), key


def _layer(row: Winner) -> Hashable:
    return row.target.backend, values.rules_of(row.target.backend).table_key(row.shape.layer())


def _table_version(row: Winner) -> Hashable:
    rules = values.rules_of(row.target.backend)
    return rules.table_version(row.target.device.software) if row.sweep_id else None


def _file_name(row: Winner) -> str | None:
    """The file that an imported row came in, if its engine finds that file by name."""
    return row.cells.get("file") if row.import_id and row.target.device.name else None


def _agree(ours: str, theirs: str) -> bool:
    return ours == theirs or not ours or not theirs
