"""Checks of tensor arguments, and the chip that a tensor is on."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from os import environ

import torch
from torch import Tensor

from moetune.kernels.errors import InputError
from moetune.kernels.ops.chips import Chip
from moetune.kernels.ops.gpus import architecture

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (torch.float32, *HALVES)
INTEGERS = (torch.int32, torch.int64)


def require(
    name: str,
    tensor: object,
    dtypes: Collection[torch.dtype],
    size: tuple[int | str, ...],
    beside: Tensor | None = None,
) -> Tensor:
    """`tensor`, if it is as described. A word in `size` stands for any length."""
    if not isinstance(tensor, Tensor):
        raise InputError(f"must be a tensor, not {type(tensor).__name__}", name)
    if tensor.dtype not in dtypes:
        raise InputError(
            f"must have dtype {' or '.join(map(str, dtypes))}, not {tensor.dtype}", name
        )
    shape = tensor.shape
    if shape != size and not _fits(shape, size):
        raise InputError(f"must have shape [{', '.join(map(str, size))}], not {list(shape)}", name)
    if beside is not None and tensor.device != beside.device:
        raise InputError(f"must be on device {beside.device}, not {tensor.device}", name)
    return tensor


def _fits(shape: torch.Size, size: tuple[int | str, ...]) -> bool:
    for axis, wanted in enumerate(size[: len(shape)]):
        if not isinstance(wanted, str) and wanted != shape[axis]:
            return False
    return len(shape) == len(size)


def require_contiguous(name: str, tensor: Tensor) -> Tensor:
    if not tensor.is_contiguous():
        raise InputError(f"must be contiguous, but has strides {list(tensor.stride())}", name)
    return tensor


@cache
def chip_of(device: torch.device) -> Chip:
    if device.type == "cpu":
        return Chip("cpu", 0)
    if device.type != "cuda":
        raise InputError(f"the kernels run on CUDA, ROCm and CPU tensors, not on {device}")
    units = torch.cuda.get_device_properties(device).multi_processor_count
    return Chip(architecture(device.index), units)


def runs_triton(tensor: Tensor) -> bool:
    """Whether Triton can run on this tensor: on a GPU, or on a CPU under its interpreter."""
    return tensor.is_cuda or environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on")


@contextmanager
def like_a_kernel() -> Iterator[None]:
    """Makes torch code on a CPU ignore autograd and autocast, as the GPU's kernels do."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two contiguous tensors share memory."""
    start, other = first.data_ptr(), second.data_ptr()
    return start < other + second.nbytes and other < start + first.nbytes


def on_device_of(tensor: Tensor) -> AbstractContextManager[object]:
    """Makes the tensor's GPU current, since Triton launches on the current device."""
    if tensor.is_cuda and tensor.device.index != torch.cuda.current_device():
        return torch.cuda.device(tensor.device)
    return nullcontext()
