import csv
import io
import json
from dataclasses import replace

import pytest

from moetune.db import Database, Selection, Target
from moetune.kernels.errors import InputError
from moetune.kernels.matches import NothingFound, SeveralMatches
from moetune.kernels.results import Decision
from moetune.kernels.table import read_rows
from moetune.tuner.formats import files
from moetune.tuner.formats.downloads import Offer, previews
from moetune.tuner.formats.export import export
from tests.db.old_databases import FIRST_RELEASE, unpack
from tests.tuner import stock
from tests.tuner.simulated.workbench import PLUGIN_FOLDER
from tests.tuner.stock import DEFAULT, H100, MI355, ROUTER, SHAPE, TUNED, store_sweep

EVERYTHING = Selection()


def content_of(written):
    (content,) = written.files.values()
    return b"".join(files.pieces(content))


def rows_of(written):
    return list(csv.DictReader(io.StringIO(content_of(written).decode())))


def test_the_moe_table_has_the_fixed_header_and_no_blank_number(database):
    store_sweep(database, [SHAPE, ROUTER])
    assert content_of(export(database, None, EVERYTHING)).decode().splitlines() == [
        "gfx,cu_num,token,model_dim,inter_dim,expert,topk,act_type,dtype,q_dtype_a,q_dtype_w,"
        "q_type,use_g1u1,doweight_stage1,block_m,ksplit,us1,kernelName1,err1,us2,kernelName2,"
        "err2,us,run_1stage,xbf16,flat,tflops,bw,use_non_temporal_load",
        "sm_90,132,16,256,128,8,2,ActivationType.Silu,torch.bfloat16,torch.bfloat16,"
        "torch.bfloat16,QuantType.No,1,0,32,2,0.0,moetune_up_wide,0.0%,0.0,moetune_down_wide,"
        "0.2%,40.0,0,0,0,0.16,39.73,1",
    ]


def test_the_router_table_has_the_fixed_header(database):
    store_sweep(database, [SHAPE, ROUTER])
    assert content_of(export(database, "router", EVERYTHING)).decode().splitlines() == [
        "gfx,cu_num,token,model_dim,expert,topk,dtype,grounded,block_m,ksplit,kernelName1,"
        "use_non_temporal_load,us",
        "sm_90,132,16,256,8,2,torch.float32,1,32,2,moetune_up_wide,1,40.0",
    ]


def test_a_table_holds_every_device_and_default_and_reads_back(database, tmp_path):
    store_sweep(database, [SHAPE.with_token(128), SHAPE])
    store_sweep(database, target=MI355, winner=DEFAULT)
    rows = read_rows(files.save(export(database, None, EVERYTHING), tmp_path / "table.csv"))
    assert [(row.gfx, row.shape.token, row.candidate) for row in rows] == [
        ("gfx950", 16, DEFAULT),
        ("sm_90", 16, TUNED),
        ("sm_90", 128, TUNED),
    ]


def test_of_two_workloads_with_one_key_the_newest_is_written_with_a_warning(database):
    store_sweep(database, us=10.0)
    store_sweep(database, [replace(SHAPE, shared_experts=1)], us=30.0)
    written = export(database, None, EVERYTHING)
    assert [row["us"] for row in rows_of(written)] == ["30.0"]
    assert "the newest is written (shared_experts=1)" in written.warnings[0]


@pytest.mark.parametrize("token", [16, 64])
def test_two_cards_that_a_table_cannot_tell_apart_never_share_one(database, token):
    store_sweep(database, us=10.0)
    h200 = Target("triton", replace(H100.device, name="H200"))
    store_sweep(database, [SHAPE.with_token(token)], h200, us=30.0)
    with pytest.raises(SeveralMatches) as several:
        export(database, None, EVERYTHING)
    assert several.value.choices == ({"device": "H200"}, {"device": "NVIDIA H100"})
    tables = [export(database, None, Selection(**each)) for each in several.value.choices]
    assert [[row["us"] for row in rows_of(table)] for table in tables] == [["30.0"], ["10.0"]]


@pytest.mark.parametrize(
    "pin", [Selection(sweep_id=1), Selection(label="v1"), Selection(software="triton=3.6.0")]
)
@pytest.mark.parametrize("format_name", ["tuned_fmoe", "router", "trials"])
def test_a_pinned_export_keeps_its_bytes(database, format_name, pin):
    store_sweep(database, [SHAPE, ROUTER], label="v1")
    before = content_of(export(database, format_name, pin))
    upgraded = Target("triton", replace(H100.device, software="triton=3.8.0"))
    store_sweep(database, [SHAPE, ROUTER], upgraded, us=20.0)
    assert content_of(export(database, format_name, pin)) == before
    assert content_of(export(database, format_name, EVERYTHING)) != before


def test_merged_rows_only_fill_other_keys(database):
    old = store_sweep(database, [SHAPE, SHAPE.with_token(64)], us=10.0)
    table = content_of(export(database, None, Selection(sweep_id=old)))
    new = Selection(sweep_id=store_sweep(database, us=30.0))
    rows = rows_of(export(database, None, new, merge=[("old.csv", table)]))
    assert [(row["token"], row["us"]) for row in rows] == [("16", "30.0"), ("64", "10.0")]
    with pytest.raises(InputError, match=r"theirs\.csv: line 2: only moe rows for moetune's own"):
        export(database, None, new, merge=[("theirs.csv", stock.AITER_TABLE.encode())])


