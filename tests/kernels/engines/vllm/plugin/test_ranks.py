"""Two real processes, joined by gloo on loopback, serve one layer and agree on whether to."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib import import_module
from unittest.mock import patch

import pytest
import torch

from moetune.kernels.shapes import MoeShape

pytestmark = pytest.mark.engines

SHAPE = MoeShape(3, 128, 256, 4, 2)
ON_LOOPBACK = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "OMP_NUM_THREADS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
}
# What is wrong on the second rank, and what the first then says.
TROUBLES = {
    "a table": "on rank 1, absent.csv",
    "a fault": "on rank 1, the self-check cannot tell",
    "no variable": "a rank did not answer in 1 s; set MOETUNE_VLLM on every node",
}
# A rank without the plug-in counts no votes, so that trouble comes last.
CASES = [(ep, trouble) for trouble in (None, *TROUBLES) for ep in (False, True)]


def run_layer(ranks, rank, ep, trouble):
    """Whether the layer is served, its output, and the plug-in's log."""
    from moetune.kernels.engines.vllm import plugin
    from tests.kernels.engines.vllm.layers import RoutedLayer, VllmLayer, running_vllm

    own = trouble if rank == 1 else None
    variables = {"MOETUNE_VLLM": "0" if own == "no variable" else "1"}
    variables["MOETUNE_CONFIG_FMOE"] = "absent.csv" if own == "a table" else ""
    with running_vllm("cpu") as lines, patch.dict(os.environ, variables), ExitStack() as stack:
        if own == "a fault":
            stack.enter_context(
                patch(f"{plugin.__name__}.self_check.agreement.errors_of", lambda *_: None)
            )
        if trouble == "no variable":
            stack.enter_context(patch("moetune.kernels.engines.common.ranks.BUILD_PATIENCE_S", 1))
        plugin.register()
        layer = RoutedLayer(SHAPE, "cpu")
        built = VllmLayer(SHAPE, "cpu", ranks, rank, ep, reduce_results=True).load(layer.weights)
        out = built(layer.x, layer.logits)
    return built.is_served, out.float().tolist(), lines


def run_rank(rank, meeting_file):
    os.environ.update(ON_LOOPBACK)
    import_module("tests.conftest")  # repairs Triton's interpreter
    from vllm import distributed
    from vllm.config import set_current_vllm_config

    from moetune.kernels.engines.vllm import stock

    alone = run_layer(1, 0, False, None)
    with set_current_vllm_config(stock.server_config("cpu")):
        distributed.init_distributed_environment(2, rank, f"file://{meeting_file}", rank, "gloo")
        distributed.initialize_model_parallel(tensor_model_parallel_size=2)
    # On a GPU this goes through an operator that is registered for no other device.
    distributed.get_tp_group().use_custom_op_call = False
    return alone, {case: run_layer(2, rank, *case) for case in CASES}


def test_two_ranks_match_one_and_take_the_same_verdict(tmp_path):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as children:
        meeting_files = [tmp_path / "meeting"] * 2
        (alone, first), (_, second) = children.map(run_rank, range(2), meeting_files)
    is_served, expected = alone[0], torch.tensor(alone[1])
    assert is_served
    for case in CASES:
        for is_served, out, lines in (first[case], second[case]):
            assert is_served == (case[1] is None), f"{case}: {lines}"
            assert (torch.tensor(out) - expected).norm() < 0.01 * expected.norm(), case
        if case[1] is not None:
            assert TROUBLES[case[1]] in "\n".join(first[case][2])
