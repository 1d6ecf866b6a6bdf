"""Compiles what a function would launch, for any GPU, on a machine that has none."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from typing import Any
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from moetune.kernels.errors import InvalidCandidate


class _AbsentDriver:
    """Stands in for Triton's driver, to name a target GPU that this machine lacks."""

    def __init__(self, arch: str) -> None:
        self._arch = arch

    def get_current_target(self) -> GPUTarget:
        if self._arch.startswith("sm_"):
            return GPUTarget("cuda", int(self._arch.removeprefix("sm_")), 32)
        return GPUTarget("hip", self._arch, 64 if self._arch.startswith("gfx9") else 32)

    def get_current_device(self) -> str:
        return self._arch  # Triton caches kernels by device, so targets stay apart.

    def get_current_stream(self, device: object) -> int:
        return 0


@contextmanager
def compile_only(arch: str, *, skip: float = 0) -> Iterator[list[Any]]:
    """Makes each Triton launch only compile its kernel, and add it to the yielded list.

    Pass meta tensors: they specialise as aligned device tensors do, so the disk cache
    then holds exactly what the real call will ask for. The first `skip` launches are not
    compiled, and add None.
    """
    compiled: list[Any] = []
    run = JITFunction.run

    def compile_instead(kernel: JITFunction, *args: Any, warmup: bool, **kwargs: Any) -> Any:
        with invalid_if_triton_refuses():
            skipped = len(compiled) < skip
            compiled.append(None if skipped else run(kernel, *args, warmup=True, **kwargs))
        if compiled[-1] is not None and arch.startswith("sm_"):
            _build_launcher(compiled[-1])
        return compiled[-1]

    with (
        patch.object(triton.runtime.driver, "_active", _AbsentDriver(arch)),
        patch.object(JITFunction, "run", compile_instead),
    ):
        yield compiled


def _build_launcher(kernel: Any) -> None:
    """Builds a kernel's C launcher into the cache too, so that its first launch need not."""
    if launcher := _cuda_launcher():
        with suppress(Exception):  # The launch itself then builds it, or says why it cannot.
            launcher(kernel.src, kernel.metadata)


@cache
def _cuda_launcher() -> Any:
    """Triton's CudaLauncher, or None if this machine lacks the driver library that it links to."""
    with suppress(Exception):
        driver = import_module("triton.backends.nvidia.driver")
        driver.library_dirs()
        return driver.CudaLauncher


@contextmanager
def invalid_if_triton_refuses() -> Iterator[None]:
    """Raises InvalidCandidate in place of Triton's error if a kernel does not compile or fit."""
    try:
        yield
    except (triton.TritonError, RuntimeError) as error:
        if not isinstance(error, triton.TritonError) and "PassManager" not in str(error):
            raise
        cause: BaseException = error
        while cause.__cause__:  # Each caller adds an error that only quotes its source.
            cause = cause.__cause__
        raise InvalidCandidate(str(cause).strip()[-400:]) from error
