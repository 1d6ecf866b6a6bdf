from dataclasses import replace

import pytest

from moetune.db import (
    Database,
    Selection,
    SweepBusy,
    SweepStatus,
    Target,
    UnknownSweep,
)
from moetune.kernels.candidates import Candidate
from moetune.kernels.results import Decision, Device, Outcome, Timing, TrialStatus
from moetune.kernels.shapes import MoeShape, RouterShape
from moetune.kernels.table import TableRow
from tests.tuner.stock import finish

MOE, ROUTER = MoeShape(16, 64, 32, 8, 2), RouterShape(16, 64, 8)
TARGET = Target("aiter", Device("gfx950", 256, "MI355X", "aiter=1"))
A = Candidate("a'; DROP TABLE trials", "b", 32, 2, True, (("flat", 1), ("tile", "x")))
B, C = Candidate("b"), Candidate("c")
PASSED = Outcome(TrialStatus.OK, (Timing(3.0, (1.0, 2.0)),), 0.01)


@pytest.fixture
def database(tmp_path):
    with Database(tmp_path / "db") as database:
        yield database


def new_sweep(database, label=None):
    with database.sweeps.add({MOE: TARGET, ROUTER: TARGET}, {}, label) as claim:
        return claim.sweep_id


def decide(database, sweep_id, candidate, us, patched=False):
    decision = Decision(MOE, candidate, us, 9.0, False, patched=patched)
    database.winners.add(sweep_id, TARGET, decision)


def imported(*candidates):
    return [
        TableRow(MOE, candidate, "gfx950", 256, 1.0, line, {"name": candidate.kernel_name1})
        for line, candidate in enumerate(candidates)
    ]


def candidates(database, patched=False, **selection):
    found = database.winners.find(Selection(**selection), patched=patched)
    return [winner.candidate for winner in found]


def test_a_trial_comes_back_as_it_went_in_and_only_once(database):
    sweep_id = new_sweep(database)
    trial_id = database.trials.add(sweep_id, TARGET, MOE, A, PASSED)
    for us in (4.0, 5.0):
        database.trials.add_retimings({trial_id: [Timing(us)]})
    assert database.trials.add(sweep_id, TARGET, MOE, A, PASSED) == trial_id

    (trial,) = database.trials.of_shape(TARGET, MOE)
    assert (trial.target, trial.shape, trial.candidate, trial.outcome) == (TARGET, MOE, A, PASSED)
    assert trial.retimings == (Timing(4.0), Timing(5.0))
    assert database.sweeps.get(sweep_id).trials == 1
    upgraded = replace(TARGET, device=replace(TARGET.device, software="aiter=2"))
    assert database.trials.of_shape(upgraded, MOE) == []


def test_trials_are_paged_in_order(database):
    sweep_id = new_sweep(database)
    ids = [database.trials.add(sweep_id, TARGET, ROUTER, each, PASSED) for each in (A, B, C)]

    assert [trial.id for trial in database.trials.page(Selection(kind="router"), limit=9)] == ids
    assert [trial.id for trial in database.trials.page(Selection(), limit=1, after=1)] == [2]
    assert database.trials.page(Selection(kind="moe"), limit=9) == []


def test_the_newest_measured_decision_serves_however_slow(database):
    first, second = new_sweep(database, "old"), new_sweep(database)
    decide(database, first, A, 1.0)
    finish(database, first)
    decide(database, second, B, 5.0)
    database.imports.add("aiter", "table.csv", imported(C))

    assert candidates(database) == [B, C]
    assert candidates(database, label="old") == candidates(database, sweep_id=first) == [A]
    assert candidates(database, device="mi355x", kind="moe", columns=MOE.key()) == [B, C]
    assert candidates(database, kind="moe", columns={"model_dim": 6}) == []


def test_a_patched_decision_stands_only_beside_its_own_sweeps(database):
    first, second = new_sweep(database), new_sweep(database)
    decide(database, first, A, 2.0)
    decide(database, first, B, 1.0, patched=True)
    assert (candidates(database), candidates(database, patched=True)) == ([A], [B])

    decide(database, second, C, 3.0)
    assert candidates(database, patched=True) == [C]


def test_the_first_row_of_the_last_import_serves(database):
    def add(*table):
        return database.imports.add(*table)[1]

    assert add("aiter", "one", imported(A, B))
    assert not add("aiter", "one again", imported(A, B))
    assert candidates(database) == [A]
    assert add("aiter", "two", imported(C))
    assert candidates(database) == [C]
    assert not add("aiter", "one once more", imported(A, B))
    assert candidates(database) == [C]


