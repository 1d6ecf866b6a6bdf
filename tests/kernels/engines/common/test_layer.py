"""The warm-up leaves nothing to compile, by Triton's own cache keys for an H100."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import torch
from triton.runtime import JITFunction

from moetune.kernels.engines.common.layer import PluginLayer
from moetune.kernels.harness.compiling import compile_only
from moetune.kernels.harness.problems import MoeProblem
from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.moe.layouts import prepared_operand
from moetune.kernels.ops.moe.specs import LayerSpec
from moetune.kernels.ops.router.selection import Scores
from moetune.kernels.runtime.tables import table_path
from moetune.kernels.shapes import SWIGLU, MoeShape
from moetune.kernels.specs import Routing

H100, MOST_TOKENS = Chip("sm_90", 132), 3000
SHAPES = [
    MoeShape(1, 2048, 768, 128, 8).with_quant("fp8_block"),
    MoeShape(1, 2880, 2880, 16, 4, SWIGLU, ep=2).with_quant("mxfp4_w"),
]


def compiles_before_and_after_warm_up(shape):
    """Runs in a child process, where Triton does not interpret."""
    names = []

    def note(kernel, key, signature, device, *_):
        names.append(kernel.__name__)
        kernel.device_caches[device][0][key] = kernel

    problem = MoeProblem(shape, "meta")
    plain, inputs = problem.outline(1)
    w1, w2 = (prepared_operand(plain[n], plain[n + 2], plain.quant, H100) for n in (1, 2))
    served = PluginLayer(
        LayerSpec.of(shape),
        shape.global_experts,
        MOST_TOKENS,
        Routing(),
        table_path("moe", None),
        False,
    )
    with (
        patch("moetune.kernels.runtime.tensors.chip_of", lambda _: H100),
        patch("moetune.kernels.runtime.dispatch.chip_of", lambda _: H100),
        patch.object(JITFunction, "_do_compile", note),
        patch("moetune.kernels.engines.common.layer.replay_or_record", lambda *args: args[-1]()),
        compile_only(H100.arch),
    ):
        served.warm_up(w1, w2, inputs.expert_map)
        warm = len(names)
        for tokens in [*range(1, 300), *range(300, MOST_TOKENS, 53), MOST_TOKENS]:
            inputs = problem.outline(tokens)[1]
            logits = inputs.x.new_empty((tokens, shape.global_experts))
            for scores in (None, Scores(logits, logits.new_empty(tokens, dtype=torch.bool))):
                served.run(w1, w2, inputs, torch.empty_like(inputs.x), scores)
    return set(names[:warm]), names[warm:]


def test_no_batch_size_compiles_after_the_warm_up():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        for before, after in child.map(compiles_before_and_after_warm_up, SHAPES):
            assert before > {"select_kernel", "sort_kernel", "merge_runs_kernel", "down_kernel"}
            assert after == []
