from collections import Counter

import pytest

from moetune.db import Selection, ShapeState, SweepBusy, SweepStatus
from moetune.tuner import sweep
from moetune.tuner.sweep import recorder
from tests.tuner.pools.contract import ENDLESS
from tests.tuner.simulated.backend import DEFAULT, PATCHED, kernel
from tests.tuner.simulated.workbench import eventually, layer
from tests.tuner.sweep.tables import table_of

WIDE = {"kernels": 40}


def tried(trials):
    return Counter((trial.shape, trial.candidate) for trial in trials if not trial.reused)


def test_a_sweep_stores_winners_and_what_exports_need(rig, pool):
    shapes = layer(1, 2)
    ended = rig.sweep(pool, shapes, label="nightly")

    winner, _ = rig.database.winners.find(Selection(label="nightly"))
    assert (winner.shape, winner.candidate) == (shapes[1], kernel(0))
    assert (winner.us, winner.default_us, winner.error) == (102, 152, 0.001)
    assert rig.database.sweeps.shipped_table(ended.id) == "the shipped table"
    assert winner.layer_notes == "notes on 64"
    assert {"wall", "start-up", "checking", "timing", "search"} <= ended.seconds.keys()


def test_a_repeat_reuses_trials_and_a_larger_budget_adds_the_difference(rig, pool):
    shapes = layer(1, 2)
    counts = [rig.sweep(pool, shapes, WIDE, budget=budget).trials for budget in (4, 4, 6)]

    assert counts == [8, 0, 4]
    assert set(tried(rig.trials()).values()) == {1}
    assert rig.winners(2) == rig.winners(1)
    assert rig.winners(2).items() <= {(trial.shape, trial.candidate) for trial in rig.trials(2)}


def test_a_new_token_count_has_its_own_budget(rig, pool):
    rig.sweep(pool, layer(1), WIDE, budget=12)
    assert rig.sweep(pool, layer(1, 2), WIDE, budget=4).trials == 4


def test_fresh_and_new_software_reuse_no_trial(rig, pool):
    rig.sweep(pool, layer(1), WIDE, budget=4)
    fresh = rig.sweep(pool, layer(1), WIDE, budget=4, fresh=True)
    upgraded = rig.sweep(pool, layer(1), {**WIDE, "software": "simulator=2"}, budget=4)

    assert [(each.trials, each.reused_trials) for each in (fresh, upgraded)] == [(4, 0)] * 2


def test_what_failed_on_a_broken_machine_is_tried_again(rig, pool):
    rig.sweep(pool, layer(1), {"faults": {"1": "invalid"}})
    rig.sweep(pool, layer(1), {"faults": {"default": "invalid", "k0": "invalid"}})
    rig.sweep(pool, layer(1))

    assert [candidate for _, candidate in tried(rig.trials(3))] == [DEFAULT]
    assert list(rig.winners(2).values()) == list(rig.winners(3).values()) == [kernel(1)]


def test_a_requested_row_can_win_and_then_guides_a_similar_layer(rig, pool):
    (first,), (second,) = layer(1), layer(1, model_dim=128)
    script = {"kernels": 300}
    rig.sweep(pool, (first,), script, budget=1, tries=[table_of(first, kernel(3))])
    rig.sweep(pool, (second,), script, budget=3)

    assert rig.winners(1) == {first: kernel(3)}
    assert (second, kernel(3)) in tried(rig.trials(2))


def test_a_patched_sweep_stores_two_decisions(rig, pool):
    rig.sweep(pool, layer(1), {"patched": True})

    assert list(rig.winners().values()) == [kernel(0)]
    assert list(rig.winners(patched=True).values()) == [PATCHED]


def test_failed_shapes_are_reported_and_the_others_finish(rig, pool):
    faults = {"1": "wrong", "2": "unlisted", "4": "raise"}
    ended = rig.sweep(pool, layer(1, 2, 4, 8), {"faults": faults})

    wrong, unlisted, crashing, sound = rig.database.sweeps.progress(ended.id)
    assert (ended.status, ended.failed_shapes) == (SweepStatus.DONE, 3)
    assert wrong.reason == "none of 7 candidates passed; 7 wrong: relative error 100%"
    assert unlisted.reason == "no kernel takes this shape"
    assert crashing.trials == recorder.HOPELESS_FAILURES
    assert sound.state is ShapeState.DONE


