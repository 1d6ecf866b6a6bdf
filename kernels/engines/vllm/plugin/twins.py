"""Throwaway copies of a loaded MoE layer, which can be laid out and run without touching it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

T = TypeVar("T")


@contextmanager
def twin_of(runner: MoERunner) -> Iterator[MoERunner]:
    """A copy of one rank's routed experts, with weights of its own, that runs no collective.

    It has no gate and no shared experts, whose weights may not be ready.
    """
    twin, layer = copied(runner), copied(runner.routed_experts)
    method = copied(layer.quant_method)
    try:
        clones = {id(each): _cloned(each) for each in layer.parameters(recurse=False)}
        layer._parameters.update(
            {name: clones.get(id(each)) for name, each in layer._parameters.items()}
        )
        del clones
        twin.moe_config = layer.moe_config = method.moe = _local(runner.moe_config)
        layer.quant_method, twin.routed_experts = method, layer
        twin.gate = twin._shared_experts = None
        yield twin
    finally:
        # They refer to each other, and would hold the weights until the next garbage collection.
        for each in (twin, layer, method):
            vars(each).clear()


def copied(original: T) -> T:
    """A shallow copy that has its own dicts, lists and sets, and rebinds the object's methods."""
    copy = object.__new__(type(original))
    for name, value in vars(original).items():
        if isinstance(value, dict | list | set):
            value = value.copy()
        elif isinstance(value, MethodType) and value.__self__ is original:
            value = MethodType(value.__func__, copy)
        vars(copy)[name] = value
    return copy


def _cloned(parameter: Tensor) -> Tensor:
    """A copy that keeps the parameter's class and attributes, which vLLM's layout steps read."""
    clone: Any = torch.Tensor._make_subclass(type(parameter), parameter.data.clone(), False)
    vars(clone).update(vars(parameter))
    return clone


def _local(config: FusedMoEConfig) -> FusedMoEConfig:
    """The config of a layer that is this rank's shard, and exchanges no tokens."""
    local = copied(config)
    local.intermediate_size = config.intermediate_size // config.tp_size
    local.moe_parallel_config = replace(
        config.moe_parallel_config,
        tp_size=1,
        tp_rank=0,
        dp_size=1,
        dp_rank=0,
        pcp_size=1,
        pcp_rank=0,
        sp_size=1,
        enable_eplb=False,
    )
    return local
