import pytest

from tests.tuner.bench.rig import Rig


@pytest.fixture
def servers(tmp_path, monkeypatch, capsys):
    """Whatever a test does, no process of a server may outlive it."""
    rig = Rig(tmp_path, monkeypatch, capsys)
    rig.use_scripted_times()
    yield rig
    assert not rig.survivors()
