"""Lists the exports that can be downloaded, and previews their warnings at a bounded cost."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from moetune.db import Database, Selection
from moetune.db.winners import Tally
from moetune.kernels import backends
from moetune.kernels.backends.formats import Export
from moetune.kernels.errors import MoetuneError
from moetune.tuner.formats.catalog import DATABASE_FORMATS, TRIALS, file_names
from moetune.tuner.formats.export import export
from moetune.tuner.results.active import check_filters
from moetune.tuner.results.ambiguity import format_of, kind_of

PREVIEWED_ROWS = 2000


class Offer(NamedTuple):
    """An export that would not be empty."""

    format_name: str
    backend: str
    patched: bool = False


class Preview(NamedTuple):
    """An offer, with its install line and warnings. One that is refused has no install line.

    Unless it `is_whole`, it was too large to build, and has only its format's general line.
    """

    offer: Offer
    export: Export
    is_whole: bool = True


def offered(
    database: Database, filters: Selection, tallies: Sequence[Tally] | None = None
) -> list[Offer]:
    """Each export that would not be empty: the tables first, then the trials."""
    check_filters(filters)
    offers = {Offer(TRIALS.name, target.backend) for target in database.trials.targets(filters)}
    installed = {dialect.name: dialect for dialect in backends.dialects()}
    tallies = tallies or database.winners.tallies(filters)
    if not tallies and filters.label is not None and database.labels.release_of(filters.label):
        former = database.winners.former_rows(filters)[:1]  # An emptied label has a table too.
        tallies = [Tally(row.target, row.shape.kind, False, 0) for row in former]
    for target, kind, patched, _ in tallies:
        backend = target.backend
        for each in installed[backend].formats() if backend in installed else ():
            if each.kind == kind:
                offers |= {Offer(each.name, backend), Offer(each.name, backend, patched)}
    order = list(file_names())
    return sorted(offers, key=lambda offer: (order.index(offer.format_name), offer))


def previews(
    database: Database, filters: Selection, *, every_format: bool = False
) -> Iterator[Preview]:
    """A preview of each offer. `every_format` adds the bundle and the Optuna database."""
    rows: Counter[tuple[str, str]] = Counter()
    for target, kind, _, count in (tallies := database.winners.tallies(filters)):
        rows[target.backend, kind] += count
    left, unneeded = PREVIEWED_ROWS, set()
    for offer in offered(database, filters, tallies):
        kind = kind_of(offer.format_name)
        table_format = format_of(offer.backend, kind, offer.format_name)
        if table_format is None:
            for each in DATABASE_FORMATS.values() if every_format else [TRIALS]:
                yield Preview(Offer(each.name, offer.backend), Export({}, each.install))
        elif (table_format.file_name, offer.backend, offer.patched) in unneeded:
            continue
        elif rows[offer.backend, kind] > left:
            general = Export({}, table_format.install, folder=table_format.writes_folder)
            yield Preview(offer, general, is_whole=False)
        else:
            left -= rows[offer.backend, kind]
            built = _built(database, replace(filters, backend=offer.backend), offer)
            if table_format.second_file_name not in built.files:
                unneeded.add((table_format.second_file_name, offer.backend, offer.patched))
            yield Preview(offer, built)


def _built(database: Database, filters: Selection, offer: Offer) -> Export:
    try:
        return export(database, offer.format_name, filters, patched=offer.patched)
    except MoetuneError as refusal:
        return Export({}, "", (str(refusal),))
