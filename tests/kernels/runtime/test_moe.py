import subprocess
import sys
from pathlib import Path

import pytest
import torch

from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError
from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.cpu import moe as cpu_moe
from moetune.kernels.ops.moe.layer import MoeLaunch
from moetune.kernels.ops.moe.plans import MoePlan, require_runnable
from moetune.kernels.ops.moe.specs import LayerSpec
from moetune.kernels.quant import dequantize_weight, round_activations
from moetune.kernels.reference import Numerics, activate, moe_reference
from moetune.kernels.runtime import Activation, Scales, fused_moe
from moetune.kernels.runtime.tables import SHIPPED
from moetune.kernels.shapes import SWIGLU, MoeShape
from moetune.kernels.specs import ACTIVATIONS
from moetune.kernels.table import read_rows
from tests.kernels.runtime.tables import write_table
from tests.support.layers import QUANTS, Layer, in_quant, in_whole_blocks, plan

RELEASED = Path(__file__).parents[2] / "data/releases/3b2f505/shipped_fmoe.csv"
SHAPE = MoeShape(3, 128, 128, 4, 2)
TUNED = plan("swap_t32x64x128_w4_s2", "swap_t32x128x128_w4_s2_reduce", ksplit=2)
ATOMIC = plan("swap_t32x64x128_w4_s2", "swap_t32x128x128_w4_s2_atomic", ksplit=2)


@pytest.fixture
def layer(device):
    return Layer(SHAPE, device)


@pytest.fixture
def launched(monkeypatch):
    plans, run = [], MoeLaunch.run
    monkeypatch.setattr(MoeLaunch, "run", lambda call: plans.append(call.plan) or run(call))
    return plans


@pytest.fixture
def table(tmp_path, layer):
    def write(token=4, candidate=None, **cells):
        row = SHAPE.with_token(token), candidate or TUNED.candidate()
        return write_table(tmp_path / "tuned.csv", layer.inputs.x.device, row, **cells)

    return write


@pytest.mark.parametrize("quant", QUANTS)
def test_plain_and_prepared_weights_need_no_table(device, quant):
    layer = Layer(in_quant(SHAPE, quant), device)
    assert layer.error(layer.run()) < 0.02
    alone = {"quant": None, "w1_scale": None, "w2_scale": None}
    assert layer.error(layer.run(**layer.prepared(), **alone)) < 0.02


@pytest.mark.parametrize("quant", ["nvfp4_w", "int4_w/64z"])
def test_weights_that_were_prepared_for_hopper(device, monkeypatch, quant):
    monkeypatch.setattr("moetune.kernels.runtime.weights.prepacks", lambda *_: True)
    layer = Layer(in_quant(SHAPE.with_token(1), quant), device)
    prepared = layer.prepared()
    assert prepared["w1"].operand.data.dtype == torch.int32
    assert layer.error(layer.run(**prepared)) < 0.006


@pytest.mark.parametrize("quant", QUANTS)
def test_cpu_tensors_run_without_the_interpreter(quant):
    shape = in_whole_blocks(in_quant(MoeShape(5, 128, 192, 4, 2, SWIGLU, ep=2), quant))
    layer = Layer(shape, "cpu", biased=True)
    assert layer.error(layer.run(**layer.prepared())) < 0.02


