"""Random histories of two databases, against the model in release_model.py.

MOETUNE_HISTORIES=100 runs that many in place of the usual few.
"""

import csv
import io
import os
import random
import time
from contextlib import suppress
from itertools import count

import pytest

from moetune import db
from moetune.kernels.candidates import Candidate
from moetune.kernels.matches import NothingFound
from moetune.kernels.results import Decision, Device, Outcome, TrialStatus
from moetune.tuner.formats import files
from moetune.tuner.formats.bundle import import_bundle
from moetune.tuner.formats.export import export
from moetune.tuner.formats.imports import import_table
from moetune.tuner.results.best import find_best
from moetune.tuner.results.row_filters import part_of
from tests.tuner import stock
from tests.tuner.results.release_model import Check, Model, Row
from tests.tuner.simulated.workbench import PLUGIN_FOLDER
from tests.tuner.stock import CALL, SHAPE

STEPS = 50
TOKENS, KERNELS, LABELS = (16, 64), ("k0", "k1", "k2"), ("prod", "nightly")
HEADER = "gfx,cu_num,token,model_dim,inter_dim,expert,topk,block_m,kernelName1,kernelName2,us\n"


def content(database, format_name=None, **filters):
    with suppress(NothingFound):
        written = export(database, format_name, db.Selection(**filters))
        return b"".join(files.pieces(files.as_one_file(written)))
    return b""


