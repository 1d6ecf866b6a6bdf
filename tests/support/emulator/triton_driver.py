"""A Triton driver that compiles for an AMD GPU, and launches on the emulator."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget

from moetune.kernels.ops.chips import Chip
from tests.support.emulator.kernel import Kernel

SCALARS = {
    **dict.fromkeys(("i1", "u1", "i8", "u8"), ctypes.c_int8),
    **dict.fromkeys(("i16", "u16"), ctypes.c_int16),
    **dict.fromkeys(("i32", "u32"), ctypes.c_int32),
    **dict.fromkeys(("i64", "u64"), ctypes.c_int64),
    "fp32": ctypes.c_float,
    "fp64": ctypes.c_double,
}


def _flattened(kinds: Sequence[Any], values: Sequence[Any]) -> Iterator[Any]:
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from _flattened(kind, value)
        elif kind != "constexpr":
            yield value if kind.startswith("*") else SCALARS[kind](value)


def _launcher(source: Any, metadata: Any) -> Callable[..., None]:
    def launch(x: int, y: int, z: int, stream: int, kernel: Kernel, *rest: Any) -> None:
        arguments = list(_flattened(list(source.signature.values()), rest[4:]))
        arguments += [ctypes.c_void_p()] * 2  # Triton's scratch buffers
        kernel.launch((x, y, z), (64 * metadata.num_warps, 1, 1), arguments, metadata.shared)

    return launch


@contextmanager
def triton_on_emulator(arch: str = "gfx950") -> Iterator[None]:
    """Has Triton compile for `arch` and launch on the emulator. TRITON_INTERPRET must be off."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("hip", arch, 64),
        get_current_device=lambda: f"emulated {arch}",
        get_current_stream=lambda device: 0,
        launcher_cls=_launcher,
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": Chip(arch, 0).shared_bytes},
            load_binary=lambda name, binary, *_: (binary, Kernel(binary, name), 0, 0, 1024),
        ),
    )
    with patch.object(triton.runtime.driver, "_active", driver):
        yield
