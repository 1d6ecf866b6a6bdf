"""Torch twins of AITER's compiled launches. All the Python above them stays AITER's own.

A twin gets its arguments bound to the real function's signature, so a call that AITER's
kernel would not take fails here too.
"""

import ast
import inspect
import re
import sys
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import torch

from moetune.kernels.quant.common import E2M1_VALUES
from moetune.kernels.reference import MoeInputs, MoeWeights, moe_reference
from tests.kernels.backends.aiter import arithmetic as sums
from tests.kernels.backends.aiter.arithmetic import FP4, Routes
from tests.kernels.backends.aiter.machine import CHECKOUT

TWINS = {}
_FLYDSL_DTYPES = {"fp4": FP4, "fp8": torch.float8_e4m3fn}
_ACTIVATIONS = ("gelu", "silu", "swiglu")


def twin(*paths):
    """Registers a twin of functions under `aiter.`, of which a version may lack some."""

    def register(function):
        TWINS.update(dict.fromkeys(paths, function))
        return function

    return register


@contextmanager
def torch_launches():
    """Yields the log of launches. Each has the function's `name`, and its arguments."""
    log, empty = [], torch.empty

    def launch(name, signature, function, *args, **kwargs):
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        log.append(SimpleNamespace(name=name, **call.arguments))
        del log[:-64]
        return function(log[-1])

    def empty_on_cpu(*size, **options):
        return empty(*size, **options | {"device": "cpu"} if "device" in options else options)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch, "empty", empty_on_cpu))
        for path, function in TWINS.items():
            module, _, name = f"aiter.{path}".rpartition(".")
            if signature := _signature(module, name):
                real = getattr(import_module(module), name)
                stand_in = partial(launch, name, signature, function)
                stand_in.__module__ = real.__module__
                for owner in [m for n, m in sys.modules.items() if n.split(".")[0] == "aiter"]:
                    if vars(owner).get(name) is real:
                        stack.enter_context(mock.patch.object(owner, name, stand_in))
        yield log


@cache
def _signature(module, name):
    """From the source, since AITER's decorators hide it. None if this version lacks it."""
    path = CHECKOUT / f"{module.replace('.', '/')}.py"
    for node in ast.parse(path.read_text()).body if path.is_file() else ():
        if isinstance(node, ast.FunctionDef) and node.name == name:
            for argument in (*node.args.args, *node.args.kwonlyargs):
                argument.annotation = None
            return inspect.signature(
                eval(f"lambda {ast.unparse(node.args)}: None", vars(import_module(module)).copy())
            )
    return None


@twin("ops.moe_sorting.moe_sorting_fwd", "ops.moe_sorting_opus.moe_sorting_opus_fwd")
def _sort(c):
    lists = (c.sorted_token_ids, c.sorted_weights, c.sorted_expert_ids, c.num_valid_ids)
    sums.sort(c.topk_ids, c.topk_weights, c.unit_size, c.local_expert_mask, *lists)
    c.moe_buf.zero_()


@twin("ops.flydsl.moe_sorting.flydsl_moe_sorting_fwd")
def _flydsl_sort(c):
    _sort(
        SimpleNamespace(**vars(c), sorted_token_ids=c.sorted_ids, local_expert_mask=c.expert_mask)
    )


@twin("ops.moe_sorting_opus.moe_sorting_opus_get_workspace_size")
def _no_workspace(c):
    return 0


def _quantise_into(values_out, scales_out, *arguments):
    for buffer, values in zip((values_out, scales_out), sums.quantised(*arguments), strict=True):
        sums.store(buffer, values)


@twin("ops.quant.dynamic_per_token_scaled_quant")
def _quantise_rows(c):
    _quantise_into(c.out, c.scales, c.input, c.out.dtype, c.input.size(-1))


@twin("ops.quant.dynamic_per_tensor_quant")
def _quantise_tensor(c):
    _quantise_into(c.out, c.scale, c.input, c.out.dtype, c.input.numel())


