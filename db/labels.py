"""Labels, and the changes that people make to them: promoting, rolling back and deleting."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, func, select

from moetune.db import decisions, lineups, releases, selections, values
from moetune.db.changes import UNKNOWN_AUTHOR, Action, Author, Cause, LabelView, Move, Subject
from moetune.db.records import Refused, Selection, SweepStatus, UnknownSweep, Winner
from moetune.db.releases import Release
from moetune.db.schema import decisions as decided
from moetune.db.schema import imports, labels, release_rows, sweeps
from moetune.db.schema import releases as released
from moetune.db.storage import Store
from moetune.kernels.errors import InputError

_IS_ROW = decided.c.id == release_rows.c.decision_id
_SERVED = labels.join(release_rows, release_rows.c.release_id == labels.c.release_id).join(decided)


class LabelMoved(Refused):
    """The label got another release after a change to it was worked out."""


class Proposal(NamedTuple):
    """A promotion that is worked out, but not yet made. It is for the label's `release`.

    The rows whose ids are `retired` leave the line-up, so that they cannot come back.
    """

    release: Release
    given: Sequence[Winner]
    replace: bool
    retired: Collection[int] = ()

    @property
    def lineup(self) -> list[Winner]:
        lineup = lineups.promoted(self.release.lineup, self.given, replace=self.replace)
        wanted = {row.id for row in (*self.given, *self.release.rows)}
        return lineups.serving_only([r for r in lineup if r.id not in self.retired], wanted)

    def preview(self) -> Move:
        return releases.preview(self.release, self.lineup)


class Labels(Store):
    def all(self) -> list[LabelView]:
        """Every label, by name."""
        sources = defaultdict[str, dict[str, int]](dict)
        owners = (labels.c.name, decisions.OWNER, decided.c.import_id)
        counts = (
            select(*owners, func.count().filter(decided.c.serves, ~decided.c.patched))
            .select_from(_SERVED)
            .where(release_rows.c.serves)
            .group_by(*owners)
            .order_by(func.min(release_rows.c.id))
        )
        with self._storage.reading() as connection:
            for label, sweep_id, import_id, count in connection.execute(counts):
                sources[label][str(Subject.of(sweep_id, import_id))] = count
            query = select(released, labels.c.reviewed).join(labels).order_by(labels.c.name)
            return [
                LabelView(
                    label=row.label,
                    release=row.number,
                    rows=row.rows,
                    reviewed=row.reviewed,
                    sources=sources[row.label],
                    last_change=releases.read_release(row),
                )
                for row in connection.execute(query)
            ]

    def sweeps(self) -> dict[str, list[int]]:
        """Each label, with the sweeps that measured its rows, newest first."""
        query = select(labels.c.name, decided.c.sweep_id).select_from(_SERVED).distinct()
        query = query.where(release_rows.c.serves, decisions.MEASURED)
        with self._storage.reading() as connection:
            names = connection.scalars(select(labels.c.name).order_by(labels.c.name))
            served = {name: list[int]() for name in names}
            for name, sweep_id in connection.execute(query.order_by(decided.c.sweep_id.desc())):
                served[name].append(sweep_id)
        return served

    def release_of(self, label: str) -> int | None:
        """The number of a label's release. None if there is no such label."""
        return self._scalar(select(released.c.number).join(labels).where(labels.c.name == label))

    def stamp(self, label: str) -> Hashable:
        """A value that changes with a label's release, or None if there is no such label."""
        query = select(*released.c["id", "created_at"]).join(labels).where(labels.c.name == label)
        return next(map(tuple, self._rows(query)), None)

    def is_reviewed(self, label: str) -> bool:
        """Whether someone has promoted to the label by hand."""
        return bool(self._scalar(select(labels.c.reviewed).filter_by(name=label)))

    def is_inherited(self, label: str) -> bool:
        """Whether the label stands on a promotion or a sweep from before releases."""
        # The releases that follow from one promotion all roll back to the same one.
        old = released.alias()
        query = (
            select(old.c.id)
            .select_from(labels.join(released).join(old, old.c.label == labels.c.name))
            .where(labels.c.name == label, old.c.user == UNKNOWN_AUTHOR.user)
            .where(old.c.rollback_id.is_not_distinct_from(released.c.rollback_id))
        )
        return self._scalar(query.limit(1)) is not None

    def serving(self, oldest: int, newest: int) -> dict[int, list[str]]:
        """The labels that serve any row of each sweep whose id lies in a range."""
        return self._names_by(decided.c.sweep_id, oldest, newest)

    def serving_rows(self, sweep_id: int) -> dict[int, list[str]]:
        """The labels that serve each of a sweep's winners, by the winner's id."""
        return self._names_by(decided.c.id, sweep_id, sweep_id)

    def rows(self, label: str, number: int, filters: Selection) -> list[Winner]:
        """The selected rows that one of a label's releases served. Raises UnknownSweep."""
        query = select(decided.c.id).select_from(decisions.PLACED)
        with self._storage.reading() as connection:
            selected = set(connection.scalars(query.where(*selections.selected(filters, decided))))
            return [row for row in _numbered(connection, label, number).rows if row.id in selected]

    def has_served(self, label: str, subject: Subject) -> bool:
        query = (
            select(release_rows.c.id)
            .select_from(release_rows.join(released).join(decided, _IS_ROW))
            .where(released.c.label == label, release_rows.c.serves, decisions.of(subject))
        )
        return self._scalar(query.limit(1)) is not None

    def propose(
        self,
        label: str,
        subjects: Sequence[Subject],
        *,
        replace: bool = False,
        expect: int | None = None,
    ) -> Proposal:
        """The promotion of finished sweeps and imports. Where they share a key, the last wins."""
        with self._storage.reading() as connection:
            for subject in subjects:
                _require_promotable(connection, subject)
            last_first = dict.fromkeys(reversed(subjects))
            tables = (decisions.read(connection, decisions.of(each)) for each in last_first)
            given = [row for table in tables for row in table]
            _require_release(release := releases.current(connection, label), expect)
            return Proposal(release, given, replace)

    def propose_own(self, label: str, sweep_id: int) -> Proposal:
        """The promotion of a sweep that is ending. If resumed, it brings only its new winners."""
        offered = select(release_rows.c.decision_id).join(released).filter_by(label=label)
        with self._storage.reading() as connection:
            is_new = decided.c.id.not_in(offered.correlate(None))
            given = decisions.read(connection, decisions.of(Subject("sweep", sweep_id)), is_new)
            return Proposal(releases.current(connection, label), given, replace=False)

    def promote(self, proposal: Proposal, cause: Cause) -> Move:
        """Make a proposed promotion. Raises LabelMoved. One that changes nothing is not stored."""
        with self._storage.writing() as connection:
            release = releases.current(connection, proposal.release.label)
            _require_release(release, proposal.release.number)
            # A row may have been barred or withdrawn since the proposal was made.
            ids = [row.id for row in proposal.given]
            read = decisions.read(connection, values.among(decided.c.id, ids))
            now = {row.id: row for row in read}
            proposal = proposal._replace(release=release, given=[now[each] for each in ids])
            reviewed = connection.scalar(select(labels.c.reviewed).filter_by(name=release.label))
            is_first_review = cause.action is Action.PROMOTE and not reviewed
            if (move := proposal.preview()).is_same and not is_first_review:
                return move
            return releases.store(connection, release, proposal.lineup, cause, release.id)

    def roll_back(
        self,
        label: str,
        author: Author,
        *,
        to: int | None = None,
        expect: int | None = None,
        dry_run: bool = False,
    ) -> Move:
        """Undo a label's latest promotion, or go `to` a release. Raises Refused for no change."""
        with self._storage.reading() if dry_run else self._storage.writing() as connection:
            release = _existing(connection, label)
            _require_release(release, expect)
            if to is None:
                target = releases.read(connection, label, release.rollback_id)
            else:
                target = _numbered(connection, label, to)
            served = {row.id for row in target.rows}
            lineup = lineups.serving_only(target.lineup, served, trusted=served)
            where = f"release {target.number}" if target.number else "before its first release"
            if (move := releases.preview(release, lineup)).is_same:
                advice = "; `moetune history` lists the releases that --to can name"
                raise Refused(f"rolling {label} back to {where} would change no row{advice}")
            if dry_run:
                return move
            cause = Cause(Action.ROLLBACK, f"rolled back to {where}", author)
            move = releases.store(connection, release, lineup, cause, target.rollback_id)
            if _was_promoted_to(connection, label, target.number):
                connection.execute(labels.update().filter_by(name=label).values(reviewed=True))
            return move

    def delete(self, label: str, author: Author) -> Move:
        """Remove a label. Its releases stay, so a rollback brings it back."""
        with self._storage.writing() as connection:
            if connection.scalar(select(labels.c.id).filter_by(name=label)) is None:
                raise unknown_label(label)
            release = releases.current(connection, label)
            cause = Cause(Action.DELETE, "deleted", author)
            return releases.store(connection, release, [], cause, release.id)

    def _names_by(
        self, column: ColumnElement[int], oldest: int, newest: int
    ) -> dict[int, list[str]]:
        query = (
            select(column, labels.c.name)
            .select_from(_SERVED)
            .where(release_rows.c.serves, decided.c.sweep_id.between(oldest, newest))
            .distinct()
        )
        names = defaultdict[int, list[str]](list)
        for key, name in sorted(map(tuple, self._rows(query))):
            names[key].append(name)
        return names


