"""A table is stored in several transactions, yet no reader ever sees a part of it."""

import pytest

from moetune.db import Selection
from moetune.db.imports import Imports
from moetune.kernels.table import TableRow
from tests.tuner.stock import SHAPE, TUNED, store_sweep

ROWS = [
    TableRow(SHAPE.with_token(token), TUNED, "gfx950", 256, 1.0, token, {"token": str(token)})
    for token in range(1, 6)
]
IMPORTED = Selection(backend="aiter")


@pytest.fixture
def between_transactions(monkeypatch):
    """Functions in this list are called after each batch of two rows."""
    calls, add_rows = [], Imports._add_rows

    def add_and_call(*arguments):
        add_rows(*arguments)
        for call in calls:
            call()

    monkeypatch.setattr("moetune.db.imports.ROWS_PER_TRANSACTION", 2)
    monkeypatch.setattr(Imports, "_add_rows", add_and_call)
    return calls


def visible(database):
    winners = database.winners
    found = winners.find(IMPORTED), winners.imported_rows(IMPORTED), winners.tallies(IMPORTED)
    return any(found) or bool(database.imports.newest_first())


def test_others_write_meanwhile_and_see_none_of_it(database, between_transactions):
    seen = []
    between_transactions.append(lambda: seen.append((store_sweep(database), visible(database))))
    stored, _ = database.imports.add("aiter", "table", ROWS)
    assert seen == [(1, False), (2, False), (3, False)]
    assert (stored.rows, stored.backend) == (5, "aiter")
    assert [row.line for row in database.winners.imported_rows(IMPORTED)] == [1, 2, 3, 4, 5]


def test_an_interrupted_import_leaves_nothing_and_can_be_repeated(database, between_transactions):
    def interrupt():
        raise KeyboardInterrupt

    between_transactions.append(interrupt)
    with pytest.raises(KeyboardInterrupt):
        database.imports.add("aiter", "table", ROWS)
    assert not visible(database)
    between_transactions.clear()
    assert database.imports.add("aiter", "table", ROWS)[1]
    assert len(database.winners.imported_rows(IMPORTED)) == len(ROWS)
