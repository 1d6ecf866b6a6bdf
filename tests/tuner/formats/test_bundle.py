import gzip
import hashlib
import json
import sqlite3
from contextlib import closing

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from moetune.db import Database, Selection, SweepStatus, schema
from moetune.kernels.errors import InputError, MoetuneError
from moetune.kernels.results import Outcome, TrialStatus
from moetune.tuner.formats import bundle, files
from moetune.tuner.formats.bundle import import_bundle
from moetune.tuner.formats.bundle_rows import TABLES
from moetune.tuner.formats.downloads import offered
from moetune.tuner.formats.export import export
from moetune.tuner.formats.imports import import_table
from tests.db.old_databases import unpack
from tests.tuner import stock
from tests.tuner.simulated.workbench import PLUGIN_FOLDER
from tests.tuner.stock import H100, SHAPE, TUNED, store_sweep

EVERYTHING = Selection()


@pytest.fixture
def away(tmp_path):
    with Database(tmp_path / "away.db") as database:
        yield database


def content(database, format_name="bundle", filters=EVERYTHING):
    return b"".join(files.pieces(files.as_one_file(export(database, format_name, filters))))


def every_export(database):
    pins = [{}, *({"sweep_id": sweep.id} for sweep in database.sweeps.newest_first())]
    pins += [{"label": label} for label in database.labels.sweeps()]
    found = {}
    for pin in pins:
        for name, backend, _ in offered(database, Selection(**pin)):
            try:
                found[name, backend, str(pin)] = content(database, name, Selection(backend, **pin))
            except MoetuneError as refusal:
                found[name, backend, str(pin)] = str(refusal)
    return found


def dump(database):
    with closing(sqlite3.connect(database.path)) as connection:
        return list(connection.iterdump())


def sealed(lines):
    body = b"".join(lines)
    return body + b'{"sha256":"%s"}\n' % hashlib.sha256(body).hexdigest().encode()


def stock_everything(database):
    import_table(database, "table.csv", stock.AITER_TABLE)
    stock.store_vllm_sweep(database)
    database.sweeps.keep_shipped_table(store_sweep(database, label="nightly"), "shipped")
    stock.promote(database, 2)
    with database.sweeps.add({SHAPE: H100}, {"budget": 5}):
        for status in (TrialStatus.OK, TrialStatus.WRONG):
            database.trials.add(3, H100, SHAPE, stock.DEFAULT, Outcome(status))
    stock.withdraw(database, store_sweep(database, us=10.0))


