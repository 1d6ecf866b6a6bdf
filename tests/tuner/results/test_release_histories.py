"""Random histories of two databases, against the model in release_model.py.

MOETUNE_HISTORIES=100 runs that many in place of the usual few.
"""

import csv
import io
import os
import random
import time
from contextlib import nullcontext, suppress
from itertools import count

import pytest

from moetune import db
from moetune.kernels.candidates import Candidate
from moetune.kernels.matches import NothingFound, SeveralMatches
from moetune.kernels.results import Decision, Device, Outcome, TrialStatus
from moetune.tuner.formats import files
from moetune.tuner.formats.bundle import import_bundle
from moetune.tuner.formats.export import export
from moetune.tuner.formats.imports import import_table
from moetune.tuner.results.best import find_best
from moetune.tuner.results.row_filters import part_of
from tests.tuner import stock
from tests.tuner.results.release_model import Check, Model, Row, cards_of
from tests.tuner.simulated.workbench import PLUGIN_FOLDER
from tests.tuner.stock import CALL, SHAPE

STEPS = 50
TOKENS, KERNELS, LABELS = (16, 64), ("k0", "k1", "k2"), ("prod", "nightly")
CARDS = ("H100", "H200")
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

    def target(self, card):
        return db.Target("simulated", Device("sim", 8, card, self.software))

    def new_rows(self, source, card=""):
        tokens = self.rng.choice([TOKENS, TOKENS, TOKENS[:1], TOKENS[1:]])
        return [Row(source, t, self.rng.choice(KERNELS), next(self.numbers), card) for t in tokens]

    def sweep(self):
        source, label = f"sweep{next(self.numbers)}", self.rng.choice([None, None, *LABELS])
        card = self.rng.choice(CARDS[:1] + CARDS)
        rows, model, target = self.new_rows(source, card), self.model, self.target(card)
        planned = {SHAPE.with_token(row.token): target for row in rows}
        with self.database.sweeps.add(planned, {}, label) as claim:
            model.ids[source] = sweep_id = claim.sweep_id
            for row, shape in zip(rows, planned, strict=True):
                if (wrong := self.rng.choice(KERNELS + ("",) * 6)) not in ("", row.kernel):
                    outcome = Outcome(TrialStatus.WRONG)
                    self.database.trials.add(sweep_id, target, shape, kernel(wrong), outcome)
                    model.check(Check(source, row.token, wrong, card, self.software, True))
                    model.follow()
                decision = Decision(shape, kernel(row.kernel), row.us, None, False)
                self.database.winners.add(sweep_id, target, decision)
                model.check(Check(source, row.token, row.kernel, card, self.software, False))
                model.follow()
            stock.finish(self.database, sweep_id)
        model.rows += rows
        is_refused = label is not None and (
            label in model.reviewed or not model.promote([source], label, by_hand=False)
        )
        assert bool(self.database.sweeps.get(sweep_id).message) == is_refused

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
        token, name, card = row.token, row.kernel, self.rng.choice([row.card or CARDS[0], *CARDS])
        failed = self.rng.random() < (0.2 if self.model.is_barred(row) else 0.8)
        check = db.Check(
            self.target(card), SHAPE.with_token(token), kernel(name), "NaN" * failed or None
        )
        if subject := self.database.bars.record([check], time.time(), "ada").subject:
            self.model.ids[run] = str(subject)
        self.model.check(Check(run, token, name, card, self.software, failed))

    def promote(self):
        model = self.model
        live = [s for s in model.ids if s not in model.withdrawn and not s.startswith("verify")]
        if sources := self.rng.sample(live, min(len(live), self.rng.choice([1, 1, 2]))):
            label, replace = self.rng.choice(LABELS[:1] * 5 + LABELS), self.rng.random() < 0.25
            is_taken = model.promote(sources, label, replace=replace)
            with nullcontext() if is_taken else pytest.raises(db.Refused, match="ambiguous"):
                ids = map(model.ids.get, sources)
                stock.promote(self.database, *ids, to=label, replace_all=replace)

    def roll_back(self):
        if (label := self.rng.choice(LABELS[:1] + LABELS)) not in self.model.labels:
            return
        if (target := self.model.roll_back(label)) is None:
            with pytest.raises(db.Refused):
                self.database.labels.roll_back(label, db.Author("ada"))
            return
        self.database.labels.roll_back(label, db.Author("ada"))
        if all(map(self.model.is_usable, target.served)) and target.served in self.tables:
            assert self.tables_of(label, target.served) == self.tables[target.served]

    def withdraw(self, withdrawn=True, among=None):
        model = self.model
        gone = {getattr(each, "source", each) for each in model.withdrawn} & model.ids.keys()
        if not (sources := sorted((among or model.ids) if withdrawn else gone)):
            return
        source = self.rng.choice(sources)
        tokens = [row.token for row in model.rows if row.source == source]
        token = self.rng.choice([None, *tokens]) if source not in model.withdrawn else None
        subject, part = db.Subject.parse(model.ids[source]), part_of({"token": token})
        self.database.history.set_withdrawn(subject, withdrawn, part=part)
        model.set_withdrawn(source, token, withdrawn, next(self.numbers))

    def restore(self):
        self.withdraw(False)

    def hear_of_a_withdrawal(self):
        """The other database withdraws something that both have, and sends a bundle."""
        self.other.withdraw(among=self.model.ids.keys() & self.other.model.ids.keys())
        self.other.check_all()
        self.take_bundle()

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

    def tables_of(self, label, rows):
        """The bytes of the one table, or with rows of both cards each card's."""
        if len(cards_of(rows)) < 2:
            return {None: content(self.database, label=label)}
        with pytest.raises(SeveralMatches):
            content(self.database, label=label)
        return {card: content(self.database, label=label, device=card) for card in CARDS}

    def check_all(self):
        model = self.model
        model.follow()
        usable = list(filter(model.is_usable, model.rows))
        for label in (None, *LABELS):
            state = model.labels.get(label)
            rows = usable if label is None else state.served if state else ()
            tables = self.tables_of(label, rows)
            for card, table in tables.items():
                exported = {
                    int(row["token"]): float(row["us"])
                    for row in csv.DictReader(io.StringIO(table.decode()))
                }
                assert exported == self.best(label, card)
                own = [row for row in rows if not card or row.card in ("", card)]
                assert exported.keys() == {row.token for row in own}
                assert set(exported.items()) <= {(row.token, row.us) for row in own}
            if label is None:
                continue
            assert all(map(model.is_usable, rows))
            assert any(tables.values()) == bool(state)
            history = self.database.history.entries(label)
            old_tables, old_history = self.seen.get(label, ({None: b""}, []))
            assert history[: len(old_history)] == old_history
            assert tables == old_tables or len(history) > len(old_history)
            self.seen[label] = tables, history
            if state:
                assert self.tables.setdefault(state.served, tables) == tables

    def best(self, label, card):
        found, filters = {}, db.Selection(label=label, device=card)
        for token in TOKENS:
            with suppress(NothingFound):
                found[token] = find_best(self.database, filters, {**CALL, "token": token}).us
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
    Machine.take_bundle: 2,
    Machine.hear_of_a_withdrawal: 2,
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