def test_a_sweep_runs_only_while_its_claim_is_held(database):
    sweep_id = new_sweep(database)
    with database.sweeps.claim(sweep_id):
        database.sweeps.set_status(sweep_id, SweepStatus.RUNNING)
        assert database.sweeps.get(sweep_id).status is SweepStatus.RUNNING
        with Database(database.path) as other, pytest.raises(SweepBusy):
            other.sweeps.claim(sweep_id, patience_s=0)
    assert database.sweeps.get(sweep_id).status is SweepStatus.QUEUED


@pytest.mark.parametrize("sweep_id", [0, -1, 7, 2**80])
def test_an_unknown_sweep_is_bad_input(database, sweep_id):
    with pytest.raises(UnknownSweep):
        database.sweeps.get(sweep_id)


def test_summaries_agree_with_the_trials(database, monkeypatch):
    monkeypatch.setattr("moetune.db.trials.BATCH", 2)
    sweep_id = new_sweep(database)
    timed = Outcome(TrialStatus.OK, (Timing(9.0), Timing(1.0), Timing(2.0, (1.0, 1.0))), 0.01)
    database.trials.add(sweep_id, TARGET, MOE, A, timed)
    database.trials.add(sweep_id, TARGET, ROUTER, A, Outcome(TrialStatus.CRASHED, reason="gone"))
    database.trials.add(sweep_id, TARGET, MOE, B, PASSED)

    assert list(database.trials.summaries(Selection())) == [
        (sweep_id, TARGET, MOE, A, "ok", 2.0, 0.01, ""),
        (sweep_id, TARGET, ROUTER, A, "crashed", None, None, "gone"),
        (sweep_id, TARGET, MOE, B, "ok", 3.0, 0.01, ""),
    ]


def test_only_layers_with_a_winner_have_their_sizes_listed(database):
    decide(database, new_sweep(database), A, 1.0)
    sizes = {"model_dim": 64, "inter_dim": 32, "expert": 8, "topk": 2}
    assert database.winners.layer_sizes("moe") == [sizes]
    assert database.winners.layer_sizes("router") == []


WRONG = Outcome(TrialStatus.WRONG, reason="off by 30%")


def test_a_recheck_becomes_the_outcome_of_its_own_sweeps_trial_alone(database):
    first, second = new_sweep(database), new_sweep(database)
    database.trials.add(first, TARGET, MOE, A, PASSED)
    database.trials.add(second, TARGET, MOE, A, PASSED, reused=True)

    def counts(sweep_id):
        sweep = database.sweeps.get(sweep_id)
        return sweep.trials, sweep.failed_trials, sweep.reused_trials

    assert counts(second) == (0, 0, 1)
    database.trials.add(second, TARGET, MOE, A, WRONG)
    assert [trial.outcome for trial in database.trials.of_shape(TARGET, MOE)] == [PASSED, WRONG]
    assert [each.status for each in database.trials.summaries(Selection())] == ["ok", "wrong"]
    assert (counts(first), counts(second)) == ((1, 0, 0), (1, 1, 0))
    database.trials.add(second, TARGET, MOE, A, PASSED)
    assert counts(second) == (1, 0, 0)


def test_a_candidate_serves_no_workload_of_a_key_while_its_latest_check_there_failed(database):
    first, second, third, fourth = (new_sweep(database) for _ in range(4))
    decide(database, first, B, 2.0)
    decide(database, second, A, 1.0)
    database.trials.add(third, TARGET, replace(MOE, shared_experts=1), A, WRONG)
    database.imports.add("aiter", "table.csv", imported(A))

    assert candidates(database) == [B]
    (kept,) = database.winners.find(Selection(sweep_id=second))
    assert (kept.candidate, kept.failure) == (A, "wrong: off by 30%")
    decide(database, fourth, A, 1.0)
    assert candidates(database) == [A, A]


@pytest.mark.parametrize(
    ("target", "shape", "outcome"),
    [
        (replace(TARGET, device=replace(TARGET.device, name="MI350X")), MOE, WRONG),
        (TARGET, MOE.with_token(32), WRONG),
        (TARGET, MOE, Outcome(TrialStatus.CRASHED, transient=True)),
    ],
    ids=["another card", "another key", "the machine's fault"],
)
def test_a_failure_that_says_nothing_of_a_winner_leaves_it_serving(
    database, target, shape, outcome
):
    decide(database, new_sweep(database), A, 1.0)
    database.trials.add(new_sweep(database), target, shape, A, outcome)
    assert candidates(database) == [A]
