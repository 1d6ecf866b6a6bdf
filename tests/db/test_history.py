"""What serves after labels, promotions and withdrawals."""

import pytest

from moetune.db import Action, Selection, SweepStatus
from moetune.kernels.errors import InputError
from moetune.kernels.results import Decision, Outcome, TrialStatus
from moetune.tuner.formats.imports import import_table
from tests.tuner.stock import AITER_TABLE, H100, SHAPE, TUNED, store_sweep

OTHER = SHAPE.with_token(64)


def active_sweeps(database, **filters):
    return [winner.sweep_id for winner in database.winners.find(Selection(**filters))]


@pytest.mark.parametrize("status", [s for s in SweepStatus if s is not SweepStatus.DONE])
def test_a_label_serves_finished_sweeps_only(database, status):
    store_sweep(database, label="prod")
    with database.sweeps.add({SHAPE: H100}, {}, "prod"):
        database.winners.add(2, H100, Decision(SHAPE, TUNED, 30.0, 50.0, False))
        database.sweeps.set_status(2, status)
        assert active_sweeps(database, label="prod") == [1]
        with pytest.raises(InputError, match="promote one that is done"):
            database.history.promote(2, "prod")


def test_a_finished_sweep_that_is_resumed_goes_on_serving_what_it_had(database):
    with database.sweeps.add({SHAPE: H100, OTHER: H100}, {}, "prod"):
        database.winners.add(1, H100, Decision(SHAPE, TUNED, 30.0, 50.0, False))
        database.sweeps.fail_shape(1, OTHER, "out of memory")
        database.sweeps.set_status(1, SweepStatus.DONE)
        database.sweeps.requeue(1)
        database.winners.add(1, H100, Decision(OTHER, TUNED, 30.0, 50.0, False))
        assert active_sweeps(database, label="prod") == [1]
        database.sweeps.set_status(1, SweepStatus.DONE)
        assert active_sweeps(database, label="prod") == [1, 1]


def test_a_promotion_replaces_all_that_its_label_served_and_nothing_else(database):
    store_sweep(database, label="nightly")
    store_sweep(database, [SHAPE, OTHER], label="prod")
    assert database.history.promote(1, "prod")
    assert not database.history.promote(1, "prod")
    assert active_sweeps(database, label="prod") == active_sweeps(database, label="nightly") == [1]
    assert active_sweeps(database) == [2, 2]
    store_sweep(database, [OTHER], label="prod")
    assert database.history.labels() == {"nightly": [1], "prod": [3, 1]}


def test_withdrawing_a_promoted_sweep_brings_back_the_one_before(database):
    for sweep_id in (store_sweep(database), store_sweep(database)):
        database.history.promote(sweep_id, "prod")
    database.history.set_withdrawn(2, True)
    assert active_sweeps(database, label="prod") == active_sweeps(database) == [1]
    assert active_sweeps(database, sweep_id=2) == [2]
    assert {trial.sweep_id for trial in database.trials.of_shape(H100, SHAPE)} == {1}
    with pytest.raises(InputError, match="restore it first"):
        database.history.promote(2, "canary")
    database.history.set_withdrawn(2, False)
    assert active_sweeps(database, label="prod") == active_sweeps(database) == [2]
    actions = [event.action for event in database.history.events()]
    assert actions == [Action.PROMOTE, Action.PROMOTE, Action.WITHDRAW, Action.RESTORE]


def test_the_checks_of_a_withdrawn_sweep_bar_nothing(database):
    store_sweep(database)
    with database.sweeps.add({SHAPE: H100}, {}):
        database.trials.add(2, H100, SHAPE, TUNED, Outcome(TrialStatus.WRONG))
    assert active_sweeps(database) == []
    database.history.set_withdrawn(2, True)
    assert active_sweeps(database) == [1]


def test_a_withdrawn_import_stays_withdrawn_when_it_is_imported_again(database):
    import_table(database, "a.csv", AITER_TABLE)
    database.history.set_withdrawn(1, True, is_import=True)
    assert "restore import:1" in import_table(database, "a.csv", AITER_TABLE).warnings[-1]
    assert active_sweeps(database) == database.winners.imported_rows(Selection()) == []
    database.history.set_withdrawn(1, False, is_import=True)
    assert active_sweeps(database) == [None]