@pytest.mark.parametrize("token", [1, 3])
@pytest.mark.parametrize("kernels", ["triton", "cpu"])
def test_each_stage_clips_at_its_own_static_scale(request, tmp_path, kernels, token):
    device = request.getfixturevalue("device") if kernels == "triton" else "cpu"
    layer = Layer(MoeShape(token, 128, 128, 1, 1).with_quant("fp8_tensor"), device)
    (_, w1, w2, *scales, _, _), x = layer.weights, layer.inputs.x
    first, second = (
        each._replace(input_scale=x.new_tensor(largest / 448, dtype=torch.float32))
        for each, largest in zip(scales, (1.5, 0.3), strict=True)
    )
    rows = x
    for weight, scale in ((w1, first), (w2, second)):
        rows = round_activations(rows, "fp8_tensor", input_scale=scale.input_scale)
        rows = rows @ dequantize_weight(weight, scale, "fp8_tensor")[0].T
        rows = activate(rows, ACTIVATIONS["silu"], gated=True).bfloat16() if weight is w1 else rows
    gemv = plan("gemv_t1x64x128_w4_s1", "gemv_t1x64x128_w4_s1_reduce").candidate()
    table = write_table(tmp_path / "t.csv", x.device, (layer.shape.with_token(1), gemv))
    out = layer.run(w1_scale=first, w2_scale=second, table=table if kernels == "triton" else None)
    assert (out - rows).norm() < 0.01 * rows.norm()


@pytest.mark.parametrize("kernels", ["triton", "cpu"])
def test_per_tensor_fp8_with_no_static_scale_scales_each_token(request, kernels):
    device = request.getfixturevalue("device") if kernels == "triton" else "cpu"
    layer = Layer(SHAPE.with_quant("fp8_tensor"), device)
    layer.inputs.x[0] *= 2.0**-20
    scales = {
        name: getattr(layer.weights, name).blocks.flatten() for name in ("w1_scale", "w2_scale")
    }
    numerics = Numerics.of("fp8_token", torch.bfloat16)
    expected = moe_reference(layer.weights, layer.inputs, numerics=numerics)
    assert ((layer.run(**scales) - expected).norm(dim=1) < 0.02 * expected.norm(dim=1)).all()


def test_the_row_of_the_calls_bucket_runs(layer, table, launched, monkeypatch):
    assert layer.error(layer.run(table=table())) < 0.006
    monkeypatch.setenv("MOETUNE_CONFIG_FMOE", str(table()))
    layer.run()
    assert launched == [TUNED, TUNED]


@pytest.mark.parametrize(
    "other",
    [{"token": 8}, {"cu_num": 7}, {"gfx": "gfx90a"}, {"act_type": SWIGLU}, {"topk": 1}],
    ids=str,
)
def test_a_row_for_another_call_is_left_alone(layer, table, launched, other):
    layer.run(table=table(**other))
    assert launched != [TUNED]


@pytest.mark.parametrize(("rows", "is_shipped"), [(2, True), (1, False)], ids=["rows", "header"])
def test_a_key_that_the_table_lacks_takes_the_shipped_row(
    layer, table, launched, tmp_path, monkeypatch, rows, is_shipped
):
    monkeypatch.setitem(SHIPPED, "moe", table().rename(tmp_path / "shipped.csv"))
    own = table(token=64)
    own.write_text("".join(own.read_text().splitlines(keepends=True)[:rows]))
    layer.run(table=own)
    assert (launched == [TUNED]) == is_shipped


@pytest.mark.parametrize(
    ("variable", "argument", "expected"),
    [
        ("", None, TUNED),
        ("", False, ATOMIC),
        ("0", None, ATOMIC),
        ("0", True, TUNED),
        ("1", False, TUNED),
    ],
)
def test_an_atomic_row_runs_its_fixed_order_twin_unless_any_order_is_admitted(
    layer, table, launched, monkeypatch, variable, argument, expected
):
    monkeypatch.setenv("MOETUNE_DETERMINISTIC", variable)
    out = layer.run(table=table(candidate=ATOMIC.candidate()), deterministic=argument)
    assert launched == [expected]
    assert layer.error(out) < 0.006


def test_a_misspelt_switch_is_an_error(layer, monkeypatch):
    monkeypatch.setenv("MOETUNE_DETERMINISTIC", "ture")
    with pytest.raises(InputError, match="MOETUNE_DETERMINISTIC: must be 0 or 1, not 'ture'"):
        layer.run()


def test_the_result_is_written_to_out(layer, table):
    x = layer.inputs.x
    out = torch.full_like(x, torch.nan)
    assert layer.run(table=table(), out=out) is out
    assert layer.error(out) < 0.006
    with pytest.raises(InputError, match="out: must not share memory with x"):
        layer.run(out=x.view(x.shape))


