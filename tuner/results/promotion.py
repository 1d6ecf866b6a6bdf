"""Promotion: what a label would serve, why it may refuse that, and the release itself."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import median

from moetune.db import (
    Action,
    Author,
    Cause,
    Database,
    Move,
    Refused,
    RowChange,
    Subject,
    Winner,
    lineups,
    releases,
)
from moetune.db.labels import LabelMoved, Proposal
from moetune.kernels.backends.formats import ExportRequest, TableFile, own_files
from moetune.kernels.errors import InputError, MoetuneError
from moetune.kernels.results import BaselineKind
from moetune.kernels.shapes import counted
from moetune.tuner.results import ambiguity
from moetune.tuner.results.active import installed
from moetune.tuner.results.grouping import grouped

LARGEST_RECORDED_ERROR = 0.1
BAD_BENCHES = ("slower", "answers differ")
NAMED_ROWS = 5


@dataclass(frozen=True)
class Review:
    """A promotion's effect. Force overrides its `doubts`, but not its `conflicts`."""

    move: Move
    warnings: Sequence[str] = ()
    doubts: Sequence[str] = ()
    conflicts: Sequence[str] = ()

    @property
    def refusals(self) -> list[str]:
        return [*self.conflicts, *self.doubts]

    def refusal(self) -> Refused:
        advice = (
            "Promote it to a second label, or replace all of this one's rows with --replace"
            if self.conflicts
            else "--force promotes it all the same"
        )
        lines = [f"{self.move.label} refuses this promotion:", *self.refusals]
        return Refused("\n  ".join(lines) + f"\n{advice}")


def promote(
    database: Database,
    subjects: Sequence[Subject],
    label: str,
    author: Author,
    *,
    replace_all: bool = False,
    force: bool = False,
    dry_run: bool = False,
    expect: int | None = None,
) -> Review:
    """Put the rows of sweeps and imports into a label. Raises Refused, except in a dry run.

    With `expect`, the label must still be at that release.
    """
    named = " and ".join(subject.name for subject in subjects)
    flags = [
        word for word, is_set in (("replacing all", replace_all), ("forced", force)) if is_set
    ]
    text = ", ".join([f"promoted {named}", *flags])
    cause = Cause(Action.PROMOTE, text, author, subjects[-1])
    while True:
        proposal = database.labels.propose(label, subjects, replace=replace_all, expect=expect)
        new = [each for each in subjects if not database.labels.has_served(label, each)]
        review, proposal = _review(database, proposal, () if force else new)
        if dry_run:
            return review
        if review.refusals:
            raise review.refusal()
        with suppress(LabelMoved):  # Another change came first, so review this one again.
            return replace(review, move=database.labels.promote(proposal, cause))


def require_unreviewed(database: Database, label: str | None) -> None:
    """Raises InputError if a sweep may not run under this label."""
    if label and database.labels.is_reviewed(label):
        raise InputError(
            f"{label} is a reviewed label, which only `moetune promote` changes. Sweep without "
            f"it, with --baseline label:{label}, and promote the result",
            "label",
        )


def release_sweep(database: Database, sweep_id: int) -> str:
    """Put an ending sweep's winners into its own label, if any. Returns why not, or ""."""
    sweep, subject = database.sweeps.get(sweep_id), Subject("sweep", sweep_id)
    cause = Cause(Action.SWEEP, f"{subject.name} ended", Author.here(), subject)
    while label := sweep.label:
        if not (proposal := database.labels.propose_own(label, sweep_id)).given:
            break
        review, proposal = _review(database, proposal, [subject])
        reasons = review.refusals
        if sweep.withdrawn:
            reasons = ["it is withdrawn"]
        elif database.labels.is_reviewed(label):
            reasons = [f"someone has promoted to {label} by hand since it began"]
        if reasons:
            return (
                f"it is not released to {label}: {'; '.join(reasons)}. "
                f"See `moetune promote {sweep_id} --to LABEL --dry-run`"
            )
        with suppress(LabelMoved):
            database.labels.promote(proposal, cause)
            break
    return ""


