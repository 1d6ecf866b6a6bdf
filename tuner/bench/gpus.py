"""The GPUs of a bench: their locks, and how many servers their memory holds."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from moetune.kernels import backends
from moetune.kernels.errors import MoetuneError
from moetune.tuner.measure.worker import ANOTHER_SWEEP
from moetune.tuner.pools.local import LocalPool
from moetune.tuner.pools.probe import GIB, DeviceInfo, probe

# Its workers need only torch and Triton, which every engine brings.
PROBED_BACKEND = "triton"
# What a server takes besides its weights and KV cache: activations, graphs and its context.
OVERHEAD_BYTES = 5 * GIB
# One token's keys and values on one GPU. Few MoE models need more than Qwen3-30B-A3B does.
CACHE_BYTES_PER_TOKEN = 96 * 2**10


@dataclass(frozen=True)
class Gpus:
    """`variables` select them. `free_bytes` is the least that one has, or 0 if it is unknown."""

    names: Sequence[str] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    free_bytes: int = 0


@dataclass(frozen=True)
class Memory:
    """What each GPU has free, and what one server wants of it. 0 stands for an unknown size."""

    free_bytes: int
    weight_bytes: int
    cache_tokens: int

    def servers_that_fit(self, wanted: int) -> int:
        """An estimate. If it is too high, a server runs out of memory and fewer are tried."""
        needed = self.weight_bytes + OVERHEAD_BYTES + self.cache_tokens * CACHE_BYTES_PER_TOKEN
        return max(min(self.free_bytes // needed, wanted), 1) if self.free_bytes else wanted

    def cache_bytes(self, servers: int) -> int:
        """The KV cache of each. It takes spare memory too, as a hybrid model's state is large."""
        spare = self.free_bytes // servers - self.weight_bytes - OVERHEAD_BYTES
        least = self.cache_tokens * CACHE_BYTES_PER_TOKEN
        return max(least, spare // 2) if self.weight_bytes else least


@contextmanager
def reserved_gpus(count: int | None) -> Iterator[Gpus]:
    """Holds the locks of the first `count` idle GPUs, or with None of all that are visible.

    With no GPU nothing is locked, and it is for the server to say whether it can run.
    """
    with LocalPool() as pool:
        visible = len(pool.slots(gpu=True))
        if not visible:
            yield Gpus()
            return
        with probe(pool, backends.dialect(PROBED_BACKEND), {}) as found:
            taken = _reserve(found, count or visible)
            for info in found:
                info.session.vacate()
            listed = ",".join(str(info.slot.gpu) for info in taken)
            selectors = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
            yield Gpus(
                names=[info.device.name for info in taken],
                variables=dict.fromkeys(selectors, listed) if len(taken) < visible else {},
                free_bytes=min(info.device.memory_bytes for info in taken),
            )


def _reserve(found: Sequence[DeviceInfo], count: int) -> list[DeviceInfo]:
    """A GPU on which an idle server holds its memory is taken last."""
    taken, reasons = [], []
    for info in sorted(found, key=lambda info: -(info.device.memory_bytes // (8 * GIB))):
        reason = ANOTHER_SWEEP if info.is_timing else info.session.reserve()
        if not (reason or os.environ.get("MOETUNE_IGNORE_LOAD")):
            reason = info.session.foreign_load()
        if reason:
            info.session.release()
            reasons.append(f"; {info.slot.name}: {reason}")
            continue
        taken.append(info)
        if len(taken) == count:
            return [info for info in found if info in taken]
    idle = f"{len(taken)} of the {count} GPUs that the server needs are idle"
    raise MoetuneError(f"only {idle}{''.join(reasons)}")
