"""The fused MoE kernels that vLLM ships. Each function gives `layer(x, weights, ids)`."""

import os
import sys
from functools import cache

import torch


def use_tuned_folder(folder):
    """As if vLLM had been started with this VLLM_TUNED_CONFIG_FOLDER, or with none."""
    from vllm.model_executor.layers.fused_moe.fused_moe import get_moe_configs

    os.environ.pop("VLLM_TUNED_CONFIG_FOLDER", None)
    if folder:
        os.environ["VLLM_TUNED_CONFIG_FOLDER"] = str(folder)
    get_moe_configs.cache_clear()


def vllm_triton(plain):
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    config = None
    if plain.quant == "fp8_block":
        config = fp8_w8a8_moe_quant_config(plain.w1_scale, plain.w2_scale, block_shape=[128, 128])
    return lambda x, *routes: fused_experts(x, plain.w1, plain.w2, *routes, quant_config=config)


def triton_kernels_ogs(plain):
    """MXFP4 weights, bf16 activations. Sorting by expert is left out of its time."""
    import vllm.third_party

    sys.path.append(vllm.third_party.__path__[0])
    from triton_kernels import matmul_ogs as ogs
    from triton_kernels import swiglu, tensor
    from triton_kernels.routing import routing_torch
    from triton_kernels.tensor_details import layout

    ogs.update_opt_flags_constraints({"split_k": 1})  # as vLLM does on Hopper

    def converted(values, scales):
        kind, options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
        values = tensor.wrap_torch_tensor(values.mT, tensor.FP4)
        values = tensor.convert_layout(values, kind, **options)
        kind, options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8)
        scales = tensor.convert_layout(tensor.wrap_torch_tensor(scales.mT), kind, **options)
        return values, ogs.PrecisionConfig(weight_scale=scales)

    (w1, p1), (w2, p2) = converted(plain.w1, plain.w1_scale), converted(plain.w2, plain.w2_scale)
    spec = ogs.FnSpecs("swiglu", swiglu.swiglu_fn, ("alpha", "limit"))
    activation = ogs.FusedActivation(spec, (1.702, 7.0), 2)

    @cache
    def sort(weights, ids):
        logits = torch.zeros(len(ids), len(plain.w1)).scatter(1, ids.long(), 1 + weights)
        return routing_torch(logits.bfloat16(), ids.size(1))

    def layer(x, weights, ids):
        data, gather, scatter = sort(weights, ids)
        y = ogs.matmul_ogs(
            x, w1, None, data, gather, precision_config=p1, fused_activation=activation
        )
        return ogs.matmul_ogs(
            y, w2, None, data, None, scatter, precision_config=p2, gammas=data.gate_scal
        )

    return layer


PEERS = {"bf16": vllm_triton, "fp8_block": vllm_triton, "mxfp4_w": triton_kernels_ogs}
