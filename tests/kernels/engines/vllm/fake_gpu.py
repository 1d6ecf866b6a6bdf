"""Runs the real vLLM's Python on a CPU, as if on a GPU. Only its C++ operators are replaced."""

import os
from contextlib import ExitStack, contextmanager
from importlib import import_module
from unittest.mock import patch

import torch

from moetune.kernels.engines.vllm.backend.installed import PACKAGE
from moetune.kernels.engines.vllm.backend.runner import VllmRunner
from moetune.kernels.quant.w8a8 import quantize_blocks
from moetune.kernels.reference import activate
from moetune.kernels.results import Device
from moetune.kernels.specs import ACTIVATIONS, Activation

CARDS = {
    "sm_90": ("NVIDIA H100 80GB HBM3", 232448),
    "gfx942": ("AMD Instinct MI300X", 65536),
}


class CpuVllmRunner(VllmRunner):
    torch_device = "cpu"

    def __init__(self, settings, arch="sm_90"):
        super().__init__(settings)
        name, self._shared_memory = CARDS[arch]
        self._device = Device(arch, 132, name, "vllm=rig", memory_bytes=2**33)

    def device(self):
        return self._device

    def compile(self, device, shape, candidate, stage=None):
        """Triton's interpreter compiles nothing."""


class OnGpu(torch.Tensor):
    """Claims to lie on a GPU, which vLLM asks of weights before it uses TMA."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device = torch.device("cuda", 0)


@contextmanager
def pretend_gpu(arch="sm_90"):
    # With no device named, vLLM keeps Triton although it finds no driver.
    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", VLLM_LOGGING_LEVEL="ERROR"):
        moe = import_module(f"{PACKAGE}.fused_moe")
    platforms = import_module("vllm.platforms.interface")
    on_amd = arch.startswith("gfx")
    capability = platforms.DeviceCapability(9, 4 if on_amd else 0)
    fp8 = torch.float8_e4m3fnuz if on_amd else torch.float8_e4m3fn
    card = {
        "_enum": platforms.PlatformEnum.ROCM if on_amd else platforms.PlatformEnum.CUDA,
        "get_device_name": staticmethod(lambda device_id=0: CARDS[arch][0]),
        "get_device_capability": staticmethod(lambda device_id=0: capability),
        "fp8_dtype": staticmethod(lambda: fp8),
    }
    operators = {
        "silu_and_mul": lambda out, x: out.copy_(
            activate(x.float(), ACTIVATIONS["silu"], gated=True)
        ),
        "gelu_and_mul": lambda out, x: out.copy_(
            activate(x.float(), ACTIVATIONS["gelu"], gated=True)
        ),
        "gelu_tanh_and_mul": lambda out, x: out.copy_(
            activate(x.float(), ACTIVATIONS["gelu_tanh"], gated=True)
        ),
        "situ_and_mul": _situ,
        "relu_squared": lambda out, x: out.copy_(
            activate(x.float(), ACTIVATIONS["relu2"], gated=False)
        ),
        "swigluoai_and_mul": _swigluoai,
        "per_token_group_fp8_quant": _quantise_groups,
        "silu_and_mul_with_clamp": _clamped_silu,
        "silu_and_mul_per_block_quant": _silu_in_groups,
        "static_scaled_fp8_quant": lambda values, x, scale, _: values.copy_(x.float() / scale),
        "dynamic_per_token_scaled_fp8_quant": _quantise_rows,
    }
    moe_operators = {"moe_align_block_size": _align, "moe_sum": _sum}
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(type(moe.current_platform), **card))
        stack.enter_context(patch.multiple(torch.ops._C, create=True, **operators))
        stack.enter_context(patch.multiple(torch.ops._moe_C, create=True, **moe_operators))
        stack.enter_context(patch(f"{PACKAGE}.utils.per_token_quant_int8", _quantise_int8))
        import_module("vllm.utils.platform_utils").get_device_name_as_file_name.cache_clear()
        moe.get_moe_configs.cache_clear()
        moe.enable_swap_ab.cache_clear()
        yield moe


def _swigluoai(out, x):
    gate, up = x[:, 0::2].float().clamp(max=7), x[:, 1::2].float().clamp(-7, 7)
    out.copy_(gate * torch.sigmoid(1.702 * gate) * (up + 1))


def _quantise_groups(x, values, scales, group, *_):
    quantised, factors = quantize_blocks(x, (1, group), values.dtype)
    values.copy_(quantised)
    scales.copy_(factors)


def _clamped_silu(out, x, limit, alpha, beta):
    out.copy_(activate(x.float(), Activation("silu", alpha, limit, beta), gated=True))


def _situ(out, x, beta, linear_beta):
    situ = Activation("situv2", gate_cap=beta, up_cap=linear_beta if linear_beta > 0 else None)
    out.copy_(activate(x.float(), situ, gated=True))


def _silu_in_groups(values, x, scales, group, *_):
    _quantise_groups(activate(x.float(), ACTIVATIONS["silu"], gated=True), values, scales, group)


def _quantise_rows(values, x, scales, _):
    _quantise_groups(x, values, scales, x.size(1))


def _quantise_int8(x):
    """vLLM's is a Triton kernel that calls libdevice, which the interpreter lacks."""
    return quantize_blocks(x, (1, x.size(1)), torch.int8)


def _sum(by_slot, out, topk_ids=None, expert_map=None):
    if expert_map is not None:
        by_slot = torch.where(expert_map[topk_ids][..., None] >= 0, by_slot, 0)
    out.copy_(by_slot.float().sum(1))


def _align(topk_ids, _, block_m, sorted_ids, block_experts, padded_total, expert_map, *__):
    ids = topk_ids.flatten() if expert_map is None else expert_map[topk_ids.flatten()]
    sorted_ids.fill_(len(ids))
    block_experts.fill_(-1)
    row = 0
    for expert in ids[ids >= 0].unique():
        slots = (ids == expert).nonzero().flatten()
        sorted_ids[row : row + len(slots)] = slots
        end = row + -(-len(slots) // block_m) * block_m
        block_experts[row // block_m : end // block_m] = expert
        row = end
    padded_total.fill_(row)
