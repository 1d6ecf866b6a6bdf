"""Every call into vLLM."""

import gc
import inspect
import logging
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moetune.kernels.backends.vllm.configs import Config, as_launched, first_sorted_token, is_fp8
from moetune.kernels.backends.vllm.untuned import Untuned
from moetune.kernels.buckets import nearest_bucket
from moetune.kernels.errors import BackendUnavailable
from moetune.kernels.harness.problems import torch_dtype
from moetune.kernels.quant import FP8_BLOCK, dequantize_blocks
from moetune.kernels.reference import MoeInputs, MoeWeights
from moetune.kernels.shapes import QUANT_BLOCKS, MoeShape

PACKAGE = "vllm.model_executor.layers.fused_moe"
# The functions that are called, by module, and the parameters that they are given by name.
NEEDS: dict[str, dict[str, tuple[str, ...]]] = {
    PACKAGE: {"override_config": ()},
    f"{PACKAGE}.config": {"fp8_w8a8_moe_quant_config": ("per_out_ch_quant", "block_shape")},
    f"{PACKAGE}.fused_moe": {
        "fused_experts": ("apply_router_weight_on_input", "expert_map", "quant_config"),
        "get_config_file_name": (),
        "get_default_config": ("block_shape",),
        "get_moe_configs": (),
        "moe_kernel_quantize_input": ("quant_dtype", "per_act_token_quant"),
        "try_get_optimal_moe_config": ("block_shape",),
    },
}
# On ROCm, vLLM pads 16-bit weight rows whose length would crowd one memory channel.
CROWDED_STRIDE_BYTES = 512
ROW_PADDING_BYTES = 256
BORROWED_FILES = 2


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
            self.version: str = import_module("vllm").__version__
        except Exception as error:  # built for another torch, it fails in many ways
            raise BackendUnavailable(f"vllm cannot be imported: {error}") from error
        if missing := list(_missing_features()):
            raise BackendUnavailable(f"this vllm lacks {', '.join(missing)}")

    def default(self, shape: MoeShape) -> Config:
        sizes = (shape.token, shape.expert, shape.inter_dim, shape.model_dim, shape.topk)
        dtype, block_shape = _dtype_name(shape), _block_shape(shape)
        entry = self._moe.get_default_config(*sizes, dtype, block_shape=block_shape)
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

    def borrowed(self, shape: MoeShape) -> list[Config]:
        """The entries of the files that vLLM ships for the most similar layers on this card."""
        own = (shape.expert, shape.inter_dim)
        card_and_dtype = self._file_name(shape).split(",", 2)[2]
        folder = Path(inspect.getfile(self._moe)).with_name("configs")
        others = _shipped_sizes(folder, card_and_dtype)
        nearest = sorted(others - {own}, key=lambda sizes: (_log_distance(sizes, own), sizes))
        entries = []
        for sizes in nearest[:BORROWED_FILES]:
            file = self._file(shape, sizes)
            if token := nearest_bucket(shape.token, file):
                entries.append(as_launched(file[token], shape))
        return entries

    def untuned(self, layer: MoeShape) -> Untuned:
        untuned = Untuned.probe(
            self._file_name(layer),
            lambda token: self.chosen(layer.with_token(token)),
            self._file(layer),
        )
        reads_down = "down_moe" in inspect.signature(self._moe.get_moe_configs).parameters
        return replace(
            untuned,
            has_down_file=reads_down and bool(self._file(layer, down_moe=True)),
            sorts_from=first_sorted_token(layer),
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

    def _file_name(self, shape: MoeShape) -> str:
        sizes = (shape.expert, shape.inter_dim)
        return self._moe.get_config_file_name(*sizes, _dtype_name(shape), _block_shape(shape))

    def _file(
        self, shape: MoeShape, sizes: tuple[int, int] | None = None, **which: bool
    ) -> dict[int, Config]:
        block = QUANT_BLOCKS.get(shape.q_type, 0)
        sizes = sizes or (shape.expert, shape.inter_dim)
        return self._moe.get_moe_configs(*sizes, _dtype_name(shape), block, block, **which) or {}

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


def _missing_features() -> Iterator[str]:
    for module, functions in NEEDS.items():
        for name, parameters in functions.items():
            if (function := getattr(import_module(module), name, None)) is None:
                yield name
            else:
                taken = inspect.signature(function).parameters
                yield from (f"{name}({needed}=)" for needed in parameters if needed not in taken)


@cache
def _shipped_sizes(folder: Path, card_and_dtype: str) -> frozenset[tuple[int, int]]:
    pattern = re.compile(rf"E=([1-9]\d*),N=([1-9]\d*),{re.escape(card_and_dtype)}")
    matches = (pattern.fullmatch(path.name) for path in folder.glob("*.json"))
    return frozenset((int(match[1]), int(match[2])) for match in matches if match)


def _log_distance(one: tuple[int, int], other: tuple[int, int]) -> float:
    return sum(abs(math.log(a / b)) for a, b in zip(one, other, strict=True))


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
