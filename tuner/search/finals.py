"""The finals of one shape: which candidate wins, and on which timings.

The fastest trials are re-timed to pick one challenger. It and the holder are then timed again,
so that a lucky timing cannot win. The holder is the baseline if the user gave one, and otherwise
the active stored winner, if any. A heat is one such interleaved timing. The winner must pass the
thorough check.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from math import inf
from typing import NamedTuple, TypeVar

from moetune.kernels.candidates import Candidate
from moetune.kernels.errors import MoetuneError
from moetune.kernels.results import MOST_NOISE, Baseline, Decision, Outcome, TrialStatus
from moetune.tuner.search.comparison import Comparison, compare, pooled
from moetune.tuner.search.protocol import ShapeTask

FINALISTS = 5
FINALIST_RANGE = 0.03  # a trial further behind the best, beyond the noise, is no finalist
SCREENING_ROUNDS = 3
QUALIFYING_ROUNDS = 5
DECIDING_ROUNDS = 8
# The deciding heat is extended while the challenger leads by OPEN_GAIN, but not significantly.
MOST_DECIDING_HEATS = 3
OPEN_GAIN = 0.003
BUCKET_TOLERANCE = 0.005  # how much slower a challenger may be at its bucket's other counts
MOST_BUCKET_LOSSES = 3  # after this many challengers have lost there, the holder stays


class Heat(NamedTuple):
    """A request to time candidates in turns, at another `token` count of the bucket if given."""

    candidates: tuple[Candidate, ...]
    rounds: int
    token: int | None = None


class Confirmation(NamedTuple):
    """A request for the thorough check. `control` must still be right after the candidate."""

    candidate: Candidate
    control: Candidate | None


class NoWinner(MoetuneError):
    """No winner can be shown to be safe, so the active one is left alone."""


_T = TypeVar("_T")
Times = dict[Candidate, Outcome]
# Yields requests, and is sent an outcome for each candidate in them.
Steps = Generator[Heat | Confirmation, Sequence[Outcome], _T]


class Finals:
    """Decides one shape from its `trials`, to which the caller adds each failure that it sees.

    The holder stays unless it is beaten by more than the noise, and by `min_gain`. A candidate
    that `is_barred` may be timed as a baseline, but never wins.
    """

    def __init__(
        self,
        task: ShapeTask,
        trials: Mapping[Candidate, Outcome],
        min_gain: float = 0.0,
        is_barred: Callable[[Candidate], object] = lambda _: False,
    ) -> None:
        self._is_barred = is_barred
        self._task, self._trials, self._min_gain = task, trials, min_gain
        self._latest: Times = {}
        self._confirmed: list[Candidate] = []
        self._slower_in_bucket: set[Candidate] = set()
        self._peer = task.space.peer

    def run(self, is_stock: Callable[[Candidate], bool]) -> Steps[list[Decision]]:
        """The stock tier's decision, then the patched tier's if there is one. Raises NoWinner."""
        task = self._task
        for candidate in task.active:
            yield from self._confirm(candidate)
        for candidate in task.baselines.values():
            if (yield from self._confirm(candidate)):
                break
        deployed = list(task.baselines.values() if task.baseline_holds else task.active)
        stock = yield from self._decide(is_stock, deployed)
        decisions = [stock] if stock else []
        if not all(group.stock for group in task.space.groups):
            holders = [c for c in deployed if not is_stock(c)]
            holders += [decision.candidate for decision in decisions]
            if overall := (yield from self._decide(lambda _: True, holders)):
                decisions.append(replace(overall, patched=True))
        return decisions

    def _decide(
        self, eligible: Callable[[Candidate], bool], holders: Sequence[Candidate]
    ) -> Steps[Decision | None]:
        task, second_chances = self._task, 1
        while field := {c: o for c, o in self._standing().items() if eligible(c)}:
            baseline = self._baseline()
            holder = next((c for c in (*holders, *task.baselines.values()) if c in field), None)
            rivals = {c: o for c, o in field.items() if c not in (holder, *self._slower_in_bucket)}
            if holder and len(self._slower_in_bucket) >= MOST_BUCKET_LOSSES:
                rivals = {}
            # A baseline is in the deciding heat anyway, so it qualifies on merit alone.
            seeded = [c for c in (*task.active, *task.requested) if c in rivals]
            finalists = list(dict.fromkeys([*seeded, *_fastest(rivals)]))
            challenger = (yield from self._qualify(finalists)) if finalists else holder
            if challenger is None:
                continue
            references = [c for c in (baseline, task.space.default) if c and self._is_standing(c)]
            times = yield from self._deciding_heats(holder or challenger, challenger, references)
            if times is None:
                continue
            holder = holder or challenger
            # No threshold keeps a stored winner that is slower than what runs today.
            if baseline in field and compare(times[holder], times[baseline]).shows():
                holder = baseline
            winner = challenger if self._unseats(challenger, holder, times) else holder
            # Finalists that got there by luck may have kept a better candidate out.
            outsider = min((_us(o) for c, o in rivals.items() if c not in finalists), default=inf)
            if second_chances and outsider * (1 + FINALIST_RANGE) < _us(times[challenger]):
                second_chances -= 1
            elif (yield from self._is_safe(winner, holder, baseline)):
                return self._decision(winner, times, baseline)
        return None

    def _unseats(self, challenger: Candidate, holder: Candidate, times: Times) -> bool:
        lead = compare(times[holder], times[challenger])
        if lead.noise > MOST_NOISE or not lead.shows(self._min_gain):
            return False
        if not (self._task.baseline_holds or holder in self._task.active):
            return True
        # A row that may be deployed changes only if the stored times, which are medians, agree.
        stored_gain = _us(times[holder]) / _us(times[challenger]) - 1
        return Comparison(stored_gain, self._noise(challenger, holder, times)).shows(
            self._min_gain
        )

    def _noise(self, winner: Candidate, rival: Candidate, times: Times) -> float:
        """The widest gap that chance could open between a winner and what it is shown beside."""
        return max(compare(times[c], times[winner]).noise for c in (rival, self._peer) if c)

    def _baseline(self) -> Candidate | None:
        """What runs today, if it can be timed. Raises NoWinner where it must not be replaced."""
        rows = [(f"the {kind.value} baseline", c) for kind, c in self._task.baselines.items()]
        for role, candidate in [*(("the serving winner", c) for c in self._task.active), *rows]:
            outcome = self._trials.get(candidate)
            if outcome and outcome.transient and candidate != self._task.space.default:
                raise NoWinner(f"{role}, {candidate}, could not be timed: {outcome.reason}")
            if candidate in self._task.baselines.values() and self._is_standing(candidate):
                break
        for kind, candidate in self._task.baselines.items():
            outcome = self._trials.get(candidate)
            if outcome is None or outcome.status is TrialStatus.INVALID:
                continue  # The engine would not launch it, so it is not what runs.
            if outcome.status is TrialStatus.WRONG:
                raise NoWinner(
                    f"the {kind.value} baseline, {candidate}, fails the accuracy check "
                    f"({outcome.reason}). Either it or moetune's reference is wrong"
                )
            return candidate if outcome.ok else None
        return None

    def _qualify(self, finalists: Sequence[Candidate]) -> Steps[Candidate | None]:
        """The fastest finalist, or an incumbent that ties with it. None if one of them failed."""
        if len(finalists) == 1:
            return finalists[0]
        times = yield from self._heat(finalists, QUALIFYING_ROUNDS)
        if times is None:
            return None
        fastest = min(times, key=lambda candidate: _us(times[candidate]))
        ties = (c for c in times if _us(times[c]) <= _us(times[fastest]) * (1 + OPEN_GAIN))
        incumbents = self._task.incumbents
        return min((c for c in ties if c in incumbents), key=incumbents.index, default=fastest)

    def _deciding_heats(
        self, holder: Candidate, challenger: Candidate, references: Sequence[Candidate]
    ) -> Steps[Times | None]:
        racers = list(dict.fromkeys([holder, challenger, *references]))
        times = None
        for _ in range(MOST_DECIDING_HEATS):
            peer = [self._peer] if self._peer else []
            times = yield from self._heat([*racers, *peer], DECIDING_ROUNDS, earlier=times)
            if times is None:
                break
            lead = compare(times[holder], times[challenger])
            if lead.shows() or lead.gain < max(OPEN_GAIN, self._min_gain):
                break
        return times

    def _is_safe(
        self, winner: Candidate, holder: Candidate, baseline: Candidate | None
    ) -> Steps[bool]:
        """Whether a winner is right, and holds its lead over the rest of its bucket."""
        if not (yield from self._confirm(winner)):
            return False
        rivals = [c for c in dict.fromkeys([holder, baseline]) if c and winner not in (holder, c)]
        for token in self._task.space.bucket_tokens if rivals else ():
            # Most challengers are cleared by a short heat.
            for rounds in (SCREENING_ROUNDS, DECIDING_ROUNDS):
                own, *others = yield Heat((winner, *rivals), rounds, token)
                if not all(map(self._is_standing, (winner, *rivals))):
                    return False
                losses = [compare(own, other) for other in others]
                if max(loss.gain for loss in losses) < BUCKET_TOLERANCE / 2:
                    break
            else:
                if any(loss.shows(BUCKET_TOLERANCE) for loss in losses):
                    self._slower_in_bucket.add(winner)
                    return False
        return True

    def _heat(
        self, racers: Sequence[Candidate], rounds: int, earlier: Times | None = None
    ) -> Steps[Times | None]:
        """New timings, pooled with the `earlier` ones. None if a candidate failed."""
        times = dict(zip(racers, (yield Heat(tuple(racers), rounds)), strict=True))
        if self._peer in times and not times[self._peer].ok:
            del times[self._peer]
            self._peer = None
        if not all(self._is_standing(c) for c in times if c != self._peer):
            return None
        if earlier:
            times = {c: pooled([earlier[c], outcome]) for c, outcome in times.items()}
        self._latest.update(times)
        return times

    def _confirm(self, candidate: Candidate) -> Steps[bool]:
        if self._is_standing(candidate) and candidate not in self._confirmed:
            yield Confirmation(candidate, next(filter(self._is_standing, self._confirmed), None))
            self._confirmed.append(candidate)
        return self._is_standing(candidate)

    def _decision(self, winner: Candidate, times: Times, baseline: Candidate | None) -> Decision:
        default, peer = self._task.space.default, self._peer
        kind = next((kind for kind, c in self._task.baselines.items() if c == baseline), None)
        return Decision(
            self._task.shape,
            winner,
            us=_us(times[winner]),
            default_us=times[default].us if default in times else None,
            is_default=winner == default,
            stage_us=times[winner].stage_us,
            baseline=Baseline(kind, baseline, _us(times[baseline])) if kind and baseline else None,
            noise=self._noise(winner, baseline or winner, times),
            peer=peer.kernel_name1 if peer else None,
            peer_us=times[peer].us if peer else None,
        )

    def _is_standing(self, candidate: Candidate) -> bool:
        outcome = self._trials.get(candidate)
        return bool(outcome and outcome.ok and outcome.us)

    def _standing(self) -> Times:
        """Each candidate that may still win, with its newest timings."""
        standing = (
            c for c in list(self._trials) if self._is_standing(c) and not self._is_barred(c)
        )
        return {c: self._latest.get(c, self._trials[c]) for c in standing}


def _fastest(trials: Times) -> list[Candidate]:
    """The fastest few, of those that may be within FINALIST_RANGE of the best."""
    ranked = sorted(trials, key=lambda candidate: _us(trials[candidate]))[:FINALISTS]
    gaps = {candidate: compare(trials[candidate], trials[ranked[0]]) for candidate in ranked}
    # A clear loser has one timing only, and so no noise to its credit.
    return [
        c for c, (gap, noise) in gaps.items() if gap <= FINALIST_RANGE + (noise < inf and noise)
    ]


def _us(outcome: Outcome) -> float:
    assert outcome.us is not None
    return outcome.us
