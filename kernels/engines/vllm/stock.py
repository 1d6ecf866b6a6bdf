"""Builds a MoE layer outside a server, with vLLM's own factory and weight loaders."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from vllm.config import DeviceConfig, ParallelConfig, VllmConfig
from vllm.distributed import parallel_state
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, MoERunner, RoutedExperts
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from moetune.kernels.harness.problems import torch_dtype
from moetune.kernels.quant import FP8_BLOCK
from moetune.kernels.reference import MoeWeights
from moetune.kernels.shapes import MoeShape


def server_config(device: str, *, expert_parallel: bool = False, **parts: Any) -> VllmConfig:
    """What `build_layer` needs as vLLM's current config: its defaults, with no model."""
    parallel = ParallelConfig(enable_expert_parallel=expert_parallel)
    return VllmConfig(device_config=DeviceConfig(device), parallel_config=parallel, **parts)


def build_layer(shape: MoeShape, ranks: int = 1, rank: int = 0, **options: Any) -> MoERunner:
    """One rank of the layer whose unsplit shape is given. `options` go to vLLM's factory."""
    is_gpt_oss = shape.activation == "swiglu"
    if is_gpt_oss:
        from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

        options = {"routed_experts_cls": GptOssRoutedExperts, "has_bias": True, **options}
    ungated = not shape.use_g1u1
    options = {
        "activation": "swigluoai" if is_gpt_oss else shape.activation + "_no_mul" * ungated,
        "ckpt_names": ("up_proj", "down_proj", None)
        if ungated
        else ("gate_proj", "down_proj", "up_proj"),
        "params_dtype": torch_dtype(shape.dtype),
        "quant_config": quant_config(shape),
        "dp_size": 1,
        **options,
    }
    # Building a layer asks only these two things of the process group.
    with patch.object(
        parallel_state, "_TP", SimpleNamespace(world_size=ranks, rank_in_group=rank)
    ):
        return FusedMoEFactory(
            *(shape.expert, shape.topk, shape.model_dim, shape.inter_dim),
            tp_size=ranks,
            pcp_size=1,
            prefix="experts",
            **options,
        )


def quant_config(shape: MoeShape) -> QuantizationConfig | None:
    """The config of the checkpoints that usually hold this quantisation."""
    if shape.quant in ("bf16", "fp16"):
        return None
    checkpoint: dict[str, Any]
    if shape.quant == "fp8_block":
        blocks = {"weight_block_size": [FP8_BLOCK, FP8_BLOCK]}
        checkpoint = {"quant_method": "fp8", "activation_scheme": "dynamic", **blocks}
    elif shape.quant == "fp8_token":
        fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
        scheme = {
            "targets": ["Linear"],
            "weights": {**fp8, "strategy": "channel"},
            "input_activations": {**fp8, "strategy": "token", "dynamic": True},
        }
        groups = {"format": "float-quantized", "config_groups": {"all": scheme}}
        checkpoint = {"quant_method": "compressed-tensors", **groups}
    else:
        checkpoint = {"quant_method": "gpt_oss_mxfp4" if shape.activation == "swiglu" else "mxfp4"}
    return get_quantization_config(checkpoint["quant_method"]).from_config(checkpoint)


def load_weights(layer: RoutedExperts, weights: MoeWeights) -> None:
    """Loads unsplit plain weights as a checkpoint would, and has vLLM lay them out."""
    parameters = dict(layer.named_parameters())
    scale = "weight_scale_inv" if "w2_weight_scale_inv" in parameters else "weight_scale"
    for name, tensor in {
        "w13_weight": weights.w1,
        "w2_weight": weights.w2,
        f"w13_{scale}": weights.w1_scale,
        f"w2_{scale}": weights.w2_scale,
        "w13_bias": weights.w1_bias,
        "w2_bias": weights.w2_bias,
    }.items():
        for expert, values in enumerate(() if tensor is None else tensor):
            for shard, part in _shards(layer, name, values):
                parameters[name].weight_loader(parameters[name], part, name, shard, expert)
    layer.quant_method.process_weights_after_loading(layer)


def _shards(layer: RoutedExperts, name: str, values: Tensor) -> Iterator[tuple[str, Tensor]]:
    """One expert's tensor in the pieces that a checkpoint holds, under vLLM's names for them."""
    prefix = name.partition("_")[0]
    if layer.activation.value == "swigluoai":
        if prefix == "w13":
            values = torch.stack(values.chunk(2), 1).flatten(0, 1)
        is_transposed = values.dim() == 2 and values.is_floating_point()
        yield f"gpt_oss_{prefix}", values.T if is_transposed else values
    elif prefix == "w13":
        yield from zip(("w1", "w3"), values.chunk(layer.moe_config.w13_num_shards), strict=False)
    else:
        yield "w2", values
