from dataclasses import replace
from itertools import product

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from moetune.kernels.backends.cpu import DIALECT
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InvalidCandidate
from moetune.kernels.harness.problems import Routes, problem_for
from moetune.kernels.ops.cpu import variants
from moetune.kernels.ops.cpu.moe import fused_moe, sort_by_expert
from moetune.kernels.ops.cpu.router import route
from moetune.kernels.reference import MoeInputs, moe_reference
from moetune.kernels.shapes import BF16, FP16, FP32, GELU, RELU2, SWIGLU, MoeShape, RouterShape
from tests.kernels.backends.contract import BackendContract

MOE = MoeShape(16, 256, 128, 5, 2)
ROUTER = RouterShape(64, 100, 33)
# Together, these cover every schedule, sum and kind of split.
CANDIDATES = (
    Candidate("moetune_cpu_moe1_loop_n128", "moetune_cpu_moe2_batch_n128_reduce", 8, 4),
    Candidate("moetune_cpu_moe1_batch_n256", "moetune_cpu_moe2_loop_n256_atomic", 32, 0),
)
ROUTERS = [Candidate(f"moetune_cpu_router_{name}", block_m=16) for name in variants.SELECTIONS]


@pytest.fixture
def runner():
    threads = torch.get_num_threads()
    yield DIALECT.runner({})
    torch.set_num_threads(threads)


class TestContract(BackendContract):
    backend = "cpu"

    @pytest.fixture(params=[MOE, ROUTER], ids=lambda shape: shape.kind)
    def shape(self, request):
        return request.param


@pytest.mark.parametrize(
    "shape",
    [
        *(MOE.with_quant(quant) for quant in DIALECT.quants),
        replace(MOE, act_type=GELU, use_g1u1=0),
        replace(MOE, act_type=RELU2, use_g1u1=0),
        replace(MOE, act_type=SWIGLU).with_quant("mxfp4_w"),
        replace(MOE, use_g1u1=0).with_quant("mxfp4"),
        replace(MOE, doweight_stage1=1).with_quant("fp8_token"),
        replace(MOE, ep=4, shared_experts=1),
        replace(MOE, token=1, ep=64),
        MoeShape(32, 130, 70, 257, 9, shared_experts=1),
        MoeShape(2, 1, 1, 1, 1),
    ],
    ids=str,
)
def test_the_layer_matches_the_reference(runner, shape):
    for candidate in CANDIDATES:
        assert runner.check(shape, candidate, thorough=True) < 0.01


@pytest.mark.parametrize("doweight_stage1", [False, True])
def test_biases_are_added_as_in_the_reference(doweight_stage1):
    problem, generator = problem_for(MOE, "cpu"), torch.Generator().manual_seed(0)
    w1_bias, w2_bias = torch.randn(2, MOE.expert, MOE.model_dim, generator=generator)
    weights = problem.weights()._replace(w1_bias=w1_bias, w2_bias=w2_bias)
    inputs = problem.inputs(MOE.token, Routes.UNEQUAL)
    expected = moe_reference(weights, inputs, doweight_stage1=doweight_stage1)
    out = fused_moe(weights, inputs, CANDIDATES[0], doweight_stage1=doweight_stage1)
    assert (out - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("expert_map", [None, torch.tensor([0, 1, 2])])
def test_ids_of_no_expert_are_left_out(expert_map):
    inputs = MoeInputs(None, None, torch.tensor([[-1, 2], [3, 0]]), expert_map)
    assert sort_by_expert(inputs, 3, block_m=2).slots.tolist() == [3, 1]


def test_slots_are_padded_to_whole_blocks_of_one_expert():
    ids = torch.tensor([[3, 0], [0, 1], [0, 3]])
    blocks = sort_by_expert(MoeInputs(None, None, ids, torch.tensor([0, -1, 1, 2])), 3, block_m=2)
    assert blocks.slots.tolist() == [1, 2, 4, 0, 5]
    assert blocks.rows.tolist() == [0, 1, 2, 4, 5]
    assert blocks.experts.tolist() == [0, 0, 2]


class Trace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, *(arg.shape for arg in args if torch.is_tensor(arg))))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("shape", [MOE, ROUTER], ids=lambda shape: shape.kind)
def test_every_knob_changes_the_computation(runner, shape):
    problem, space = problem_for(shape, "cpu"), runner.space(shape)
    weights, inputs = problem.weights(), problem.inputs(shape.token, Routes.UNEQUAL)
    candidates = {*space.groups[0], *(next(iter(group)) for group in space.groups)}
    traces = set()
    for candidate in candidates:
        with runner.launcher(shape, candidate) as launcher, Trace() as trace:
            launcher.run(weights, inputs)
        traces.add(tuple(trace.calls))
    assert len(traces) == len(candidates)


@pytest.mark.parametrize(
    "change",
    [
        {"block_m": 0},
        {"use_non_temporal_load": True},
        {"kernel_name1": CANDIDATES[0].kernel_name2},
        {"kernel_name2": "moetune_cpu_moe2_loop_n100_atomic"},
    ],
)
def test_a_row_that_names_no_cpu_kernel_is_invalid(runner, change):
    with pytest.raises(InvalidCandidate):
        runner.check(MOE, replace(CANDIDATES[0], **change))


def test_a_layer_beyond_the_memory_is_sized_without_allocating_it(runner):
    assert runner.memory_needed(MoeShape(1, 2**20, 2**20, 256, 8)) > runner.device().memory_bytes


@pytest.mark.parametrize(
    ("dtype", "topk", "grounded"), list(product([FP32, BF16, FP16], [2, 16], [0, 1]))
)
def test_every_router_matches_the_reference(runner, dtype, topk, grounded):
    shape = replace(ROUTER, dtype=dtype, topk=topk, grounded=grounded)
    for candidate in runner.space(shape):
        assert runner.check(shape, candidate, thorough=True) < 1e-5


@pytest.mark.parametrize("candidate", ROUTERS, ids=str)
def test_ties_infinities_and_nan_rows(candidate):
    inf, nan = torch.inf, torch.nan
    logits = torch.tensor([[1, 2, 2, 2], [-inf, -inf, 0, -inf], [-inf] * 4, [nan] * 4])
    weights, ids = route(logits, 2, candidate)
    assert ids.tolist() == [[1, 2], [2, 0], [0, 1], [0, 1]]
    assert weights[:3].tolist() == [[0.5, 0.5], [1, 0], [0.5, 0.5]]


@pytest.mark.parametrize("candidate", ROUTERS, ids=str)
def test_no_tokens_give_no_routes(candidate):
    weights, ids = route(torch.zeros(0, 4), 2, candidate)
    assert weights.shape == ids.shape == (0, 2)


def test_a_deterministic_runner_offers_and_runs_no_atomic_sum():
    shape, runner = MoeShape(4, 64, 64, 4, 2), DIALECT.runner({"deterministic": True})
    space = runner.space(shape)
    assert all(candidate.kernel_name2.endswith("reduce") for candidate in [*space, space.default])
    with pytest.raises(InvalidCandidate, match="sums atomically"):
        runner.check(shape, DIALECT.runner({}).space(shape).default)
