"""Checks and re-times a table's rows, or a diff's, on this machine, with its present software."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cache, partial
from pathlib import PurePath

from moetune.db import Check, Target
from moetune.kernels.backends import dialect_of
from moetune.kernels.backends.formats import TunedTable
from moetune.kernels.backends.protocol import Dialect
from moetune.kernels.candidates import Candidate
from moetune.kernels.env import setting_of
from moetune.kernels.errors import BackendUnavailable, InputError, MoetuneError
from moetune.kernels.results import Outcome, TrialStatus
from moetune.kernels.shapes import Shape, counted
from moetune.kernels.table import TableRow
from moetune.tuner.measure.session import DeviceSession
from moetune.tuner.measure.worker import WorkerLost
from moetune.tuner.pools import Pool
from moetune.tuner.pools.probe import DeviceInfo, describe, first_idle, on_device, probe, shortages
from moetune.tuner.results.diff import Change
from moetune.tuner.results.grouping import grouped
from moetune.tuner.search.comparison import compare, pooled
from moetune.tuner.search.protocol import Proposal
from moetune.tuner.sources import Notice, Sources
from moetune.tuner.sources.options import once_each
from moetune.tuner.sweep.table_rows import named_rows
from moetune.tuner.verify.workloads import workload

ROUNDS = 9
HEATS = 3  # a row is slower only if it is still losing after this many
# Repeat timings differ by about 1% on a GPU, and by far more on a CPU that has other work.
GPU_TOLERANCE = 0.02
CPU_TOLERANCE = 0.10
TWINS_TIMED = (
    "rows that sum atomically run as their fixed-order twins, as in serving; "
    "MOETUNE_DETERMINISTIC=0 runs them as written"
)

_Note = Callable[[Proposal, Outcome], None]


class Verdict(str, Enum):
    OK = "ok"
    SKIPPED = "skipped"  # for another device
    DAMAGED = "damaged"
    IGNORED = "ignored"
    WRONG = "wrong"
    FAILED = "failed"
    SLOWER = "slower"


_VERDICTS = {TrialStatus.INVALID: Verdict.IGNORED, TrialStatus.WRONG: Verdict.WRONG}


@dataclass(frozen=True)
class RowVerdict:
    """The result for one row. Its two times are interleaved. A damaged row has no shape."""

    line: int
    shape: Shape | None
    verdict: Verdict
    reason: str = ""
    us: float | None = None
    default_us: float | None = None
    file: str = ""  # where the table is a folder's files

    @property
    def is_fault(self) -> bool:
        return self.verdict not in (Verdict.OK, Verdict.SKIPPED)


@dataclass(frozen=True)
class Entry:
    """A row, with the workload that it was tuned on, its candidate, and the rival to time it by.

    None is what runs with no row: the default, or in a diff the shipped row if there is one.
    """

    row: TableRow
    shape: Shape
    candidate: Candidate | None
    rival: Candidate | None = None
    in_diff: bool = False

    @property
    def rival_name(self) -> str:
        return "OLD" if self.in_diff else "the default"

    def judged(self, verdict: Verdict, reason: str = "") -> RowVerdict:
        file = self.row.cells.get("file", "")
        return RowVerdict(self.row.line, self.shape, verdict, reason, file=file)


@dataclass
class Setup:
    """Where and how rows are verified. Each distinct message reaches `notice` once.

    A table holds no workloads, so a row is given the one that it was tuned on: `tuned` gives a
    backend's measured shapes, newest first. A `model` gives the sizes that some backends' files
    leave out. Without `patched`, a row that needs a patched engine counts as ignored.
    `checks` collects each candidate that passed, or that was wrong, crashed or hung.
    """

    pool: Pool
    notice: Notice
    device: str | None = None
    patched: bool = False
    tuned: Callable[[str], Sequence[Shape]] = lambda _: ()
    model: Sources | None = None
    checks: list[Check] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.notice, self.tuned = once_each(self.notice), cache(self.tuned)

    def workload(self, row: TableRow) -> Shape:
        backend = dialect_of(row)
        return workload(row.shape, backend, self.tuned(backend.name), self.model, self.notice)

    def note(self, target: Target, proposal: Proposal, outcome: Outcome) -> None:
        if outcome.ok or outcome.unsafe:
            failure = None if outcome.ok else f"{outcome.status.value}: {outcome.reason}"
            self.checks.append(Check(target, proposal.shape, proposal.candidate, failure))


def verify(table: TunedTable, setup: Setup) -> list[RowVerdict]:
    """A verdict on each row, by line. Raises MoetuneError if no row is for this machine."""
    named, faults = named_rows(table)
    entries = [Entry(row, setup.workload(row), candidate) for row, candidate in named]
    if not entries:
        raise faults[0] if faults else InputError("has no rows", source=table.source)
    verdicts = judge(entries, setup, table.source)
    for fault in faults:
        reason = str(InputError(fault.reason, fault.field))
        file = "" if fault.source == table.source else PurePath(fault.source or "").name
        verdicts.append(RowVerdict(fault.line or 0, None, Verdict.DAMAGED, reason, file=file))
    return sorted(verdicts, key=lambda each: (each.file, each.line))


def verify_changes(changes: Sequence[Change], setup: Setup) -> list[RowVerdict]:
    """A verdict on each change's new side, whose `default_us` is the old side's time.

    A side with no row for the key runs the engine's shipped row, or else its default.
    """
    entries, verdicts = [], {}
    for place, change in enumerate(changes):
        row, old, new = change.row, change.old, change.new
        # A stored winner has its whole workload. A file's row has only a key.
        shape = setup.workload(row) if row.line else row.shape
        entry = Entry(
            replace(row, line=place),
            shape,
            candidate=new.candidate if new else None,
            rival=old.candidate if old else None,
            in_diff=True,
        )
        if old and new and old.backend != new.backend:
            reason = f"{old.backend}'s and {new.backend}'s kernels cannot be timed in turns"
            verdicts[place] = entry.judged(Verdict.SKIPPED, reason)
        else:
            entries.append(entry)
    for verdict in judge(entries, setup) if entries else ():
        # Removing a row that no call reached changes nothing.
        is_moot = verdict.verdict is Verdict.IGNORED and changes[verdict.line].new is None
        verdicts[verdict.line] = replace(verdict, verdict=Verdict.SKIPPED) if is_moot else verdict
    return [verdicts[place] for place in range(len(changes))]


def judge(entries: Sequence[Entry], setup: Setup, source: str | None = None) -> list[RowVerdict]:
    """A verdict on each entry, in any order. Raises MoetuneError if none is for this machine."""
    verdicts, unavailable = [], None
    for backend, own in grouped(entries, lambda entry: dialect_of(entry.row)).items():
        try:
            verdicts += _verify_backend(own, backend, setup)
        except BackendUnavailable as error:
            reason = f"{backend.name} cannot run here: {error.reason}"
            unavailable = BackendUnavailable(reason, source=source)
            verdicts += [entry.judged(Verdict.SKIPPED, reason) for entry in own]
    if all(each.verdict is Verdict.SKIPPED for each in verdicts):
        raise unavailable or MoetuneError(f"every row would be ignored: {verdicts[0].reason}")
    return verdicts


def _verify_backend(entries: Sequence[Entry], backend: Dialect, setup: Setup) -> list[RowVerdict]:
    settings = {"patched": True} if setup.patched else {}
    with probe(setup.pool, backend, settings, insist=True) as found:
        found = on_device(found, setup.device)
        served = [
            f for f in found if any(backend.is_for(entry.row, f.device) for entry in entries)
        ]
        info = first_idle(served) if served else found[0]
        setup.notice(f"verifying on {describe(info.device)} with {info.device.software}")
        verdicts, live = _sift(entries, backend, info)
        if any(e.candidate and _as_deployed(e.candidate, backend) != e.candidate for e in live):
            setup.notice(TWINS_TIMED)
        target = Target(backend.name, info.device)
        return [*verdicts, *_measure(live, backend, info.session, partial(setup.note, target))]


def _as_deployed(candidate: Candidate, backend: Dialect) -> Candidate:
    """What a server with this process's environment would run for a row."""
    in_any_order = setting_of("MOETUNE_DETERMINISTIC") is False
    return candidate if in_any_order else backend.in_fixed_order(candidate)


