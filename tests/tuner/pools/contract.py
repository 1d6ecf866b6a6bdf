"""What a sweep may expect of any pool. A subclass supplies `pool`, which has two GPUs."""

import os
import signal
import time
from itertools import pairwise

import pytest

from moetune.db import SweepStatus
from moetune.kernels.errors import InputError
from moetune.tuner import sweep
from tests.tuner.simulated.backend import kernel
from tests.tuner.simulated.workbench import alive, eventually, layer

ENDLESS = {"kernels": 500, "trial_s": 0.05}


def gpus_by(calls, column):
    found = {}
    for call in calls:
        found.setdefault(call[column], set()).add(call["gpu"])
    return found


class PoolContract:
    def test_one_layer_is_shared_out_and_each_shape_stays_on_one_gpu(self, rig, pool):
        shapes = layer(1, 2, 4, 8)
        with rig.sweeping(pool, shapes, ENDLESS, budget=None):
            eventually(lambda: len(gpus_by(rig.calls("check"), "token")) == 4)

        gpus = gpus_by(rig.calls("check"), "token")
        assert gpus[1] == gpus[4] != gpus[2] == gpus[8]
        assert len(gpus[1]) == len(gpus[2]) == 1

    def test_failures_come_back_as_values(self, rig, pool):
        faults = {"k0": "wrong", "k1": "crash", "k2": "invalid", "2": "unlisted"}
        ended = rig.sweep(pool, layer(1, 2), {"faults": faults})

        assert (ended.status, ended.failed_trials, ended.failed_shapes) == (SweepStatus.DONE, 3, 1)
        assert list(rig.winners().values()) == [kernel(3)]
        assert ended.seconds["checking"] > 0

    def test_a_killed_worker_loses_nothing(self, rig, pool):
        with rig.sweeping(pool, layer(1), {"kernels": 20, "trial_s": 0.05}, budget=None) as ending:
            os.kill(eventually(lambda: rig.calls("check"))[0]["pid"], signal.SIGKILL)
            ended = ending.result()

        assert (ended.status, ended.trials, ended.failed_trials) == (SweepStatus.DONE, 21, 0)

    def test_cancel_keeps_the_trials_and_ends_the_workers(self, rig, pool):
        with rig.sweeping(pool, layer(1, 2), ENDLESS, budget=None) as ending:
            shown = eventually(rig.trials)
            cancelled = sweep.cancel(rig.database, 1)
            assert cancelled.status is ending.result().status is SweepStatus.CANCELLED

        assert rig.trials()[: len(shown)] == shown
        eventually(lambda: not any(alive(call["pid"]) for call in rig.calls()))
        assert len(rig.trials()) == cancelled.trials

    def test_two_sweeps_never_time_on_one_gpu_at_once(self, rig, pool):
        script = {"trial_s": 0.03}
        with (
            rig.sweeping(pool, layer(1, 2), ENDLESS, budget=None),
            rig.sweeping(pool, layer(1, 2, model_dim=128), script) as second,
        ):
            eventually(lambda: len(gpus_by(rig.calls("check"), "gpu")) == 2)
            time.sleep(0.5)
            sweep.cancel(rig.database, 1)
            assert second.result().status is SweepStatus.DONE

        calls = sorted(rig.calls("check", "time"), key=lambda call: (call["gpu"], call["start"]))
        assert all(a["gpu"] != b["gpu"] or a["end"] <= b["start"] for a, b in pairwise(calls))

    def test_a_device_that_is_not_there_is_refused(self, rig, pool):
        with pytest.raises(InputError, match="there is no gfx950 here, only Simulated GPU"):
            rig.plan(pool, layer(1), device="gfx950")
