"""What a bundle does to a database that has results of its own, or an earlier copy of its."""

import time
from dataclasses import replace

import pytest

from moetune.db import Action, Check, Database, Refused, Selection, Subject, SweepStatus, Target
from moetune.kernels.errors import InputError
from moetune.kernels.results import Decision, Outcome, Timing, TrialStatus
from moetune.tuner.formats import bundle, files
from moetune.tuner.formats.export import export
from moetune.tuner.formats.imports import import_table
from moetune.tuner.formats.private_paths import without_folders
from moetune.tuner.results.best import find_best
from moetune.tuner.results.row_filters import part_of
from tests.tuner import stock
from tests.tuner.stock import CALL, DEFAULT, H100, SHAPE, TUNED, promote, store_sweep, withdraw

OTHER = SHAPE.with_token(64)


@pytest.fixture
def away(tmp_path):
    with Database(tmp_path / "away.db") as database:
        yield database


def bundled(database, **filters):
    return b"".join(
        files.pieces(files.as_one_file(export(database, "bundle", Selection(**filters))))
    )


def carry(source, target, **filters):
    return bundle.import_bundle(target, "b.jsonl", bundled(source, **filters))


def served(database, label="prod"):
    return {w.shape.token: w.sweep_id for w in database.winners.find(Selection(label=label))}


def check(database, failure):
    return database.bars.record([Check(H100, SHAPE, TUNED, failure)], time.time(), "ada")


@pytest.mark.parametrize("by_hand", [True, False])
def test_a_bundle_moves_no_label_that_exists(database, away, by_hand):
    store_sweep(database, label="prod")
    if by_hand:
        promote(database, 1)
    history = database.history.entries()
    store_sweep(away, [SHAPE, OTHER], label="prod")
    (warning,) = bundle.warnings(carry(away, database))
    assert warning.startswith("prod exists here")
    assert (served(database), database.history.entries()) == ({16: 1}, history)


def test_a_later_withdrawal_travels_once_and_a_restoration_does_not(database, away):
    for _ in range(2):
        promote(away, store_sweep(away, [SHAPE, OTHER]))
    carry(away, database)
    away.history.set_withdrawn(Subject("sweep", 2), True, part=part_of({"token": 64}))
    carry(away, database)
    assert served(database) == {16: 2, 64: 1}
    withdraw(away, 2)
    assert bundle.news(carry(away, database, label="prod")) == ["a withdrawal from sweep 2"]
    assert served(database) == served(database, None) == {16: 1, 64: 1}
    assert database.history.entries("prod")[-1].action is Action.BUNDLE
    withdrawn = bundled(away)
    withdraw(away, 2, False)
    carry(away, database)
    assert served(database) == {16: 1, 64: 1}
    withdraw(database, 2, False)
    bundle.import_bundle(database, "b.jsonl", withdrawn)
    assert served(database) == {16: 2, 64: 2}


def test_a_resumed_sweep_is_completed_and_not_doubled(database, away):
    passed = Outcome(TrialStatus.OK, (Timing(30.0),))
    with away.sweeps.add({SHAPE: H100, OTHER: H100}, {}):
        for shape in (SHAPE, OTHER):
            early = bundled(away)
            bundle.import_bundle(database, "b.jsonl", early)
            away.trials.add(1, H100, shape, TUNED, passed)
            away.winners.add(1, H100, Decision(shape, TUNED, 30.0, 50.0, False))
        carry(away, database)
        away.sweeps.set_status(1, SweepStatus.DONE)
    assert carry(away, database).grown == [1]
    assert not bundle.news(bundle.import_bundle(database, "b.jsonl", early))
    (sweep,) = database.sweeps.newest_first()
    assert replace(sweep, bundle=None) == away.sweeps.get(1)
    assert len(database.trials.page(Selection(), limit=9)) == len(served(database, None)) == 2


