"""A two-node Ray cluster that can reach nothing but loopback.

A head node calls cloud metadata and statistics servers whatever its settings, so Ray is only
ever started in a network namespace of its own.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from tests.tuner.simulated.workbench import ROOT, environment

UNSHARE = ("unshare", "-n") if os.geteuid() == 0 else ("unshare", "-r", "-n")
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    # A dead node is then noticed in seconds.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "5000",
    "RAY_health_check_failure_threshold": "3",
}


def can_isolate():
    try:
        return subprocess.run([*UNSHARE, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def is_isolated():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def run_isolated(*arguments, **options):
    """Run Python with these arguments in a new network namespace."""
    with tempfile.TemporaryDirectory() as home:
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
        variables = {**os.environ, **VARIABLES, "HOME": home, "RAY_TMPDIR": home}
        command = [*UNSHARE, sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=variables, cwd=ROOT, **options)


class Nodes:
    """A head and a second node, each with one simulated GPU."""

    def __init__(self, cluster, folder):
        self._cluster, self._folder, self._started = cluster, folder, 0
        self._add()
        self.second = self._add()
        self.address = cluster.address

    def kill_second(self):
        self._cluster.remove_node(self.second, allow_graceful=False)

    def replace_second(self):
        self.second = self._add()

    def _add(self):
        self._started += 1
        variables = {**environment(self._folder), "SIMULATED_NODE": f"node{self._started}-"}
        with patch.dict(os.environ, variables):
            return self._cluster.add_node(
                num_cpus=1,
                num_gpus=1,
                node_ip_address="127.0.0.1",
                object_store_memory=80 * 2**20,
                include_dashboard=False,
            )


@contextmanager
def two_nodes(folder):
    assert is_isolated(), "start this through run_isolated"
    assert VARIABLES.items() <= os.environ.items(), "start this through run_isolated"
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))

    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        yield Nodes(cluster, folder)
    finally:
        cluster.shutdown()
