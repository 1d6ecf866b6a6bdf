import random

import pytest
import torch

from moetune.kernels import specs
from moetune.kernels.errors import InvalidCandidate
from moetune.kernels.harness.accuracy import check_routes, poisoned_allocations
from moetune.kernels.harness.compiling import invalid_if_triton_refuses
from moetune.kernels.harness.problems import RouterProblem, Routes
from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.router.launch import new_choices, run_router, select
from moetune.kernels.ops.router.selection import Scores
from moetune.kernels.ops.router.space import router_space
from moetune.kernels.ops.router.variants import RouterPlan, RouterVariant
from moetune.kernels.runtime.tensors import chip_of
from moetune.kernels.shapes import BF16, FP16, FP32, RouterShape

PLANS = {
    "fused": RouterPlan(RouterVariant("fused", 16, 64, 32)),
    "split": RouterPlan(RouterVariant("split", 16, 16, 32), ksplit=3),
    "library": RouterPlan(RouterVariant("library", 4)),
}


def route(plan, topk, logits, hidden=None, ground=None, alpha=1.0):
    with poisoned_allocations():
        choices = new_choices(logits, topk)
        run_router(plan, chip_of(logits.device), logits, hidden, ground, alpha, choices)
    return choices.weights, choices.ids


def data(shape, device):
    problem = RouterProblem(shape, device)
    return *problem.inputs(shape.token, Routes.LOPSIDED), *problem.weights()


@pytest.mark.parametrize(
    ("family", "dtype"),
    [*((family, FP32) for family in PLANS), ("fused", BF16), ("split", FP16)],
)
@pytest.mark.parametrize("topk", [2, 9])
def test_each_family_matches_the_reference(device, family, dtype, topk):
    inputs = data(RouterShape(21, 100, 37, topk, dtype), device)
    assert check_routes(*route(PLANS[family], topk, *inputs), *inputs) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("renormalise", [True, False])
def test_an_engines_logits_keep_their_order_and_their_ties(device, dtype, renormalise):
    logits = torch.randn(4, 1000, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    logits[1], logits[2, 2:], logits[3] = -logits[1].abs(), -torch.inf, logits[3].round()
    choices = new_choices(logits, 6)
    select(chip_of(logits.device), Scores(logits, routing=specs.Routing(renormalise)), choices)
    ids = logits.double().argsort(dim=1, descending=True, stable=True)[:, :6]
    weights = logits.float().softmax(1).gather(1, ids)
    assert choices.ids.equal(ids.int())
    expected = weights / weights.sum(1, keepdim=True) if renormalise else weights
    torch.testing.assert_close(choices.weights, expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("family", PLANS)
def test_ties_infinities_and_nan(device, family):
    inf, nan = torch.inf, torch.nan
    rows = [
        [1, 3, 3, 3],
        [-0.0, -1, 0, -1],
        [-inf, -inf, 2, -inf],
        [-inf] * 4,
        [nan] * 4,
        [0, 1, 2, 2],
    ]
    logits = torch.tensor(rows, device=device)
    weights, ids = route(PLANS[family], 2, logits, logits.new_zeros(6, 8), logits.new_zeros(4, 8))
    assert ids.tolist() == [[1, 2], [0, 2], [2, 0], [0, 1], [0, 1], [2, 3]]
    assert weights[[0, 1, 2, 3, 5], 0].tolist() == [0.5, 0.5, 1, 0.5, 0.5]


@pytest.mark.parametrize(
    "chip", [Chip("sm_90", 132), Chip("gfx942", 304), Chip("cpu", 0)], ids=str
)
@pytest.mark.parametrize(
    "shape",
    [
        RouterShape(1, 1, 2),
        RouterShape(4096, 7168, 1024, 16, BF16),
        RouterShape(8, 64, 3, grounded=0),
    ],
    ids=str,
)
def test_every_candidate_of_a_space_reads_back(shape, chip):
    space = router_space(shape, chip)
    for candidate in [space.default, *space.starts, *space]:
        assert RouterPlan.of(candidate, shape).candidate() == candidate
    assert "library" not in space.default.kernel_name1


@pytest.mark.parametrize(
    ("plan", "shape", "message"),
    [
        (PLANS["fused"], RouterShape(8, 64, 65), "span all 65"),
        (PLANS["library"], RouterShape(8, 64, 8, dtype=BF16), "16 bits"),
        (RouterPlan(RouterVariant("select", 4)), RouterShape(8, 64, 8), "ungrounded"),
        (
            RouterPlan(RouterVariant("fused", 16, 64, 32), ksplit=2),
            RouterShape(8, 64, 8),
            "split K",
        ),
    ],
)
def test_plans_that_would_be_wrong_are_refused(plan, shape, message):
    with pytest.raises(InvalidCandidate, match=message):
        RouterPlan.of(plan.candidate(), shape)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        RouterShape(1, 7168, 256, 8),
        RouterShape(777, 2879, 1024, 16),
        RouterShape(5000, 4096, 2),
        RouterShape(333, 2880, 100, 4, BF16),
        RouterShape(333, 2880, 257, 9, FP16, grounded=0),
    ],
    ids=str,
)
def test_seeded_candidates_keep_fp32_accuracy(shape):
    inputs = data(shape, "cuda")
    space, errors = router_space(shape, chip_of(inputs[0].device)), []
    for candidate in [space.default, *random.Random(0).sample(list(space), 4)]:
        try:
            with invalid_if_triton_refuses():
                chosen = route(RouterPlan.of(candidate, shape), shape.topk, *inputs)
            errors.append(check_routes(*chosen, *inputs))
        except InvalidCandidate:
            assert candidate != space.default
    assert max(errors) < 1e-5
