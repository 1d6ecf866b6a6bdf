"""The experts class that stock vLLM picks for a layer, as a sweep's peer."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moetune.kernels.engines.common.peer import Call, StockPeer
from moetune.kernels.reference import MoeInputs, MoeWeights
from moetune.kernels.shapes import MoeShape
from moetune.kernels.specs import FORMATS


class VllmPeer(StockPeer):
    """`moe_backend` is vLLM's option of that name."""

    title = "vLLM"
    prefix = "vllm:"
    quants = tuple(
        name for name, each in FORMATS.items() if not each.mx_activations and name != "int8_tensor"
    )

    def __init__(self, device: str = "cuda", moe_backend: str = "auto") -> None:
        super().__init__(device)
        self._moe_backend = moe_backend

    def _find_name(self, shape: MoeShape) -> str | None:
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        try:
            return self._build(shape, "meta").quant_method.experts_cls.__name__
        except Exception:  # a vLLM that cannot build the layer is no reason to stop a sweep
            return None

    def _build(self, shape: MoeShape, device: str) -> Any:
        from vllm.config import set_current_vllm_config

        from moetune.kernels.engines.vllm import stock

        config = stock.server_config(self._device, expert_parallel=shape.ep > 1)
        config.kernel_config.moe_backend = self._moe_backend
        with set_current_vllm_config(config), torch.device(device):
            unsplit = replace(shape, expert=shape.global_experts, ep=1)
            layer = stock.build_layer(unsplit, ranks=shape.ep).routed_experts
        layer.server_config = config
        return layer

    def _load(self, shape: MoeShape) -> MoeWeights:
        from vllm.v1.worker import workspace

        if not workspace.is_workspace_manager_initialized():
            workspace.init_workspace_manager(torch.device(self._device))
        return super()._load(shape)

    def _loaded_copy(self, shape: MoeShape, plain: MoeWeights) -> Any:
        from vllm.config import set_current_vllm_config

        from moetune.kernels.engines.vllm import stock

        layer = self._build(shape, self._device)
        with set_current_vllm_config(layer.server_config):
            stock.load_weights(layer, plain)
        return layer

    def _bind(self, shape: MoeShape, copies: list[Any], cycle: Sequence[MoeInputs]) -> list[Call]:
        from vllm.utils.flashinfer import autotune

        calls: list[Call] = [
            partial(_in_server_context, layer.server_config, shape.token, _call(layer, inputs))
            for layer, inputs in zip(copies, cycle, strict=True)
        ]
        if "flashinfer" in copies[0].quant_method.experts_cls.__module__:
            with autotune():  # as a server does when it starts
                calls[0]()
        return calls


def _in_server_context(config: Any, tokens: int, call: Call) -> Tensor:
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import set_forward_context

    with set_current_vllm_config(config), set_forward_context(None, config, tokens):
        return call()


def _call(layer: Any, inputs: MoeInputs) -> Call:
    x = F.pad(inputs.x, (0, layer.hidden_size - inputs.x.size(1)))
    if not layer.quant_method.is_monolithic:
        return partial(layer.forward_modular, x, inputs.topk_weights, inputs.topk_ids)
    # Such a class routes as it sorts, so it gets logits that lead to the same choices.
    logits = inputs.topk_weights.new_full((len(x), layer.global_num_experts), -100)
    logits.scatter_(1, inputs.topk_ids.long(), inputs.topk_weights.log())
    return partial(layer.forward_monolithic, x, logits.to(x.dtype))
