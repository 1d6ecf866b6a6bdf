"""Puts a table's rows to the test on this machine, as it is today."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum

from moetune.db import Database, Selection
from moetune.kernels.backends import dialect_of
from moetune.kernels.backends.formats import TunedTable
from moetune.kernels.backends.protocol import Dialect, Settings
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import BackendUnavailable, InputError, MoetuneError
from moetune.kernels.results import Device, Outcome, TrialStatus
from moetune.kernels.shapes import Shape
from moetune.kernels.table import TableRow
from moetune.tuner.measure.station import Station
from moetune.tuner.measure.worker import WorkerLost
from moetune.tuner.pools import Pool
from moetune.tuner.pools.survey import Finding, describe, first_idle, on_device, survey
from moetune.tuner.search.protocol import Proposal

ROUNDS = 9
HEATS = 3  # a row is slower only if it loses every one
# Repeat timings differ by about 1% on a GPU, and by far more on a CPU that has other work.
GPU_TOLERANCE = 0.02
CPU_TOLERANCE = 0.10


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
    """`us` and `default_us` come from one interleaved timing. A damaged row has no shape."""

    line: int
    shape: Shape | None
    verdict: Verdict
    reason: str = ""
    us: float | None = None
    default_us: float | None = None

    @property
    def is_fault(self) -> bool:
        return self.verdict not in (Verdict.OK, Verdict.SKIPPED)


@dataclass(frozen=True)
class _Claim:
    """A row, with what it asks for and the workload that it was tuned on."""

    row: TableRow
    shape: Shape
    candidate: Candidate

    def judged(self, verdict: Verdict, reason: str = "") -> RowVerdict:
        return RowVerdict(self.row.line, self.shape, verdict, reason)


def verify(
    table: TunedTable,
    pool: Pool,
    notice: Callable[[str], None],
    *,
    device: str | None = None,
    patched: bool = False,
    database: Database | None = None,
) -> list[RowVerdict]:
    """A verdict on each row, by line. Raises MoetuneError if no row is for this machine.

    A table holds no workloads, so a row that `database` has tuned is given the one it had.
    Without `patched`, a row that needs a patched engine counts as ignored.
    """
    rows, faults = table.tuned_rows()
    claims: defaultdict[Dialect, list[_Claim]] = defaultdict(list)
    for row in rows:
        backend = dialect_of(row)
        try:
            if candidate := backend.candidate_of(row):
                claims[backend].append(_Claim(row, _workload(row, backend, database), candidate))
        except InputError as error:
            faults.append(error.at(source=table.source, line=row.line))
    if not claims:
        raise faults[0] if faults else InputError("has no rows", source=table.source)

    verdicts, unavailable = [], None
    settings = {"patched": True} if patched else {}
    for backend, own in claims.items():
        try:
            verdicts += _verify_backend(own, backend, settings, pool, device, notice)
        except BackendUnavailable as error:
            reason = f"{backend.name} cannot run here: {error.reason}"
            unavailable = BackendUnavailable(reason, source=table.source)
            verdicts += [claim.judged(Verdict.SKIPPED, reason) for claim in own]
    if all(each.verdict is Verdict.SKIPPED for each in verdicts):
        raise unavailable or MoetuneError(f"every row would be ignored: {verdicts[0].reason}")
    for fault in faults:
        reason = str(InputError(fault.reason, fault.field))
        verdicts.append(RowVerdict(fault.line or 0, None, Verdict.DAMAGED, reason))
    return sorted(verdicts, key=lambda each: each.line)


def _workload(row: TableRow, backend: Dialect, database: Database | None) -> Shape:
    if database is None:
        return row.shape
    same_key = Selection(backend.name, kind=row.shape.kind, columns=row.shape.key())
    measured = (winner for winner in database.winners.find(same_key) if winner.sweep_id)
    return next((winner.shape for winner in measured), row.shape)


def _verify_backend(
    claims: Sequence[_Claim],
    backend: Dialect,
    settings: Settings,
    pool: Pool,
    device: str | None,
    notice: Callable[[str], None],
) -> list[RowVerdict]:
    with survey(pool, backend, settings, insist=True) as findings:
        findings = on_device(findings, device)
        served = [f for f in findings if any(_is_for(claim.row, f.device) for claim in claims)]
        finding = first_idle(served) if served else findings[0]
        notice(f"verifying on {describe(finding.device)} with {finding.device.software}")
        verdicts, live = _sift(claims, backend, finding)
        return [*verdicts, *_measure(live, backend, finding.station)]


def _is_for(row: TableRow, device: Device) -> bool:
    return row.gfx in ("", device.arch) and row.cu_num == device.cu_num


def _sift(
    claims: Sequence[_Claim], backend: Dialect, finding: Finding
) -> tuple[list[RowVerdict], list[_Claim]]:
    """The verdicts that need no measuring, and the rows that are left."""
    verdicts, device = [], finding.device
    live: dict[tuple[object, ...], _Claim] = {}
    for claim in claims:
        row, key = claim.row, tuple(claim.shape.key().values())
        if not _is_for(row, device):
            theirs = f"{row.gfx or 'a device'} with {row.cu_num} CUs"
            reason = f"it is for {theirs}, and this is {device.arch} with {device.cu_num}"
            verdicts.append(claim.judged(Verdict.SKIPPED, reason))
        elif key in live:
            reason = f"line {live[key].row.line} has the same key"
            verdicts.append(claim.judged(Verdict.IGNORED, reason))
        elif unreachable := _why_unreachable(claim.shape, backend, device.arch):
            verdicts.append(claim.judged(Verdict.IGNORED, unreachable))
        else:
            live[key] = claim
    lacking = finding.station.shortages([claim.shape for claim in live.values()])
    verdicts += [
        claim.judged(Verdict.FAILED, lacking[claim.shape])
        for claim in live.values()
        if claim.shape in lacking
    ]
    return verdicts, [claim for claim in live.values() if claim.shape not in lacking]


def _why_unreachable(shape: Shape, backend: Dialect, arch: str) -> str | None:
    looked_up = backend.engine_shape(shape, arch).key()
    for name, value in shape.key().items():
        if value != looked_up[name]:
            return f"no lookup reaches it: {name} {value} is looked up as {looked_up[name]}"
    return backend.refusal(shape)


def _measure(claims: Sequence[_Claim], backend: Dialect, station: Station) -> Iterator[RowVerdict]:
    tolerance = GPU_TOLERANCE if backend.needs_gpu else CPU_TOLERANCE
    by_layer: defaultdict[Shape, list[_Claim]] = defaultdict(list)
    for claim in claims:
        by_layer[claim.shape.layer()].append(claim)
    contests = []
    for claim in (claim for layer in by_layer.values() for claim in layer):
        try:
            default = station.space(claim.shape).default
        except WorkerLost:
            raise
        except MoetuneError as error:
            yield claim.judged(Verdict.FAILED, str(error))
            continue
        pair = [Proposal(claim.shape, each) for each in dict.fromkeys([claim.candidate, default])]
        station.compile_ahead(pair)
        contests.append((claim, pair))
    for claim, pair in contests:
        yield _judge(claim, pair, station, tolerance)


def _judge(
    claim: _Claim, pair: Sequence[Proposal], station: Station, tolerance: float
) -> RowVerdict:
    """`pair` is the row's candidate, then the default if that is another."""
    if not (outcome := station.confirm(pair[0])).ok:
        return _failed(claim, outcome)
    if len(pair) > 1 and not (baseline := station.confirm(pair[1])).ok:
        note, pair = f"the default is {baseline.status.value}: {baseline.reason}", pair[:1]
    else:
        note = ""
    for _ in range(HEATS):
        outcomes = station.retime(pair, ROUNDS)
        own, default = outcomes[0], outcomes[-1]
        if own.us is None:
            return _failed(claim, own)
        default_us = None if note else default.us
        verdict = replace(claim.judged(Verdict.OK, note), us=own.us, default_us=default_us)
        if default_us is None:
            return verdict
        loss = own.us / default_us - 1
        # Other work only ever adds time, so a real loss shows in the fastest timings too.
        if min(loss, _fastest(own) / _fastest(default) - 1) <= tolerance:
            return verdict
    return replace(verdict, verdict=Verdict.SLOWER, reason=f"{loss:.0%} slower than the default")


def _fastest(outcome: Outcome) -> float:
    return min(timing.us for timing in outcome.timings)


def _failed(claim: _Claim, outcome: Outcome) -> RowVerdict:
    return claim.judged(_VERDICTS.get(outcome.status, Verdict.FAILED), outcome.reason)