def test_a_sweep_with_no_winner_has_failed(rig, pool):
    ended = rig.sweep(pool, layer(1), {"faults": {"1": "invalid"}})
    assert (ended.status, ended.message) == (SweepStatus.FAILED, "no shape has a winner")


def test_a_time_limit_leaves_no_shape_without_a_winner(rig, pool):
    shapes = layer(1, 2) + layer(1, model_dim=128)
    script = {**ENDLESS, "faults": {"default": "slow compiling"}}
    ended = rig.sweep(pool, shapes, script, budget=None, time_limit=0.001)

    assert (ended.status, ended.trials) == (SweepStatus.DONE, 3)
    assert rig.winners() == dict.fromkeys(shapes, DEFAULT)
    assert "cut the search short" in ended.warnings[0]
    assert rig.sweep(pool, layer(4), time_limit=600).warnings == ()


def test_past_the_time_limit_a_challenger_stands_in_for_a_failed_default(rig, pool):
    script = {**ENDLESS, "faults": {"default": "invalid"}}
    ended = rig.sweep(pool, layer(1), script, budget=None, time_limit=0.001)

    assert (ended.status, ended.trials, len(rig.winners())) == (SweepStatus.DONE, 2, 1)


def test_resume_spends_what_is_left_of_the_budget(rig, pool):
    with rig.sweeping(pool, layer(1, 2), {**WIDE, "trial_s": 0.05}, budget=10):
        eventually(lambda: len(rig.trials()) >= 3)
        with pytest.raises(SweepBusy):
            rig.resume(pool, 1)
    ended = rig.resume(pool, 1)

    assert (ended.status, ended.trials) == (SweepStatus.DONE, 20)
    assert rig.resume(pool, 1) == ended == sweep.cancel(rig.database, 1)


def test_an_interruption_in_the_finals_buys_no_more_trials(rig, pool, monkeypatch):
    decide = recorder.Recorder.decide

    def decide_then_stop(self, task, decisions):
        decide(self, task, decisions)
        rig.database.sweeps.request_cancel(1)
        self.stopping.wait()

    with monkeypatch.context() as patch:
        patch.setattr(recorder.Recorder, "decide", decide_then_stop)
        stopped = rig.sweep(pool, layer(1, 2, 4), WIDE, budget=5)
    ended = rig.resume(pool, 1)

    assert (stopped.status, stopped.done_shapes) == (SweepStatus.CANCELLED, 1)
    assert (ended.done_shapes, ended.trials) == (3, stopped.trials)


def test_cancel_does_not_wait_for_a_hung_kernel(rig, pool, monkeypatch):
    monkeypatch.setattr("moetune.tuner.measure.session.FIRST_CALL_ALLOWANCE", 600)
    with rig.sweeping(pool, layer(1), {"faults": {"1": "hang"}}):
        eventually(lambda: rig.calls("check"))
        cancelled = sweep.cancel(rig.database, 1)

    assert (cancelled.status, cancelled.trials) == (SweepStatus.CANCELLED, 0)


def test_a_sweep_says_when_it_waits_for_a_gpu(rig, machine):
    with rig.sweeping(machine(1), layer(1), ENDLESS, budget=None):
        eventually(rig.trials)
        with rig.sweeping(machine(1), layer(2)):
            message = eventually(lambda: rig.database.sweeps.get(2).message)

    assert message == "waiting for GPU 0: another sweep is timing on it"
    assert rig.trials(2) == []


def test_memory_is_judged_once_another_sweep_has_left_the_gpu(rig, pool):
    with rig.sweeping(pool, layer(1), ENDLESS, budget=None):
        eventually(rig.trials)
        with rig.sweeping(pool, layer(1, model_dim=2**28)) as waiting:
            sweep.cancel(rig.database, 1)
            assert waiting.result().status is SweepStatus.FAILED

    assert rig.database.sweeps.progress(2)[0].reason.startswith("needs 2.0 GiB of memory")


def test_a_sweep_is_not_resumed_on_other_software(rig, machine, monkeypatch):
    with rig.sweeping(machine(1), layer(1), ENDLESS, budget=None):
        eventually(rig.trials)
    monkeypatch.setenv("MOETUNE_SIMULATED", '{"software": "simulator=2"}')
    ended = rig.resume(machine(1), 1)

    assert ended.status is SweepStatus.FAILED
    assert "with simulator=2, and the sweep is for" in ended.message
