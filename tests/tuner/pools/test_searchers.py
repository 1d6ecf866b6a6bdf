import psutil

from moetune.db import SweepStatus
from tests.tuner.simulated.rig import alive, eventually, layer

LAYERS = sum((layer(1, 2, model_dim=64 * nth) for nth in range(1, 5)), ())
SCRIPT = {"kernels": 200}


def searchers(pool):
    template = pool._searchers and pool._searchers._template
    return psutil.Process(template.pid).children() if template else []


def test_a_large_pool_survives_a_killed_search_and_leaves_none_behind(rig, machine):
    pool = machine(4)
    with rig.sweeping(pool, LAYERS, {**SCRIPT, "trial_s": 0.05}) as ending:
        eventually(rig.trials)
        started = eventually(lambda: searchers(pool))
        started[0].kill()
        ended = ending.result()

    assert (ended.status, ended.done_shapes, ended.failed_trials) == (SweepStatus.DONE, 8, 0)
    assert ended.trials <= 20 * len(LAYERS)
    assert any("its search ended" in notice for notice in rig.notices)
    template = pool._searchers._template.pid
    pool.close()
    eventually(lambda: not any(map(alive, [template, *started])))