def _sift(
    entries: Sequence[Entry], backend: Dialect, info: DeviceInfo
) -> tuple[list[RowVerdict], list[Entry]]:
    """The verdicts that need no measuring, and the rows that are left."""
    verdicts, device = [], info.device
    live: dict[tuple[object, ...], Entry] = {}
    for entry in entries:
        variant = backend.row_variant(backend.table_key(entry.shape))
        row, key = entry.row, (*entry.shape.key().values(), variant)
        if not backend.is_for(row, device):
            theirs = f"{row.gfx or 'a device'} with {counted(row.cu_num, 'CU')}"
            ours = device.name if row.device_name else f"{device.arch} with {device.cu_num}"
            reason = f"it is for {row.device_name or theirs}, and this is {ours}"
            verdicts.append(entry.judged(Verdict.SKIPPED, reason))
        elif key in live:
            reason = f"line {live[key].row.line} has the same key"
            verdicts.append(entry.judged(Verdict.IGNORED, reason))
        elif unreachable := _why_unreachable(entry.shape, backend, device.arch):
            verdicts.append(entry.judged(Verdict.IGNORED, unreachable))
        else:
            live[key] = entry
    if not live:
        return verdicts, []
    lacking = shortages(info.session, device, [entry.shape for entry in live.values()])
    verdicts += [
        entry.judged(Verdict.FAILED, lacking[entry.shape])
        for entry in live.values()
        if entry.shape in lacking
    ]
    return verdicts, [entry for entry in live.values() if entry.shape not in lacking]