@twin("ops.quant.static_per_tensor_quant")
def _quantise_by_scale(c):
    c.out.copy_(c.input.float() / c.scale)


@twin(
    "ops.quant.fused_dynamic_mx_quant_moe_sort_hip",
    "ops.quant.dynamic_per_group_scaled_quant",
    "ops.quant.dynamic_per_group_scaled_quant_fp4",
)
def _quantise_mx(c):
    _quantise_into(c.out, c.scales, c.input, c.out.dtype)


@twin("ops.triton.quant.fused_mxfp4_quant.fused_dynamic_mxfp4_quant_moe_sort")
def _quantise_mxfp4_in_triton(c):
    blocks = c.x.float().unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1, keepdim=True).double() / 7).log2().floor().clamp(-127) + 1
    grid = torch.tensor(E2M1_VALUES)
    codes = torch.bucketize(blocks.abs() / 2**exponents, (grid[1:] + grid[:-1]) / 2, right=True)
    codes = (codes + 8 * (blocks < 0)).flatten(-2).to(torch.uint8)
    scales = (exponents + 127).to(torch.uint8).view(torch.float8_e8m0fnu)
    return (codes[:, 0::2] | codes[:, 1::2] << 4).view(FP4), scales


@twin("ops.quant.mxfp4_moe_sort_hip")
def _sort_scales(c):
    sums.store(c.out_scale, c.scale)


@twin("utility.fp4_utils.moe_mxfp4_sort")
def _sort_scales_in_triton(c):
    return c.blockscale_e8m0


@twin(*(f"ops.activation.{name}_and_mul" for name in _ACTIVATIONS))
def _activate(c):
    c.out.copy_(sums.gated(c.input.float(), c.name.split("_")[0]).view_as(c.out))


@twin("ops.activation.swiglu_and_mul_bias")
def _activate_with_bias(c):
    projected = c.input.float() + c.bias[c.expert_ids.long()]
    c.out.copy_(sums.gated(projected, "swiglu").view_as(c.out))


@twin("ops.flydsl.moe_kernels.flydsl_silu_and_mul_interleaved")
def _activate_interleaved(c):
    c.out.copy_(sums.gated(sums.gate_rows_first(c.input.float(), 1), "silu"))


def _tile_m(name, otherwise):
    match = re.search(r"gemm\d_\d+x(\d+)|_(\d+)x\d+", name)
    return int(match[1] or match[2]) if match else otherwise


def _routes(c, block_m):
    return sums.routes(c.sorted_token_ids, c.sorted_expert_ids, c.num_valid_ids, block_m)


def _block(c):
    return 128 if int(c.quant_type) == int(import_module("aiter").QuantType.per_1x128) else None


def _gate_up(values, w1, routes, routing=None):
    projected = sums.project(values[routes.tokens], w1, routes.experts)
    return projected if routing is None else projected * routing[routes.rows, None]


def _biased(values, bias, routes):
    return values if bias is None else values + bias.view(-1, values.size(1))[routes.experts]


def _placed(values, places, length):
    return values.new_zeros(length, values.size(1)).index_copy_(0, places, values)


def _by_slot(values, routes, tokens, topk):
    return _placed(values, routes.tokens * topk + routes.slots, tokens * topk)


def _down(hidden, w2, routes, routing, topk=None, bias=None):
    """With `topk`, `hidden` lies token by token; without, in sorted order."""
    rows = routes.tokens * topk + routes.slots if topk else routes.rows
    down = _biased(sums.project(hidden[rows], w2, routes.experts), bias, routes)
    return down if routing is None else down * routing[routes.rows, None]


def _sum_into(out, down, routes, *, atomic=True):
    total = out.float() if atomic else torch.zeros_like(out, dtype=torch.float32)
    return out.copy_(total.index_add_(0, routes.tokens, down))


