"""The `moetune` process is killed, stopped, or runs out of disk."""

import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from moetune.db import SweepStatus
from tests.tuner.simulated.workbench import PATIENCE_S, alive, eventually, layer

SWEEP = ("--backend", "simulated", "--budget", "15")
SCRIPT = {"kernels": 100, "trial_s": 0.05}


@pytest.fixture
def sweeping(rig):
    """Starts a sweep of 30 trials on the command line."""
    started = []

    def start(script=SCRIPT, **popen):
        shapes = rig.shapes_file(layer(1, 2))
        started.append(rig.start("sweep", shapes, *SWEEP, script=script, **popen))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.parametrize(
    ("blow", "status"),
    [(signal.SIGKILL, SweepStatus.QUEUED), (signal.SIGTERM, SweepStatus.CANCELLED)],
)
def test_a_stopped_sweep_leaves_no_process_and_resumes(rig, pool, sweeping, blow, status):
    process = sweeping()
    shown = eventually(lambda: rig.trials()[2:] and rig.trials())
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(blow)
    process.wait(PATIENCE_S)

    assert len(children) >= 3  # the worker, the compilers' template, and a compiler
    eventually(lambda: not any(map(alive, children)))
    assert rig.database.sweeps.get(1).status is status
    assert "Traceback" not in (rig.folder / "output").read_text()

    rig.database.sweeps.request_cancel(1)  # One that nobody saw must not stop the next run.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOETUNE_SIMULATED", '{"kernels": 100}')
        ended = rig.resume(pool, 1)
    assert (ended.status, ended.trials) == (SweepStatus.DONE, 30)
    assert [trial.id for trial in rig.trials()[: len(shown)]] == [trial.id for trial in shown]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux kills it from the kernel")
def test_a_hung_worker_dies_with_its_parent(rig, sweeping):
    process = sweeping({"faults": {"1": "hang", "2": "hang"}})
    worker = eventually(lambda: rig.calls("check"))[0]["pid"]
    assert alive(worker)
    process.kill()
    eventually(lambda: not alive(worker), patience_s=10)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_full_disk_fails_the_sweep_and_spares_the_database(rig, pool, sweeping, monkeypatch):
    process = sweeping(stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    shown = eventually(rig.trials)
    psutil.Process(process.pid).rlimit(psutil.RLIMIT_FSIZE, (4096, 4096))
    _, said = process.communicate(timeout=PATIENCE_S)

    assert process.returncode == 1
    assert "is the disk full?" in said
    assert "Traceback" not in said
    failed = rig.database.sweeps.get(1)
    assert failed.status is SweepStatus.FAILED
    assert "is the disk full?" in failed.message
    assert rig.database.sweeps.unfinished() == []
    with closing(sqlite3.connect(rig.database.path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert rig.trials()[: len(shown)] == shown

    monkeypatch.setenv("MOETUNE_SIMULATED", '{"kernels": 100}')
    assert rig.resume(pool, 1).status is SweepStatus.DONE
