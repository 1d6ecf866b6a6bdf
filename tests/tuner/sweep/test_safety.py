"""A newer sweep cannot make things worse, and a bad day is not held against a kernel."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from moetune.db import Database, Selection, StorageError, SweepStatus
from moetune.kernels.backends import read_tuned
from moetune.kernels.errors import InputError
from moetune.kernels.results import Device
from moetune.tuner import sweep
from moetune.tuner.measure.gpu_lock import GpuLock
from tests.db.old_databases import unpack
from tests.tuner.simulated.backend import DEFAULT, kernel
from tests.tuner.simulated.workbench import eventually, layer

(SHAPE,) = SHAPES = layer(1)
HEADER = "gfx,cu_num,token,model_dim,inter_dim,expert,topk,block_m,ksplit,kernelName1,us\n"


def table(*rows):
    """Rows of a token count and a kernel, and perhaps a CU count other than the simulated one."""
    lines = (f"sim,{(*cus, 8)[0]},{token},64,32,8,2,16,0,{name},1\n" for token, name, *cus in rows)
    return read_tuned(HEADER + "".join(lines), "today.csv")


@pytest.fixture
def health(rig, machine, monkeypatch):
    """Opens a pool on a machine with these faults, which no sweep stores."""

    def with_faults(**faults):
        monkeypatch.setenv("MOETUNE_SIMULATED", json.dumps({"faults": faults}))
        return machine(1)

    return with_faults


def test_the_serving_winner_is_raced_under_fresh_a_tiny_budget_and_resume(rig, pool):
    with sweep.lifecycle.enter(rig.database, rig.plan(pool, SHAPES, budget=1, fresh=True)):
        pass
    rig.sweep(pool, SHAPES)
    rig.sweep(pool, SHAPES, budget=1, fresh=True)
    rig.resume(pool, 1)

    assert rig.winners(1) == rig.winners(3) == rig.winners() == {SHAPE: kernel(0)}


def test_the_baseline_is_the_tables_first_row_for_this_device(rig, pool):
    baseline = table((1, "k0", 304), (1, "k2"), (1, "k3"))
    rig.sweep(pool, layer(1, 2), baseline=baseline)

    found = {w.shape.token: w for w in rig.database.winners.find(Selection())}
    assert (found[1].baseline.kind, found[1].baseline.us, found[1].default_us) == (
        "table",
        111,
        151,
    )
    assert (found[2].baseline.kind, found[2].baseline.candidate) == ("default", DEFAULT)
    assert any("no row on this device for 1 of the 2 shapes" in line for line in rig.notices)


def test_a_damaged_baseline_is_refused(rig, pool):
    with pytest.raises(InputError, match=r"today\.csv: line 2: token"):
        rig.plan(pool, SHAPES, baseline=table(("many", "k0")))


def test_one_bad_run_rewrites_nothing_and_bars_nothing(rig, health):
    first = rig.sweep(health(), SHAPES)
    trials = rig.trials(1)
    rig.sweep(health(k0="invalid", k1="invalid", k2="invalid"), SHAPES)
    assert (rig.database.sweeps.get(1), rig.trials(1)) == (first, trials)

    rig.sweep(health(), SHAPES, budget=1)
    rig.sweep(health(), SHAPES)
    assert rig.winners() == {SHAPE: kernel(0)}


def test_a_winner_stops_serving_when_it_fails_even_if_all_else_fails_too(rig, health):
    rig.sweep(health(), SHAPES)
    ended = rig.sweep(health(**{"1": "wrong"}), SHAPES)

    assert (ended.status, rig.winners()) == (SweepStatus.FAILED, {})
    assert rig.winners(1) == {SHAPE: kernel(0)}


@pytest.mark.parametrize("fault", ["crash compiling", "crash"])
def test_what_may_be_the_machines_fault_is_tried_again(rig, health, fault):
    rig.sweep(health(k0=fault), SHAPES)
    rig.sweep(health(), SHAPES)
    assert (rig.winners(1), rig.winners(2)) == ({SHAPE: kernel(1)}, {SHAPE: kernel(0)})


def test_a_serving_winner_that_cannot_be_built_today_is_left_serving(rig, health):
    rig.sweep(health(), SHAPES)
    ended = rig.sweep(health(k0="crash compiling"), SHAPES)

    assert "the serving winner, k0" in rig.database.sweeps.progress(ended.id)[0].reason
    assert rig.winners() == {SHAPE: kernel(0)}


def test_resume_tries_the_failed_shapes_of_a_finished_sweep(rig, health):
    first = rig.sweep(health(**{"2": "wrong"}), layer(1, 2))
    ended = rig.resume(health(), 1)

    assert (first.status, first.failed_shapes) == (SweepStatus.DONE, 1)
    assert (ended.failed_shapes, ended.trials, ended.failed_trials) == (0, 14, 0)
    assert set(rig.winners().values()) == {kernel(0)}


def test_a_resume_that_cannot_write_leaves_the_sweep_failed(rig, pool, monkeypatch):
    with sweep.lifecycle.enter(rig.database, rig.plan(pool, SHAPES)) as claim:
        claim.note_failure("the disk is full")

    def still_full(sweep_id):
        raise StorageError("the disk is still full")

    monkeypatch.setattr(rig.database.sweeps, "requeue", still_full)
    with pytest.raises(StorageError):
        rig.resume(pool, 1)
    stopped = rig.database.sweeps.get(1)
    assert (stopped.status, stopped.message) == (SweepStatus.FAILED, "the disk is still full")


def test_a_sweep_that_the_release_left_unfinished_is_resumed(rig, machine, monkeypatch):
    monkeypatch.setenv("MOETUNE_SIMULATED", '{"kernels": 100}')
    with Database(unpack(rig.folder / "release.db")) as database:
        ended = sweep.resume(database, 5, machine(1), rig.notices.append)
    assert (ended.status, ended.trials) == (SweepStatus.DONE, 20)


def test_waiting_for_a_gpu_does_not_use_up_the_time_limit(rig, pool):
    other, plan = GpuLock("elsewhere"), rig.plan(pool, SHAPES, time_limit=30)
    assert other.try_acquire("0", Device("sim", 8, "Simulated GPU", ""))
    # Only the sweep's clock jumps. A server in this process would sleep through the hour.
    later = SimpleNamespace(**vars(time) | {"monotonic": lambda: time.monotonic() + 3600})
    with ThreadPoolExecutor(1) as thread, pytest.MonkeyPatch.context() as patch:
        ending = thread.submit(rig.run, pool, plan)
        eventually(lambda: any("waiting for GPU 0" in line for line in rig.notices))
        for module in ("scheduler", "coordinator"):
            patch.setattr(f"moetune.tuner.sweep.{module}.time", later)
        eventually(lambda: rig.database.sweeps.get(1).seconds.get("waiting for a GPU", 0) > 3000)
        other.release()
        ended = ending.result()

    assert (ended.trials, ended.warnings) == (7, ())


def test_a_wrong_baseline_is_reported_loudly_and_loses_its_row(rig):
    (rig.folder / "today.csv").write_text(f"{HEADER}sim,8,1,64,32,8,2,16,0,k3,1\n")
    words = ["--backend", "simulated", "--baseline", "today.csv", "-o", "new.csv"]
    process = rig.start(
        "sweep", rig.shapes_file(layer(1, 2)), *words, script={"faults": {"k3": "wrong"}}
    )

    assert process.wait() == 1
    assert "the table baseline, k3 block_m=16, fails" in (rig.folder / "output").read_text()
    rows, _ = read_tuned((rig.folder / "new.csv").read_bytes(), "new.csv").tuned_rows()
    assert {row.shape.token: row.candidate.kernel_name1 for row in rows} == {2: "k0"}
