from contextlib import contextmanager

from moetune.db import SweepStatus
from moetune.tuner import sweep
from moetune.tuner.sweep import SweepQueue
from tests.tuner.pools.contract import ENDLESS
from tests.tuner.simulated.workbench import eventually, layer


@contextmanager
def serving(rig, pool):
    queue = SweepQueue(rig.database, pool, rig.notices.append)
    queue.start()
    try:
        yield queue
    finally:
        queue.stop()


def statuses(rig):
    return [each.status.value for each in reversed(rig.database.sweeps.newest_first())]


def test_sweeps_take_turns_and_a_stopped_queue_keeps_them(rig, pool):
    plans = [rig.plan(pool, layer(1), ENDLESS, budget=None), *[rig.plan(pool, layer(2))] * 2]
    with serving(rig, pool) as queue:
        for plan in plans:
            queue.submit(plan)
        eventually(rig.trials)
        assert sweep.cancel(rig.database, 3).status is SweepStatus.CANCELLED
        assert statuses(rig) == ["running", "queued", "cancelled"]
    assert statuses(rig) == ["queued", "queued", "cancelled"]

    with serving(rig, pool) as queue:
        sweep.cancel(rig.database, 1)
        queue.resume(3)
        eventually(lambda: statuses(rig) == ["cancelled", "done", "done"])


def test_sweeps_for_different_devices_run_side_by_side(rig, machine):
    pool, script = machine(2), {**ENDLESS, "gpu_names": {"0": "A", "1": "B"}}
    with serving(rig, pool) as queue:
        for device in "AB":
            queue.submit(rig.plan(pool, layer(1), script, budget=None, device=device))
        eventually(lambda: rig.trials(1) and rig.trials(2))
        assert statuses(rig) == ["running", "running"]


def test_two_servers_never_run_the_same_sweep(rig, machine):
    pool = machine(1)
    with serving(rig, pool) as queue, serving(rig, machine(1)):
        queue.submit(rig.plan(pool, layer(1), {"kernels": 25, "trial_s": 0.05}, budget=None))
        eventually(lambda: statuses(rig) == ["done"])

    assert len({call["pid"] for call in rig.calls("check")}) == 1
    assert sum(notice == "sweep 1 done" for notice in rig.notices) == 1


def test_a_fault_in_moetune_fails_one_sweep_and_not_the_queue(rig, pool, monkeypatch):
    with serving(rig, pool) as queue:
        with monkeypatch.context() as patch:
            patch.setattr("moetune.tuner.search.layer.LayerSearch.ask", lambda *_, **__: 1 / 0)
            queue.submit(rig.plan(pool, layer(1)))
            eventually(lambda: statuses(rig) == ["failed"])
        queue.submit(rig.plan(pool, layer(1)))
        eventually(lambda: statuses(rig) == ["failed", "done"])

    assert "ZeroDivisionError" in rig.database.sweeps.get(1).message


def test_the_queue_outlives_any_error_and_says_that_it_is_held_up(rig, pool, monkeypatch):
    with serving(rig, pool) as queue:
        with monkeypatch.context() as patch:
            patch.setattr(rig.database.sweeps, "unfinished", lambda: 1 / 0)
            assert "division by zero" in eventually(lambda: queue.trouble)
        eventually(lambda: queue.trouble is None)
