"""What keeps GPUs and compilers busy, seen in the order of calls and never in their times."""

import pytest

from moetune.db import SweepStatus
from moetune.kernels.backends import dialect
from moetune.tuner.sweep.layer_job import LayerJob
from tests.tuner.pools.contract import ENDLESS, gpus_by
from tests.tuner.simulated.backend import kernel
from tests.tuner.simulated.workbench import eventually, layer

TWO_LAYERS = layer(1, 2) + layer(1, 2, model_dim=128)


def test_one_layer_gets_the_same_trials_on_four_gpus_as_on_one(rig, machine):
    shapes, script = layer(*(2**power for power in range(10))), {"kernels": 200}
    for gpus in (1, 4):
        rig.sweep(
            machine(gpus),
            shapes,
            {**script, "gpu_names": dict.fromkeys("0123", str(gpus))},
            budget=4,
            fresh=True,
        )

    one, four = ({(t.shape, t.candidate) for t in rig.trials(number)} for number in (1, 2))
    assert one == four
    assert len(gpus_by(rig.calls("check"), "gpu")) == 4


@pytest.mark.parametrize("holds", [False, True])
def test_the_next_layer_compiles_early_and_is_timed_early_only_if_the_runner_holds_both(
    rig, machine, holds, monkeypatch
):
    monkeypatch.setattr("moetune.tuner.pools.local.usable_cores", lambda: 8)
    pool = machine(1)
    rig.sweep(pool, TWO_LAYERS, {"kernels": 60, "compile_s": 0.1, "holds": holds}, budget=12)

    def of_layer(call, width):
        return [each["start"] for each in rig.calls(call) if each["model_dim"] == width]

    assert min(of_layer("compile", 128)) < max(of_layer("check", 64))
    assert (min(of_layer("check", 128)) < max(of_layer("check", 64))) == holds


def test_stages_compile_apart_and_first_compiles_start_before_the_engine_answers(
    rig, pool, monkeypatch
):
    monkeypatch.setattr(type(dialect("simulated")), "compiles", "by_stage")
    rig.plan(pool, layer(1), {"import_until_compiled": 2})
    assert {call["call"] for call in rig.calls()} == {"compile 1", "compile 2"}


def test_planning_starts_nothing_on_a_gpu_that_is_being_timed(rig, machine, monkeypatch):
    with rig.sweeping(machine(1), layer(1), ENDLESS, budget=None):
        eventually(rig.trials)
        monkeypatch.setenv("MOETUNE_SIMULATED", '{"software": "simulator=2"}')
        pool = machine(1)
        plan = rig.plan(pool, layer(2))
        assert plan.targets[layer(2)[0]].device.software == ""  # Only a worker could tell.

    assert rig.run(pool, plan).status is SweepStatus.DONE
    assert rig.winners(2) == {layer(2)[0]: kernel(0)}
    assert rig.database.sweeps.targets(2)[0].device.software == "simulator=2"


def test_a_busy_gpu_can_be_used_all_the_same(rig, pool, monkeypatch):
    monkeypatch.setenv("MOETUNE_IGNORE_LOAD", "1")
    assert rig.sweep(pool, layer(1), {"busy_gpus": ["0"]}).status is SweepStatus.DONE


def test_a_load_that_cannot_be_read_is_warned_of(rig, pool):
    assert rig.sweep(pool, layer(1), {"busy_gpus": None}).status is SweepStatus.DONE
    assert any("cannot tell whether the GPU is in use" in line for line in rig.notices)


def test_a_worker_starts_although_our_working_folder_is_gone(rig, pool, tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    assert rig.sweep(pool, layer(1), backend="cpu", budget=1).status is SweepStatus.DONE


def test_layers_that_run_side_by_side_share_their_time(rig, pool, monkeypatch):
    decide, deadlines = LayerJob.decide, set()

    def noting_the_deadline(job, *arguments):
        deadlines.add(job.deadline)
        decide(job, *arguments)

    monkeypatch.setattr(LayerJob, "decide", noting_the_deadline)
    rig.sweep(pool, TWO_LAYERS, {"compile_s": 0.1, "holds": True}, time_limit=600)
    assert len(deadlines) == 1
