"""How our kernels are launched, and how they load what is read only once.

From Hopper on they use programmatic dependent launch (PDL): a kernel starts while the one before
it still runs. Every program therefore calls `await_previous_kernel` before it writes anything,
and before it reads anything that kernel wrote. What earlier kernels wrote may be read sooner,
through `load_early`.

Programs that start early go to whichever SMs have room by then, and stay there. A grid too small
to fill the chip can so crowd onto a few SMs, and take up to three times as long. The kernel before
such a grid does not admit it early.

Device code names no global `tl.constexpr`. With one, Triton 3.6's cache key depends on which
kernel a process ran first, and a worker would miss what the compiling processes have built.
That version also forgets the field names of a record that is appended to a tuple, so device code
unpacks those.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, is_dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from moetune.kernels.ops.chips import Chip

MOST_COMPILER_THREADS = 16

_only_compiles = ContextVar("only_compiles", default=False)
_noted: ContextVar[list["Launch"] | None] = ContextVar("noted", default=None)


class Launch(NamedTuple):
    """A compiled kernel as it was launched, with its arguments in the order of its parameters."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: list[Any]


@dataclass(frozen=True)
class Constants:
    """Wraps a frozen record as a kernel's constexpr. Triton needs each field to be one too."""

    source: object

    def __getattr__(self, name: str) -> tl.constexpr:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self.source, name)
        return _Nested(Constants(value)) if is_dataclass(value) else tl.constexpr(value)


class _Nested(tl.constexpr):
    """A record inside a record. Triton's interpreter reads no field through a plain constexpr."""

    def __getattr__(self, name: str) -> tl.constexpr:
        return getattr(self.value, name)


@dataclass(frozen=True)
class Kernel:
    """A jitted function that is launched as `kernel[grid](...)`, and obeys `compiling_only`."""

    function: Any

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., Any]:
        return partial(self._launch, grid)

    def _launch(self, grid: tuple[int, ...], *first: Any, **named: Any) -> Any:
        only_compiles, noted = _only_compiles.get(), _noted.get()
        compiled = self.function.run(*first, grid=grid, warmup=only_compiles, **named)
        # Triton's interpreter has no compiled kernel.
        if noted is not None and compiled is not None and not only_compiles:
            rest = (named[name] for name in self.function.arg_names[len(first) :])
            noted.append(Launch(compiled, grid, [*first, *rest]))
        return compiled


def kernel(jit: Any = triton.jit, **options: Any) -> Callable[[Callable[..., None]], Kernel]:
    """`triton.jit` for a kernel that is launched. Profiles show it as `moetune_moe_sort`, say."""

    def define(function: Callable[..., None]) -> Kernel:
        package = function.__module__.split(".")[3]
        name = f"moetune_{package}_{function.__name__.removesuffix('_kernel')}"
        return Kernel(jit(function, repr=lambda _: name, **options))

    return define


@contextmanager
def compiling_only() -> Iterator[None]:
    """Makes this thread's launches of our kernels only compile, side by side on a pool."""
    threads = min(len(os.sched_getaffinity(0)), MOST_COMPILER_THREADS)
    token = _only_compiles.set(True)
    try:
        with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool):
            yield
    finally:
        _only_compiles.reset(token)


def is_compiling_only() -> bool:
    return _only_compiles.get()


@contextmanager
def noting_launches() -> Iterator[list[Launch]]:
    """Gives the list of this thread's launches of compiled kernels, which grows as they run."""
    launches: list[Launch] = []
    token = _noted.set(launches)
    try:
        yield launches
    finally:
        _noted.reset(token)


@lru_cache(4096)
def launch_options(chip: Chip, warps: int, stages: int = 1, **constants: object) -> dict[str, Any]:
    """The keyword arguments of a launch: its options, CHIP, and other frozen values."""
    options = {name: Constants(value) for name, value in {"CHIP": chip, **constants}.items()}
    overlap = {"launch_pdl": True} if chip.has_pdl else {}
    return {**options, "num_warps": warps, "num_stages": stages, **overlap}


def cdiv(count: int, size: int) -> int:
    """`triton.cdiv` for host code, where that takes microseconds to unwrap its arguments."""
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    """Triton's function for host code, which is as slow there as its `cdiv`."""
    return 1 << (count - 1).bit_length()


@triton.constexpr_function
def padded_size(count: int) -> int:
    """`next_power_of_2` for device code. SGLang replaces Triton's with one that cannot compile."""
    return 1 << (count - 1).bit_length()


@triton.jit
def await_previous_kernel(CHIP: tl.constexpr, admits_next: tl.tensor = True) -> None:
    if CHIP.has_pdl:
        gdc_wait()
        if admits_next:
            gdc_launch_dependents()


@triton.jit
def admit_next_kernel(CHIP: tl.constexpr) -> None:
    """Lets the next kernel start once every program has got here or ended, to hide its launch.

    Only a call's last kernel may do so before its wait, since a call's first reads nothing early.
    """
    if CHIP.has_pdl:
        gdc_launch_dependents()


@triton.jit
def load_early(pointers: tl.tensor, CHIP: tl.constexpr, mask: tl.tensor = None) -> tl.tensor:
    """Reads from L2, since L1 is only known to be fresh after the wait. Zeros where masked."""
    other = None if mask is None else 0
    return tl.load(pointers, mask, other, cache_modifier=".cg" if CHIP.has_pdl else "")


@triton.jit
def load_streamed(
    pointers: tl.tensor, mask: tl.tensor, NON_TEMPORAL: tl.constexpr, CHIP: tl.constexpr
) -> tl.tensor:
    """A load that may be non-temporal, in each vendor's spelling. It gives zeros where masked."""
    MODIFIER: tl.constexpr = ".cg" if NON_TEMPORAL and CHIP.amd else ""
    POLICY: tl.constexpr = "evict_first" if NON_TEMPORAL and not CHIP.amd else ""
    return tl.load(pointers, mask, 0.0, cache_modifier=MODIFIER, eviction_policy=POLICY)


@triton.jit
def below(indices: tl.tensor, LIMIT: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """`indices < LIMIT`, which costs nothing where tiles of STEP divide LIMIT."""
    if LIMIT // STEP * STEP == LIMIT:
        return tl.full(indices.shape, True, tl.int1)
    else:
        return indices < LIMIT
