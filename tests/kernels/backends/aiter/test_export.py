from dataclasses import replace

import pytest

from moetune.db import Selection, Target
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError
from moetune.kernels.matches import NothingFound, SeveralMatches
from moetune.kernels.results import Decision, Device
from moetune.kernels.shapes import FP4, GELU, PER_1X32, SITUV2
from moetune.kernels.table import FMOE_HEADER
from moetune.tuner.formats.imports import import_table
from tests.kernels.backends.aiter.tables import (
    CK1,
    CK2,
    ONE_STAGE,
    SHAPE,
    column,
    exported,
    row,
    table,
)

MI355 = Device("gfx950", 256, "MI355X", "torch=2.10 aiter=0.2@ab")
TUNED = Candidate(CK1, CK2, 32)
HEURISTIC = Candidate(block_m=64, params=(("heuristic", True),))
FALLBACK = {"_tag": "flydsl_fallback"}


def swept(database, winners, *, device=MI355, shipped=None, patched=None):
    """Stores a sweep whose winners, by shape, each took 1 µs."""
    target = Target("aiter", device)
    with database.sweeps.add(dict.fromkeys(winners, target), {}) as claim:
        if shipped:
            database.sweeps.keep_shipped_table(claim.sweep_id, shipped.decode())
        for is_patched, chosen in enumerate((winners, patched or {})):
            for shape, candidate in chosen.items():
                is_default = candidate == HEURISTIC
                decision = Decision(shape, candidate, 1.0, 2.0, is_default, (), bool(is_patched))
                database.winners.add(claim.sweep_id, target, decision)


def test_a_measured_row_has_the_fixed_header_and_no_blank_number(database):
    flat = Candidate(ONE_STAGE, block_m=32, params=(("flat", 1),))
    swept(database, {SHAPE: TUNED, SHAPE.with_token(1): flat})
    (one_stage, two_stages), written = exported(database)
    assert tuple(one_stage) == FMOE_HEADER
    assert [name for name, cell in one_stage.items() if not cell] == ["kernelName2"]
    assert [one_stage[name] for name in ("run_1stage", "xbf16", "flat")] == ["1", "1", "1"]
    assert (two_stages["kernelName2"], two_stages["run_1stage"]) == (CK2, "0")
    assert written.install_line("/t.csv").endswith("export AITER_CONFIG_FMOE=/t.csv")
    assert not written.warnings


def test_measured_rows_outrank_imported_merged_and_shipped_ones_in_that_order(database):
    def rows(count, us):
        return table(*(row(token=16 << power, us=us) for power in range(count)))

    swept(database, {SHAPE: TUNED}, shipped=rows(5, us=5))
    import_table(database, "a.csv", rows(2, us=2))
    found, written = exported(database, merge=[("b", rows(3, us=3)), ("c", rows(4, us=4))])
    assert column(found, "us") == ["1.0", "2", "3", "4", "5"]
    assert "3 rows are imported or merged" in written.warnings[0]
    assert column(exported(database, shipped=False)[0], "us") == ["1.0", "2"]


def test_where_the_heuristic_won_no_source_supplies_a_row(database):
    rows = table(row(), row(**FALLBACK), row(token=32))
    swept(database, {SHAPE: HEURISTIC}, shipped=rows)
    import_table(database, "a.csv", rows)
    assert column(exported(database, merge=[("b", rows)])[0], "token") == ["32"]


def test_a_table_of_no_rows_is_an_error(database):
    swept(database, {SHAPE: HEURISTIC})
    with pytest.raises(NothingFound, match="heuristic won everywhere"):
        exported(database)


def test_a_fallback_row_stays_only_with_the_row_that_it_stands_in_for(database):
    older = [row(token=token, **tag) for token in (1, 2) for tag in ({}, FALLBACK)]
    import_table(database, "a.csv", table(*older))
    import_table(database, "b.csv", table(row(token=2)))
    found, _ = exported(database)
    assert [(r["token"], r["_tag"]) for r in found] == [
        ("2", ""),
        ("1", ""),
        ("1", FALLBACK["_tag"]),
    ]


