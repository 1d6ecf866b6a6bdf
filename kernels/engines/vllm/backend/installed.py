"""Every call that the backend makes into the installed vLLM."""

import inspect
import logging
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from moetune.kernels.backends.json_configs.configs import (
    Config,
    as_launched,
    block_shape,
    first_sorted_token,
    is_grouped,
)
from moetune.kernels.backends.json_configs.naming import FileName
from moetune.kernels.backends.json_configs.untuned import Untuned
from moetune.kernels.backends.json_configs.weights import (
    LoadedWeights,
    activation_scale,
    loaded_weights,
)
from moetune.kernels.buckets import nearest_bucket
from moetune.kernels.engines.vllm.allow_list import activation_arguments, activation_name
from moetune.kernels.engines.vllm.file_names import dtype_name
from moetune.kernels.errors import BackendUnavailable, InputError
from moetune.kernels.harness import garbage
from moetune.kernels.harness.problems import torch_dtype
from moetune.kernels.quant.w8a8 import dequantize_blocks
from moetune.kernels.reference import MoeInputs, MoeWeights
from moetune.kernels.shapes import PER_TOKEN, MoeShape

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
BORROWED_FILES = 2


class InstalledVllm:
    """The installed vLLM. Creating one imports it, which takes many seconds."""

    def __init__(self) -> None:
        # vLLM would warn that the file being tuned is missing.
        level = os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        logging.getLogger("vllm").setLevel(level.upper())
        try:
            with garbage.long_lived():
                self._package = import_module(PACKAGE)
            self._moe = import_module(f"{PACKAGE}.fused_moe")
            self._config = import_module(f"{PACKAGE}.config")
            self._envs = import_module("vllm.envs")
            self.version: str = import_module("vllm").__version__
        except Exception as error:  # built for another torch, it fails in many ways
            raise BackendUnavailable(f"vllm cannot be imported: {error}") from error
        if missing := list(_missing_features()):
            raise BackendUnavailable(f"this vllm lacks {', '.join(missing)}")
        self._layer_config = cache(self._make_layer_config)

    def default(self, shape: MoeShape) -> Config:
        sizes = (shape.token, shape.expert, shape.inter_dim, shape.model_dim, shape.topk)
        dtype, block = dtype_name(shape), block_shape(shape)
        entry = self._moe.get_default_config(*sizes, dtype, block_shape=block)
        return as_launched(entry, shape)

    def shipped(self, shape: MoeShape) -> Config | None:
        """The entry of the file that vLLM finds for this layer, if it finds one."""
        return self.chosen(shape) if self._file(shape) else None

    def chosen(self, shape: MoeShape) -> Config:
        """The config that vLLM picks by itself, from a file or by default."""
        packing = 2 if shape.format.four_bit else 1
        w1 = (shape.expert, shape.inter_dim * (1 + shape.use_g1u1), shape.model_dim // packing)
        w2 = (shape.expert, shape.model_dim, shape.inter_dim // packing)
        entry = self._moe.try_get_optimal_moe_config(
            w1, w2, shape.topk, dtype_name(shape), shape.token, block_shape=block_shape(shape)
        )
        return as_launched(entry, shape)

    def borrowed(self, shape: MoeShape) -> list[Config]:
        """The entries of the files that vLLM ships for the most similar layers on this card."""
        own = FileName(shape.expert, shape.inter_dim, "")
        card_and_dtype = self._file_name(shape).split(",", 2)[2]
        folder = Path(inspect.getfile(self._moe)).with_name("configs")
        others = (FileName(*sizes, "") for sizes in sorted(_shipped_sizes(folder, card_and_dtype)))
        entries = []
        for name in sorted(filter(own.distance, others), key=own.distance)[:BORROWED_FILES]:
            file = self._file(shape, (name.expert, name.inter_dim))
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
            override.__exit__(None, None, None)  # Given an exception, it would not restore.

    def fused_experts(self, shape: MoeShape, weights: LoadedWeights, inputs: MoeInputs) -> Tensor:
        """Runs the layer on the kernel that a server uses for it."""
        run = (
            partial(self._grouped_experts, shape) if is_grouped(shape) else self._moe.fused_experts
        )
        with self._with_constants(shape):
            return run(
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

    def as_loaded(self, shape: MoeShape, plain: MoeWeights) -> LoadedWeights:
        pads_rows = bool(torch.version.hip and self._envs.VLLM_ROCM_MOE_PADDING)
        return loaded_weights(shape, plain, pads_rows=pads_rows)

    def round_activations(self, layer: MoeShape, rows: Tensor) -> Tensor:
        """Rows as an 8-bit GEMM sees them. vLLM's scales depend on the card and on DeepGEMM."""
        values, scales = self._moe.moe_kernel_quantize_input(
            A=rows,
            A_scale=activation_scale(layer, rows.device),
            quant_dtype=torch_dtype(layer.q_dtype_a),
            per_act_token_quant=layer.q_type == PER_TOKEN,
            block_shape=block_shape(layer),
        )
        if layer.quant_block:
            return dequantize_blocks(values, scales, (1, layer.quant_block))
        return values.float() * scales

    def _with_constants(self, shape: MoeShape) -> AbstractContextManager[object]:
        """Gives `fused_experts` the activation's constants, for which it has no parameter."""
        if not (constants := activation_arguments(shape)):
            return nullcontext()
        activate = getattr(self._moe, "apply_moe_activation", None)
        if activate is None or "activation_config" not in inspect.signature(activate).parameters:
            raise InputError(f"this vllm's Triton MoE takes no {', '.join(constants)}")
        config = import_module(f"{PACKAGE}.activation").ApplyMoEActivationConfig.from_configs(
            self._layer_config(shape.layer()), self._config.FUSED_MOE_UNQUANTIZED_CONFIG
        )
        activate = partial(activate, activation_config=config)
        return patch.object(self._moe, "apply_moe_activation", activate)

    def _grouped_experts(
        self, shape: MoeShape, x: Tensor, *operands: Tensor, quant_config: Any, **options: Any
    ) -> Tensor:
        """Runs the grouped kernel. On small batches `fused_experts` would not, unlike a server."""
        experts = self._grouped_class(self._layer_config(shape.layer()), quant_config)
        *_, topk_weights, topk_ids = operands
        if options["apply_router_weight_on_input"]:  # A server does this before the class runs.
            x = x * topk_weights.to(x.dtype)
        _, *problem = experts.moe_problem_size(x, *operands[:2], topk_ids)  # M, N, K and top-k
        sizes = experts.workspace_shapes(
            *problem, shape.global_experts, shape.expert, None, options["activation"]
        )
        workspace13, workspace2, out = map(x.new_empty, sizes)
        options.update(workspace13=workspace13, workspace2=workspace2)
        options.update(a1q_scale=None, a2_scale=None, expert_tokens_meta=None)
        experts.apply(out, x, *operands, **options)
        return out

    @cached_property
    def _grouped_class(self) -> Any:
        try:
            return import_module(f"{PACKAGE}.experts.triton_moe").TritonWNA16Experts
        except (ImportError, AttributeError):
            raise BackendUnavailable("this vllm lacks TritonWNA16Experts") from None

    def _make_layer_config(self, layer: MoeShape) -> Any:
        return self._config.FusedMoEConfig(
            num_experts=layer.global_experts,
            experts_per_token=layer.topk,
            hidden_dim=layer.model_dim,
            intermediate_size=layer.inter_dim,
            num_local_experts=layer.expert,
            num_logical_experts=layer.global_experts,
            activation=self._activation(layer),
            device="cuda",
            routing_method=self._config.RoutingMethodType.Renormalize,
            moe_parallel_config=self._config.FusedMoEParallelConfig.make_no_parallel(),
            in_dtype=torch_dtype(layer.dtype),
            **activation_arguments(layer),
        )

    def _file_name(self, shape: MoeShape) -> str:
        sizes = (shape.expert, shape.inter_dim)
        return self._moe.get_config_file_name(*sizes, dtype_name(shape), block_shape(shape))

    def _file(
        self, shape: MoeShape, sizes: tuple[int, int] | None = None, **which: bool
    ) -> dict[int, Config]:
        block = block_shape(shape) or (0, 0)
        sizes = sizes or (shape.expert, shape.inter_dim)
        return self._moe.get_moe_configs(*sizes, dtype_name(shape), *block, **which) or {}

    def _activation(self, shape: MoeShape) -> Any:
        kind = getattr(self._package, "MoEActivation", str)  # older releases take the name
        return kind(activation_name(shape))

    def _quant_config(self, shape: MoeShape, weights: LoadedWeights) -> Any:
        if weights.w1_scale is None:
            return None
        name = f"{dtype_name(shape) or 'int8_w8a8'}_moe_quant_config"
        if not hasattr(self._config, name):
            raise BackendUnavailable(f"this vllm lacks {name}")
        options: dict[str, Any] = {"block_shape": block_shape(shape)} if shape.quant_block else {}
        if not shape.format.quantises_activations:
            options.update(w1_zp=weights.w1_zero, w2_zp=weights.w2_zero)
        else:
            per_token = shape.q_type == PER_TOKEN
            options.update(per_act_token_quant=per_token, per_out_ch_quant=per_token)
            options.update(a1_scale=weights.activation_scale, a2_scale=weights.activation_scale)
        return getattr(self._config, name)(weights.w1_scale, weights.w2_scale, **options)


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
