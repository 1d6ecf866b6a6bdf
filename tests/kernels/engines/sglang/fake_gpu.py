"""Runs the real SGLang's Python on a CPU, as if on an H100. Only its CUDA kernels are replaced."""

import __future__

import ast
import inspect
import os
import sys
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from unittest.mock import patch

import torch
import torch.nn.functional as F

from moetune.kernels.quant.w8a8 import quantize_blocks

RUNNER = "sglang.srt.layers.moe.moe_runner.triton_utils"
KERNELS = "sglang.kernels.ops.moe.fused_moe_triton_kernels"
CARD = "NVIDIA H100 80GB HBM3"
FP8 = torch.float8_e4m3fn
MOST_TOKENS = 17


@cache
def import_sglang():
    os.environ.update(HF_HUB_OFFLINE="1", SGLANG_ENABLE_JIT_DEEPGEMM="0")
    if not torch.cuda.is_available():
        # torchvision's library is built for CUDA, and its Python expects these operators.
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
    # With no GPU, SGLang would borrow vLLM's operators, whose import is slow.
    sys.modules["vllm"] = None
    try:
        import_module("sglang.srt.layers.moe.fused_moe_triton.layer")
        moe = import_module(f"{RUNNER}.fused_moe")
    finally:
        del sys.modules["vllm"]
    if not torch.cuda.is_available():
        # These two are plain Python, but are registered only for a GPU's tensors.
        for name in ("inplace_fused_experts", "outplace_fused_experts"):
            torch.library.impl(f"sglang::{name}", "cpu", _source_of(moe, name))


def _source_of(module, name):
    """The function that a module defines under this name, without its decorators."""
    tree = ast.parse(inspect.getsource(module))
    (function,) = (node for node in tree.body if getattr(node, "name", None) == name)
    function.decorator_list, made = [], {}
    flags = __future__.annotations.compiler_flag
    exec(compile(ast.Module([function], []), module.__file__, "exec", flags), vars(module), made)
    return made[name]


@contextmanager
def running_sglang(device, **server_arguments):
    import_sglang()
    from moetune.kernels.engines.sglang.stock import lone_rank

    sizes = {"chunked_prefill_size": MOST_TOKENS, "max_running_requests": 1}
    with ExitStack() as stack:
        stack.enter_context(lone_rank(**sizes | server_arguments))
        if device == "cpu":
            stack.enter_context(pretend_gpu())
        yield


@contextmanager
def pretend_gpu():
    from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod as Unquantised

    moe = import_module(f"{RUNNER}.fused_moe")
    operators = {
        "_is_cuda": True,
        "moe_align_block_size": _align,
        "silu_and_mul": _gated(F.silu),
        "gelu_and_mul": _gated(F.gelu),
        "gelu_tanh_and_mul": _gated(lambda gate: F.gelu(gate, approximate="tanh")),
        "moe_sum_reduce": _sum,
        "moe_sum_reduce_torch_compile": _sum,
        "per_token_group_quant": lambda x, group_size, **_: _quantise_groups(x, group_size),
    }
    quantisers = {
        "per_token_group_quant_fp8": _quantise_groups,
        "scaled_fp8_quant": _quantise,
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(moe, create=True, **operators))
        stack.enter_context(patch.multiple(KERNELS, **quantisers))
        stack.enter_context(
            patch(f"{RUNNER}.fused_moe_triton_config.get_device_name", lambda: CARD)
        )
        stack.enter_context(patch.object(Unquantised, "apply", Unquantised.forward_cuda))
        stack.enter_context(
            patch("sglang.srt.layers.quantization.fp8.scaled_fp8_quant", _quantise)
        )
        dispatcher = "sglang.srt.layers.moe.token_dispatcher.standard"
        stack.enter_context(patch(f"{dispatcher}.get_device", lambda: "cpu"))
        clamp = "sglang.kernels.ops.activation.silu_and_mul_clamp.silu_and_mul_clamp"
        stack.enter_context(patch(clamp, _clamped_silu))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield moe


def _gated(function):
    def activate(x, out, **_):
        gate, up = x.float().chunk(2, 1)
        out.copy_(function(gate) * up)

    return activate


def _clamped_silu(x, out, limit):
    gate, up = x.float().chunk(2, 1)
    out.copy_(F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit))


def _sum(by_slot, out, scale):
    out.copy_(by_slot.float().sum(1) * scale)


def _quantise_groups(x, group):
    return quantize_blocks(x.nan_to_num(), (1, group), FP8)


def _quantise(x, scale=None, use_per_token_if_dynamic=False):
    if scale is None and use_per_token_if_dynamic:
        return _quantise_groups(x, x.size(1))
    largest = torch.finfo(FP8).max
    scale = x.float().nan_to_num().abs().max()[None] / largest if scale is None else scale
    return (x.float() / scale).clamp(-largest, largest).to(FP8), scale


def _align(topk_ids, block_m, *_, **__):
    """Blocks of slots by expert. Those of other ranks' experts come first, under the id -1."""
    ids, slots, experts = topk_ids.flatten(), [], []
    for expert in ids.unique().tolist():
        own = (ids == expert).nonzero().flatten()
        slots.append(F.pad(own, (0, -len(own) % block_m), value=len(ids)))
        experts += [expert] * (len(slots[-1]) // block_m)
    order = torch.cat(slots).int()
    return order, order.new_tensor(experts), order.new_tensor([len(order)])
