import pytest

from moetune.db import SweepStatus
from moetune.tuner.pools import gpus
from tests.tuner.pools.contract import ENDLESS, PoolContract, gpus_by
from tests.tuner.simulated.workbench import eventually, layer


class TestLocalPool(PoolContract):
    @pytest.fixture
    def pool(self, machine):
        return machine(2)


@pytest.mark.parametrize(
    ("vendor", "environment", "expected"),
    [
        ("nvidia", {}, ["0", "1", "2"]),
        ("nvidia", {"CUDA_VISIBLE_DEVICES": ""}, []),
        ("nvidia", {"CUDA_VISIBLE_DEVICES": "2, 0"}, ["2", "0"]),
        ("nvidia", {"CUDA_VISIBLE_DEVICES": "1,-1,2"}, ["1"]),
        ("nvidia", {"CUDA_VISIBLE_DEVICES": "GPU-8932f937"}, ["GPU-8932f937"]),
        ("nvidia", {"HIP_VISIBLE_DEVICES": "1", "ROCR_VISIBLE_DEVICES": "1"}, ["0", "1", "2"]),
        ("amd", {}, ["0", "1", "2"]),
        ("amd", {"ROCR_VISIBLE_DEVICES": "1,2"}, ["0", "1"]),
        ("amd", {"ROCR_VISIBLE_DEVICES": "1,2", "HIP_VISIBLE_DEVICES": "1"}, ["1"]),
        ("amd", {"HIP_VISIBLE_DEVICES": "2", "CUDA_VISIBLE_DEVICES": "0"}, ["2"]),
        ("amd", {"CUDA_VISIBLE_DEVICES": "1"}, ["1"]),
    ],
)
def test_gpus_are_counted_as_their_runtime_counts_them(monkeypatch, vendor, environment, expected):
    monkeypatch.setattr(gpus, "nvidia_gpus", lambda: 3 * (vendor == "nvidia"))
    monkeypatch.setattr(gpus, "amd_gpu_ids", lambda: ("a", "b", "c") if vendor == "amd" else ())
    assert gpus.visible_gpus(environment) == expected


def test_layers_stay_whole_where_there_are_enough_of_them(rig, machine):
    shapes = layer(1, 2) + layer(1, 2, model_dim=128)
    with rig.sweeping(machine(2), shapes, ENDLESS, budget=None):
        eventually(lambda: len(gpus_by(rig.calls("check"), "model_dim")) == 2)

    assert sorted(map(sorted, gpus_by(rig.calls("check"), "model_dim").values())) == [["0"], ["1"]]


def test_a_sweep_runs_only_on_its_device(rig, machine):
    rig.sweep(machine(2), layer(1, 2), {"gpu_names": {"1": "Other GPU"}}, device="other gpu")

    assert {call["gpu"] for call in rig.calls("check")} == {"1"}
    assert {trial.target.device.name for trial in rig.trials()} == {"Other GPU"}


def test_a_busy_gpu_is_skipped(rig, machine):
    ended = rig.sweep(machine(2), layer(1, 2), {"busy_gpus": ["0"], "trial_s": 0.02})

    assert (ended.status, ended.done_shapes) == (SweepStatus.DONE, 2)
    assert {call["gpu"] for call in rig.calls("check")} == {"1"}
    assert any("leaving out GPU 0: another process keeps it 90%" in line for line in rig.notices)


def test_with_every_gpu_busy_the_sweep_fails_and_says_why(rig, pool):
    ended = rig.sweep(pool, layer(1), {"busy_gpus": ["0"]})

    assert (ended.status, ended.trials) == (SweepStatus.FAILED, 0)
    assert "GPU 0: another process keeps it 90% busy" in ended.message


def test_amd_partitions_that_share_a_serial_number_get_a_lock_each(monkeypatch):
    monkeypatch.setattr(gpus, "nvidia_gpus", lambda: 0)
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "2,3")
    for ids, suffixes in [("abcd", ["", ""]), ("aabb", ["-2", "-3"])]:
        monkeypatch.setattr(gpus, "amd_gpu_ids", lambda ids=ids: ids)
        described = [gpus.described(index, "host") for index in "01"]
        assert [each.partition for each in described] == suffixes
        assert [each.place for each in described] == ["host-2", "host-3"]
    assert described[0].environment[gpus.NO_CORE_DUMPS] == "1"


def test_nvidia_gpus_are_counted_by_nvml(monkeypatch):
    pynvml = pytest.importorskip("pynvml")
    for name, answer in {"nvmlInit": None, "nvmlDeviceGetCount": 3, "nvmlShutdown": None}.items():
        monkeypatch.setattr(pynvml, name, lambda answer=answer: answer)
    assert gpus.nvidia_gpus.__wrapped__() == 3
