"""A replayed call launches what the call itself would, on whichever tensors it is given."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import JITFunction, driver

from moetune.kernels.engines.common.layer import PluginLayer
from moetune.kernels.harness.accuracy import poisoned_allocations
from moetune.kernels.harness.compiling import _AbsentDriver
from moetune.kernels.harness.problems import MoeProblem, Routes
from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.layouts import prepared_operand
from moetune.kernels.ops.moe.specs import LayerSpec
from moetune.kernels.ops.recording import Recording
from moetune.kernels.ops.router.selection import Scores
from moetune.kernels.runtime.tables import table_path
from moetune.kernels.runtime.tensors import chip_of
from moetune.kernels.shapes import MoeShape
from moetune.kernels.specs import Routing

H100 = Chip("sm_90", 132)
QWEN3 = MoeShape(1, 2048, 768, 128, 8)
# Their shipped rows take in every family that sums in a fixed order, and every sort.
QUANTS = ("bf16", "fp8_block", "int4_w")
TOKENS = (1, 40, 700)


def plugin_layer(shape):
    spec, table = LayerSpec.of(shape), table_path("moe", None)
    return PluginLayer(spec, shape.expert, max(TOKENS), Routing(), table, True, scale=2.5)


class NotedKernel:
    """Stands in for a compiled kernel, and notes each launch's name, grid and arguments."""

    function = packed_metadata = None

    def __init__(self, name, launches):
        self.name, self.launches = name, launches

    def launch_metadata(self, *_):
        pass

    def run(self, *arguments):
        self[arguments[:3]](*arguments[9:])

    def __getitem__(self, grid):
        return lambda *arguments: self.launches.append((self.name, grid, arguments))


class NotedOperators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        self.names.add(operator.overloadpacket.__name__)
        return operator(*args, **kwargs or {})


def by_role(value, roles):
    """Arguments, with each address replaced by its tensor's role or its buffer's number."""
    if isinstance(value, tuple | list):
        return [by_role(each, roles) for each in value]
    if hasattr(value, "block_shape"):
        return by_role([value.base, list(value.shape), list(value.strides)], roles)
    # A Python that is not position-independent has its heap just above 4 MiB.
    if torch.is_tensor(value) or (isinstance(value, int) and value > 2**22):
        address = value.data_ptr() if torch.is_tensor(value) else value
        return roles.setdefault(address, f"buffer {len(roles)}")
    return value


def launches_of_two_layers(quant):
    """Runs in a child process, where Triton does not interpret. Nothing is computed."""
    launches, found, shape = [], [], QWEN3.with_quant(quant)

    def note(kernel, key, signature, device, *_):
        return kernel.device_caches[device][0].setdefault(
            key, NotedKernel(kernel.__name__, launches)
        )

    def allocated(record):
        return record._make(
            torch.empty_like(each, device="cpu") if torch.is_tensor(each) else each
            for each in record
        )

    problem, served = MoeProblem(shape, "meta"), plugin_layer(shape)
    with (
        patch("moetune.kernels.runtime.tensors.chip_of", lambda _: H100),
        patch("moetune.kernels.runtime.dispatch.chip_of", lambda _: H100),
        patch.object(JITFunction, "_do_compile", note),
        patch.object(driver, "_active", _AbsentDriver(H100.arch)),
    ):
        for tokens in TOKENS * 2:
            plain, inputs = problem.outline(tokens)
            weights = (prepared_operand(plain[n], plain[n + 2], quant, H100) for n in (1, 2))
            w1, w2, inputs = map(allocated, (*weights, inputs))
            out, logits = torch.empty_like(inputs.x), inputs.x.new_empty((tokens, shape.expert))
            given = (*w1, *w2, *inputs, out, logits)
            roles = {each.data_ptr(): n for n, each in enumerate(given) if each is not None}
            with NotedOperators() as operators:
                served.run(w1, w2, inputs, out, Scores(logits))
            found.append((repr(by_role(launches, roles)), operators.names))
            launches.clear()
    return found[: len(TOKENS)], found[len(TOKENS) :]


def test_a_replay_makes_the_same_launches_and_the_call_did_nothing_else():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        for first, second in child.map(launches_of_two_layers, QUANTS):
            for (recorded, operators), (replayed, replay_operators) in zip(
                first, second, strict=True
            ):
                assert "down_kernel" in recorded or "persistent_kernel" in recorded
                assert replayed == recorded
                assert operators <= {"new_empty", "view", "as_strided"}
                assert replay_operators == {"empty"}


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("quant", QUANTS)
def test_a_replay_on_other_tensors_gives_the_same_bits(quant, tokens):
    shape = replace(QWEN3, token=tokens).with_quant(quant)
    problem, served = MoeProblem(shape, "cuda"), plugin_layer(shape)
    plain, chip = problem.weights(), chip_of(torch.device("cuda", 0))
    w1, w2 = (prepared_operand(plain[n], plain[n + 2], quant, chip) for n in (1, 2))

    def output(run, w1, w2, seed, in_place=False):
        inputs = problem.inputs(tokens, Routes.UNEQUAL, seed)
        inputs = inputs._replace(x=inputs.x.clone())
        with poisoned_allocations():
            out = inputs.x if in_place else torch.empty_like(inputs.x)
            run(w1, w2, inputs, out, None)
        return out

    def rotated(weight):
        return weight._make(None if t is None else torch.cat([t[1:], t[:1]]) for t in weight)

    others = rotated(w1), rotated(w2)
    for in_place in (False, True):
        first = output(served.run, w1, w2, 0, in_place)
        with patch.object(Recording, "replay", autospec=True, side_effect=Recording.replay) as spy:
            replayed = output(served.run, *others, 1, in_place)
        assert spy.call_count == 1
        assert torch.equal(replayed, output(served._launch, *others, 1))
        assert not torch.equal(replayed, first)

    inputs, graph = problem.inputs(tokens, Routes.UNEQUAL, 1), torch.cuda.CUDAGraph()
    out = torch.zeros_like(inputs.x)
    with torch.cuda.graph(graph):
        served.run(*others, inputs, out, None)
    graph.replay()
    assert torch.equal(out, replayed)
