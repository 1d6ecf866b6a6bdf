"""`diff`, `backup` and the commands that move labels, on a local database."""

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


def test_a_label_follows_its_promotions_and_rollbacks_byte_for_byte(moetune, two_sweeps):
    def prod():
        return moetune("export --label prod").out

    moetune("promote 1 --to prod --note", "week 1")
    planned = moetune("promote 2 --to prod --dry-run")
    assert planned.out.endswith("prod would have 5 rows: 1 added, 1 changed, 0 dropped\n")
    assert f"{TUNED}  {DEFAULT}" in planned.out
    assert prod() == Path("old.csv").read_text()
    said = moetune("promote 2 --to prod --replace").out
    assert said == "prod is now release 2, with 4 rows: 1 added, 1 changed, 1 dropped\n"
    assert prod() == Path("new/tuned_fmoe.csv").read_text()
    assert "serves these rows already" in moetune("promote 2 --to prod").out
    assert moetune("rollback prod").status == 0
    assert prod() == Path("old.csv").read_text()
    assert (moetune("rollback prod --to 1").status, moetune("rollback prdo").status) == (1, 2)
    entries = moetune("history --label prod --json").json()
    assert [(each["release"], each["sweep_id"], each["note"]) for each in entries] == [
        (1, 1, "week 1"),
        (2, 2, ""),
        (3, None, ""),
    ]
    assert "rolled back to release 1" in moetune("labels").out
    assert [each["label"] for each in moetune("labels --delete old --json").json()] == ["prod"]


def test_shape_filters_withdraw_and_restore_single_rows(moetune, two_sweeps):
    moetune("promote 1 2 --to prod")
    before = moetune("export --label prod").out
    said = moetune("withdraw 2 --token 64 --quant bf16 --act-type silu").out.splitlines()
    assert said[0].startswith("1 row of sweep 2 is withdrawn")
    assert said[1] == "prod is now release 2, with 5 rows: 0 added, 1 changed, 0 dropped"
    assert DEFAULT.kernel_name1 not in moetune("export --label prod").out
    assert moetune("withdraw 2 --token 3").status == 1
    moetune("restore 2 --token 64")
    assert moetune("export --label prod").out == before


def test_a_refused_promotion_exits_with_1_and_so_does_its_dry_run(moetune, database):
    database.benches.add(store_sweep(database), "slower", {})
    for flag in ("", "--dry-run"):
        ran = moetune(f"promote 1 --to prod {flag}")
        assert (ran.status, moetune("labels --json").json()) == (1, [])
        assert "the latest bench of sweep 1 was `slower`" in ran.err
    assert moetune("promote 1 --to prod --force").status == 0


def test_an_import_can_be_compared_and_be_a_labels_first_state(moetune, database):
    Path("a.csv").write_text(AITER_TABLE)
    Path("b.csv").write_text(AITER_TABLE.replace("256,16,", "256,32,"))
    moetune("import a.csv b.csv")
    assert moetune("diff import:1 a.csv --json").json() == []
    changes = moetune("diff import:1 import:2 --json").json()
    assert [each["change"] for each in changes] == ["removed", "added"]
    moetune("promote import:1 --to prod")
    assert moetune("diff label:prod a.csv --json").json() == []
    assert moetune("diff import:1 import:3").status == 2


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
