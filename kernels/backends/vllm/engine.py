"""Every call into vLLM."""

import gc
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moetune.kernels.backends.vllm.configs import Config, as_launched, is_fp8
from moetune.kernels.backends.vllm.untuned import Untuned
from moetune.kernels.errors import BackendUnavailable
from moetune.kernels.harness.problems import torch_dtype
from moetune.kernels.quant import FP8_BLOCK, dequantize_blocks
from moetune.kernels.reference import MoeInputs, MoeWeights
from moetune.kernels.shapes import QUANT_BLOCKS, MoeShape

PACKAGE = "vllm.model_executor.layers.fused_moe"
# On ROCm, vLLM pads 16-bit weight rows whose length would crowd one memory channel.
CROWDED_STRIDE_BYTES = 512
ROW_PADDING_BYTES = 256


class Engine:
    """The installed vLLM. Creating one imports it, which takes many seconds."""

    def __init__(self) -> None:
        # It would warn that the very file which is being made is missing.
        level = os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        logging.getLogger("vllm").setLevel(level.upper())
        try:
            with _no_garbage_collection():
                self._package = import_module(PACKAGE)
            self._moe = import_module(f"{PACKAGE}.fused_moe")
            self._config = import_module(f"{PACKAGE}.config")
            self._envs = import_module("vllm.envs")
        except (ImportError, OSError) as error:
            raise BackendUnavailable(f"vllm cannot be imported: {error}") from error

    def default(self, shape: MoeShape) -> Config:
        sizes = (shape.token, shape.expert, shape.inter_dim, shape.model_dim, shape.topk)
        entry = self._moe.get_default_config(*sizes, _dtype_name(shape), _block_shape(shape))
        return as_launched(entry, shape)

    def shipped(self, shape: MoeShape) -> Config | None:
        """The entry of the file that vLLM finds for this layer, if it finds one."""
        return self.chosen(shape) if self._file(shape) else None

    def chosen(self, shape: MoeShape) -> Config:
        """What vLLM runs when it is left alone."""
        w1 = (shape.expert, shape.inter_dim * (1 + shape.use_g1u1), shape.model_dim)
        w2 = (shape.expert, shape.model_dim, shape.inter_dim)
        entry = self._moe.try_get_optimal_moe_config(
            w1, w2, shape.topk, _dtype_name(shape), shape.token, block_shape=_block_shape(shape)
        )
        return as_launched(entry, shape)

    def untuned(self, layer: MoeShape) -> Untuned:
        name = self._moe.get_config_file_name(
            layer.expert, layer.inter_dim, _dtype_name(layer), _block_shape(layer)
        )
        return Untuned.probe(
            name, lambda token: self.chosen(layer.with_token(token)), self._file(layer)
        )

    @contextmanager
    def forcing(self, config: Config) -> Iterator[None]:
        override = self._package.override_config(config)
        override.__enter__()
        try:
            yield
        finally:
            override.__exit__(None, None, None)  # told of an exception, it would not restore

    def fused_experts(self, shape: MoeShape, weights: MoeWeights, inputs: MoeInputs) -> Tensor:
        return self._moe.fused_experts(
            inputs.x,
            weights.w1,
            weights.w2,
            inputs.topk_weights,
            inputs.topk_ids,
            activation=self._activation(shape),
            apply_router_weight_on_input=bool(shape.doweight_stage1),
            global_num_experts=shape.global_experts,
            expert_map=inputs.expert_map,
            quant_config=self._quant_config(shape, weights),
        )

    def as_served(self, weight: Tensor) -> Tensor:
        """A copy of a weight, with the strides that vLLM's loader gives it."""
        size = weight.element_size()
        pads = torch.version.hip and size == 2 and self._envs.VLLM_ROCM_MOE_PADDING
        if not pads or weight.size(-1) * size % CROWDED_STRIDE_BYTES:
            return weight.clone()
        return F.pad(weight, (0, ROW_PADDING_BYTES // size))[..., : weight.size(-1)]

    def round_activations(self, layer: MoeShape, rows: Tensor) -> Tensor:
        """Rows as an FP8 GEMM sees them. vLLM's scales depend on the card and on DeepGEMM."""
        block_shape = _block_shape(layer)
        values, scales = self._moe.moe_kernel_quantize_input(
            A=rows,
            A_scale=None,
            quant_dtype=torch_dtype(layer.q_dtype_a),
            per_act_token_quant=block_shape is None,
            block_shape=block_shape,
        )
        return dequantize_blocks(values, scales, (1, FP8_BLOCK if block_shape else rows.size(1)))

    def _file(self, shape: MoeShape) -> dict[int, Config]:
        block = QUANT_BLOCKS.get(shape.q_type, 0)
        sizes = (shape.expert, shape.inter_dim)
        return self._moe.get_moe_configs(*sizes, _dtype_name(shape), block, block) or {}

    def _activation(self, shape: MoeShape) -> Any:
        name = {"swiglu": "swigluoai"}.get(shape.activation, shape.activation)
        kind = getattr(self._package, "MoEActivation", str)  # older releases take the name
        return kind(name if shape.use_g1u1 else f"{name}_no_mul")

    def _quant_config(self, shape: MoeShape, weights: MoeWeights) -> Any:
        if not is_fp8(shape):
            return None
        per_token = shape.quant == "fp8_token"
        return self._config.fp8_w8a8_moe_quant_config(
            weights.w1_scale,
            weights.w2_scale,
            per_act_token_quant=per_token,
            per_out_ch_quant=per_token,
            block_shape=_block_shape(shape),
        )


def _dtype_name(shape: MoeShape) -> str | None:
    return "fp8_w8a8" if is_fp8(shape) else None


def _block_shape(shape: MoeShape) -> list[int] | None:
    return [FP8_BLOCK, FP8_BLOCK] if shape.quant == "fp8_block" else None


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """An import this large spends seconds on collections that find nothing."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
