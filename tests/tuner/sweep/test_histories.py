"""Random histories of sweeps, faults, cancels, resumes and imports never spoil what serves."""

import json
import random

import pytest

from moetune.db import Selection, SweepStatus
from moetune.kernels.table import TableRow
from moetune.tuner.results.active import active_winners
from moetune.tuner.sweep.recorder import Recorder
from tests.tuner.simulated.backend import DEFAULT, kernel
from tests.tuner.simulated.workbench import layer

SHAPES = layer(1, 2)
KERNELS = 12
STEPS = 14
FAULTS = ("wrong", "wrong", "invalid", "crash compiling")


def true_us(candidate):
    return 150 if candidate == DEFAULT else 100 + 5 * int(candidate.kernel_name1[1:])


class History:
    def __init__(self, rig, machine, monkeypatch, seed):
        self.rig, self.machine, self.monkeypatch = rig, machine, monkeypatch
        self.chance = random.Random(seed)
        self.faults, self.finished, self.was_wrong = {}, {}, {}

    def served(self):
        winners = active_winners(self.rig.database.winners.find(Selection()))
        return {winner.shape: winner.candidate for winner in winners}

    def step(self):
        chance, before, checks = self.chance, self.served(), len(self.rig.calls("check"))
        action = chance.choice(["sweep"] * 3 + ["cancel", "resume", "resume", "import"])
        self.faults = self.draw_faults() if chance.random() < 0.45 else {}
        script = self.rig.scripted({"kernels": KERNELS, "faults": self.faults})
        self.monkeypatch.setenv("MOETUNE_SIMULATED", script["MOETUNE_SIMULATED"])
        with self.machine(1) as pool:
            getattr(self, f"do_{action}")(pool)

        for call in self.rig.calls("check")[checks:]:
            fault = self.faults.get(call["kernel"]) or self.faults.get(str(call["token"]))
            if fault != "invalid":
                self.was_wrong[call["token"], call["kernel"]] = fault == "wrong"
        after = self.served()
        for shape, candidate in after.items():
            assert not self.was_wrong.get((shape.token, candidate.kernel_name1))
        if not self.faults and action != "import":
            assert all(true_us(after[shape]) <= true_us(before[shape]) for shape in before)
        for sweep in self.rig.database.sweeps.newest_first():
            if sweep.status.ended:
                stored = self.contents(sweep)
                assert self.finished.setdefault(sweep.id, stored) == stored

    def draw_faults(self):
        likely = [candidate.kernel_name1 for candidate in self.served().values()]
        names = self.chance.sample([*likely, "k0", "k1", "k2", "default", "1"], 2)
        return {name: self.chance.choice(FAULTS) for name in names}

    def contents(self, sweep):
        winners = self.rig.database.winners.find(Selection(sweep_id=sweep.id))
        decided = [(w.shape, w.candidate, w.us, w.baseline) for w in winners]
        return sweep, self.rig.trials(sweep.id), decided

    def do_sweep(self, pool):
        chance = self.chance
        options = {"budget": chance.choice([1, 2, 5, None]), "fresh": chance.random() < 0.4}
        shapes = chance.choice([SHAPES, SHAPES[:1]])
        self.rig.sweep(pool, shapes, seed=chance.randrange(9), **options)

    def do_cancel(self, pool):
        add_trial, left = Recorder.add_trial, self.chance.randrange(1, 5)

        def add_then_cancel(recorder, *arguments, **keywords):
            nonlocal left
            add_trial(recorder, *arguments, **keywords)
            if (left := left - 1) == 0:
                recorder.database.sweeps.request_cancel(recorder.sweep_id)
                recorder.stopping.wait()

        with self.monkeypatch.context() as patch:
            patch.setattr(Recorder, "add_trial", add_then_cancel)
            self.do_sweep(pool)

    def do_resume(self, pool):
        sweeps = self.rig.database.sweeps.newest_first()
        open_ones = [s for s in sweeps if s.status is not SweepStatus.DONE or s.failed_shapes]
        if sweeps:
            sweep = self.chance.choice(open_ones or sweeps)
            if open_ones:
                del self.finished[sweep.id]
            self.rig.resume(pool, sweep.id)

    def do_import(self, pool):
        shape, candidate = self.chance.choice(SHAPES), kernel(self.chance.randrange(4))
        cells = {"row": json.dumps([shape.token, candidate.kernel_name1])}
        row = TableRow(shape, candidate, "sim", 8, 1.0, 2, cells)
        self.rig.database.imports.add("simulated", "table.csv", [row])


@pytest.mark.parametrize("seed", range(3))
def test_no_history_rewrites_a_sweep_or_serves_a_wrong_or_slower_winner(
    rig, machine, monkeypatch, seed
):
    history = History(rig, machine, monkeypatch, seed)
    for _ in range(STEPS):
        history.step()
    assert history.finished
