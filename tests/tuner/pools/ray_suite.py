"""The Ray pool's tests. `test_ray.py` runs them in a network namespace."""

import os
import signal
import socket
from unittest.mock import patch

import psutil
import pytest

from moetune.db import SweepStatus
from moetune.kernels.errors import InputError
from moetune.tuner.pools import open_pool
from tests.tuner.pools.contract import PoolContract, gpus_by
from tests.tuner.pools.ray_cluster import two_nodes
from tests.tuner.simulated.workbench import PATIENCE_S, alive, eventually, layer


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with two_nodes(tmp_path_factory.mktemp("locks")) as nodes:
        yield nodes


@pytest.fixture(scope="class")
def pool(nodes):
    # A busy machine places actors slowly, and a sweep would then do without the slower GPU.
    patience = patch("moetune.tuner.pools.ray.PLACEMENT_PATIENCE_S", PATIENCE_S)
    with patience, open_pool(nodes.address) as pool:
        yield pool


def test_an_address_with_no_cluster_is_bad_input(nodes):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="no cluster answers"):
            open_pool(f"127.0.0.1:{unheard.getsockname()[1]}")
    with pytest.raises(InputError, match="must be HOST:PORT"):
        open_pool("")


class TestRayPool(PoolContract):
    def test_the_work_of_a_lost_actor_and_a_lost_node_goes_to_another(self, rig, pool, nodes):
        script = {"kernels": 60, "trial_s": 0.05, "gpus_in_step": 2}
        with rig.sweeping(pool, layer(1, 2), script, budget=None) as ending:
            eventually(lambda: len(gpus_by(rig.calls("check"), "gpu")) == 2)
            on_head = next(call for call in rig.calls("check") if call["gpu"] == "node1-0")
            os.kill(psutil.Process(on_head["pid"]).ppid(), signal.SIGKILL)
            nodes.kill_second()
            ended = ending.result()

        assert (ended.status, ended.trials, ended.failed_trials) == (SweepStatus.DONE, 122, 0)
        assert any(notice.startswith("lost GPU") for notice in rig.notices)
        eventually(lambda: not any(alive(call["pid"]) for call in rig.calls()))
