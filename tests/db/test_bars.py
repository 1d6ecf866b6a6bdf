"""Which rows a failed check bars, and what lifts the bar."""

import time
from dataclasses import replace

import pytest

from moetune.db import Action, Check, Selection, Target
from moetune.kernels.backends import dialect
from moetune.kernels.ops.cpu.variants import default_moe
from moetune.kernels.results import Device, Outcome, TrialStatus
from tests.tuner.stock import DEFAULT, H100, SHAPE, TUNED, promote, store_sweep, withdraw

UPGRADED = Target("triton", replace(H100.device, software="triton=3.8.0"))
CPU = Target("cpu", Device("cpu", 2, "CPU", "torch=2"))
ATOMIC = default_moe(SHAPE)
TWIN = dialect("cpu").in_fixed_order(ATOMIC)


def served(database, label="prod"):
    return [winner.sweep_id for winner in database.winners.find(Selection(label=label))]


def fail_in_a_sweep(database, target=H100, candidate=TUNED):
    with database.sweeps.add({SHAPE: target}, {}) as claim:
        wrong = Outcome(TrialStatus.WRONG, reason="NaN")
        database.trials.add(claim.sweep_id, target, SHAPE, candidate, wrong)
    return claim.sweep_id


def verify(database, target, candidate, failure, at=None):
    return database.bars.record(
        [Check(target, SHAPE, candidate, failure)], at or time.time(), "bo"
    )


def test_a_failure_under_any_software_is_a_release_until_its_sweep_is_withdrawn(database):
    promote(database, store_sweep(database, winner=DEFAULT))
    promote(database, store_sweep(database))
    failing = fail_in_a_sweep(database, UPGRADED)
    assert served(database) == served(database, None) == [1]
    entry = database.history.entries()[-1]
    assert (entry.action, entry.release, entry.changed, entry.sweep_id) == (Action.BAR, 3, 1, 3)
    assert "wrong: NaN" in entry.cause
    withdraw(database, failing)
    assert served(database) == served(database, None) == [2]


def test_only_a_pass_under_the_same_software_lifts_a_bar(database):
    promote(database, store_sweep(database))
    fail_in_a_sweep(database)
    assert database.bars.lasting(UPGRADED, SHAPE)(TUNED) == "wrong: NaN"
    assert database.bars.lasting(H100, SHAPE)(TUNED) is None
    store_sweep(database, target=UPGRADED)
    assert served(database) == served(database, None) == []
    store_sweep(database)
    assert served(database) == [1]
    assert database.history.entries()[-1].action is Action.LIFT


def test_verify_sets_a_bar_with_no_sweep_once_however_often_it_is_told(database):
    promote(database, store_sweep(database))
    first, again = (verify(database, H100, TUNED, "wrong: NaN", at=1e9) for _ in range(2))
    assert (first.subject, again.moves) == (again.subject, [])
    assert (served(database), database.history.entries()[-1].user) == ([], "bo")
    withdraw(database, str(first.subject))
    assert served(database) == [1]


@pytest.mark.parametrize(("failed", "row"), [(ATOMIC, TWIN), (TWIN, ATOMIC)])
def test_a_kernel_and_its_fixed_order_twin_share_their_bars(database, failed, row):
    assert ATOMIC != TWIN
    promote(database, store_sweep(database, target=CPU, winner=row))
    verify(database, CPU, failed, "wrong: NaN")
    assert served(database) == []
    verify(database, CPU, failed, None)
    assert served(database) == [1]


def test_a_twins_own_pass_clears_only_the_twin(database):
    atomic = store_sweep(database, target=CPU, winner=ATOMIC)
    fail_in_a_sweep(database, CPU, ATOMIC)
    twin = store_sweep(database, target=CPU, winner=TWIN)
    assert served(database, None) == [twin]
    assert database.winners.find(Selection(sweep_id=atomic))[0].failure == "wrong: NaN"


def test_a_barred_row_does_not_give_way_to_one_for_another_aiter(database):
    old, new = (Target("aiter", Device("gfx950", 256, "MI355X", f"aiter={n}")) for n in (1, 2))
    shapes = [SHAPE, SHAPE.with_token(64)]
    promote(database, store_sweep(database, shapes, old, winner=DEFAULT))
    promote(database, store_sweep(database, shapes, new))
    fail_in_a_sweep(database, new)
    assert served(database) == [2]
    withdraw(database, 2)
    assert served(database) == [1, 1]
