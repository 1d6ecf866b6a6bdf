"""What this machine can tune, found by running one small shape through each backend."""

import os
import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from moetune.kernels.backends import AUTO_ORDER, dialect, dialects, plugin_names
from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.errors import BackendUnavailable, MoetuneError
from moetune.kernels.shapes import MoeShape, RouterShape, Shape
from moetune.tuner.measure.compile_pool import usable_cores
from moetune.tuner.measure.session import DeviceSession
from moetune.tuner.pools import Pool
from moetune.tuner.pools.probe import GIB, describe, first_idle, probe
from moetune.tuner.search.protocol import Proposal

SAMPLES = (MoeShape(16, 512, 256, 8, 2), RouterShape(16, 512, 8))
GPU_VARIABLES = ("CUDA_VISIBLE", "HIP_VISIBLE", "ROCR_VISIBLE")


@dataclass(frozen=True)
class Diagnosis:
    """`works` is None for the machine itself, and for a backend that is not there."""

    subject: str
    summary: str
    details: tuple[str, ...] = ()
    works: bool | None = None

    def __str__(self) -> str:
        return "\n  ".join([f"{self.subject}: {self.summary}", *self.details])


def doctor(pool: Pool, backends: Sequence[str] | None = None) -> Iterator[Diagnosis]:
    """The machine, then each backend as soon as it has been tried, plug-ins included."""
    counts = f"{usable_cores()} cores, {len(pool.slots(gpu=True))} GPUs visible"
    prefixes = (*GPU_VARIABLES, *(prefix for each in dialects() for prefix in each.environment))
    variables = sorted(name for name in os.environ if name.startswith(prefixes))
    yield Diagnosis(
        "machine",
        f"{platform.platform()}, Python {platform.python_version()}, {counts}",
        tuple(f"{name}={os.environ[name]}" for name in variables),
    )
    for name in backends or (*AUTO_ORDER, *plugin_names()):
        try:
            yield _examine(pool, dialect(name))
        except BackendUnavailable as error:
            yield Diagnosis(name, f"not available: {error.reason}")
        except MoetuneError as error:
            yield Diagnosis(name, f"failed: {error}", works=False)


def _examine(pool: Pool, backend: Dialect) -> Diagnosis:
    with probe(pool, backend, {}, insist=True) as found:
        details = [
            f"{info.slot.name}: {describe(info.device)}, "
            f"{info.device.memory_bytes / GIB:.0f} GiB free, {info.device.software}"
            for info in found
        ]
        details.append(f"tunes {', '.join(backend.quants)}")
        info = first_idle(found)
        shapes = [backend.engine_shape(shape, info.device.arch) for shape in SAMPLES]
        results = [_try(info.session, s) for s in shapes if backend.refusal(s) is None]
    works = all(passed for passed, _ in results)
    details += [report for _, report in results]
    return Diagnosis(backend.name, "works" if works else "failed", tuple(details), works)


def _try(session: DeviceSession, shape: Shape) -> tuple[bool, str]:
    try:
        space = session.space(shape)
        outcome = session.try_one(Proposal(shape, space.default))
    except MoetuneError as error:
        return False, f"{shape}: {error}"
    if not outcome.ok:
        return False, f"{shape}: {space.default} is {outcome.status.value}: {outcome.reason}"
    error_text = "" if outcome.error is None else f", error {outcome.error:.2%}"
    return True, f"{shape}: {outcome.us:.1f} us{error_text}, {len(space):,} candidates"
