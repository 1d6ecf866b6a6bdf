"""Fixtures for the tests that sweep the simulated backend."""

from contextlib import ExitStack

import pytest

from moetune.tuner.pools import open_pool
from tests.tuner.simulated.workbench import PLUGIN_FOLDER, ROOT, Workbench, environment


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(PLUGIN_FOLDER)
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setenv("MOETUNE_LOCK_DIR", str(tmp_path))
    rig = Workbench(tmp_path)
    yield rig
    rig.database.close()


@pytest.fixture
def machine(rig, monkeypatch):
    """Opens a local pool with this many GPUs."""

    def with_gpus(count):
        visible = environment(rig.folder, count)["CUDA_VISIBLE_DEVICES"]
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        monkeypatch.delenv("HIP_VISIBLE_DEVICES", raising=False)
        return pools.enter_context(open_pool())

    with ExitStack() as pools:
        yield with_gpus


@pytest.fixture
def pool(machine):
    return machine(1)
