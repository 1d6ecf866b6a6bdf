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

from moetune.kernels.backends.json_configs.weights import INT8_ZERO
from moetune.kernels.engines.vllm.allow_list import (
    INTERLEAVED,
    activation_arguments,
    activation_name,
)
from moetune.kernels.harness.problems import STATIC_ACTIVATION_SCALE, torch_dtype
from moetune.kernels.quant import Scales
from moetune.kernels.quant.common import pack_nibbles, reinterpreted
from moetune.kernels.reference import MoeWeights
from moetune.kernels.shapes import MoeShape

GATED_NAMES, UNGATED_NAMES = ("gate_proj", "down_proj", "up_proj"), ("up_proj", "down_proj", None)


def server_config(device: str, *, expert_parallel: bool = False, **parts: Any) -> VllmConfig:
    """What `build_layer` needs as vLLM's current config: its defaults, with no model."""
    parallel = ParallelConfig(enable_expert_parallel=expert_parallel)
    return VllmConfig(device_config=DeviceConfig(device), parallel_config=parallel, **parts)


def build_layer(shape: MoeShape, ranks: int = 1, rank: int = 0, **options: Any) -> MoERunner:
    """One rank of the layer whose unsplit shape is given. `options` go to vLLM's factory."""
    if _is_gpt_oss(shape):
        from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

        options = {"routed_experts_cls": GptOssRoutedExperts, "has_bias": True, **options}
    options = {
        "activation": activation_name(shape),
        **activation_arguments(shape),
        "ckpt_names": GATED_NAMES if shape.use_g1u1 else UNGATED_NAMES,
        "params_dtype": torch_dtype(shape.dtype),
        "quant_config": quant_config(shape),
        "dp_size": 1,
        **options,
    }
    # Where there is no process group, building a layer asks only these two things of one.
    group = parallel_state._TP or SimpleNamespace(world_size=ranks, rank_in_group=rank)
    with patch.object(parallel_state, "_TP", group):
        return FusedMoEFactory(
            shape.expert,
            shape.topk,
            shape.model_dim,
            shape.inter_dim,
            tp_size=ranks,
            pcp_size=1,
            prefix="experts",
            **options,
        )


def _is_gpt_oss(shape: MoeShape) -> bool:
    return activation_name(shape) == INTERLEAVED


def quant_config(shape: MoeShape) -> QuantizationConfig | None:
    """The config of the checkpoints that usually hold this quantisation."""
    if shape.format.unquantised:
        return None
    checkpoint: dict[str, Any]
    if shape.quant == "fp8_block":
        blocks = {"weight_block_size": [shape.quant_block] * 2}
        checkpoint = {"quant_method": "fp8", "activation_scheme": "dynamic", **blocks}
    elif shape.quant == "fp8_tensor":
        checkpoint = {"quant_method": "fp8", "activation_scheme": "static"}
    elif shape.quant == "nvfp4_w":
        checkpoint = {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4", "group_size": 16}
    elif shape.quant != "mxfp4_w":
        checkpoint = _compressed_tensors(shape)
    else:
        checkpoint = {"quant_method": "gpt_oss_mxfp4" if _is_gpt_oss(shape) else "mxfp4"}
    return get_quantization_config(checkpoint["quant_method"]).from_config(checkpoint)


def _compressed_tensors(shape: MoeShape) -> dict[str, Any]:
    """Integer weights in groups or per channel, or 8 bits with per-token activations."""
    kind = "float" if shape.format.fp8 else "int"
    number = {"num_bits": shape.format.bits, "type": kind, "symmetric": True}
    scheme: dict[str, Any] = {"targets": ["Linear"], "weights": {**number, "strategy": "channel"}}
    if shape.quant_block:
        scheme["weights"].update(strategy="group", group_size=shape.quant_block)
    if shape.quant == "int4_w" and shape.zero_points:
        scheme["weights"].update(symmetric=False)
    if not shape.format.quantises_activations:
        kind = "pack"
    else:
        scheme["input_activations"] = {**number, "strategy": "token", "dynamic": True}
    groups = {"format": f"{kind}-quantized", "config_groups": {"all": scheme}}
    return {"quant_method": "compressed-tensors", **groups}


def load_weights(layer: RoutedExperts, weights: MoeWeights) -> None:
    """Loads unsplit plain weights, and has vLLM lay them out for its kernels."""
    load_checkpoint(layer, weights)
    layer.quant_method.process_weights_after_loading(layer)


def load_checkpoint(layer: RoutedExperts, weights: MoeWeights) -> None:
    """Hands unsplit plain weights to vLLM's loaders, in the pieces that a checkpoint holds."""
    parameters = dict(layer.named_parameters())
    for prefix, weight, scale, bias in (
        ("w13", weights.w1, weights.w1_scale, weights.w1_bias),
        ("w2", weights.w2, weights.w2_scale, weights.w2_bias),
    ):
        parts = {**_parts(weight, scale, weights.quant), "bias": bias}
        for part, tensor in parts.items():
            if tensor is not None and (name := f"{prefix}_{part}") in parameters:
                for expert, values in enumerate(tensor):
                    for shard, piece in _shards(layer, name, values):
                        parameters[name].weight_loader(
                            parameters[name], piece, name, shard, expert
                        )


def _parts(weight: Tensor, scale: Tensor | Scales | None, quant: str) -> dict[str, Tensor]:
    """A weight's tensors, under every name that one of the toolkits gives them."""
    parts = {"weight": weight, "weight_packed": _packed(weight) if "int" in quant else weight}
    if scale is None:
        return parts
    blocks, zero_points, global_scale, _ = Scales.of(scale)
    fixed = blocks.new_full((len(weight), 1), STATIC_ACTIVATION_SCALE, dtype=torch.float32)
    parts.update(weight_scale=blocks, weight_scale_inv=blocks)
    parts.update(input_scale=fixed, input_global_scale=1 / fixed)
    if zero_points is not None:
        parts["weight_zero_point"] = reinterpreted(pack_nibbles(zero_points.mT), torch.int32).mT
    if global_scale is not None:
        parts.update(weight_scale_2=global_scale, weight_global_scale=1 / global_scale)
    return parts


def _packed(weight: Tensor) -> Tensor:
    """Integers as compressed-tensors stores them: made unsigned, and several to an int32."""
    unsigned = weight.view(torch.uint8) ^ INT8_ZERO if weight.dtype == torch.int8 else weight
    return unsigned.view(torch.int32)


def _shards(layer: RoutedExperts, name: str, values: Tensor) -> Iterator[tuple[str, Tensor]]:
    """One expert's tensor in the pieces that a checkpoint holds, under vLLM's names for them."""
    prefix = name.partition("_")[0]
    if values.numel() == 1:  # A scale for the whole tensor comes with each of its pieces.
        shards = ("w1", "w3")[: layer.moe_config.w13_num_shards] if prefix == "w13" else ("w2",)
        yield from ((shard, values.reshape(())) for shard in shards)
    elif layer.activation.value == INTERLEAVED:
        if prefix == "w13":
            values = torch.stack(values.chunk(2), 1).flatten(0, 1)
        is_transposed = values.dim() == 2 and values.is_floating_point()
        yield f"gpt_oss_{prefix}", values.T if is_transposed else values
    elif prefix == "w13":
        yield from zip(("w1", "w3"), values.chunk(layer.moe_config.w13_num_shards), strict=False)
    else:
        yield "w2", values