@twin("ops.moe_op.ck_moe_stage1")
def _ck_stage1(c):
    routes = _routes(c, _tile_m(c.kernelName, c.block_m))
    values = sums.activations(c.hidden_states, c.a1_scale, _block(c))
    result = _gate_up(values, sums.weights(c.w1, c.w1_scale), routes, c.sorted_weights)
    if c.splitk < 2:
        result = sums.gated(result, import_module("aiter").ActivationType(c.activation), c)
    sums.store(c.out, _by_slot(result, routes, len(values), c.topk).to(c.out.dtype))


@twin("ops.moe_op.ck_moe_stage2")
def _ck_stage2(c):
    routes = _routes(c, _tile_m(c.kernelName, c.block_m))
    hidden = sums.activations(c.inter_states, c.a2_scale, _block(c))
    w2 = sums.weights(c.w2, c.w2_scale)
    _sum_into(c.out, _down(hidden, w2, routes, c.sorted_weights, c.topk), routes)


@twin("ops.moe_op.moe_stage1_g1u1")
def _asm_stage1(c):
    routes = _routes(c, _tile_m(c.kernelName, c.block_m))
    values = sums.activations(c.input, c.a1_scale, _block(c))
    result = _gate_up(values, sums.weights(c.w1, c.w1_scale), routes, c.sorted_weights)
    result = _by_slot(sums.gated(result, c.activation), routes, len(values), c.out.size(1))
    if _block(c):  # it quantises its own output, and puts the scales behind it
        _quantise_into(c.out, c.out[len(values) :], result, c.out.dtype, 128)
    else:
        sums.store(c.out, result.to(c.out.dtype))


