from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.tuner.pools.ray_cluster import can_isolate, run_isolated


def test_the_ray_pool_passes_its_suite():
    if find_spec("ray") is None:
        pytest.skip("Ray is not installed")
    if not can_isolate():
        pytest.skip("Ray needs a network namespace to stay on loopback, and unshare is refused")
    suite = Path(__file__).with_name("ray_suite.py")
    arguments = ("-m", "pytest", "-n", "0", "-p", "no:cacheprovider", suite)
    run = run_isolated(*arguments, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stdout + run.stderr
