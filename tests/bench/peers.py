"""vLLM's MoE backends as entrants in a benchmark, each run through vLLM's own layer."""

import os
from functools import partial

from moetune.kernels.engines.vllm.peer import VllmPeer
from tests.bench.presorted_flashinfer import PresortedFlashInfer

# The values of `--moe-backend` that can serve a quantisation on Hopper.
BACKENDS = {
    "bf16": ("triton", "flashinfer_cutedsl", "flashinfer_cutlass"),
    "fp8_block": ("triton", "deep_gemm", "humming", "flashinfer_cutlass"),
    "fp8_token": ("triton", "cutlass", "humming"),
    "fp8_tensor": ("triton", "cutlass"),
    "mxfp4_w": ("triton", "triton_unfused", "humming", "marlin", "flashinfer_cutlass"),
    "nvfp4_w": ("humming", "marlin"),
    "int4_w": ("triton", "humming", "marlin"),
}
TUNED_TRITON, PRESORTED_FLASHINFER = "triton_tuned", "flashinfer_presorted"
NAMES = sorted({TUNED_TRITON, PRESORTED_FLASHINFER}.union(*BACKENDS.values()))


def use_tuned_folder(folder):
    """As if vLLM had been started with this VLLM_TUNED_CONFIG_FOLDER, or with none."""
    from vllm.model_executor.layers.fused_moe.fused_moe import get_moe_configs

    os.environ.pop("VLLM_TUNED_CONFIG_FOLDER", None)
    if folder:
        os.environ["VLLM_TUNED_CONFIG_FOLDER"] = str(folder)
    get_moe_configs.cache_clear()


def entrants(quant, device, tuned_folder):
    """For each peer, a function from a shape and a cycle of inputs to the calls to time."""
    stock = {backend: VllmPeer(device, backend) for backend in BACKENDS[quant]}
    peers = {backend: partial(_calls, peer, None) for backend, peer in stock.items()}
    # For MXFP4, `triton` means `triton_kernels`, which reads no folder.
    if tuned_folder and "triton" in stock and quant != "mxfp4_w":
        peers[TUNED_TRITON] = partial(_calls, stock["triton"], tuned_folder)
    if quant == "bf16" and device == "cuda":
        peers[PRESORTED_FLASHINFER] = PresortedFlashInfer(device).calls
    return peers


def _calls(peer, folder, shape, cycle):
    def with_folder(call):
        use_tuned_folder(folder)
        return call()

    return [partial(with_folder, call) for call in peer.calls(shape, cycle)]