def test_views_that_start_off_16_bytes_reach_the_kernels_as_aligned_copies(layer, monkeypatch):
    x, out = (
        layer.inputs.x.new_empty(layer.inputs.x.numel() + 1)[1:].view_as(layer.inputs.x)
        for _ in range(2)
    )
    offsets, run = [], MoeLaunch.run

    def record(call):
        offsets.extend(tensor.data_ptr() % 16 for tensor in (call.x, call.out))
        return run(call)

    monkeypatch.setattr(MoeLaunch, "run", record)
    layer.run(x=x.copy_(layer.inputs.x), out=out)
    assert offsets == [0, 0]
    assert layer.error(out) < 0.006


def test_parameters_and_autocast_change_nothing_on_a_cpu():
    layer = Layer(SHAPE.with_quant("fp16"), "cpu")
    expected = layer.run()
    with torch.autocast("cpu"):
        assert layer.run(w1=torch.nn.Parameter(layer.weights.w1)).equal(expected)


def test_a_cpu_row_runs_the_cpu_kernels(tmp_path, monkeypatch):
    layer, seen, run = Layer(SHAPE, "cpu"), [], cpu_moe.fused_moe
    row = Candidate("moetune_cpu_moe1_batch_n128", "moetune_cpu_moe2_loop_n128_reduce", 16, 2)
    path = write_table(tmp_path / "cpu.csv", torch.device("cpu"), (SHAPE.with_token(4), row))
    monkeypatch.setattr(cpu_moe, "fused_moe", lambda *a, **k: seen.append(a[2]) or run(*a, **k))
    assert layer.error(layer.run(table=path)) < 0.006
    assert seen == [row]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"kernelName1": "moe_ck2stages_gemm1"}, "line 2: kernelName1: .*AITER"),
        ({"block_m": 64}, "line 2: block_m 64 contradicts"),
        ({"ksplit": "two"}, "line 2: ksplit"),
    ],
)
def test_a_bad_row_is_named(layer, table, cells, message):
    with pytest.raises(InputError, match=message):
        layer.run(table=table(**cells))


def test_a_missing_table_is_an_error(layer, tmp_path):
    with pytest.raises(InputError, match=r"none\.csv: cannot be read"):
        layer.run(table=tmp_path / "none.csv")


@pytest.mark.parametrize("path", [SHIPPED["moe"], RELEASED], ids=["now", "as released"])
def test_the_shipped_rows_can_run(path):
    rows = read_rows(path)
    assert len(rows) >= 22
    for row in rows:
        require_runnable(
            MoePlan.of(row.candidate), LayerSpec.of(row.shape), Chip(row.gfx, row.cu_num)
        )


def test_no_tokens_give_an_empty_output(layer):
    empty = {name: getattr(layer.inputs, name)[:0] for name in ("x", "topk_weights", "topk_ids")}
    assert layer.run(**empty).shape == (0, 128)


def test_routing_may_come_as_torch_topk_gives_it(layer):
    _, weights, ids, _ = layer.inputs
    out = layer.run(topk_weights=weights.bfloat16(), topk_ids=ids.long().T.contiguous().T)
    assert layer.error(out) < 0.008


