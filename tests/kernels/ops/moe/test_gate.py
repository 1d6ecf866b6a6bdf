"""A call that runs the engine's gate itself."""

import pytest
import torch

from moetune.kernels.backends.triton import gates
from moetune.kernels.errors import InvalidCandidate, WrongResult
from moetune.kernels.harness.problems import Routes, problem_for
from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.router.gates import ENGINES_OWN
from moetune.kernels.ops.router.selection import Gate
from moetune.kernels.ops.router.space import router_space
from moetune.kernels.ops.router.variants import RouterPlan, RouterVariant
from moetune.kernels.runtime.tensors import chip_of
from moetune.kernels.shapes import BF16, GATE, MoeShape, RouterShape
from moetune.kernels.specs import Routing
from tests.support.layers import Layer, plan
from tests.support.routers import ROUTERS, Router

SORTED = plan("swap_t16x64x128_w4_s3", "swap_t16x64x128_w4_s3_reduce")
GEMV = plan("gemv_t1x64x256_w8_s1", "gemv_t1x64x128_w8_s2_r2_reduce")
FAMILIES = ("paired", "split")


def gate_plan(family, ksplit=2, block_e=16):
    return RouterPlan(RouterVariant(family, 16, block_e, 64), ksplit)


def gated(layer, family, router=None, dtype=torch.bfloat16, **tile):
    """Blank scores with a seeded gate, and the logits that it should give."""
    shape, x = layer.shape, layer.inputs.x
    router = router or Router(shape.global_experts, shape.topk, Routing())
    chance = torch.Generator().manual_seed(1)
    weight = torch.randn(router.experts, shape.model_dim, generator=chance).to(x) / 8
    bias = torch.randn(router.experts, generator=chance).to(x)
    gate = Gate(weight, bias, gate_plan(family, **tile))
    scores = router.scores(shape.token, x.device, dtype)._replace(gate=gate)
    scores.logits.fill_(torch.nan)
    return scores, torch.addmm(bias.double(), x.double(), weight.double().T).to(dtype)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("experts", "quant", "token", "ep"),
    [(GEMV, "bf16", 1, 1), (SORTED, "fp8_block", 5, 1), (SORTED, "bf16", 19, 4)],
    ids=["before gemv", "quantising", "two tiles of tokens, on one rank"],
)
def test_a_layer_gives_the_bits_that_it_gives_from_the_same_logits(
    device, family, experts, quant, token, ep
):
    width = 256 if quant == "fp8_block" else 200
    layer = Layer(MoeShape(token, width, 128, 5, 3, ep=ep).with_quant(quant), device)
    scores, logits = gated(layer, family)
    scores = scores._replace(padding=torch.arange(token, device=device) % 4 == 1)

    out = layer.launch(experts, scores=scores)
    torch.testing.assert_close(scores.logits, logits)
    ids = layer.inputs.topk_ids.clone()
    assert out.equal(layer.launch(experts, scores=scores._replace(gate=None)))
    assert ids.equal(layer.inputs.topk_ids)
    assert out.any()


@pytest.mark.parametrize("name", ["six groups", "hash and images", "sigmoid of the best"])
def test_a_gate_routes_as_the_models_router_does(device, name):
    router = ROUTERS[name]
    layer = Layer(MoeShape(3, 64, 32, 2, router.topk, ep=router.experts // 2), device)
    scores, logits = gated(layer, "paired", router, torch.float32, ksplit=0, block_e=64)
    layer.launch(SORTED, scores=scores)
    weights, ids = router.expected(scores._replace(logits=logits))
    assert layer.inputs.topk_ids.equal(ids)
    torch.testing.assert_close(layer.inputs.topk_weights, weights.float())


def test_tokens_that_all_choose_alike_fill_several_blocks(device):
    layer = Layer(MoeShape(20, 64, 32, 4, 2), device)
    scores, _ = gated(layer, "paired")
    scores.gate.bias[1:3] = 100
    out = layer.launch(SORTED, scores=scores)
    assert layer.inputs.topk_ids.sort().values.tolist() == [[1, 2]] * 20
    assert layer.error(out) < 0.006


@pytest.mark.gpu
@pytest.mark.parametrize("token", [1, 8, 16])
def test_replays_of_a_gate_give_the_same_bits(token):
    layer = Layer(MoeShape(token, 7168, 64, 256, 8), "cuda")
    scores, logits = gated(layer, "paired", dtype=torch.float32, ksplit=16)
    inputs = [layer.inputs.x.clone(), -layer.inputs.x]
    layer.launch(SORTED, scores=scores)
    torch.testing.assert_close(scores.logits, logits, atol=1e-3, rtol=1e-3)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer.launch(SORTED, scores=scores)
    firsts = {}
    # The inputs alternate, so that sums left by the last replay would be wrong ones.
    for replay in range(2000):
        layer.inputs.x.copy_(inputs[replay % 2])
        graph.replay()
        assert out.equal(firsts.setdefault(replay % 2, out.clone()))


def swap_two_slots(out):
    out.order[[0, -1]] = out.order[[-1, 0]]


FAULTS = {
    "relative error": lambda out: out.logits.mul_(1.05),
    "clearly better": lambda out: out.ids.add_(1).remainder_(8),
    "loses a slot": lambda out: out.order[:2].fill_(0),
    "do not hold": swap_two_slots,
}


@pytest.mark.parametrize("said", FAULTS)
def test_a_sweep_finds_a_fault_in_each_step(device, said):
    shape = RouterShape(4, 128, 8, 2, BF16, GATE)
    problem, chip = problem_for(shape, device), chip_of(torch.device(device))
    weights, inputs = problem.weights(), problem.inputs(4, Routes.EQUAL)
    judge = problem.judge(weights, inputs, None)
    out = gates.launcher(shape, gate_plan("paired"), chip).run(weights, inputs)
    assert judge(out) < 0.004
    FAULTS[said](out)
    with pytest.raises(WrongResult, match=said):
        judge(out)


@pytest.mark.parametrize(
    ("shape", "families"),
    [
        (RouterShape(8, 7168, 256, 8, BF16, GATE), FAMILIES),
        (RouterShape(32, 2880, 32, 4, BF16, GATE), FAMILIES),
        (RouterShape(32, 2048, 512, 10, BF16, GATE), ["split"]),
    ],
    ids=str,
)
def test_a_sweep_starts_from_the_engines_gate_and_tries_each_family(shape, families):
    space = router_space(shape, Chip("sm_90", 132))
    assert space.default == ENGINES_OWN.candidate()
    plans = [RouterPlan.of(candidate, shape) for candidate in (*space.starts, *space)]
    assert sorted(each.variant.family for each in plans[: len(families)]) == list(families)
    assert {each.variant.family for each in plans} == set(families)


@pytest.mark.parametrize(
    ("shape", "family", "said"),
    [
        (RouterShape(8, 256, 16, 2, BF16), "paired", "do not serve a router that is no gate"),
        (RouterShape(8, 256, 16, 2, BF16, GATE), "fused", "do not serve a gate"),
        (RouterShape(32, 256, 16, 9, BF16, GATE), "paired", "at most 128 slots"),
    ],
)
def test_a_row_that_could_not_run_is_refused(shape, family, said):
    with pytest.raises(InvalidCandidate, match=said):
        RouterPlan.of(gate_plan(family, ksplit=0).candidate(), shape)
