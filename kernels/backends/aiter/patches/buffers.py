"""Scratch memory that lasts from one `fused_moe` call to the next."""

import math
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from moetune.kernels.backends.aiter.installed import Aiter

# Where a call allocates its sort, quantise and stage buffers. None of them keeps one.
_ALLOCATING_MODULES = (
    "aiter.fused_moe",
    "aiter.ops.quant",
    "aiter.ops.flydsl.moe_kernels",
    "aiter.ops.triton.quant.fused_mxfp4_quant",
    "aiter.utility.fp4_utils",
)


class Arena:
    """Serves the n-th request of each call from one buffer, grown to the largest so far."""

    def __init__(self) -> None:
        self._buffers: dict[int, Tensor] = {}
        self._requests = 0

    def begin_call(self) -> None:
        self._requests = 0

    def empty(self, size: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        slot, needed = self._requests, math.prod(size) * dtype.itemsize
        self._requests += 1
        buffer = self._buffers.get(slot)
        if buffer is None or buffer.numel() < needed or buffer.device != device:
            buffer = self._buffers[slot] = torch.empty(needed, dtype=torch.uint8, device=device)
        return buffer[:needed].view(dtype).view(size)

    def give_away(self, output: Tensor) -> None:
        """Forgets the output's buffer, which the caller keeps."""
        address = output.untyped_storage().data_ptr()
        self._buffers = {n: b for n, b in self._buffers.items() if b.data_ptr() != address}


class _Torch(threading.local):
    """Stands in for `torch` in AITER's modules, with an `empty` that draws on an arena."""

    def __init__(self) -> None:
        self.arenas: dict[object, Arena] = defaultdict(Arena)
        self.arena: Arena | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def empty(self, *size: Any, **options: Any) -> Tensor:
        sizes = tuple(size[0]) if len(size) == 1 and isinstance(size[0], (tuple, list)) else size
        is_plain = options.keys() == {"dtype", "device"} and all(options.values())
        if self.arena is None or not is_plain or 0 in sizes:
            return torch.empty(*size, **options)
        return self.arena.empty(sizes, options["dtype"], torch.device(options["device"]))


def reusing_buffers(aiter: Aiter) -> AbstractContextManager[None]:
    stand_in = _Torch()
    modules: list[Any] = [sys.modules[n] for n in _ALLOCATING_MODULES if n in sys.modules]

    def wrap(layer: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @wraps(layer)
        def reusing(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            on_gpu = hidden_states.is_cuda
            # A graph owns its memory already, and must not share it with eager calls.
            if torch.compiler.is_compiling() or (
                on_gpu and torch.cuda.is_current_stream_capturing()
            ):
                return layer(hidden_states, *args, **kwargs)
            stream = torch.cuda.current_stream(hidden_states.device) if on_gpu else None
            arena = stand_in.arena = stand_in.arenas[stream]
            arena.begin_call()
            for module in modules:
                module.torch = stand_in
            try:
                output = layer(hidden_states, *args, **kwargs)
            finally:
                stand_in.arena = None
                for module in modules:
                    module.torch = torch
            arena.give_away(output)
            return output

        return reusing

    return aiter.wrapped(aiter.layer_function, wrap)
