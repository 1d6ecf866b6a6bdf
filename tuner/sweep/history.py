"""What stored trials and winners mean for a new search: what is reused, retried or defended."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product

from moetune.db import Database, Origin, Selection, Target, Trial
from moetune.kernels.backends import dialect
from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import InputError
from moetune.kernels.matches import NothingFound
from moetune.kernels.results import Outcome, TrialStatus
from moetune.kernels.shapes import MoeShape, Shape
from moetune.tuner.results.best import find_best
from moetune.tuner.results.grouping import grouped
from moetune.tuner.search.protocol import ShapeTask

# A crash or a hang may be the machine's, so it is believed only once two sweeps have seen it.
SWEEPS_TO_BELIEVE_A_CRASH = 2
FATAL = (TrialStatus.CRASHED, TrialStatus.TIMEOUT)


def recall(
    trials: Sequence[Trial], incumbents: Collection[Candidate], sweep_id: int
) -> tuple[dict[Candidate, Outcome], list[Candidate]]:
    """Each candidate's newest outcome, and apart from those, the failures to try again.

    A failure is tried again if it may have been the machine's.
    `trials` are one shape's, oldest first. The outcomes of sweep `sweep_id` come before others.
    """
    ordered = sorted(trials, key=lambda trial: trial.sweep_id == sweep_id)
    working_sweeps = {trial.sweep_id for trial in trials if trial.outcome.ok}
    outcomes, retries = {}, list[Candidate]()
    for candidate, own in grouped(ordered, lambda trial: trial.candidate).items():
        newest, outcome = own[-1], own[-1].outcome
        is_earlier = newest.sweep_id != sweep_id
        if outcome.ok:
            outcomes[candidate] = outcome
        elif is_earlier and any(trial.outcome.ok for trial in own):
            retries.insert(0, candidate)
        elif candidate in incumbents or newest.sweep_id not in working_sweeps:
            continue  # It is forgotten, so the search may propose it again.
        elif outcome.transient or (
            is_earlier and outcome.status in FATAL and len(own) < SWEEPS_TO_BELIEVE_A_CRASH
        ):
            retries.append(candidate)
        else:
            outcomes[candidate] = outcome
    return outcomes, retries


def charged(
    tasks: Sequence[ShapeTask], budget: int | None, exempt: Mapping[Shape, Collection[Candidate]]
) -> list[ShapeTask]:
    """Counts earlier sweeps' trials as spent, so that a repeated sweep only re-times.

    They use up the budget of their own shapes at most, and none of a new token count's.
    The `exempt` ones use up none.
    """
    earlier = {t.shape: [c for c in t.reused if c not in exempt[t.shape]] for t in tasks}
    owed = (budget or 0) * sum(map(bool, earlier.values()))
    charged = []
    for task in tasks:
        counted = {c: task.reused[c] for c in earlier[task.shape][:owed]}
        free = {c: outcome for c, outcome in task.reused.items() if c not in counted}
        owed -= len(counted)
        charged.append(replace(task, spent={**counted, **task.spent}, reused=free))
    return charged


def serving_candidates(
    database: Database, target: Target, shape: Shape, *, patched: bool
) -> tuple[Candidate, ...]:
    """The stored winners that a new one would displace, the one that serves now first.

    Those are this software's, and any other's or an import's that serves.
    """
    device = target.device
    key = Selection(target.backend, None, device.cu_num, kind=shape.kind, columns=shape.key())
    candidates = []
    for tier in {False, patched}:
        winners = [
            winner
            for winner in database.winners.find(key, patched=tier)
            if winner.target.device.arch in (device.arch, "")
            and (winner.target.device.name == device.name or winner.origin is Origin.IMPORTED)
        ]
        same = [winner for winner in winners if winner.target == target]
        candidates += [winner.candidate for winner in winners[:1] + same[:1]]
    return tuple(dict.fromkeys(candidates))


def label_row(
    database: Database, label: str, target: Target, shape: Shape, *, patched: bool
) -> Candidate | None:
    """What a deployment of a label runs for a shape on this device, if the label has a row."""
    device, rules = target.device, dialect(target.backend)

    def variant(each: Shape) -> str:
        return rules.row_variant(rules.table_key(each))

    # An imported CSV names no card, and a file that names one gives no CU count.
    cards = ((device.name, None), (device.arch, device.cu_num))
    # A clamp gives a layer a row of its own only in some tables.
    clamps = ({}, {"swiglu_limit": shape.swiglu_limit}) if isinstance(shape, MoeShape) else ({},)
    for (name, cu_num), clamp in product(cards, clamps):
        rows = Selection(target.backend, name, cu_num, label=label, kind=shape.kind)
        with suppress(NothingFound, InputError):
            winner = find_best(database, rows, shape.key() | clamp, patched=patched)
            if variant(winner.shape) == variant(shape):
                return None if winner.origin is Origin.UNTUNED else winner.candidate
    return None
