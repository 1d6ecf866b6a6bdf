"""Servers that fail or hang, a bench that is killed, and the GPUs' locks."""

import json
import signal
import subprocess

import pytest

from moetune.kernels.results import Device
from moetune.tuner.bench import contest, gpus
from moetune.tuner.measure.gpu_lock import GpuLock
from tests.api.servers import MOETUNE, until
from tests.tuner.simulated.workbench import PLUGIN_FOLDER, ROOT


@pytest.mark.parametrize(
    ("scripts", "said"),
    [
        (
            {"table": {"start": "crash"}},
            ["moetune exited with status 1 as it started", "no such backend", "core initial"],
        ),
        ({"table": {"timed_request": "crash"}}, ["exited with status 3", "illegal memory access"]),
        ({"room": 0}, ["stock ran out of GPU memory", "Tried to allocate"]),
        ({"stock": {"fault": ["decode", 1, "nan"]}}, ["stock gives NaNs"]),
    ],
)
def test_a_failed_server_is_named_with_the_end_of_its_log(servers, scripts, said):
    ran = servers.bench(**scripts)
    assert (ran.status, ran.out) == (1, "")
    assert [words for words in said if words not in ran.err] == []
    assert list(servers.folder.glob("moetune-bench-*/baseline.1.log"))


def test_a_start_that_hangs_is_given_up(servers):
    hang = {"start": "hang"}
    ran = servers.bench("--timeout", "1", stock=hang, table=hang)
    assert ran.status == 1
    assert "did not start within 1 s" in ran.err


def test_a_reply_that_only_keeps_alive_is_given_up(servers, monkeypatch):
    """The limit is shortened only for the request that hangs."""

    def impatient(client, prompts, time_batch=contest.time_batch):
        client.expect_answers_within(1)
        return time_batch(client, prompts)

    monkeypatch.setattr(contest, "time_batch", impatient)
    ran = servers.bench(stock={"timed_request": "hang"})
    assert ran.status == 1
    assert "stock did not answer within 1 s" in ran.err


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_no_process_outlives_a_killed_bench(servers, ending):
    stuck = {"leaves_daemon": True, "start": "hang"}
    servers.script(stock=stuck, table=stuck)
    with subprocess.Popen([*MOETUNE, "bench", "toy", "--engine", "vllm"]) as bench:
        try:
            until(lambda: len(servers.journal("daemon")) == 2)
            assert len(servers.survivors()) == 4
        finally:
            bench.send_signal(ending)
    until(lambda: not servers.survivors())


@pytest.fixture
def four_gpus(servers, monkeypatch):
    """GPU 0 is being timed by a sweep, and another process keeps GPU 1 busy."""
    monkeypatch.syspath_prepend(PLUGIN_FOLDER)
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setattr(gpus, "PROBED_BACKEND", "simulated")
    monkeypatch.setenv("MOETUNE_LOCK_DIR", str(servers.folder))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    monkeypatch.setenv("MOETUNE_SIMULATED", json.dumps({"busy_gpus": ["1"]}))
    monkeypatch.delenv("MOETUNE_IGNORE_LOAD", raising=False)
    sweeps_lock = GpuLock("elsewhere")
    assert sweeps_lock.try_acquire("0", Device("sim", 8, "Simulated GPU", ""))
    yield
    sweeps_lock.release()


def is_locked(uuid):
    lock = GpuLock("elsewhere")
    try:
        return not lock.try_acquire(uuid, Device("sim", 8, "Simulated GPU", ""))
    finally:
        lock.release()


def test_servers_run_on_idle_gpus_whose_locks_are_held(servers, four_gpus, monkeypatch):
    held = set()

    def noting_locks(client, prompts, time_batch=contest.time_batch):
        held.add(tuple(map(is_locked, "123")))
        return time_batch(client, prompts)

    monkeypatch.setattr(contest, "time_batch", noting_locks)
    ran = servers.bench("--", "-tp", "2")
    selected = {each["variables"]["CUDA_VISIBLE_DEVICES"] for each in servers.journal("started")}
    assert (ran.bench.gpus, selected) == (["Simulated GPU"] * 2, {"2,3"})
    assert held == {(False, True, True)}
    assert not any(map(is_locked, "123"))
    assert not ran.bench.side_by_side  # A simulated GPU has 1 GiB.


def test_too_few_idle_gpus_start_nothing(servers, four_gpus):
    ran = servers.bench("--", "--tp-size=3", engine="sglang")
    assert (ran.status, servers.journal("started")) == (1, [])
    assert "GPU 0: another sweep is timing on it" in ran.err
    assert "GPU 1: another process keeps it 90% busy" in ran.err
