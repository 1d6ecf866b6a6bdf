"""The operations that move labels, on a database of this machine."""

from abc import ABC, abstractmethod

from moetune.api.schema.releases import Outcome, Promotion, Rollback, Withdrawal, WithdrawalView
from moetune.db import Author, Database, HistoryEntry, LabelView, Subject, local_user
from moetune.kernels.errors import InputError
from moetune.tuner.results import promotion
from moetune.tuner.results.row_filters import part_of
from moetune.tuner.sweep.options import LONGEST_LABEL


class Releasing(ABC):
    """The history names `user`, or else the user of this process."""

    def __init__(self, user: str | None) -> None:
        self.user = user or local_user()

    @property
    @abstractmethod
    def database(self) -> Database: ...

    def promote(self, asked: Promotion) -> Outcome:
        label = asked.to
        if not (0 < len(label) <= LONGEST_LABEL and label.strip() and label.isprintable()):
            raise InputError(f"must be 1 to {LONGEST_LABEL} printable characters", "to")
        review = promotion.promote(
            self.database,
            list(map(Subject.parse, asked.ids)),
            label,
            Author(self.user, asked.note),
            replace_all=asked.replace,
            force=asked.force,
            dry_run=asked.dry_run,
            expect=asked.expect,
        )
        outcome = Outcome.of(review.move)
        outcome.warnings, outcome.refusals = list(review.warnings), review.refusals
        outcome.can_force = bool(review.doubts) and not review.conflicts
        return outcome

    def roll_back(self, asked: Rollback) -> Outcome:
        author = Author(self.user, asked.note)
        move = self.database.labels.roll_back(
            asked.label, author, to=asked.to, expect=asked.expect, dry_run=asked.dry_run
        )
        return Outcome.of(move)

    def set_withdrawn(self, asked: Withdrawal, withdrawn: bool) -> WithdrawalView:
        subject, author = Subject.parse(asked.id), Author(self.user, asked.note)
        rows, moves = self.database.history.set_withdrawn(
            subject, withdrawn, author, part_of(asked.shape), dry_run=asked.dry_run
        )
        return WithdrawalView(subject=str(subject), rows=rows, labels=list(map(Outcome.of, moves)))

    def labels(self) -> list[LabelView]:
        return self.database.labels.all()

    def delete_label(self, label: str, note: str = "") -> Outcome:
        return Outcome.of(self.database.labels.delete(label, Author(self.user, note)))

    def history(self, label: str | None = None, limit: int | None = None) -> list[HistoryEntry]:
        return self.database.history.entries(label, limit)
