from dataclasses import replace

import pytest

from moetune.db import Origin, Selection, Target
from moetune.kernels.errors import InputError
from moetune.kernels.matches import NothingFound, SeveralMatches
from moetune.kernels.results import Device
from moetune.kernels.shapes import FP8_FNUZ, GELU, MoeShape
from moetune.tuner.formats.imports import import_table
from moetune.tuner.results.best import find_best
from tests.tuner import stock
from tests.tuner.stock import CALL, H100, MI355, ROUTER, SHAPE, VLLM, store_sweep


def best(database, filters=None, **columns):
    return find_best(database, filters or Selection(), {**CALL, **columns})


@pytest.mark.parametrize(
    ("target", "token", "bucket"),
    [(H100, 9, 16), (H100, 16, 16), (H100, 65, 128), (VLLM, 40, 16), (VLLM, 5000, 128)],
)
def test_a_call_is_served_from_its_backends_bucket(database, target, token, bucket):
    store_sweep(database, [SHAPE, SHAPE.with_token(128)], target)
    assert best(database, token=token).shape.token == bucket


def test_a_backend_that_rounds_up_has_no_nearest_row(database):
    store_sweep(database, [SHAPE, SHAPE.with_token(128)])
    with pytest.raises(NothingFound) as miss:
        best(database, token=17)
    assert miss.value.nearby[0].startswith("token=16,128 model_dim=256 inter_dim=128")


def test_a_miss_lists_the_nearest_layer_first(database):
    store_sweep(database, [replace(SHAPE, model_dim=width) for width in (8192, 512, 32)])
    with pytest.raises(NothingFound) as miss:
        best(database)
    widths = [line.split()[1] for line in miss.value.nearby]
    assert widths == ["model_dim=512", "model_dim=32", "model_dim=8192"]


def test_the_newest_decision_serves_and_not_the_fastest(database):
    upgraded = Target("triton", replace(H100.device, software="triton=3.8.0"))
    first = store_sweep(database, us=10.0, label="before")
    store_sweep(database, target=upgraded, us=45.0)
    assert best(database).us == 45.0
    pins = Selection(sweep_id=first), Selection(label="before"), Selection(software="triton=3.6.0")
    assert [best(database, pin).us for pin in pins] == [10.0] * 3


def test_a_measurement_outranks_a_newer_import(database):
    shape = MoeShape(**stock.AITER_CALL).with_quant("mxfp4")
    store_sweep(database, [shape], Target("aiter", Device("gfx950", 256, "MI355X", "aiter=1")))
    import_table(database, "table.csv", stock.AITER_TABLE)
    assert best(database, **stock.AITER_CALL).origin is Origin.MEASURED


@pytest.mark.parametrize(
    ("other", "target", "choices"),
    [
        (SHAPE, VLLM, [{"backend": "vllm"}, {"backend": "triton"}]),
        (SHAPE.with_quant("mxfp4"), H100, [{"quant": "mxfp4"}, {"quant": "bf16"}]),
        (replace(SHAPE, act_type=GELU), H100, [{"act_type": GELU}, {"act_type": SHAPE.act_type}]),
        (
            SHAPE,
            MI355,
            [{"device": t.device.name, "cu_num": t.device.cu_num} for t in (MI355, H100)],
        ),
    ],
)
def test_each_listed_choice_picks_one_match(database, other, target, choices):
    sweeps = [store_sweep(database), store_sweep(database, [other], target)]
    with pytest.raises(SeveralMatches) as several:
        best(database)
    assert list(several.value.choices) == choices
    for choice, sweep in zip(choices, reversed(sweeps), strict=True):
        columns = {name: choice.pop(name) for name in ("quant", "act_type") if name in choice}
        assert best(database, Selection(**choice), **columns).sweep_id == sweep


def test_a_clamped_and_a_plain_aiter_row_both_serve_and_can_each_be_asked_for(database):
    aiter, plain = Target("aiter", MI355.device), SHAPE.with_quant("fp8_block")
    for shape in (plain, replace(plain, swiglu_limit=10.0)):
        stock.promote(database, store_sweep(database, [shape], aiter))
    prod = Selection(label="prod")
    with pytest.raises(SeveralMatches) as several:
        best(database, prod)
    assert [best(database, prod, **each).sweep_id for each in several.value.choices] == [2, 1]


def test_quant_finds_either_fp8_flavour_and_columns_take_any_spelling(database):
    fnuz = replace(SHAPE.with_quant("fp8_token"), q_dtype_a=FP8_FNUZ, q_dtype_w=FP8_FNUZ)
    store_sweep(database, [SHAPE, fnuz])
    assert best(database, quant="fp8_token").shape == fnuz
    assert best(database, q_dtype_w="bf16", act_type="silu").shape == SHAPE


def test_a_rank_with_fewer_experts_than_topk_is_found_without_its_ep(database):
    store_sweep(database, [replace(SHAPE, expert=4, topk=8, ep=64)])
    assert best(database, expert=4, topk=8).shape.ep == 64


def test_routers_and_moe_shapes_do_not_answer_for_each_other(database):
    store_sweep(database, [ROUTER])
    assert best(database, Selection(kind="router"), inter_dim=None).shape == ROUTER
    with pytest.raises(NothingFound):
        best(database)


@pytest.mark.parametrize(
    ("field", "value"),
    [("token", 0), ("topk", 9), ("quant", "int3"), ("dtype", "float128"), ("grounded", 1)],
)
def test_bad_input_names_its_field(database, field, value):
    with pytest.raises(InputError) as refusal:
        best(database, **{field: value})
    assert refusal.value.field == field
