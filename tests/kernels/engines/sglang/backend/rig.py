"""The SGLang backend's runner on a CPU, as if on an H100."""

from contextlib import contextmanager
from unittest.mock import patch

import torch

from moetune.kernels.engines.sglang.backend.runner import SglangRunner
from moetune.kernels.quant.w8a8 import quantize_blocks
from moetune.kernels.results import Device
from tests.kernels.engines.sglang import fake_gpu

H100 = Device("sm_90", 132, fake_gpu.CARD, "triton=3.8.0 sglang=rig", memory_bytes=2**33)


class CpuSglangRunner(SglangRunner):
    torch_device = "cpu"
    _shared_memory = 232448

    def device(self):
        return H100

    def compile(self, device, shape, candidate, stage=None):
        """Triton's interpreter compiles nothing."""


@contextmanager
def pretend_hopper(*, launches_early=False):
    """SGLang with no server. The interpreter lacks the instructions for an early launch."""
    fake_gpu.import_sglang()
    kernels = {
        "should_enable_swap_ab": lambda block_m, block_n: block_m < 64 <= block_n,
        "is_arch_support_pdl": lambda: launches_early,
        # SGLang's calls libdevice, which the interpreter lacks too.
        "per_token_quant_int8": lambda x: quantize_blocks(x, (1, x.size(1)), torch.int8),
    }
    with fake_gpu.pretend_gpu() as moe, patch.multiple(fake_gpu.KERNELS, **kernels):
        yield moe