def test_a_row_for_any_gfx_gives_way_to_a_measured_one(database):
    import_table(database, "a.csv", table(row(cu_num=228)))
    swept(database, {SHAPE: TUNED}, device=replace(MI355, arch="gfx942", cu_num=228))
    assert column(exported(database)[0], "gfx") == ["gfx942"]


def test_a_device_filter_narrows_the_shipped_rows_too(database):
    swept(database, {SHAPE: TUNED}, shipped=table(row(token=1), row(cu_num=304)))
    assert len(exported(database)[0]) == 3
    for filters in (Selection(cu_num=256), Selection(device="mi355x")):
        assert column(exported(database, filters)[0], "cu_num") == ["256", "256"]


def test_a_damaged_row_of_a_merged_or_shipped_table_is_reported(database):
    damaged = table(row(token=1), row(token=2, run_1stage=419))
    swept(database, {SHAPE: TUNED}, shipped=damaged)
    found, written = exported(database, merge=[("b.csv", damaged)])
    assert column(found, "token") == ["16", "1"]
    assert ["line 3: run_1stage" in warning for warning in written.warnings[:2]] == [True, True]
    with pytest.raises(InputError, match="own kernels"):
        exported(database, merge=[("own.csv", table(row(kernelName1="moetune_gate_up")))])


@pytest.mark.parametrize("other", ["aiter=0.2@cd", "aiter=0.2@ab AITER_FLYDSL_FORCE=0"])
def test_rows_measured_on_different_aiters_never_share_a_file(database, other):
    swept(database, {SHAPE: TUNED}, shipped=table(row(token=1)))
    swept(database, {SHAPE.with_token(32): TUNED}, device=replace(MI355, software=other))
    with pytest.raises(SeveralMatches) as several:
        exported(database)
    assert several.value.choices == ({"software": other}, {"software": MI355.software})
    assert column(exported(database, Selection(software=other))[0], "token") == ["32"]


def test_another_torch_is_the_same_aiter(database):
    swept(database, {SHAPE: TUNED})
    newer = replace(MI355, software=MI355.software.replace("2.10", "2.11"))
    swept(database, {SHAPE.with_token(32): TUNED}, device=newer)
    assert len(exported(database)[0]) == 2


def test_every_variable_that_the_rows_need_is_printed(database):
    shapes = [SHAPE.with_quant("mxfp4_a8"), replace(SHAPE.with_quant("mxfp4"), act_type=SITUV2)]
    device = replace(MI355, software=f"{MI355.software} AITER_FLYDSL_FORCE=0")
    swept(database, dict.fromkeys(shapes, TUNED), device=device)
    settings = "AITER_BF16_FP8_MOE_BOUND=0 AITER_FLYDSL_FORCE=0 AITER_SITUV2_A4W4=1"
    assert exported(database)[1].install.endswith(settings)


def test_a_key_where_the_heuristic_won_needs_its_variable_too(database):
    shape = SHAPE.with_quant("mxfp4_a8")
    swept(database, {shape: HEURISTIC, shape.with_token(1024): TUNED})
    assert exported(database)[1].install.endswith("AITER_BF16_FP8_MOE_BOUND=0")


@pytest.mark.parametrize(
    ("winners", "shipped", "warning"),
    [
        ({SHAPE: TUNED}, [row(act_type=GELU)], "the silu row captures the gelu lookup"),
        ({SHAPE: HEURISTIC}, [row(act_type=GELU)], "gelu row captures the silu lookup"),
        ({SHAPE.with_token(131072): HEURISTIC}, [row(token=32768)], "32768 tokens captures"),
        ({replace(SHAPE, ep=8): TUNED}, [row()], "dummy slot"),
        ({SHAPE: TUNED}, [row(gfx="gfx1250")], "gfx1250 and gfx950"),
        ({SHAPE: TUNED}, [row(token=1), row(token=1, act_type=GELU)], None),
    ],
)
def test_a_lookup_that_would_go_astray_is_warned_of(database, winners, shipped, warning):
    swept(database, winners, shipped=table(*shipped))
    warnings = exported(database)[1].warnings
    assert [warning in text for text in warnings] == [True] * bool(warning)


