"""Every call that the backend makes into the installed SGLang."""

import inspect
import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch import Tensor

from moetune.kernels.backends.json_configs.configs import Config
from moetune.kernels.backends.json_configs.untuned import Untuned
from moetune.kernels.backends.json_configs.weights import LoadedWeights
from moetune.kernels.engines.sglang.backend import pairs
from moetune.kernels.engines.sglang.backend.activations import activation_arguments
from moetune.kernels.engines.sglang.backend.precompile import KERNEL_MODULE
from moetune.kernels.engines.sglang.file_names import block_shapes, file_name, finer_block
from moetune.kernels.errors import BackendUnavailable, MoetuneError
from moetune.kernels.harness import garbage
from moetune.kernels.harness.problems import torch_dtype
from moetune.kernels.reference import MoeInputs
from moetune.kernels.shapes import MoeShape

PACKAGE = "sglang.srt.layers.moe.moe_runner.triton_utils"


class _Switches:
    """A group of a server's arguments. Each one that the layer reads is off by default."""

    def __getattr__(self, name: str) -> bool:
        return False


class _Arguments:
    def __getattr__(self, group: str) -> _Switches:
        return _Switches()


# What the layer asks of its server, and the answers of one that has no options and one GPU.
_NO_SERVER: dict[str, Any] = {
    "get_exec": _Arguments,
    "get_parallel": _Switches,
    "is_allocation_symmetric": lambda: False,
    "use_symmetric_memory": lambda *_, **__: nullcontext(),
}


