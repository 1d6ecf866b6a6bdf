"""Asks a pool's devices whether they can run a backend."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass

from moetune.kernels.backends.protocol import Dialect, Settings
from moetune.kernels.errors import BackendUnavailable, InputError, MoetuneError
from moetune.kernels.results import Device
from moetune.tuner.measure.station import Station
from moetune.tuner.pools.base import Pool, Slot

# A worker that has not answered by now is importing an engine, which takes seconds.
QUICK_ANSWER_S = 0.5


@dataclass(frozen=True)
class Finding:
    """A device that can run the backend, with the station to ask more of."""

    slot: Slot
    station: Station
    device: Device


@contextmanager
def survey(
    pool: Pool,
    dialect: Dialect,
    settings: Settings,
    *,
    insist: bool = False,
    meanwhile: Callable[[], object] = lambda: None,
) -> Iterator[list[Finding]]:
    """At least one finding, or BackendUnavailable.

    With `insist`, a machine with no GPU is asked all the same. That takes a worker's
    start, and lets the backend say what it lacks. `meanwhile` is called if workers are slow.
    """
    slots = pool.scouts(dialect.needs_gpu) or (pool.scouts(gpu=False)[:1] if insist else [])
    if not slots:
        raise BackendUnavailable(no_device(dialect.needs_gpu))
    with pool.consulting(slots) as stations:
        answers = _ask_all(stations, dialect.name, settings, meanwhile)
        findings = [
            Finding(slot, station, answer)
            for slot, station, answer in zip(slots, stations, answers, strict=True)
            if isinstance(answer, Device)
        ]
        if not findings:
            if isinstance(answers[0], InputError):
                raise answers[0]
            raise BackendUnavailable(str(answers[0]))
        if dialect.needs_gpu and slots[0].gpu is None:
            raise BackendUnavailable(no_device(gpu=True))
        yield findings


def first_idle(findings: Sequence[Finding]) -> Finding:
    """Reserves a device on which nothing else is running, until the survey ends."""
    reasons = []
    for finding in findings:
        reason = finding.station.reserve() or finding.station.foreign_load()
        if reason is None:
            return finding
        finding.station.release()
        reasons.append(f"{finding.slot.name}: {reason}")
    raise MoetuneError(f"no device is idle: {'; '.join(reasons)}")


def on_device(findings: Sequence[Finding], device: str | None) -> list[Finding]:
    """The findings with this architecture or name. Raises InputError if there are none."""
    wanted = (device or "").casefold()
    matching = [
        finding
        for finding in findings
        if wanted in ("", finding.device.arch.casefold(), finding.device.name.casefold())
    ]
    if not matching:
        found = ", ".join(dict.fromkeys(describe(finding.device) for finding in findings))
        raise InputError(f"there is no {device} here, only {found}", "device")
    return matching


def no_device(gpu: bool) -> str:
    return "no GPU is visible" if gpu else "the cluster has no CPU"


def describe(device: Device) -> str:
    return device.name if device.cu_num == 0 else f"{device.name} ({device.arch})"


def _ask_all(
    stations: list[Station], backend: str, settings: Settings, meanwhile: Callable[[], object]
) -> list[Device | MoetuneError]:
    def ask(station: Station) -> Device | MoetuneError:
        try:
            return station.load(backend, settings)
        except MoetuneError as error:
            return error

    with ThreadPoolExecutor(len(stations)) as threads:
        try:
            answers = [threads.submit(ask, station) for station in stations]
            if wait(answers, QUICK_ANSWER_S).not_done:
                meanwhile()
            return [answer.result() for answer in answers]
        except BaseException:  # Ctrl-C must not wait for an engine's import.
            for station in stations:
                station.close()
            raise
