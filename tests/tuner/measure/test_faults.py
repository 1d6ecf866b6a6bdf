"""Bad kernels, in real child processes."""

from collections import Counter

import pytest

from moetune.db import Selection, SweepStatus
from moetune.kernels.results import TrialStatus
from moetune.tuner.sweep.layer_job import NO_PEER
from tests.tuner.simulated.backend import DEFAULT, kernel
from tests.tuner.simulated.workbench import alive, eventually, layer

(SHAPE,) = layer(4)


def test_each_failure_is_stored_as_what_it_is_and_none_wins(rig, pool):
    faults = {"k0": "wrong", "k1": "crash", "k2": "hang", "k3": "raise", "k4": "invalid"}
    ended = rig.sweep(pool, (SHAPE,), {"faults": faults})

    outcomes = rig.outcomes()
    assert {name: outcome.status.value for name, outcome in outcomes.items()} == {
        "k0": "wrong",
        "k1": "crashed",
        "k2": "timeout",
        "k3": "crashed",
        "k4": "invalid",
        "k5": "ok",
        "default": "ok",
    }
    assert "misaligned address" in outcomes["k3"].reason
    assert "Killed" in outcomes["k1"].reason
    assert (ended.status, ended.failed_trials) == (SweepStatus.DONE, 5)
    assert rig.winners() == {SHAPE: kernel(5)}
    for name in ("k1", "k2", "k3"):
        assert len({call["pid"] for call in rig.calls("check") if call["kernel"] == name}) == 2
    eventually(lambda: not any(alive(call["pid"]) for call in rig.calls()))


@pytest.mark.parametrize("harm", ["poison", "scribble"])
def test_a_kernel_that_corrupts_its_worker_is_found_and_its_victim_is_not_blamed(rig, pool, harm):
    rig.sweep(pool, (SHAPE,), {"faults": {"k0": harm}})

    failed = {name: outcome for name, outcome in rig.outcomes().items() if not outcome.ok}
    assert list(failed) == ["k0"]
    assert "corrupts its worker" in failed["k0"].reason
    assert rig.winners() == {SHAPE: kernel(1)}
    assert any("before that ran k0" in outcome.reason for outcome in rig.outcomes().values())


def test_a_culprit_with_no_victim_after_it_is_found_by_its_confirmation(rig, pool):
    rig.sweep(pool, (SHAPE,), {"kernels": 1, "faults": {"k0": "scribble"}})

    assert rig.outcomes()["k0"].status is TrialStatus.CRASHED
    assert rig.winners() == {SHAPE: DEFAULT}


def test_a_default_that_corrupts_its_worker_is_replaced_with_a_warning(rig, pool):
    ended = rig.sweep(pool, (SHAPE,), {"faults": {"default": "poison"}})

    assert rig.winners() == {SHAPE: kernel(0)}
    assert f"the default baseline of {SHAPE} could not be timed" in ended.warnings[0]


def test_a_winner_that_fails_the_thorough_check_is_overturned(rig, pool):
    ended = rig.sweep(pool, (SHAPE,), {"faults": {"k0": "wrong as a winner"}})

    assert rig.outcomes()["k0"].status is TrialStatus.WRONG
    assert rig.outcomes()["k0"].us is None
    assert (rig.winners(), ended.failed_trials) == ({SHAPE: kernel(1)}, 1)


def test_what_fails_in_a_compiler_never_reaches_the_gpu(rig, pool):
    faults = {"k0": "invalid compiling", "k1": "crash compiling", "k2": "hang compiling"}
    rig.sweep(pool, (SHAPE,), {"faults": faults})

    statuses = [rig.outcomes()[name].status.value for name in faults]
    assert statuses == ["invalid", "crashed", "timeout"]
    assert not faults.keys() & {call["kernel"] for call in rig.calls("check")}
    assert rig.winners() == {SHAPE: kernel(3)}


def test_a_broken_compiler_costs_time_and_no_candidate(rig, pool):
    rig.sweep(pool, (SHAPE,), {"faults": {"4": "raise compiling"}})

    assert rig.winners() == {SHAPE: kernel(0)}
    assert sum("had to compile for itself" in notice for notice in rig.notices) == 1


def test_a_kernel_compiles_once_for_a_layer_off_the_gpu_and_beside_the_timing(rig, pool):
    rig.sweep(pool, layer(1, 2, 4), {"compile_s": 0.05, "trial_s": 0.02})

    compiles, checks = rig.calls("compile"), rig.calls("check")
    counts = Counter(call["kernel"] for call in compiles if call["kernel"] != "default")
    assert set(counts.values()) == {1}
    assert {call["gpu"] for call in compiles} == {""}
    assert not {call["pid"] for call in compiles} & {call["pid"] for call in checks}
    assert any(a["start"] < b["end"] and b["start"] < a["end"] for a in compiles for b in checks)


def test_a_worker_is_replaced_before_it_has_loaded_too_many_kernels(rig, pool, monkeypatch):
    monkeypatch.setattr("moetune.tuner.measure.session.TRIALS_PER_PROCESS", 4)
    ended = rig.sweep(pool, (SHAPE,))

    assert (ended.trials, ended.failed_trials) == (7, 0)
    assert len({call["pid"] for call in rig.calls("check")}) == 2


@pytest.mark.parametrize(("fault", "tries"), [("invalid", 1), ("crash", 2)])
def test_a_peer_that_fails_is_reported_and_left_out_for_the_rest_of_its_layer(
    rig, pool, fault, tries
):
    ended = rig.sweep(pool, layer(1, 2, 4), {"peer": True, "faults": {"peer": fault}})

    assert list(rig.winners().values()) == [kernel(0)] * 3
    assert [call["token"] for call in rig.calls("time") if call["kernel"] == "peer"] == [1] * tries
    assert (ended.failed_trials, list(ended.warnings)) == (0, [NO_PEER])
    assert sum("warning: peer failed on 1 token," in line for line in rig.notices) == 1


def test_a_peer_is_timed_beside_each_winner(rig, pool):
    rig.sweep(pool, layer(1, 2), {"peer": True})
    winners = rig.database.winners.find(Selection())
    assert {(w.peer, w.peer_us, w.us) for w in winners} == {("peer", 121, 101), ("peer", 122, 102)}