@pytest.mark.parametrize(
    ("quant", "name", "spoil", "message"),
    [
        ("bf16", "x", lambda x: x.float(), "x: must have dtype torch.bfloat16"),
        ("bf16", "x", lambda x: x[:, :64], r"x: must have shape \[tokens, 128\]"),
        ("bf16", "x", lambda x: x.T.contiguous().T, "x: must be contiguous"),
        ("bf16", "w1", lambda w: w.mT, "w1: must be contiguous"),
        ("bf16", "w1", lambda w: w[:, :100].clone(), r"\[E, 2N, K\]"),
        ("bf16", "w2", lambda w: w[:3], r"w2: must have shape \[4,"),
        ("bf16", "w1", lambda w: w[:0], r"w1: is empty: it has shape \[0, 256, 128\]"),
        ("bf16", "expert_map", lambda _: torch.zeros(0).int(), "expert_map: is empty"),
        ("bf16", "quant", lambda _: ["bf16"], "quant: .* is not one of"),
        ("bf16", "topk_ids", lambda ids: ids.float(), "topk_ids: must have dtype"),
        ("bf16", "topk_weights", lambda w: w[:, :1], "topk_weights: must have shape"),
        ("bf16", "activation", lambda _: "tanh", "activation: 'tanh' is not one of"),
        ("bf16", "activation", lambda _: Activation("situv2"), "cannot have gate_cap=None"),
        ("bf16", "activation", lambda _: Activation("gelu", alpha=2.0), "does not apply to"),
        ("bf16", "quant", lambda _: "int4", "quant: 'int4' is not one of"),
        ("bf16", "w1_scale", lambda _: torch.ones(1), "have no scales"),
        ("mxfp4", "quant", lambda _: None, "name their quant"),
        ("mxfp4", "w2_scale", lambda _: None, "w2_scale: must be a tensor"),
        ("fp8_block", "w1_scale", lambda s: s[:, :1], r"w1_scale: must have shape \[4, 2, 1\]"),
        ("fp8_block", "w2_scale", lambda s: s.repeat(1, 2, 2), "w2_scale: has blocks of 64, but"),
        ("fp8_block", "w1_scale", lambda s: Scales(s, s), "only int4_w has zero_points"),
        ("fp8_tensor", "w1_scale", lambda s: s.blocks, "must both have an input_scale"),
        ("nvfp4_w", "w1_scale", lambda s: s.blocks, "w1_scale.global_scale: must be a tensor"),
        (
            "int4_w",
            "w1_scale",
            lambda s: Scales(s.blocks, s.blocks),
            "zero_points: must have dtype",
        ),
        ("int4_w", "w2_scale", lambda s: s.blocks[..., :3], r"must have shape \[4, 128, 4\]"),
    ],
)
def test_bad_arguments_are_named(quant, name, spoil, message):
    layer = Layer(in_quant(SHAPE, quant), "cpu")
    with pytest.raises(InputError, match=message):
        layer.run(**{name: spoil(layer.arguments()[name])})


@pytest.mark.parametrize(("quant", "prepared"), [("mxfp4_w", True), ("int4_w/64z", False)])
def test_it_traces_into_one_graph(device, quant, prepared):
    layer = Layer(in_quant(SHAPE, quant), device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    traced = torch.compile(fused_moe, fullgraph=True, dynamic=True, backend=backend)
    assert layer.error(traced(**layer.arguments(**(layer.prepared() if prepared else {})))) < 0.006


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "torch.compile"])
def test_a_models_own_activation_and_scaling_factor_reach_the_cpu_kernels(monkeypatch, traced):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    run = torch.compile(fused_moe, fullgraph=True, backend="eager") if traced else fused_moe
    # With the second layer, torch.compile turns whatever has changed into symbols.
    for width, limit, scale in ((128, 0.5, 2.5), (64, 1.0, 1.5)):
        layer = Layer(MoeShape(3, 128, width, 4, 2, swiglu_limit=limit), "cpu")
        out = run(**layer.arguments(routed_scaling_factor=scale))
        assert layer.error(out.float() / scale) < 0.006


def test_a_row_that_was_tuned_without_a_clamp_serves_a_layer_with_one(device, table, launched):
    clamped = Layer(SHAPE.with_act(Activation("silu", limit=0.5)), device)
    assert clamped.error(clamped.run(table=table())) < 0.006
    assert launched == [TUNED]


def test_it_imports_only_torch():
    others = "{'triton', 'pandas', 'sqlalchemy', 'optuna', 'fastapi', 'typer', 'scipy'}"
    script = f"import sys, moetune.kernels.runtime; print(*{others} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