class Machine:
    """A database and its model. Each step is a method that acts on both."""

    def __init__(self, database, rng, numbers, clock):
        self.database, self.model = database, Model()
        self.rng, self.numbers, self.clock = rng, numbers, clock
        self.software, self.other = "simulator=1", None
        self.tables = {}  # each label's bytes, by the rows that it served
        self.seen = {}  # each label's bytes and history, as of the last step

    @property
    def target(self):
        return db.Target("simulated", Device("sim", 8, "Simulated GPU", self.software))

    def new_rows(self, source):
        tokens = self.rng.choice([TOKENS, TOKENS, TOKENS[:1], TOKENS[1:]])
        return [Row(source, t, self.rng.choice(KERNELS), next(self.numbers)) for t in tokens]

    def sweep(self):
        source, label = f"sweep{next(self.numbers)}", self.rng.choice([None, None, *LABELS])
        rows, model = self.new_rows(source), self.model
        planned = {SHAPE.with_token(row.token): self.target for row in rows}
        with self.database.sweeps.add(planned, {}, label) as claim:
            model.ids[source] = sweep_id = claim.sweep_id
            for row, shape in zip(rows, planned, strict=True):
                if (wrong := self.rng.choice(KERNELS + ("",) * 6)) not in ("", row.kernel):
                    outcome = Outcome(TrialStatus.WRONG)
                    self.database.trials.add(sweep_id, self.target, shape, kernel(wrong), outcome)
                    model.check(Check(source, row.token, wrong, self.software, True))
                    model.follow()
                decision = Decision(shape, kernel(row.kernel), row.us, None, False)
                self.database.winners.add(sweep_id, self.target, decision)
                model.check(Check(source, row.token, row.kernel, self.software, False))
                model.follow()
            stock.finish(self.database, sweep_id)
        model.rows += rows
        assert bool(self.database.sweeps.get(sweep_id).message) == (label in model.reviewed)
        if label and label not in model.reviewed:
            model.promote([source], label, by_hand=False)

    def import_table(self):
        rows = self.new_rows(source := f"import{next(self.numbers)}")
        lines = (f"sim,8,{row.token},256,128,8,2,16,{row.kernel},,{row.us}\n" for row in rows)
        stored = import_table(self.database, "table.csv", HEADER + "".join(lines))
        self.model.ids[source] = f"import:{stored.id}"
        self.model.rows += rows

    def verify(self):
        """Checks a row that some label has, and most often passes one that is barred."""
        rows = [row for state in self.model.labels.values() for row in state.lineup]
        if not rows:
            return
        run, row = f"verify{next(self.numbers)}", self.rng.choice(rows)
        token, name = row.token, row.kernel
        failed = self.rng.random() < (0.2 if self.model.is_barred(row) else 0.8)
        check = db.Check(
            self.target, SHAPE.with_token(token), kernel(name), "NaN" * failed or None
        )
        if subject := self.database.bars.record([check], time.time(), "ada").subject:
            self.model.ids[run] = str(subject)
        self.model.check(Check(run, token, name, self.software, failed))

    def promote(self):
        model = self.model
        live = [s for s in model.ids if s not in model.withdrawn and not s.startswith("verify")]
        if sources := self.rng.sample(live, min(len(live), self.rng.choice([1, 1, 2]))):
            label, replace = self.rng.choice(LABELS[:1] * 5 + LABELS), self.rng.random() < 0.25
            stock.promote(
                self.database, *map(model.ids.get, sources), to=label, replace_all=replace
            )
            model.promote(sources, label, replace=replace)

    def roll_back(self):
        if (label := self.rng.choice(LABELS[:1] + LABELS)) not in self.model.labels:
            return
        if (target := self.model.roll_back(label)) is None:
            with pytest.raises(db.Refused):
                self.database.labels.roll_back(label, db.Author("ada"))
            return
        self.database.labels.roll_back(label, db.Author("ada"))
        if all(map(self.model.is_usable, target.served)) and target.served in self.tables:
            assert content(self.database, label=label) == self.tables[target.served]

    def withdraw(self, withdrawn=True):
        model = self.model
        gone = {getattr(each, "source", each) for each in model.withdrawn} & model.ids.keys()
        if not (sources := list(model.ids) if withdrawn else sorted(gone)):
            return
        source = self.rng.choice(sources)
        tokens = [row.token for row in model.rows if row.source == source]
        token = self.rng.choice([None, *tokens]) if source not in model.withdrawn else None
        subject, part = db.Subject.parse(model.ids[source]), part_of({"token": token})
        self.database.history.set_withdrawn(subject, withdrawn, part=part)
        model.set_withdrawn(source, token, withdrawn, next(self.numbers))

    def restore(self):
        self.withdraw(False)

    def take_bundle(self):
        if bundle := content(self.other.database, "bundle"):
            arrival = import_bundle(self.database, "bundle.jsonl", bundle)
            here = arrival.sweeps | {
                f"import:{a}": f"import:{b}" for a, b in arrival.imports.items()
            }
            ids = {
                source: here[old] for source, old in self.other.model.ids.items() if old in here
            }
            self.model.take_bundle(self.other.model, ids)

    def upgrade(self):
        self.software = "simulator=2" if self.software == "simulator=1" else "simulator=1"

    def jump_clock(self):
        self.clock["offset"] += self.rng.choice([-3600, 3600])

    def check_all(self):
        self.model.follow()
        for label in (None, *LABELS):
            table = content(self.database, label=label)
            exported = {
                int(row["token"]): float(row["us"])
                for row in csv.DictReader(io.StringIO(table.decode()))
            }
            assert exported == self.best(label)
            by_time = {row.us: row for row in self.model.rows}
            assert all(self.model.is_usable(by_time[us]) for us in exported.values())
            if label is None:
                usable = filter(self.model.is_usable, self.model.rows)
                assert exported.keys() == {row.token for row in usable}
                continue
            state = self.model.labels.get(label)
            assert exported == {row.token: row.us for row in (state.served if state else ())}
            assert bool(table) == bool(state)
            history = self.database.history.entries(label)
            old_table, old_history = self.seen.get(label, (b"", []))
            assert history[: len(old_history)] == old_history
            assert table == old_table or len(history) > len(old_history)
            self.seen[label] = table, history
            if state:
                assert self.tables.setdefault(state.served, table) == table

    def best(self, label):
        found = {}
        for token in TOKENS:
            with suppress(NothingFound):
                call = {**CALL, "token": token}
                found[token] = find_best(self.database, db.Selection(label=label), call).us
        return found


def kernel(name):
    return Candidate(name, block_m=16)


WEIGHTS = {
    Machine.sweep: 5,
    Machine.import_table: 1,
    Machine.verify: 4,
    Machine.promote: 6,
    Machine.roll_back: 3,
    Machine.withdraw: 3,
    Machine.restore: 2,
    Machine.take_bundle: 3,
    Machine.upgrade: 2,
    Machine.jump_clock: 1,
}


@pytest.mark.parametrize("seed", range(int(os.environ.get("MOETUNE_HISTORIES", "3"))))
def test_labels_follow_the_model(database, tmp_path, monkeypatch, seed):
    monkeypatch.syspath_prepend(PLUGIN_FOLDER)
    clock, real_time = {"offset": 0}, time.time
    monkeypatch.setattr(time, "time", lambda: real_time() + clock["offset"])
    rng, numbers = random.Random(seed), count(1)
    with db.Database(tmp_path / "away.db") as other:
        home, away = (Machine(each, rng, numbers, clock) for each in (database, other))
        home.other, away.other = away, home
        for step in rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=STEPS):
            machine = rng.choice([home, home, away])
            step(machine)
            machine.check_all()
