"""What this machine can tune, found by running each backend's sample shapes.

The report is meant to be pasted into a bug report, so it says all that a maintainer needs to
repeat a failure, and names no host or user.
"""

import getpass
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from moetune.kernels.backends import AUTO_ORDER, dialect, dialects, plugin_names
from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.candidates import Candidate, Group, Space
from moetune.kernels.engines import ENGINES, Engine
from moetune.kernels.engines.common.plugin import Plugin
from moetune.kernels.env import OFF
from moetune.kernels.errors import BackendUnavailable, InputError, MoetuneError
from moetune.kernels.results import Outcome, TrialStatus
from moetune.kernels.shapes import Shape, counted
from moetune.tuner.measure.compile_pool import usable_cores
from moetune.tuner.measure.session import DeviceSession
from moetune.tuner.pools import Pool
from moetune.tuner.pools.probe import GIB, describe, first_idle, probe
from moetune.tuner.search.protocol import Proposal

GPU_VARIABLES = ("CUDA_VISIBLE", "HIP_VISIBLE", "ROCR_VISIBLE")
# A space may hold kernels that turn out too large, so a family gets several tries. These are
# places in its list of options, from 0 to 1.
PLACES_TRIED = (0.5, 0.0, 0.25)
PLUG_IN_TIMEOUT_S = 600

Progress = Callable[[str], None]
# A line of the report, and False if it reports a failure.
Finding = tuple[str, bool]


@dataclass(frozen=True)
class Diagnosis:
    """One part of the report. `works` is None for the machine, and for what is absent."""

    subject: str
    summary: str
    details: tuple[str, ...] = ()
    works: bool | None = None

    def __str__(self) -> str:
        return anonymous("\n  ".join([f"{self.subject}: {self.summary}", *self.details]))


def doctor(
    pool: Pool,
    backends: Sequence[str] | None = None,
    *,
    full: bool = False,
    progress: Progress = lambda line: None,
) -> Iterator[Diagnosis]:
    """The machine, then each backend as soon as it has been tried, plug-ins included.

    Each shape runs its default. With `full`, it also runs its shipped row and one kernel of each
    family, and each must pass a winner's checks. Unless `backends` are named, the last parts say
    whether each engine's plug-in would serve.
    """
    counts = f"{counted(usable_cores(), 'core')}, {counted(len(pool.slots(gpu=True)), 'GPU')}"
    prefixes = (*GPU_VARIABLES, *(prefix for each in dialects() for prefix in each.environment))
    variables = sorted(name for name in os.environ if name.startswith(prefixes))
    yield Diagnosis(
        "machine",
        f"{platform.platform()}, Python {platform.python_version()}, {counts} visible",
        tuple(f"{name}={os.environ[name]}" for name in variables),
    )
    for name in backends or (*AUTO_ORDER, *plugin_names()):
        try:
            yield _examine(pool, dialect(name), full, progress)
        except BackendUnavailable as error:
            yield Diagnosis(name, f"not available: {error.reason}")
        except MoetuneError as error:
            yield Diagnosis(name, f"failed: {error}", works=False)
    if not backends:
        yield from (examine_plug_in(e, pool, progress) for e in ENGINES.values() if e.plugin)


def examine_plug_in(engine: Engine, pool: Pool, progress: Progress) -> Diagnosis:
    """Whether an engine's server started from here would run our kernels, and with which table.

    That it would not is a failure only where the plug-in's variable asks for it.
    """
    assert engine.plugin is not None
    variable, subject = engine.plugin.variable, f"{engine.title} plug-in"
    setting = os.environ.get(variable, "")
    is_wanted = setting.strip().lower() not in OFF
    details = [f"{variable}={setting}" if is_wanted else f"it is off until you set {variable}=1"]
    serves, found = False, list[str]()
    summary = f"would not serve: {engine.title} is not installed"
    if engine.is_installed():
        progress(f"{subject}: trying a small layer beside {engine.title}'s own kernels")
        try:
            serves, summary, found = _try_plug_in(engine.plugin, pool)
        except MoetuneError as error:
            summary = f"could not be tried: {error}"
    works = True if serves else False if is_wanted else None
    return Diagnosis(subject, summary, (*found, *details), works)


def _try_plug_in(plugin: Plugin, pool: Pool) -> tuple[bool, str, list[str]]:
    with ExitStack() as held:
        try:  # This reserves the GPU, so that the trial disturbs no sweep.
            gpu = first_idle(held.enter_context(probe(pool, dialect("triton"), {}))).slot.gpu
        except BackendUnavailable:
            gpu = None
        try:
            trial = subprocess.run(
                [sys.executable, "-m", plugin.trial],
                env={**os.environ, **plugin.trial_variables, "CUDA_VISIBLE_DEVICES": gpu or ""},
                capture_output=True,
                text=True,
                timeout=PLUG_IN_TIMEOUT_S,
            )
        except subprocess.TimeoutExpired:
            raise MoetuneError(f"it took over {PLUG_IN_TIMEOUT_S} s") from None
    for line in reversed(trial.stdout.splitlines()):  # The engine logs there too, even at exit.
        with suppress(ValueError, TypeError):
            serves, summary, details = json.loads(line)
            return serves, summary, details
    last_words = trial.stderr.strip().rpartition("\n")[2]
    raise MoetuneError(f"its process ended with status {trial.returncode}: {last_words:.300}")