class InstalledSglang:
    """The installed SGLang. Creating one imports it, which takes many seconds."""

    def __init__(self) -> None:
        os.environ.setdefault("SGLANG_ENABLE_JIT_DEEPGEMM", "0")
        try:
            # SGLang would move Triton's cache, away from where the compilers fill it.
            os.environ.setdefault("TRITON_CACHE_DIR", triton.knobs.cache.dir)
            # It also replaces this function, in some releases with one that no kernel may call.
            with (
                garbage.long_lived(),
                patch.object(triton, "next_power_of_2", triton.next_power_of_2),
            ):
                self._moe = import_module(f"{PACKAGE}.fused_moe")
            self._loader = import_module(f"{PACKAGE}.fused_moe_triton_config")
            self.kernels = import_module(KERNEL_MODULE)
            self.version: str = import_module("sglang").__version__
            self._parameters = inspect.signature(self._moe.fused_experts_impl).parameters
        except Exception as error:  # built for another torch, it fails in many ways
            raise BackendUnavailable(f"sglang cannot be imported: {error}") from error
        # It would warn that the file being tuned is missing, and that TMA is in use.
        logging.getLogger(PACKAGE).setLevel(logging.ERROR)
        self.untuned = cache(self._find_untuned)
        self._builds: dict[MoeShape, list[Future[object]]] = {}

    def use_folder(self, folder: str | None) -> None:
        """Makes SGLang's loader read a folder of config files, or with None its own."""
        os.environ.pop("SGLANG_MOE_CONFIG_DIR", None)
        if folder is not None:
            os.environ["SGLANG_MOE_CONFIG_DIR"] = folder
        self._loader.get_moe_configs.cache_clear()

    def default(self, shape: MoeShape) -> Config:
        name = file_name(shape, "")
        sizes = (shape.token, shape.expert, name.inter_dim, shape.model_dim, shape.topk)
        with self._serverless():
            entry = self._loader.get_default_config(
                *sizes, name.dtype, False, block_shapes(shape)[0]
            )
        return pairs.pair_of(entry, entry, shape)

    def chosen(self, shape: MoeShape) -> Config:
        """The pair that SGLang picks by itself, from files or by default."""
        with self._serverless():
            return pairs.pair_of(*self._chosen_entries(shape), shape)

    def has_deep_tile(self, shape: MoeShape) -> bool:
        """Whether SGLang's own choice has a K tile above the block, and so is wrong."""
        return self.chosen(shape) != self.untuned(shape.layer()).at(shape.token)

    def forcing(self, pair: Config) -> AbstractContextManager[object]:
        """Makes the layer run a pair. Only from 1.0 on does SGLang's own override take one."""

        def lookup(*_: object, **__: object) -> tuple[Config, tuple[Config, int]]:
            up, down = pairs.entries_of(pair)
            return up, (down, down["BLOCK_SIZE_M"])

        return patch.object(self._moe, "try_get_optimal_moe_config", lookup)

    def fused_experts(self, shape: MoeShape, weights: LoadedWeights, inputs: MoeInputs) -> Tensor:
        """Runs the layer on the kernels that a server launches, but leaves the input intact."""
        x, topk_weights, topk_ids, expert_map = inputs
        w1_block, w2_block = block_shapes(shape)
        split_blocks = {} if w1_block == w2_block else {"w2_block_shape": w2_block}
        with self._serverless():
            return self._moe.fused_experts_impl(
                x,
                weights.w1,
                weights.w2,
                topk_weights,
                topk_ids if expert_map is None else expert_map[topk_ids],
                inplace=False,
                apply_router_weight_on_input=bool(shape.doweight_stage1),
                use_fp8_w8a8=shape.format.fp8,
                use_int8_w8a8=shape.quant == "int8_token",
                use_int8_w8a16=shape.quant == "int8_w",
                use_int4_w4a16=shape.quant == "int4_w",
                per_channel_quant=shape.format.scaling == "row",
                w1_scale=weights.w1_scale,
                w2_scale=weights.w2_scale,
                w1_zp=weights.w1_zero,
                w2_zp=weights.w2_zero,
                a1_scale=weights.activation_scale,
                a2_scale=weights.activation_scale,
                block_shape=w1_block,
                filter_expert=shape.ep > 1,
                **split_blocks,
                **activation_arguments(shape) or {},
            )

    def without_down(self, shape: MoeShape, weights: LoadedWeights, inputs: MoeInputs) -> Tensor:
        """Runs all of the layer but its down GEMM."""
        invoke = self._moe.invoke_fused_moe_kernel

        def only_up(a: Tensor, b: Tensor, *operands: object, **options: object) -> None:
            if b is weights.w1:
                invoke(a, b, *operands, **options)

        with patch.object(self._moe, "invoke_fused_moe_kernel", only_up):
            return self.fused_experts(shape, weights, inputs)

    def require_layer(self, layer: MoeShape) -> None:
        """Raises MoetuneError for a layer that only a later release runs."""
        if finer_block(layer) != layer.quant_block and "w2_block_shape" not in self._parameters:
            raise MoetuneError(
                f"SGLang {self.version} runs no width that ends inside a block, as "
                f"{layer.inter_dim} does"
            )

    def forget_weights(self) -> None:
        """SGLang's cache of TMA descriptors keeps alive the weights that they describe."""
        self.kernels.clear_b_tma_desc_cache()

    def start_builds(self, layer: MoeShape) -> None:
        """Builds SGLang's helper kernels side by side. Each takes nvcc many seconds."""
        if layer not in self._builds and torch.cuda.is_available():
            calls = list(self._helper_calls(layer, "cuda"))
            builders = ThreadPoolExecutor(len(calls))
            # Their errors are left unread: the layer's own call then builds, or says why not.
            self._builds[layer] = [builders.submit(call) for call in calls]
            builders.shutdown(wait=False)

    def await_builds(self) -> None:
        """Call this before a graph is captured, when no other thread may use the GPU."""
        wait([build for builds in self._builds.values() for build in builds])

    def _helper_calls(self, layer: MoeShape, device: str) -> Iterator[Callable[[], object]]:
        """A small call of each helper kernel that SGLang builds on its first use."""
        rows, block = 16, finer_block(layer)
        x = torch.ones(rows, 2 * 128, dtype=torch_dtype(layer.dtype), device=device)
        ids = torch.arange(rows, dtype=torch.int32, device=device)
        yield partial(self._sort_small_batches, layer, device)
        if layer.use_g1u1:
            yield lambda: self._moe.silu_and_mul(x)
        if layer.quant == "fp8_block":
            for group in {layer.quant_block, block}:
                yield partial(self._quantise, x, group)
            yield lambda: self._moe.per_token_group_quant(
                x,
                group_size=block,
                sorted_token_ids=ids,
                num_tokens_post_padded=ids.new_full((1,), rows),
                num_valid_tokens=rows,
            )

    def _quantise(self, x: Tensor, group: int) -> object:
        return self.kernels.sglang_per_token_group_quant_fp8(x, group)

    def _sort_small_batches(self, layer: MoeShape, device: str) -> None:
        for token in (16, 8, 4, 2, 1):
            ids = torch.zeros(token, layer.topk, dtype=torch.int32, device=device)
            for block_m in (16, 32, 64):
                self._moe.moe_align_block_size(ids, block_m, layer.expert)

    @contextmanager
    def _serverless(self) -> Iterator[None]:
        """Answers the layer's questions to its server, whose arguments are slow to import."""
        answers = {name: each for name, each in _NO_SERVER.items() if hasattr(self._moe, name)}
        with (
            patch.multiple(self._moe, **answers),
            patch.object(self._loader, "get_exec", _Arguments),
        ):
            yield

    def _chosen_entries(self, shape: MoeShape) -> tuple[Config, Config]:
        name = file_name(shape, "")
        w1 = (shape.expert, shape.inter_dim * (1 + shape.use_g1u1), shape.model_dim)
        up, (down, _) = self._loader.try_get_optimal_moe_config(
            w1,
            (shape.expert, shape.model_dim, name.inter_dim),
            shape.topk,
            name.dtype,
            shape.token,
            block_shape=block_shapes(shape)[0],
            per_channel_quant=bool(name.rest),
            return_down_config=True,
        )
        return up, down or up

    def _find_untuned(self, layer: MoeShape) -> Untuned:
        """What SGLang runs without our files, with any K tile cut to the block."""
        name, block = file_name(layer, ""), block_shapes(layer)[0]
        sizes = (layer.expert, name.inter_dim, name.dtype)
        per_channel: dict[str, Any] = {"per_channel_quant": bool(name.rest)}

        def lookup(token: int) -> Config:
            entries = self._chosen_entries(layer.with_token(token))
            up, down = (pairs.within_block(each, pairs.scale_block(layer)) for each in entries)
            return pairs.pair_of(up, down, layer)

        with self._serverless():
            files = [
                self._loader.get_moe_configs(
                    *sizes, *block or (0, 0), **per_channel, down_moe=down
                )
                for down in (False, True)
            ]
            untuned = Untuned.probe(
                self._loader.get_config_file_name(*sizes, block, **per_channel),
                lookup,
                {token for file in files for token in file or ()},
            )
        return replace(untuned, borders=untuned.starts[1:])