def _review(
    database: Database, proposal: Proposal, judged: Sequence[Subject]
) -> tuple[Review, Proposal]:
    """A proposal's review, and the proposal without its faulty rows. Only `judged` are doubted."""
    faults = dict(_check_errors(proposal.given))
    reasons = {row.id: _why_left_out(row) or faults.get(row.id) for row in proposal.given}
    left_out = [f"{row.shape}: {reasons[row.id]}" for row in proposal.given if reasons[row.id]]
    proposal = proposal._replace(given=[row for row in proposal.given if row.id not in faults])
    move = releases.preview(proposal.release, lineup := proposal.lineup)
    # A restoration or a bar is never refused, so it must find no row that breaks an export.
    dormant = lineups.dormant(lineup, move.rows, proposal.given)
    proposal = proposal._replace(retired={r.id for r in ambiguity.clashing(move.rows, dormant)})
    coming = [
        change
        for change in move.changes
        if change.new and Subject.of(change.new.sweep_id, change.new.import_id) in judged
    ]
    sweeps = (each for each in judged if each.kind == "sweep")
    verdicts = {each.name: database.benches.verdict_of(each.number) for each in sweeps}
    doubts = [
        *(
            f"the latest bench of {name} was `{verdict}`"
            for name, verdict in verdicts.items()
            if verdict in BAD_BENCHES
        ),
        *_first_few(filter(None, (_doubt(database, change) for change in coming))),
    ]
    warnings = _first_few(f"left out the row for {reason}" for reason in left_out)
    was_mixed = database.labels.is_inherited(move.label)
    conflicts = list(ambiguity.conflicts(proposal.release.rows, move.rows, was_mixed=was_mixed))
    return Review(move, warnings, doubts, conflicts), proposal


def _why_left_out(row: Winner) -> str | None:
    if row.failure:
        return f"its kernel has failed a check ({row.failure})"
    return "it is withdrawn" if row.withdrawn else None


def _check_errors(given: Sequence[Winner]) -> Iterator[tuple[int, str]]:
    """The imported rows that `check` calls errors in the table that they would make."""
    imported = installed(row for row in given if row.import_id)
    for (_, kind), rows in grouped(imported, lambda row: (row.import_id, row.shape.kind)).items():
        if not (table_format := ambiguity.format_of(rows[0].target.backend, kind, None)):
            continue
        ids = grouped(rows, lambda row: (row.row.lookup_key(), row.candidate))
        with suppress(MoetuneError):  # A table that cannot be written has no row to blame.
            written = table_format.write(ExportRequest((), [[row.row for row in rows]]))
            for name in own_files(written.files):
                content = written.files[name]
                file = TableFile(
                    name, content if isinstance(content, bytes) else b"".join(content)
                )
                faults = (each for each in table_format.audit(file) if each.level == "error")
                errors = {fault.line: fault.message for fault in faults}
                for read in table_format.importable(file).rows if errors else ():
                    if read.line in errors:
                        same = ids.get((read.lookup_key(), read.candidate), ())
                        yield from ((row.id, errors[read.line]) for row in same)


def _doubt(database: Database, change: RowChange) -> str | None:
    old, new = change
    assert new is not None
    if new.import_id:
        if (error := _recorded_error(new)) > LARGEST_RECORDED_ERROR:
            return f"the imported row for {new.shape} has a recorded error of {error:.1%}"
        return None
    for rival, us, rival_us in _contests(database, old, new):
        if us and rival_us and us > rival_us * (1 + (new.noise or 0)):
            return f"the row for {new.shape} lost to {rival}: {us:.1f} us against {rival_us:.1f}"
    return None


def _contests(
    database: Database, old: Winner | None, new: Winner
) -> Iterator[tuple[str, float | None, float | None]]:
    """Each rival that was timed in turns with a winner, then the winner's time and its own."""
    yield f"the engine's own kernels ({new.peer})", new.us, new.peer_us
    if old and old.candidate == new.candidate:
        return
    baseline = new.baseline
    if not new.peer_us:
        is_stock = baseline and baseline.kind is not BaselineKind.TABLE
        yield "the stock engine", new.us, baseline.us if baseline and is_stock else new.default_us
    if old and baseline and baseline.candidate == old.candidate:
        yield "the row that it replaces", new.us, baseline.us
    elif old and new.sweep_id:
        finals = database.trials.final_timings(new.sweep_id, new.shape)
        if old.candidate in finals and new.candidate in finals:
            ours, theirs = (median(finals[row.candidate]) for row in (new, old))
            yield "the row that it replaces", ours, theirs


def _recorded_error(row: Winner) -> float:
    """The largest error that a table's own tuner wrote beside the row, as `12.5%` or `0.125`."""
    errors = [0.0]
    for cell in filter(None, map(row.cells.get, ("err1", "err2"))):
        with suppress(ValueError):
            errors.append(float(cell.removesuffix("%")) / (100 if cell.endswith("%") else 1))
    return max(errors)


def _first_few(sentences: Iterable[str]) -> list[str]:
    listed = list(dict.fromkeys(sentences))
    if more := len(listed[NAMED_ROWS:]):
        listed[NAMED_ROWS:] = [f"and likewise {counted(more, 'more row')}"]
    return listed