def anonymous(text: str) -> str:
    """The text without this machine's name, its user's name, or any home folder."""
    host = platform.node()
    names = dict.fromkeys((host, host.partition(".")[0]), "HOST")
    with suppress(KeyError, OSError, RuntimeError):  # A container's user may have no entry.
        names[str(Path.home())] = "~"
        names[getpass.getuser()] = "USER"
    for name in sorted(names.keys() - {"", "/", *AUTO_ORDER}, key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", names[name], text)
    return re.sub(r"/(home|Users)/[^/\s]+", "~", text)


def _examine(pool: Pool, backend: Dialect, full: bool, progress: Progress) -> Diagnosis:
    with probe(pool, backend, {}, insist=True) as found:
        details = [
            f"{info.slot.name}: {describe(info.device)}, "
            f"{info.device.memory_bytes / GIB:.0f} GiB free, {info.device.software}"
            for info in found
        ]
        info = first_idle(found)
        arch = info.device.arch
        shapes = [backend.engine_shape(s, arch) for s in backend.doctor_shapes(full=full)]
        shapes = [shape for shape in shapes if backend.refusal(shape) is None]
        refusals = {shape: backend.arch_refusal(shape, arch) for shape in shapes}
        details.append(f"tunes {', '.join(backend.quants)}")
        details += dict.fromkeys(f"but {reason}" for reason in refusals.values() if reason)
        shapes = [shape for shape in shapes if not refusals[shape]]
        if backend.compiles_on_device:
            progress(f"{backend.name}: a first launch builds its kernels, which can take minutes")
        findings = []
        for count, shape in enumerate(shapes, 1):

            def say(step: str, place: str = f"{count} of {len(shapes)}, {shape}") -> None:
                progress(f"{backend.name}: shape {place}: {step}")

            findings += _try_shape(info.session, shape, full, say)
        details += [line for line, _ in findings]
        details += [f"warning: {warning}" for warning in info.session.report().warnings]
    works = all(passed for _, passed in findings)
    return Diagnosis(backend.name, "works" if works else "failed", tuple(details), works)


def _try_shape(session: DeviceSession, shape: Shape, full: bool, say: Progress) -> list[Finding]:
    try:
        space = session.space(shape)
    except MoetuneError as error:
        # With a field, it says that this version of the engine has no such key, which is no fault.
        return [(f"{shape}: {error}", isinstance(error, InputError) and error.field is not None)]
    tries = {"default": [space.default]}
    if full:
        tries |= {"shipped row": [space.shipped]} if space.shipped else {}
        tries |= _members_by_family(space)
    session.compile_ahead([Proposal(shape, candidates[0]) for candidates in tries.values()])
    findings = [(f"{shape}: {len(space):,} candidates ({space.family_counts()})", True)]
    findings += [(f"  warning: {warning}", True) for warning in space.warnings]
    for label, candidates in tries.items():
        say(label)
        findings += _try_in_turn(session, shape, label, candidates, thorough=full)
    if not all(passed for _, passed in findings):
        columns = " ".join(f"{name}={value}" for name, value in shape.columns().items())
        findings.append((f"  the shape in full: {columns}", True))
    return findings


def _members_by_family(space: Space) -> dict[str, list[Candidate]]:
    """For each family, and apart for its splits of K, candidates in the order to try them."""
    first_groups: dict[str, Group] = {}
    for group in space.groups:
        label = f"{group.family}, split K" if group.ksplit > 1 else group.family
        first_groups.setdefault(label, group)
    members = {}
    for label, group in first_groups.items():
        picks = ([s[int(place * len(s))] for s in group.stages] for place in PLACES_TRIED)
        members[label] = list(dict.fromkeys(group.candidate(*options) for options in picks))
    return members


def _try_in_turn(
    session: DeviceSession,
    shape: Shape,
    label: str,
    candidates: Sequence[Candidate],
    *,
    thorough: bool,
) -> Iterator[Finding]:
    """Builds, checks and times the first of the candidates that the engine can launch."""
    for candidate in candidates:
        outcome = _outcome(session, Proposal(shape, candidate), thorough)
        if outcome.ok:
            error = "" if outcome.error is None else f", error {outcome.error:.2%}"
            yield f"  {label}: {outcome.us:.1f} us{error}: {candidate}", True
            return
        goes_on = outcome.status is TrialStatus.INVALID and not outcome.transient
        goes_on &= candidate != candidates[-1]
        yield f"  {label}: {candidate} is {outcome.status.value}: {outcome.reason}", goes_on
        if not goes_on:
            return


def _outcome(session: DeviceSession, proposal: Proposal, thorough: bool) -> Outcome:
    trial = session.try_one(proposal)
    confirmed = session.confirm(proposal) if thorough and trial.ok else trial
    return trial if confirmed.ok else confirmed