def _why_unreachable(shape: Shape, backend: Dialect, arch: str) -> str | None:
    looked_up = backend.engine_shape(shape, arch).key()
    for name, value in shape.key().items():
        if value != looked_up[name]:
            return f"no lookup reaches it: {name} {value} is looked up as {looked_up[name]}"
    return backend.refusal(shape)


def _measure(
    entries: Sequence[Entry], backend: Dialect, session: DeviceSession, note: _Note
) -> Iterator[RowVerdict]:
    tolerance = GPU_TOLERANCE if backend.needs_gpu else CPU_TOLERANCE
    by_layer = grouped(entries, lambda entry: entry.shape.layer())
    contests = []
    for entry in (entry for layer in by_layer.values() for entry in layer):
        try:
            space = session.space(entry.shape)
        except WorkerLost:
            raise
        except MoetuneError as error:
            yield entry.judged(Verdict.FAILED, str(error))
            continue
        untuned = space.shipped if entry.in_diff and space.shipped else space.default
        sides = (_as_deployed(side or untuned, backend) for side in (entry.candidate, entry.rival))
        pair = [Proposal(entry.shape, each) for each in dict.fromkeys(sides)]
        session.compile_ahead(pair)
        contests.append((entry, pair))
    for entry, pair in contests:
        yield _judge(entry, pair, session, tolerance, note)


def _judge(
    entry: Entry, pair: Sequence[Proposal], session: DeviceSession, tolerance: float, note: _Note
) -> RowVerdict:
    """Check and time one row. `pair` is its candidate, then its rival if that differs."""

    def confirm(proposal: Proposal) -> Outcome:
        note(proposal, outcome := session.confirm(proposal))
        return outcome

    if not (outcome := confirm(pair[0])).ok:
        return _failed(entry, outcome)
    remark = ""
    if len(pair) > 1 and not (rival := confirm(pair[1])).ok:
        remark, pair = f"{entry.rival_name} is {rival.status.value}: {rival.reason}", pair[:1]
    heats = []
    for _ in range(HEATS):
        heats.append(session.retime(pair, ROUNDS))
        for proposal, timed in zip(pair, heats[-1], strict=True):
            if not timed.ok:
                note(proposal, timed)
        if not heats[-1][0].ok:
            return _failed(entry, heats[-1][0])
        if remark or not heats[-1][-1].ok:
            return replace(entry.judged(Verdict.OK, remark), us=heats[-1][0].us)
        own, default = (pooled(heat[place] for heat in heats) for place in (0, -1))
        verdict = replace(entry.judged(Verdict.OK), us=own.us, default_us=default.us)
        if not (loss := compare(own, default)).shows(tolerance):
            return verdict
    reason = f"{loss.gain:.0%} slower than {entry.rival_name}"
    return replace(verdict, verdict=Verdict.SLOWER, reason=reason)


def _failed(entry: Entry, outcome: Outcome) -> RowVerdict:
    return entry.judged(_VERDICTS.get(outcome.status, Verdict.FAILED), outcome.reason)