@twin(*(f"ops.moe_op.fmoe_{kind}" for kind in ("g1u1", "g1u1_tkw1", "fp8_blockscale_g1u1")))
def _asm_one_stage(c):
    dtype, routing = c.gate.dtype, c.sorted_weights.flatten()
    block = None if dtype == FP4 else 128  # each tile of the hidden state has its own scale
    if is_flat := c.sorted_token_ids.dim() == 2:
        rows = torch.arange(c.sorted_token_ids.numel())
        routes = Routes(rows, rows // c.topk, rows % c.topk, c.sorted_token_ids.flatten().long())
    else:
        unnamed = 256 if c.kernelName.endswith("_route") else getattr(c, "block_size_M", 32)
        routes = _routes(c, _tile_m(c.kernelName, unnamed))

    def rounded(values):
        narrow, scales = sums.quantised(values, dtype, block)
        return sums.activations(narrow.view(len(values), -1), scales, block)

    if c.input.element_size() > 1:
        values = rounded(c.input)
    else:
        values = sums.activations(c.input, c.input_scale, getattr(c, "fc_scale_blkk", None))
    early, late = (routing, None) if c.name.endswith("tkw1") else (None, routing)
    projected = _gate_up(values, sums.weights(c.gate, c.fc1_scale), routes, early)
    hidden = _placed(rounded(sums.gated(projected, c.activation)), routes.rows, len(routing))
    down = _down(hidden, sums.weights(c.down, c.fc2_scale), routes, late)
    _sum_into(c.out, down, routes, atomic=not is_flat)


@twin("ops.moe_op.moe_cktile2stages_gemm1")
def _cktile_stage1(c):
    routes = sums.routes(c.sorted_ids, c.sorted_expert_ids, c.max_token_ids, c.block_m)
    w1 = sums.weights(c.WQ, c.w_scale, interleaved=c.split_k == 1)
    result = _gate_up(sums.activations(c.XQ, c.x_scale), w1, routes, c.topk_weight)
    if c.split_k == 1:
        result = sums.gated(_biased(result, c.exp_bias, routes), c.activation)
    sums.store(c.Y, _by_slot(result, routes, len(c.XQ), c.topk).to(c.Y.dtype))


@twin("ops.moe_op.moe_cktile2stages_gemm2")
def _cktile_stage2(c):
    routes = sums.routes(c.sorted_ids, c.sorted_expert_ids, c.max_token_ids, c.block_m)
    hidden, w2 = sums.activations(c.XQ, c.x_scale), sums.weights(c.WQ, c.w_scale)
    _sum_into(c.Y, _down(hidden, w2, routes, c.topk_weight, c.topk, c.exp_bias), routes)


def _handed_on(result, routes, c, tokens, dtype, *, in_sorted_order):
    if in_sorted_order:
        hidden = _placed(result, routes.rows, len(c.sorted_token_ids))
    else:
        hidden = _by_slot(result, routes, tokens, c.topk).view(tokens, c.topk, -1)
    if dtype.itemsize > 1:
        return hidden.to(dtype)
    values, scales = sums.quantised(hidden, dtype)
    return values.view(*hidden.shape[:-1], -1), scales


@twin("ops.flydsl.moe_kernels.flydsl_moe_stage1")
def _flydsl_stage1(c):
    routes = _routes(c, c.tile_m)
    w1 = sums.weights(c.w1, c.w1_scale, interleaved=c.gate_mode == "interleave")
    values = sums.activations(c.a, c.a1_scale)
    if c.k_batch > 1:  # Each slice of K is added to a buffer of bf16 sums.
        slices = zip(values.chunk(c.k_batch, -1), w1.chunk(c.k_batch, -1), strict=True)
        projected = sum(_gate_up(*s, routes, c.sorted_weights).bfloat16() for s in slices).float()
    else:
        projected = _gate_up(values, w1, routes, c.sorted_weights)
    result = sums.gated(_biased(projected, getattr(c, "bias", None), routes), c.act, c)
    dtype = {**_FLYDSL_DTYPES, "bf16": torch.bfloat16, "f16": torch.float16}[c.out_dtype]
    return _handed_on(result, routes, c, len(c.a), dtype, in_sorted_order=c.v2_output_layout)


@twin("ops.flydsl.moe_kernels.flydsl_moe_stage2")
def _flydsl_stage2(c):
    routes = _routes(c, getattr(c, "sort_block_m", 0) or c.tile_m)
    hidden, w2 = sums.activations(c.inter_states, c.a2_scale), sums.weights(c.w2, c.w2_scale)
    down = _down(hidden, w2, routes, c.sorted_weights, c.topk, getattr(c, "bias", None))
    return _sum_into(c.out, down, routes, atomic=c.mode == "atomic")


def _down_from_sorted(c, block_m, routing):
    routes = sums.routes(c.sorted_token_ids, c.sorted_expert_ids, c.cumsum_tensor, block_m)
    values = c.inter_sorted_quant.view(_FLYDSL_DTYPES[getattr(c, "a_dtype", "fp4")])
    hidden = sums.activations(values, c.inter_sorted_shuffled_scale)
    w2 = c.w2_u8.view(_FLYDSL_DTYPES[getattr(c, "b_dtype", "fp4")])
    return _down(hidden, sums.weights(w2, c.w2_scale_u8), routes, routing), routes


@twin("ops.flydsl.kernels.mxmoe_dispatcher.mxfp4_moe_gemm2")
def _flydsl_v2_stage2(c):
    down, routes = _down_from_sorted(c, c.SBM, c.sorted_weights)
    if c.epilog == "atomic":
        _sum_into(c.out, down, routes)
    else:
        c.out[routes.tokens, routes.slots] = down.to(c.out.dtype)


@twin("ops.flydsl.moe_kernels._run_moe_reduction")
def _reduce(c):
    c.out.copy_(c.target.float().sum(1))


@twin("ops.moe_mxfp4_aux.mxfp4_moe_sort")
def _mxmoe_sort(c):
    lists = (c.sorted_token_ids, c.sorted_weights, c.sorted_expert_ids, c.cumsum_tensor)
    sums.sort(c.topk_ids, c.topk_weight, c.MB, None, *lists)
    routes = sums.routes(c.sorted_token_ids, c.sorted_expert_ids, c.cumsum_tensor, c.MB)
    c.m_indices.copy_(c.sorted_token_ids % 2**sums.SLOT_SHIFT)
    c.reverse_sorted[routes.tokens * c.TOPK + routes.slots] = routes.rows.int()
    c.bf16_zero_out.zero_()


@twin("ops.moe_mxfp4_aux.mxfp4_moe_quant")
def _mxmoe_quantise(c):
    _quantise_into(c.a_quant, c.a_scale, c.a_input, FP4)
    c.bf16_zero_out.zero_()


@twin("ops.moe_mxfp4_aux.mxfp4_moe_sort_scales")
def _mxmoe_sort_scales(c):
    sums.store(c.a_scale_sorted_shuffled, c.a_scale)


@twin("ops.flydsl.mxfp4_gemm1_kernels.flydsl_mxfp4_gemm1")
def _mxmoe_stage1(c):
    routes = sums.routes(c.m_indices, c.sorted_expert_ids, c.cumsum_tensor, c.BM)
    given = (c.a_quant, c.a_scale_sorted_shuffled)
    values = sums.activations(*sums.quantised(c.hidden_states, FP4) if c.inline_quant else given)
    w1 = sums.weights(c.w1_u8, c.w1_scale_u8, interleaved=c.interleave)
    hidden = _placed(
        sums.gated(_gate_up(values, w1, routes), getattr(c, "act", "silu")),
        routes.rows,
        len(c.m_indices),
    )
    _quantise_into(c.inter_sorted_quant, c.inter_sorted_shuffled_scale, hidden, FP4)


@twin("ops.flydsl.mxfp4_gemm2_kernels.flydsl_mxfp4_gemm2")
def _mxmoe_stage2(c):
    down, routes = _down_from_sorted(c, c.BM, c.sorted_weights if c.atomic else None)
    if c.atomic:
        _sum_into(c.flat_out, down, routes)
    else:
        c.flat_out[routes.rows] = down.to(c.flat_out.dtype)


@twin("ops.moe_mxfp4_aux.mxfp4_moe_scatter_reduce")
def _mxmoe_reduce(c):
    rows = c.reverse_sorted.long().view(-1, c.TOPK)
    c.out.copy_((c.flat_out[rows].float() * c.sorted_weights[rows, None]).sum(1))


@twin("ops.opus.moe_stage1_a8w4.opus_moe_stage1_a8w4_fwd")
def _opus_stage1(c):
    routes = _routes(c, int(re.search(r"_t(\d+)x", c.kernelName)[1]))
    values = sums.activations(c.hidden_states, c.hidden_scale)
    w1 = sums.weights(c.w1, c.w1_scale, interleaved=True)
    result = sums.gated(_biased(_gate_up(values, w1, routes), c.bias, routes), c.activation, c)
    dtype = c.hidden_states.dtype
    return _handed_on(result, routes, c, len(values), dtype, in_sorted_order=c.output_sorted)


@twin("ops.opus.moe_stage2_a8w4.opus_moe_stage2_a8w4_fwd")
def _opus_stage2(c):
    routes = _routes(c, c.launch.sort_block_m)
    hidden, w2 = sums.activations(c.inter_states, c.a2_scale), sums.weights(c.w2, c.w2_scale)
    down = _down(
        hidden, w2, routes, c.sorted_weights, c.topk if c.inter_states.dim() == 3 else None
    )
    return _sum_into(c.out, down, routes, atomic=not c.launch.route_out)


@twin("ops.flydsl.fused_moe_gfx942.whole_layer")
def _whole_layer(c):
    """As the kernels for decode do, it leaves the activations in 16 bits."""
    w1, w2 = sums.weights(c.w1, c.w1_scale), sums.weights(c.w2, c.w2_scale)
    plain = MoeWeights("bf16", w1, w2)
    return moe_reference(plain, MoeInputs(c.x, c.routing, c.ids)).to(c.x.dtype)
