"""What a label serves after each kind of change."""

from dataclasses import replace

import pytest

from moetune.db import Action, Author, Refused, Selection, Subject, SweepStatus, UnknownSweep
from moetune.kernels.errors import InputError
from moetune.kernels.results import Decision
from moetune.tuner.formats.imports import import_table
from moetune.tuner.results.promotion import require_unreviewed
from moetune.tuner.results.row_filters import part_of
from tests.tuner import stock
from tests.tuner.stock import AITER_TABLE, H100, SHAPE, TUNED, promote, store_sweep, withdraw

OTHER = SHAPE.with_token(64)
ADA = Author("ada")


def served(database, label="prod", patched=False):
    """The sweep behind each token count."""
    found = database.winners.find(Selection(label=label), patched=patched)
    return {winner.shape.token: winner.sweep_id for winner in found}


@pytest.mark.parametrize("status", [s for s in SweepStatus if s is not SweepStatus.DONE])
def test_a_label_serves_finished_sweeps_only(database, status):
    store_sweep(database, label="prod")
    with database.sweeps.add({SHAPE: H100}, {}, "prod"):
        database.winners.add(2, H100, Decision(SHAPE, TUNED, 30.0, 50.0, False))
        database.sweeps.set_status(2, status)
        assert served(database) == {16: 1}
        with pytest.raises(InputError, match="promote one that is done"):
            promote(database, 2)


def test_a_resumed_sweep_releases_only_its_new_winners_and_only_when_it_ends(database):
    with database.sweeps.add({SHAPE: H100, OTHER: H100}, {}, "prod"):
        database.winners.add(1, H100, Decision(SHAPE, TUNED, 30.0, 50.0, False))
        database.sweeps.fail_shape(1, OTHER, "out of memory")
        stock.finish(database, 1)
        store_sweep(database, label="prod")
        database.sweeps.requeue(1)
        database.winners.add(1, H100, Decision(OTHER, TUNED, 30.0, 50.0, False))
        assert served(database) == {16: 2}
        stock.finish(database, 1)
    assert served(database) == {16: 2, 64: 1}


def test_a_label_that_is_promoted_to_by_hand_takes_no_sweep_of_its_own(database):
    store_sweep(database, label="prod")
    require_unreviewed(database, "prod")
    promote(database, 1)
    with pytest.raises(InputError, match="prod is a reviewed label"):
        require_unreviewed(database, "prod")
    late = database.sweeps.get(store_sweep(database, label="prod"))
    assert (late.status, served(database)) == (SweepStatus.DONE, {16: 1})
    assert late.message.startswith("it is not released to prod")


def test_a_promotion_keeps_other_keys_unless_it_replaces_them(database):
    for shapes in ([SHAPE, OTHER], [SHAPE], [SHAPE]):
        store_sweep(database, shapes)
    promote(database, 1, 2)
    assert served(database) == {16: 2, 64: 1}
    promote(database, 3, replace_all=True)
    assert served(database) == {16: 3}
    withdraw(database, 3)
    assert served(database) == {16: 2}


def test_rollbacks_go_back_one_promotion_each_through_a_label_of_several_sweeps(database):
    store_sweep(database, [SHAPE], label="prod")
    store_sweep(database, [OTHER], label="prod")
    promote(database, store_sweep(database, [SHAPE, OTHER]))
    for expected in ({16: 1, 64: 2}, {16: 1}, {}):
        database.labels.roll_back("prod", ADA)
        assert served(database) == expected
    with pytest.raises(Refused, match="would change no row"):
        database.labels.roll_back("prod", ADA)
    database.labels.roll_back("prod", ADA, to=3)
    assert served(database) == {16: 3, 64: 3}
    with pytest.raises(UnknownSweep, match="no release 99"):
        database.labels.roll_back("prod", ADA, to=99)


def test_a_rollback_gives_what_was_served_and_not_what_has_been_restored_since(database):
    for _ in range(2):
        promote(database, store_sweep(database))
    withdraw(database, 2)
    promote(database, store_sweep(database))
    withdraw(database, 2, False)
    database.labels.roll_back("prod", ADA)
    assert served(database) == {16: 1}


def test_a_clock_that_is_set_back_decides_nothing(database, monkeypatch):
    for _ in range(2):
        store_sweep(database, label="prod")
    monkeypatch.setattr("time.time", lambda: 1e9)
    promote(database, 1)
    assert served(database) == {16: 1}
    assert [entry.release for entry in database.history.entries()] == [1, 2, 3]


def test_a_change_to_a_label_that_has_moved_since_its_preview_is_refused(database):
    previous = promote(database, store_sweep(database), dry_run=True).move.previous
    promote(database, store_sweep(database))
    with pytest.raises(Refused, match="now at release 1, not 0"):
        promote(database, 1, expect=previous)
    with pytest.raises(Refused, match="now at release 1, not 0"):
        database.labels.roll_back("prod", ADA, expect=previous)


def test_a_withdrawn_row_gives_way_to_the_one_before_it(database):
    for _ in range(2):
        promote(database, store_sweep(database, [SHAPE, OTHER]))
    second, part = (
        Subject("sweep", 2),
        part_of({"token": 64, "extra_routes": 0, "device": "sm_90"}),
    )
    planned = database.history.set_withdrawn(second, True, ADA, part, dry_run=True)
    assert (planned.rows, planned.moves[0].release, served(database)) == (1, None, {16: 2, 64: 2})
    database.history.set_withdrawn(second, True, ADA, part)
    assert served(database) == served(database, None) == {16: 2, 64: 1}
    assert {trial.sweep_id for trial in database.trials.of_shape(H100, OTHER)} == {1, 2}
    withdraw(database, 2)
    assert served(database) == {16: 1, 64: 1}
    assert {trial.sweep_id for trial in database.trials.of_shape(H100, OTHER)} == {1}
    with pytest.raises(InputError, match="restore it first"):
        promote(database, 2, to="canary")
    withdraw(database, 2, False)
    assert served(database) == {16: 2, 64: 2}
    causes = [(entry.action, entry.user) for entry in database.history.entries()[2:]]
    assert [action for action, _ in causes] == [Action.WITHDRAW, Action.WITHDRAW, Action.RESTORE]
    assert causes[0][1] == "ada"


def test_a_sweeps_stock_row_also_replaces_an_earlier_patched_one(database):
    first = store_sweep(database)
    patched = Decision(SHAPE, replace(TUNED, ksplit=4), 30.0, 50.0, False, patched=True)
    database.winners.add(first, H100, patched)
    promote(database, first)
    assert database.winners.find(Selection(label="prod"), patched=True)[0].patched
    promote(database, store_sweep(database))
    assert served(database, patched=True) == {16: 2}


def test_a_deleted_label_keeps_its_history_and_a_rollback_brings_it_back(database):
    promote(database, store_sweep(database))
    database.labels.delete("prod", ADA)
    assert (database.labels.all(), served(database)) == ([], {})
    database.labels.roll_back("prod", ADA)
    (label,) = database.labels.all()
    assert (label.release, label.reviewed, served(database)) == (3, True, {16: 1})


def test_a_withdrawn_import_stays_withdrawn_when_it_is_imported_again(database):
    import_table(database, "a.csv", AITER_TABLE)
    withdraw(database, "import:1")
    assert "restore import:1" in import_table(database, "a.csv", AITER_TABLE).warnings[-1]
    assert database.winners.find(Selection()) == database.winners.imported_rows(Selection()) == []
    withdraw(database, "import:1", False)
    assert served(database, None) == {16: None}
    assert [entry.label for entry in database.history.entries()] == [None, None]