def unknown_label(label: str) -> UnknownSweep:
    return UnknownSweep(f"there is no label {label[:80]!r}; `moetune labels` lists them")


def _require_promotable(connection: Connection, subject: Subject) -> None:
    if subject.kind == "verify":
        raise InputError(f"{subject.name} has no rows; promote a sweep or an import", "ID")
    table = imports if subject.kind == "import" else sweeps
    if values.numbered(connection, table, subject.number, "withdrawn").withdrawn:
        raise InputError(f"{subject.name} is withdrawn; restore it first")
    if table is sweeps:
        status = values.numbered(connection, sweeps, subject.number, "status").status
        if status != SweepStatus.DONE.value:
            raise InputError(f"{subject.name} is {status}; promote one that is done")


def _was_promoted_to(connection: Connection, label: str, number: int) -> bool:
    """Whether the label was a reviewed one at a release. A deletion made it forget that."""
    actions = (Action.PROMOTE.value, Action.DELETE.value)
    last = (
        select(released.c.action)
        .where(released.c.label == label, released.c.number <= number)
        .where(released.c.action.in_(actions))
        .order_by(released.c.number.desc())
    )
    return connection.scalar(last.limit(1)) == Action.PROMOTE.value


def _existing(connection: Connection, label: str) -> Release:
    if (release := releases.current(connection, label)).id is None:
        raise unknown_label(label)
    return release


def _numbered(connection: Connection, label: str, number: int) -> Release:
    query = select(released.c.id).filter_by(label=label, number=number)
    if not 0 < number <= values.LARGEST_INTEGER or not (found := connection.scalar(query)):
        raise UnknownSweep(f"{label[:80]} has no release {number}; `moetune history` lists them")
    return releases.read(connection, label, found)


def _require_release(release: Release, expected: int | None) -> None:
    if expected not in (None, release.number):
        raise LabelMoved(
            f"{release.label} is now at release {release.number}, not {expected}; look again"
        )
