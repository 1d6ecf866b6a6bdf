"""Compiles a candidate's FlyDSL kernels into FlyDSL's disk cache, in a process with no GPU.

A cache entry serves only a call with the very same arguments. So this runs AITER's own
`fused_moe`, on meta tensors, with FlyDSL told to compile only and all other launches skipped.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from moetune.kernels.backends.aiter import calls, dispatch
from moetune.kernels.backends.aiter.failures import flydsl_verdict
from moetune.kernels.backends.aiter.installed import Aiter, environment
from moetune.kernels.harness.compiling import compile_only
from moetune.kernels.harness.problems import MoeProblem
from moetune.kernels.shapes import MoeShape


@contextmanager
def without_gpu(arch: str) -> Iterator[None]:
    """Lets AITER import and FlyDSL compile though no GPU is visible."""
    with (
        compile_only(arch),  # AITER asks Triton for the architecture as it is imported.
        environment({"COMPILE_ONLY": "1"}),
        patch.object(torch.cuda, "current_stream", lambda device=None: 0),
    ):
        yield


def compile_stage(aiter: Aiter, shape: MoeShape, stage: int) -> None:
    """Compiles one stage of what the current table launches for `shape`.

    Raises InvalidCandidate only for the compiler's own errors. After any other exception, the
    worker can still build the kernel during its call.
    """
    jit_function = aiter.find("flydsl.compiler.jit_function", "JitFunction")
    # From FlyDSL 0.5, `flyc.compile` bypasses `__call__`. Both go through this method.
    entry = "_compile_or_execute" if hasattr(jit_function, "_compile_or_execute") else "__call__"
    compile_kernel, running = getattr(jit_function, entry), 1

    def compile_if_wanted(*args: Any, **kwargs: Any) -> Any:
        return compile_kernel(*args, **kwargs) if running == stage else None

    class SecondStage(partial):
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            nonlocal running
            running = 2
            return super().__call__(*args, **kwargs)

    def marked(metadata: Any) -> Any:
        second = metadata.stage2
        return replace(metadata, stage2=second and SecondStage(second.func, **second.keywords))

    problem = MoeProblem(shape, "meta")
    plain, inputs = problem.outline(shape.token)
    weights = calls.shuffled(aiter, shape, calls.as_served(problem, plain))
    call = dispatch.layer_call(aiter, shape)
    try:
        with (
            patch.object(jit_function, entry, compile_if_wanted),
            dispatch.watching(aiter, shape, marked),
            patch.object(torch, "empty", partial(_off_the_gpu, torch.empty)),
            _SkippedLaunches(),
        ):
            call(weights, inputs)
    except aiter.find("flydsl.compiler.jit_function", "DSLCompileError") as error:
        raise flydsl_verdict(error) from error


def _off_the_gpu(empty: Callable[..., Tensor], *size: Any, **options: Any) -> Tensor:
    """`torch.empty` on `meta`, since AITER asks for `cuda` wherever its tensors are."""
    if options.get("device") == "cuda":
        options["device"] = "meta"
    return empty(*size, **options)


class _SkippedLaunches(TorchDispatchMode):
    """Skips AITER's compiled functions, each of which is a torch operator."""

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        run: Callable[..., Any] = operator
        # An operator with one argument is a query, such as for the architecture.
        if operator.namespace != "aiter" or len(args) == 1:
            return run(*args, **kwargs or {})
        if operator.name() == "aiter::fused_moe_":  # It is Python, but meta tensors would skip it.
            with self:
                cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
                return operator.redispatch(cpu, *args, **kwargs or {})
        results = [args[0] if str(r.type) == "Tensor" else 0 for r in operator._schema.returns]
        return tuple(results) if len(results) > 1 else next(iter(results), None)