def test_an_old_database_gives_the_same_exports_from_its_bundle(database, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(PLUGIN_FOLDER)
    with Database(unpack(tmp_path / "released.db")) as released:
        import_bundle(database, "b", content(released))
        assert len(every_export(released)) > 15
        assert every_export(database) == every_export(released)


def test_everything_arrives_and_twice_is_the_same_as_once(database, away):
    stock_everything(away)
    imported = import_bundle(database, "b", gzip.compress(content(away)))
    assert (list(imported.sweeps), list(imported.imports)) == ([1, 2, 3, 4], [1])
    assert every_export(database) == every_export(away)
    assert database.labels.sweeps() == away.labels.sweeps() == {"nightly": [2], "prod": [2]}
    assert [each.reviewed for each in database.labels.all()] == [False, True]
    assert database.history.entries()[0] == away.history.entries()[-1]
    assert database.sweeps.get(3).status is SweepStatus.CANCELLED
    for target, source in ((database, away), (away, database)):
        before = dump(target)
        assert not import_bundle(target, "b", content(source)).sweeps
        assert dump(target) == before


def test_an_older_sweep_arrives_under_a_new_id_and_displaces_nothing(database, away):
    stock.promote(away, store_sweep(away, [SHAPE, SHAPE.with_token(64)], us=10.0))
    stock.promote(database, store_sweep(database, us=30.0))
    assert import_bundle(database, "b", content(away)).sweeps == {1: 2}
    assert {w.shape.token: w.us for w in database.winners.find(EVERYTHING)} == {16: 30, 64: 10}
    assert database.labels.sweeps() == {"prod": [1]}
    assert content(database, None, Selection(sweep_id=2)) == content(away, None)


def test_an_older_pass_does_not_lift_a_later_failure(database, away):
    store_sweep(away)
    with database.sweeps.add({SHAPE: H100}, {}):
        database.trials.add(1, H100, SHAPE, TUNED, Outcome(TrialStatus.WRONG))
    import_bundle(database, "b", content(away))
    assert database.winners.find(EVERYTHING) == []


def test_filters_choose_whole_sweeps(database, away):
    stock_everything(away)
    imported = import_bundle(database, "b", content(away, filters=Selection(label="prod")))
    assert (imported.sweeps, imported.imports) == ({2: 2}, {})


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda whole: whole[:-200], "checksum is wrong"),
        (lambda whole: whole.replace(b"40.0", b"41.0"), "checksum is wrong"),
        (lambda whole: gzip.compress(whole)[:-20], "is damaged"),
        (lambda whole: whole.replace(b":2}", b":3}", 1), "newer moetune"),
        (lambda whole: gzip.compress(whole + b" " * 2**20), "the limit for a bundle"),
        (lambda whole: sealed(whole.splitlines(True)[:-5]), "should start here"),
    ],
)
def test_a_damaged_or_oversized_bundle_changes_nothing(database, away, monkeypatch, spoil, reason):
    monkeypatch.setattr(bundle, "MAX_BUNDLE_BYTES", 2**20)
    stock_everything(away)
    before = dump(database)
    with pytest.raises(InputError, match=f"^b: .*{reason}"):
        import_bundle(database, "b", spoil(content(away)))
    assert dump(database) == before


def test_no_bundle_is_written_that_could_not_be_read(away, monkeypatch):
    monkeypatch.setattr(bundle, "MAX_BUNDLE_BYTES", 100)
    store_sweep(away)
    with pytest.raises(MoetuneError, match="take fewer sweeps"):
        content(away)


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    with Database(tmp_path_factory.mktemp("bundle") / "db") as database:
        stock_everything(database)
        return content(database).splitlines(True)[:-1]


ODD = [None, -1, 0, 9, 2**70, 1e308, "", "{}", "\ud800", True, [], [[]], {}, {"a": 1}]


@settings(
    max_examples=12, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(st.integers(0, 999), st.integers(0, 99), st.sampled_from(ODD))
def test_a_forged_value_is_refused_or_leaves_a_readable_database(lines, tmp_path, line, cell, odd):
    rows = [at for at, text in enumerate(lines) if text.startswith(b"[")]
    at = rows[line % len(rows)]
    row = json.loads(lines[at])
    row[cell % len(row)] = odd
    forged = sealed([*lines[:at], json.dumps(row).encode() + b"\n", *lines[at + 1 :]])
    with Database(tmp_path / hashlib.sha256(forged).hexdigest()) as database:
        try:
            import_bundle(database, "b", forged)
        except InputError:
            assert not database.sweeps.newest_first()
        else:
            assert every_export(database)


def test_a_bundle_has_every_column_that_is_not_local_to_a_database():
    local = {"id", "layer", "digest", "complete", "cancel_requested", "bundle", "request_key"}
    derived = {"decisions": {"failure"}, "verdicts": {"sweep_id"}, "labels": {"release_id"}}
    # Decisions have their layers' notes, and a label has its present rows.
    others = {"layer_notes", "releases", "release_rows"}
    assert schema.metadata.tables.keys() - TABLES.keys() == others
    for name, row in TABLES.items():
        columns = set(schema.metadata.tables[name].c.keys()) - local - derived.get(name, set())
        assert columns <= set(row.__annotations__)
