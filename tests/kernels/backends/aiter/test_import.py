import pytest

from moetune.db import Origin, Selection
from moetune.kernels.errors import InputError
from moetune.kernels.matches import NothingFound
from moetune.kernels.shapes import FP4, PER_1X32
from moetune.tuner.formats.imports import import_table
from moetune.tuner.results.best import find_best
from tests.kernels.backends.aiter.tables import CK1, ONE_STAGE, SHAPE, column, exported, row, table


def best(database, token=16, **filters):
    return find_best(database, Selection(**filters), {**SHAPE.sizes(), "token": token})


def test_best_answers_from_an_import(database):
    report = import_table(database, "a.csv", table(row(), row(cu_num=304, us=20)))
    assert str(report) == "a.csv: imported 2 rows for gfx942/304, gfx950/256"
    winner = best(database, 9, device="gfx950")
    assert (winner.origin, winner.target.backend) == (Origin.IMPORTED, "aiter")
    assert (winner.candidate.kernel_name1, winner.us, winner.default_us) == (CK1, 10, None)
    assert best(database, device="gfx942").us == 20


@pytest.mark.parametrize(
    ("gfx", "cu_num", "written"),
    [("", 80, "gfx942"), (0, 256, "gfx950"), ("gfx1250", 256, "gfx1250"), (None, 228, "0")],
)
def test_a_missing_gfx_is_filled_as_aiter_fills_it(database, gfx, cu_num, written):
    import_table(database, "a.csv", table(row(gfx=gfx, cu_num=cu_num)))
    assert column(exported(database)[0], "gfx") == [written]
    assert best(database, cu_num=cu_num).us == 10


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"run_1stage": 419}, "run_1stage"),
        ({"run_1stage": ""}, "run_1stage"),
        ({"block_m": ""}, "block_m"),
        ({"block_m": 0}, "block_m"),
        ({"ksplit": 17.8}, "ksplit"),
        ({"kernelName1": ""}, "kernelName1"),
        ({"kernelName2": ""}, "kernelName2"),
        ({"kernelName2": "1.3%"}, "kernelName2"),
        ({"kernelName1": "moetune_gate_up"}, "kernelName1"),
        ({"q_type": "QuantType.per_7"}, "q_type"),
        ({"run_1stage": 1, "flat": ""}, "flat"),
        ({"run_1stage": 1, "flat": 49}, "flat"),
        ({"dispatch_policy": 3}, "dispatch_policy"),
    ],
    ids=str,
)
def test_a_damaged_row_is_named_and_the_rest_load(database, changes, field):
    report = import_table(database, "a.csv", table(row(token=1), row(**changes), row(token=2)))
    assert [(fault.source, fault.line, fault.field) for fault in report.skipped] == [
        ("a.csv", 3, field)
    ]
    assert column(exported(database)[0], "token") == ["1", "2"]


def test_a_row_that_is_cut_short_is_damaged(database):
    content = table(row(token=1), row())
    report = import_table(database, "a.csv", content[: content.rindex(b"_TypeCast")])
    assert (report.rows, [fault.line for fault in report.skipped]) == (1, [3])


def test_a_stray_number_that_aiter_never_reads_costs_no_row(database):
    report = import_table(database, "a.csv", table(row(flat=49.07)))
    assert not report.skipped
    assert "line 2: flat" in report.warnings[0]
    assert column(exported(database)[0], "flat") == ["0"]


def test_blank_names_are_sound_where_ck_tile_runs(database):
    fp4 = {"q_dtype_a": FP4, "q_dtype_w": FP4, "q_type": PER_1X32}
    content = table(row(**fp4, ksplit=2, kernelName1="", kernelName2=""))
    assert not import_table(database, "a.csv", content).skipped


def test_text_among_the_rows_is_pointed_out(database):
    content = table(row()) + b"tuned on Friday\r\n" + table(row(token=1)).splitlines()[1]
    report = import_table(database, "a.csv", content)
    assert (report.rows, report.warnings) == (2, ("a.csv: line 3: is text, not a row",))


def test_the_first_duplicate_wins_whatever_its_time(database):
    report = import_table(database, "a.csv", table(row(us=30), row(us=5)))
    assert "line 3: an earlier row" in report.warnings[0]
    assert best(database).us == 30
    assert column(exported(database)[0], "us") == ["30"]


def test_a_faster_duplicate_is_pointed_out(database):
    report = import_table(database, "a.csv", table(row(us=30), row(us=50), row(us=5)))
    assert "line 4: the earlier row is slower" in report.warnings[1]


def test_a_time_that_is_no_number_is_pointed_out(database):
    (warning,) = import_table(database, "a.csv", table(row(us1="#DIV/0!"))).warnings
    assert "line 2: us1: holds '#DIV/0!'" in warning


def test_a_row_of_an_unknown_key_never_answers_for_a_known_one(database):
    report = import_table(database, "a.csv", table(row(act_type="ActivationType.New"), row(us=7)))
    assert "line 2: moetune does not know this key" in report.warnings[0]
    assert best(database).us == 7


def test_a_fallback_row_never_serves(database):
    import_table(database, "a.csv", table(row(us=30, _tag="flydsl_fallback"), row(us=5)))
    assert best(database).us == 5


def test_a_later_import_replaces_an_earlier_one_key_by_key(database):
    import_table(database, "a.csv", table(row(us=1), row(token=32, us=2)))
    import_table(database, "b.csv", table(row(us=9)))
    assert (best(database).us, best(database, 32).us) == (9, 2)


def test_importing_twice_changes_nothing(database):
    content = table(row(), row(token=32))
    assert import_table(database, "a.csv", content).is_new
    before = database.winners.imported_rows(Selection())
    assert not import_table(database, "copy.csv", content).is_new
    assert database.winners.imported_rows(Selection()) == before


def test_a_token_count_is_never_moved(database):
    report = import_table(database, "a.csv", table(row(token=24)))
    assert "line 2: no lookup reaches" in report.warnings[0]
    assert column(exported(database)[0], "token") == ["24"]
    with pytest.raises(NothingFound):
        best(database, 24)


@pytest.mark.parametrize(
    ("flags", "written"),
    [({}, ("1", "0")), ({"xbf16": 0}, ("0", "0")), ({"xbf16": 1, "flat": 2}, ("1", "2"))],
)
def test_one_stage_flags_are_kept_or_guessed_as_in_aiter(database, flags, written):
    cells = row(kernelName1=ONE_STAGE, kernelName2="", run_1stage=1, **flags)
    import_table(database, "a.csv", table(cells))
    (found,), _ = exported(database)
    assert (found["run_1stage"], found["xbf16"], found["flat"]) == ("1", *written)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "is empty"),
        (table(SHAPE.key()), "a list of shapes is not a tuned table"),
        (table(row()).splitlines()[0], "no rows"),
        (table(row(kernelName1="moetune_gate_up")), "mixed with moetune"),
        (table(row(shared_expert_id=256)), "tuned_fhmoe.csv"),
        (table(row(max_m=384, block_m=None)), "tuned_grouped_fmoe.csv"),
    ],
    ids=["empty", "shapes", "header", "own", "fhmoe", "grouped"],
)
def test_what_is_no_aiter_table_stores_nothing(database, content, reason):
    with pytest.raises(InputError, match=f"^a.csv: .*{reason}"):
        import_table(database, "a.csv", content)
    assert not database.winners.imported_rows(Selection())