def test_imported_rows_that_a_newer_dispatcher_overrides_are_warned_of(database):
    import_table(database, "a.csv", table(row(q_dtype_a=FP4, q_dtype_w=FP4, q_type=PER_1X32)))
    (warning,) = exported(database)[1].warnings
    assert "AITER_FLYDSL_FORCE=0" in warning


def test_only_a_patched_export_holds_what_needs_the_patch(database):
    faster = replace(TUNED, use_non_temporal_load=True, params=(("dispatch_policy", 2),))
    swept(database, {SHAPE: replace(TUNED, block_m=64)}, patched={SHAPE: faster})
    (stock,), plain = exported(database)
    (patched,), written = exported(database, patched=True)
    assert (stock["block_m"], tuple(stock)) == ("64", FMOE_HEADER)
    extras = {"use_non_temporal_load": "1", "dispatch_policy": "2", "extra_tile": "0"}
    assert {name: patched[name] for name in patched.keys() - stock.keys()} == extras
    assert ("aiter_patch.apply" in written.install, "patch" in plain.install) == (True, False)


def test_an_imported_extra_tile_stays_out_of_a_plain_export(database):
    import_table(database, "a.csv", table(row(extra_tile=1), row(token=1, dispatch_policy=1)))
    found, written = exported(database)
    assert column(found, "token") == ["1"]
    assert "2 rows are from a patched table" in written.warnings[0]
    assert column(exported(database, patched=True)[0], "extra_tile") == ["1", "0"]


UNKNOWN_ROWS = [
    row(token=1, nt=1, watts=310.5, kernelName3="third"),
    row(token=1, act_type="ActivationType.Mish"),
    row(token=1, q_type="QuantType.per_256x128", q_dtype_w="torch.float6_e2m3fn"),
    row(token=2, kernelName1=ONE_STAGE, kernelName2="", run_1stage=1, flat=4, us="", err1=""),
    row(token=4, kernelName1="next_years_layer", kernelName2="", ksplit=-1),
]


@pytest.mark.parametrize("source", ["shipped", "imported", "merged"])
@pytest.mark.parametrize("cells", UNKNOWN_ROWS)
def test_what_moetune_does_not_know_is_exported_as_it_came(database, source, cells):
    content = table(cells)
    swept(database, {SHAPE: TUNED}, shipped=content if source == "shipped" else None)
    if source == "imported":
        import_table(database, "a.csv", content)
    (_, found), _ = exported(database, merge=[("a.csv", content)] * (source == "merged"))
    assert {name: found[name] for name in cells} == {name: str(c) for name, c in cells.items()}


def test_a_measured_row_has_0_in_the_numeric_columns_of_others(database):
    swept(database, {SHAPE: TUNED}, shipped=table(row(token=1, nt=1, note="mine", ep=2)))
    (measured, _), written = exported(database)
    assert (measured["nt"], measured["note"], measured["ep"]) == ("0", "", "1")
    assert not written.warnings


def test_a_stock_winners_non_temporal_loads_go_into_the_nt_column(database):
    streaming = replace(TUNED, use_non_temporal_load=True)
    block_fp8 = SHAPE.with_quant("fp8_block")
    swept(database, {block_fp8: streaming, block_fp8.with_token(32): TUNED})
    found, written = exported(database)
    assert (tuple(found[0]), column(found, "nt")) == ((*FMOE_HEADER, "nt"), ["1", "0"])
    import_table(database, "a.csv", written.files["tuned_fmoe.csv"])
    assert database.winners.imported_rows(Selection())[0].candidate == streaming
    assert not exported(database)[1].warnings


def test_a_name_that_looks_like_a_formula_stays_text(database):
    import_table(database, "a.csv", table(row(kernelName1="=1+1", err1="@x", _tag="+tag")))
    (found,), _ = exported(database)
    assert (found["kernelName1"], found["err1"], found["_tag"]) == ("'=1+1", "0", "'+tag")