def test_a_labels_bundle_has_the_failed_checks_of_sweeps_that_it_leaves_out(database, away):
    promote(away, store_sweep(away, [SHAPE, OTHER]))
    with away.sweeps.add({SHAPE: H100}, {}):
        away.trials.add(2, H100, SHAPE, TUNED, Outcome(TrialStatus.WRONG))
    assert carry(away, database, label="prod").sweeps == {1: 1}
    assert served(database) == served(database, None) == {64: 1}
    assert carry(away, database).failures == 0
    withdraw(database, 2)
    assert served(database) == {16: 1, 64: 1}


def test_a_pass_travels_only_to_lift_a_failure_that_it_came_after(database, away):
    promote(database, store_sweep(database))
    store_sweep(away, winner=DEFAULT)
    check(away, "wrong: NaN")
    carry(away, database)
    assert served(database) == {}
    check(away, None)
    check(database, "wrong: NaN again")
    carry(away, database)
    assert served(database) == {}
    carry(database, away)
    check(away, None)
    carry(away, database)
    assert served(database) == {16: 1}


def bench(verdict):
    setting = {"model": "/models/m", "engine": "vllm", "side_by_side": True, "seconds": 1}
    timed = {"verdict": verdict, "gain": {}, "created_at": "2026-01-01T00:00:00Z"}
    return {**setting, **timed, "entrants": [{"name": "stock", "role": "baseline", "batches": []}]}


def test_a_bench_made_after_the_first_bundle_travels_once_and_promote_reads_it(database, away):
    store_sweep(away)
    carry(away, database)
    away.benches.add(1, "slower", bench("slower"))
    assert [carry(away, database).benches for _ in range(2)] == [1, 0]
    assert database.benches.of_sweep(1)[0].content["model"] == "m"
    with pytest.raises(Refused, match="was `slower`"):
        promote(database, 1)


def test_an_earlier_bench_that_arrives_late_lifts_no_refusal(database, away):
    store_sweep(away)
    carry(away, database)
    away.benches.add(1, "faster", bench("faster"))
    database.benches.add(1, "slower", bench("slower"))
    assert carry(away, database).benches == 1
    with pytest.raises(Refused, match="was `slower`"):
        promote(database, 1)


@pytest.mark.parametrize("verdict", ["fine", "faster"])
def test_a_bench_whose_verdict_is_unknown_or_not_its_own_is_refused(database, away, verdict):
    away.benches.add(store_sweep(away), verdict, bench("slower"))
    with pytest.raises(InputError, match="verdict"):
        carry(away, database)
    assert database.sweeps.newest_first() == []


def test_a_plug_ins_sweep_breaks_no_lookup_where_the_plug_in_is_missing(database, away):
    store_sweep(database)
    store_sweep(away, target=Target("toy", H100.device))
    assert "the backend toy is not installed" in next(bundle.warnings(carry(away, database)))
    assert find_best(database, Selection(), CALL).sweep_id == 1
    for format_name in (None, "tuned_fmoe"):
        assert export(database, format_name, Selection()).files


def test_a_bundle_holds_no_absolute_path(away):
    import_table(away, "/home/ada/my tables/a.csv", stock.AITER_TABLE)
    origin = {"command": "moetune sweep '/home/ada/my models/m.json' --baseline=/home/ada/b.csv"}
    with away.sweeps.add({SHAPE: H100}, {"origin": origin}, warnings=["/home/ada/b.csv: no row"]):
        crash = Outcome(TrialStatus.CRASHED, reason='File "/home/ada/k.py", line 3')
        away.trials.add(1, H100, SHAPE, TUNED, crash)
    content = bundled(away)
    assert [word for word in (b"ada", b"my ") if word in content] == []
    assert b"moetune sweep 'm.json' --baseline=b.csv" in content


@pytest.mark.parametrize(
    "text",
    ["Qwen/Qwen3-30B", "http://host:8000/v1/x", "3 TB/s", "a / b", "./m/config.json", "~/a/b"],
)
def test_what_is_no_absolute_path_is_left_alone(text):
    assert without_folders({"source": [text]}) == {"source": [text]}