def test_trials_include_failures_and_hold_no_formula(database):
    store_sweep(database, winner=replace(TUNED, params=(("warps", 4),)))
    default, broken, tuned = rows_of(export(database, "trials", EVERYTHING))
    assert (default["backend"], default["status"], default["us"]) == ("triton", "ok", "50.0")
    assert (broken["status"], broken["us"], broken["reason"]) == ("wrong", "", f"'{stock.REASON}")
    assert json.loads(tuned["params"]) == {"warps": 4}
    assert {name: tuned[name] for name in SHAPE.columns()} == {
        name: str(value) for name, value in SHAPE.columns().items()
    }


def test_a_file_never_holds_several_backends(database):
    store_sweep(database)
    stock.store_vllm_sweep(database)
    for format_name in (None, "trials"):
        with pytest.raises(SeveralMatches) as several:
            export(database, format_name, EVERYTHING)
        assert several.value.choices == ({"backend": "triton"}, {"backend": "vllm"})
    assert list(export(database, "vllm", EVERYTHING).files) == [stock.VLLM_FILE]
    assert len(rows_of(export(database, "tuned_fmoe", EVERYTHING))) == 1


@pytest.mark.parametrize("format_name", [None, "tuned_fmoe", "router", "vllm", "trials"])
def test_no_rows_is_an_error(database, format_name):
    store_sweep(database, [SHAPE, ROUTER])
    with pytest.raises(NothingFound, match="label=absent"):
        export(database, format_name, Selection(label="absent"))


def test_each_backend_offers_its_own_files(database):
    aiter = Target("aiter", MI355.device)
    sweep = store_sweep(database, target=aiter)
    database.winners.add(sweep, aiter, Decision(SHAPE, TUNED, 30.0, 50.0, False, patched=True))
    store_sweep(database, [ROUTER])
    assert [preview.offer for preview in previews(database, EVERYTHING)] == [
        Offer("tuned_fmoe", "aiter"),
        Offer("tuned_fmoe", "aiter", patched=True),
        Offer("router", "triton"),
        Offer("trials", "aiter"),
        Offer("trials", "triton"),
    ]


@pytest.mark.parametrize(
    ("name", "format_name", "backend"),
    [
        ("tuned_fmoe.csv", None, "cpu"),
        ("tuned_router.csv", "router", None),
        ("trials.csv", "trials", "simulated"),
    ],
)
def test_the_first_releases_database_exports_the_bytes_that_it_did(
    tmp_path, monkeypatch, name, format_name, backend
):
    monkeypatch.syspath_prepend(PLUGIN_FOLDER)
    with Database(unpack(tmp_path / "released.db")) as database:
        written = export(database, format_name, Selection(backend))
        assert content_of(written) == (FIRST_RELEASE / name).read_bytes()


@pytest.mark.parametrize(
    ("peer_us", "warned", "advised_against"),
    [((45.0, 39.9), False, False), ((80.0, 30.0), True, False), ((41.0, 30.0), True, True)],
)
def test_losing_to_the_engines_own_kernels_is_said(database, peer_us, warned, advised_against):
    shapes = [SHAPE, SHAPE.with_token(64)]
    store_sweep(database, shapes)
    for shape, us in zip(shapes, peer_us, strict=True):
        decision = Decision(shape, TUNED, 40.0, 50.0, False, noise=0.01, peer="Marlin", peer_us=us)
        database.winners.add(1, H100, decision)
    written = export(database, None, EVERYTHING)
    assert ("(Marlin) are faster, so do not deploy" in written.warnings[0]) == warned
    assert written.install.startswith("Do not deploy it") == advised_against


def test_trials_gain_a_rare_column_only_where_a_shape_sets_it(database):
    store_sweep(database)
    store_sweep(database, [replace(SHAPE, extra_routes=1)])
    assert "extra_routes" not in rows_of(export(database, "trials", Selection(sweep_id=1)))[0]
    routes = [row["extra_routes"] for row in rows_of(export(database, "trials", EVERYTHING))]
    assert routes == [*"000111"]


def test_what_a_later_sweep_notes_of_a_layer_leaves_an_earlier_export_alone(database):
    pinned = Selection(sweep_id=stock.store_vllm_sweep(database))
    before = content_of(export(database, None, pinned))
    notes = database.winners.find(Selection("vllm"))[0].layer_notes.replace(": 32", ": 256")
    database.sweeps.keep_layer_notes(stock.VLLM, SHAPE, notes)
    assert content_of(export(database, None, pinned)) == before


def test_migration_gives_old_winners_their_layers_notes(tmp_path):
    with Database(unpack(tmp_path / "released.db")) as database:
        (winner,) = database.winners.find(Selection(sweep_id=3))
    assert winner.layer_notes == f"notes on {winner.shape.model_dim}"
