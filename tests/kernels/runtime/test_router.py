import pytest
import torch

from moetune.kernels.engines.common.keys import gate_of
from moetune.kernels.errors import InputError
from moetune.kernels.harness.accuracy import check_routes
from moetune.kernels.harness.problems import RouterProblem, Routes
from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.router import launch
from moetune.kernels.ops.router.variants import RouterPlan, RouterVariant
from moetune.kernels.reference import route_reference, router_scores
from moetune.kernels.runtime import grounded_top2, route
from moetune.kernels.runtime import router as runtime_router
from moetune.kernels.runtime.tables import SHIPPED, find_row
from moetune.kernels.shapes import MoeShape, RouterShape
from moetune.kernels.table import read_rows
from tests.kernels.runtime.tables import write_table
from tests.support.layers import Layer

SHAPE = RouterShape(7, 72, 12)


def data(device, shape=SHAPE):
    problem = RouterProblem(shape, device)
    return *problem.inputs(shape.token, Routes.UNEQUAL), *problem.weights()


@pytest.fixture(params=["triton", "cpu"])
def inputs(request):
    return data(request.getfixturevalue("device") if request.param == "triton" else "cpu")


@pytest.fixture
def launched(monkeypatch):
    plans, run = [], launch.run_router
    monkeypatch.setattr(launch, "run_router", lambda *a: plans.append(a[0]) or run(*a))
    yield plans
    runtime_router.plans_for.cache_clear()


def test_grounded_top2_gives_experts_then_weights(inputs):
    logits, hidden, ground, alpha = inputs
    out = grounded_top2(hidden.T.contiguous().T, logits, ground, alpha)
    assert (out.shape, out.dtype) == ((7, 2, 2), torch.float32)
    assert check_routes(out[:, 1], out[:, 0], *inputs) < 1e-5


def test_route_needs_no_grounding(inputs):
    weights, ids = route(inputs[0], 5)
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    assert check_routes(weights, ids, inputs[0]) < 1e-5


def test_no_tokens_and_no_width(inputs):
    logits, hidden, ground, alpha = inputs
    assert grounded_top2(hidden[:0], logits[:0], ground, alpha).shape == (0, 2, 2)
    out = grounded_top2(hidden[:, :0], logits, ground[:, :0], alpha)
    assert check_routes(out[:, 1], out[:, 0], logits) < 1e-5


def test_the_row_of_the_calls_bucket_runs(device, tmp_path, launched, monkeypatch):
    logits, hidden, ground, alpha = data(device)
    split, select = (
        RouterPlan(RouterVariant("split", 16, 16, 32), 2),
        RouterPlan(RouterVariant("select", 2)),
    )
    ungrounded = RouterShape(8, 4096, 12, grounded=0)
    rows = (SHAPE.with_token(8), split.candidate()), (ungrounded, select.candidate())
    path = write_table(tmp_path / "router.csv", logits.device, *rows)
    monkeypatch.setenv("MOETUNE_CONFIG_ROUTER", str(path))
    grounded_top2(hidden, logits, ground, alpha)
    route(logits, 2)
    assert launched == [split, select]


def test_the_library_is_passed_over_while_it_would_use_tf32(device, tmp_path, launched, request):
    logits, hidden, ground, alpha = data(device)
    row = SHAPE.with_token(8), RouterPlan(RouterVariant("library", 4)).candidate()
    path = write_table(tmp_path / "router.csv", logits.device, row)
    grounded_top2(hidden, logits, ground, alpha, table=path)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    grounded_top2(hidden, logits, ground, alpha, table=path)
    assert [plan.variant.family == "library" for plan in launched] == [True, False]


def test_the_shipped_rows_can_run():
    rows = read_rows(SHIPPED["router"])
    assert len(rows) >= 6
    assert all(
        RouterPlan.of(row.candidate, row.shape).candidate() == row.candidate for row in rows
    )


@pytest.mark.parametrize("size", [(2880, 2880, 32, 4), (2048, 768, 128, 8)])
def test_the_shipped_gates_are_found_from_their_layers(size):
    for tokens in (1, 2, 3, 8, 16, 24, 32):
        gate = gate_of(MoeShape(tokens, *size))
        row, _ = find_row(str(SHIPPED["router"]), Chip("sm_90", 132), gate)
        assert RouterPlan.of(row.candidate, gate).variant.multiplies


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"topk": 13}, "topk: must be a whole number from 1 to 12"),
        ({"topk": 10**12}, "topk: must be a whole number from 1 to 12"),
        ({"topk": True}, "topk: must be a whole number"),
        ({"alpha": None}, "alpha: must be a number"),
        ({"router_logits": torch.zeros(7, 0)}, "router_logits: must score 2 to 1024 experts"),
        ({"topk": 2.0}, "topk: must be a whole number"),
        ({"hidden": None}, "hidden: must be a tensor"),
        ({"hidden": torch.zeros(6, 72)}, r"hidden: must have shape \[7, model_dim\]"),
        ({"expert_ground": torch.zeros(12, 72).half()}, "expert_ground: must have dtype"),
        ({"router_logits": torch.zeros(7, 12).int()}, "router_logits: must have dtype"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    logits, hidden, ground, _ = data("cpu")
    arguments = {"router_logits": logits, "topk": 2, "hidden": hidden, "expert_ground": ground}
    with pytest.raises(InputError, match=message):
        route(**{**arguments, **changes})


def test_parameters_and_autocast_change_nothing_on_a_cpu():
    logits, hidden, ground, alpha = data("cpu")
    expected = grounded_top2(hidden, logits, ground, alpha)
    with torch.autocast("cpu"):
        assert grounded_top2(hidden, logits, torch.nn.Parameter(ground), alpha).equal(expected)


def test_both_trace_into_one_graph(device):
    logits, hidden, ground, alpha = inputs = data(device)

    def both(logits):
        return grounded_top2(hidden, logits, ground, alpha), route(logits, 3)

    backend = "inductor" if device == "cuda" else "aot_eager"
    out, routes = torch.compile(both, fullgraph=True, backend=backend)(logits)
    assert check_routes(out[:, 1], out[:, 0], *inputs) < 1e-5
    assert check_routes(*routes, logits) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("token", [1, 100])
@pytest.mark.parametrize("quant", ["bf16", "fp8_block", "mxfp4"])
def test_route_and_fused_moe_replay_in_one_graph(quant, token):
    layer = Layer(MoeShape(token, 2048, 768, 128, 8).with_quant(quant), "cuda")
    logits, _, ground, alpha = data("cuda", RouterShape(token, 2048, 128, 8))
    x, ground, prepared = layer.inputs.x, ground.bfloat16(), layer.prepared()

    def whole_layer():
        weights, ids = route(logits, 8, hidden=x, expert_ground=ground, alpha=alpha)
        return layer.run(topk_weights=weights, topk_ids=ids, **prepared)

    whole_layer()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = whole_layer()
    for _ in range(3):
        logits.neg_()
        x.copy_(x.roll(1, dims=1))
        graph.replay()
        weights, ids = route_reference(router_scores(logits, x, ground, alpha), 8)
        layer.inputs = layer.inputs._replace(topk_weights=weights, topk_ids=ids)
        assert layer.error(out) < 0.03
