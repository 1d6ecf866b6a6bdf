"""`diff`, `promote`, `withdraw`, `restore` and `backup`, on a local database."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from moetune.db import Database, Target
from moetune.kernels.results import Decision, Device
from tests.db.old_databases import unpack
from tests.tuner import stock
from tests.tuner.simulated.backend import kernel
from tests.tuner.simulated.workbench import PLUGIN_FOLDER, environment
from tests.tuner.stock import AITER_TABLE, DEFAULT, ROUTER, SHAPE, TUNED, store_sweep

AT = SHAPE.with_token


@pytest.fixture
def two_sweeps(moetune, database):
    """The second drops 1 token, keeps 16 at another time, changes 64 and adds 128."""
    store_sweep(database, [AT(1), SHAPE, AT(64), ROUTER], label="old")
    store_sweep(database, [SHAPE, AT(64), AT(128), ROUTER], us=30.0)
    database.winners.add(2, stock.H100, Decision(AT(64), DEFAULT, 50.0, 50.0, True))
    moetune("export --sweep 1 -o old.csv")
    moetune("export --sweep 2 -o new/")


@pytest.mark.parametrize(
    "sides", ["old.csv new", "sweep:1 sweep:2", "label:old new/tuned_fmoe.csv", "old.csv sweep:2"]
)
def test_any_two_kinds_of_side_differ_alike(moetune, two_sweeps, sides):
    ran = moetune(f"diff {sides} --json")
    changes = [(each["token"], each["change"]) for each in ran.json()]
    assert (ran.status, changes) == (0, [(1, "removed"), (64, "changed"), (128, "added")])
    assert ran.json()[1].items() >= AT(64).columns().items()
    assert f"{TUNED}  {DEFAULT}" in moetune(f"diff {sides}").out


def test_a_sweep_does_not_differ_from_its_own_export(moetune, database):
    stock.store_vllm_sweep(database)
    moetune("export -o configs")
    assert moetune("diff configs sweep:1 --json").json() == []
    shutil.copytree("configs", "edited")
    file = Path("edited", stock.VLLM_FILE)
    file.write_text(file.read_text().replace('"BLOCK_SIZE_N": 128', '"BLOCK_SIZE_N": 64'))
    (change,) = moetune("diff configs edited --json").json()
    assert (change["model_dim"], change["expert"]) == (None, 8)
    assert (change["token"], change["new"]["params"]["BLOCK_SIZE_N"]) == (16, 64)


def test_two_spellings_of_one_aiter_table_do_not_differ_and_need_no_database(moetune):
    header, row = AITER_TABLE.splitlines()
    Path("a.csv").write_text(AITER_TABLE + stock.DAMAGED_ROW)
    Path("b.csv").write_text(f"gfx,{header}\ngfx950,{row}\n".replace("90.5", "80"))
    ran = moetune("diff a.csv b.csv --db a.csv")
    assert (ran.status, ran.out) == (0, "")
    assert "not compared: a.csv: line 3" in ran.err


def test_a_label_follows_its_promotions_byte_for_byte(moetune, two_sweeps):
    for sweep, table in ((2, "new/tuned_fmoe.csv"), (1, "old.csv")):
        said = moetune(f"promote {sweep} --to prod")
        assert moetune("export --label prod").out == Path(table).read_text()
    assert said.out == "prod now serves sweep 1, in place of 2\n"
    assert "sweep 1 lacks 1 of the keys that prod served" in said.err
    assert [event["sweep_id"] for event in moetune("history --json").json()] == [2, 1]


def test_a_withdrawn_sweep_still_exports_by_id_with_a_warning(moetune, two_sweeps):
    moetune("withdraw 2")
    assert moetune("export").out == Path("old.csv").read_text()
    pinned = moetune("export --sweep 2")
    assert pinned.out == Path("new/tuned_fmoe.csv").read_text()
    assert "sweep 2 is withdrawn" in pinned.err


def test_a_backup_has_what_a_copy_of_the_file_lacks(moetune, database):
    store_sweep(database)
    assert moetune("backup copies/monday.db").status == 0
    store_sweep(database, [replace(SHAPE, expert=4)])
    assert moetune("backup copies/monday.db").status == 0
    assert [path.name for path in Path("copies").iterdir()] == ["monday.db"]
    assert moetune("export --db copies/monday.db").out == moetune("export").out


def test_a_backup_replaces_only_a_backup_and_migrates_nothing(moetune):
    released = unpack(Path("moetune.db")).read_bytes()
    Path("notes.txt").write_text("mine")
    with Database("other.db"):
        for target in ("moetune.db", "notes.txt", "other.db", "."):
            assert moetune("backup", target).status == 2
    assert moetune("backup copy.db").status == 0
    assert (Path("moetune.db").read_bytes(), Path("notes.txt").read_text()) == (released, "mine")


def test_measuring_a_diff_times_both_sides_and_fails_a_slower_or_wrong_one(
    moetune, database, monkeypatch, tmp_path
):
    monkeypatch.syspath_prepend(PLUGIN_FOLDER)
    script = {"MOETUNE_SIMULATED": '{"faults": {"k4": "wrong"}}'}
    for name, value in (environment(tmp_path) | script).items():
        monkeypatch.setenv(name, value)
    target = Target("simulated", Device("sim", 8, "Simulated GPU", "simulator=1"))
    for kernels in ({1: 3, 2: 0, 4: 0, 8: 0}, {1: 0, 2: 3, 4: 4, 16: 0}):
        with database.sweeps.add(dict.fromkeys(map(AT, kernels), target), {}) as claim:
            for token, index in kernels.items():
                database.winners.add(
                    claim.sweep_id, target, Decision(AT(token), kernel(index), 1, 2, False)
                )
    moetune("export --sweep 1 -o old.csv")
    ran = moetune("diff old.csv sweep:2 --measure --json")
    assert ran.status == 1
    assert [(row["verdict"], row["old_us"], row["new_us"]) for row in ran.json()] == [
        ("ok", 116, 101),
        ("slower", 102, 117),
        ("wrong", None, None),
        ("slower", 108, 158),
        ("ok", 166, 116),
    ]
    assert moetune("diff sweep:2 sweep:2 --measure").status == 0
