"""Asks a pool's devices what they are, and whether they can run a backend."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass

from moetune.kernels.backends.protocol import Dialect, Settings
from moetune.kernels.errors import BackendUnavailable, InputError, MoetuneError
from moetune.kernels.results import Device
from moetune.kernels.shapes import Shape
from moetune.tuner.measure.session import DeviceSession
from moetune.tuner.measure.worker import ANOTHER_SWEEP
from moetune.tuner.pools.base import Pool, Slot

GIB = 2**30
# A worker that has not answered by now is importing an engine, which takes seconds.
QUICK_ANSWER_S = 0.2


@dataclass(frozen=True)
class DeviceInfo:
    """A device that can run the backend, with the session to ask more of.

    Nothing is started on a GPU that another sweep `is_timing` on. Its session is then not
    loaded, and its software is unknown.
    """

    slot: Slot
    session: DeviceSession
    device: Device
    is_timing: bool = False


@contextmanager
def probe(
    pool: Pool,
    dialect: Dialect,
    settings: Settings,
    *,
    insist: bool = False,
    upcoming: Sequence[Shape] = (),
    meanwhile: Callable[[], object] = lambda: None,
) -> Iterator[list[DeviceInfo]]:
    """At least one device, the idle ones first, or BackendUnavailable.

    With `insist`, a machine with no GPU is asked all the same. That takes a worker's start, and
    lets the backend say what it lacks. `meanwhile` is called if workers are slow.
    """
    slots = pool.probe_slots(dialect.needs_gpu)
    if not slots and not (slots := pool.probe_slots(gpu=False)[:insist]):
        raise BackendUnavailable(no_device(dialect.needs_gpu))

    def ask(slot: Slot, session: DeviceSession) -> DeviceInfo | MoetuneError:
        try:
            if dialect.needs_gpu and (device := session.timed_by_another()):
                return DeviceInfo(slot, session, device, is_timing=True)
            return DeviceInfo(slot, session, session.load(dialect.name, settings, upcoming))
        except MoetuneError as error:
            return error

    with pool.probing(slots) as sessions:
        with ThreadPoolExecutor(len(slots)) as threads:
            try:
                asked = [threads.submit(ask, *pair) for pair in zip(slots, sessions, strict=True)]
                if wait(asked, QUICK_ANSWER_S).not_done:
                    meanwhile()
                answers = [answer.result() for answer in asked]
            except BaseException:  # Ctrl-C must not wait for an engine's import.
                for session in sessions:
                    session.close()
                raise
        found = [answer for answer in answers if isinstance(answer, DeviceInfo)]
        if all(info.is_timing for info in found):
            if error := next((each for each in answers if isinstance(each, MoetuneError)), None):
                raise error if isinstance(error, InputError) else BackendUnavailable(str(error))
            sessions[0].require_installed(dialect.name, settings)
        if dialect.needs_gpu and slots[0].gpu is None:
            raise BackendUnavailable(no_device(gpu=True))
        yield sorted(found, key=lambda info: info.is_timing)


def first_idle(found: Sequence[DeviceInfo]) -> DeviceInfo:
    """Reserves a device on which nothing else is running, until the probe ends."""
    reasons = []
    for info in found:
        session = info.session
        reason = ANOTHER_SWEEP if info.is_timing else session.reserve() or session.foreign_load()
        if reason is None:
            return info
        session.release()
        reasons.append(f"{info.slot.name}: {reason}")
    raise MoetuneError(f"no device is idle: {'; '.join(reasons)}")


def on_device(found: Sequence[DeviceInfo], device: str | None) -> list[DeviceInfo]:
    """The devices with this architecture or name. Raises InputError if there are none."""
    wanted = (device or "").casefold()
    matching = [
        info
        for info in found
        if wanted in ("", info.device.arch.casefold(), info.device.name.casefold())
    ]
    if not matching:
        listed = ", ".join(dict.fromkeys(describe(info.device) for info in found))
        raise InputError(f"there is no {device} here, only {listed}", "device")
    return matching


def shortages(session: DeviceSession, device: Device, shapes: Sequence[Shape]) -> dict[Shape, str]:
    """The shapes that do not fit in the memory that is free now, found without allocating."""
    free, needs = session.memory(shapes)
    room = f"{device.name} has {free / GIB:,.1f} GiB free"
    return {
        shape: f"needs {needed / GIB:,.1f} GiB of memory, and {room}"
        for shape, needed in zip(shapes, needs, strict=True)
        if 0 < free < needed
    }


def no_device(gpu: bool) -> str:
    return "no GPU is visible" if gpu else "the cluster has no CPU"


def describe(device: Device) -> str:
    return device.name if device.cu_num == 0 else f"{device.name} ({device.arch})"
