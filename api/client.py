"""`moetune.Client`: the command line's work from Python, on a server or a local database."""

from __future__ import annotations

import io
import json
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from numbers import Integral
from pathlib import Path
from typing import Any, overload

import pandas as pd
from pydantic import BaseModel

from moetune.api.schema.benches import BenchView
from moetune.api.schema.changes import ChangeView, change_view
from moetune.api.schema.filters import Filters
from moetune.api.schema.releases import (
    Outcome,
    Promotion,
    Rollback,
    Withdrawal,
    WithdrawalView,
    checked,
)
from moetune.api.schema.shapes import as_json
from moetune.api.schema.sweeps import PlanView, SweepView
from moetune.api.schema.uploads import ImportView
from moetune.api.schema.winners import MOST_WINNERS, WinnerView
from moetune.api.service.comparing import compare
from moetune.api.service.connecting import connect
from moetune.api.service.raw_request import Launch, RawRequest, read_baseline
from moetune.api.service.report import Report
from moetune.api.service.saving import export_to
from moetune.db import HistoryEntry, LabelView, Selection, StoredImport
from moetune.kernels.errors import InputError
from moetune.tuner.formats import files
from moetune.tuner.formats.bundle import MAX_BUNDLE_BYTES
from moetune.tuner.formats.table_files import read_table, read_tables
from moetune.tuner.sources import Document
from moetune.tuner.sweep.options import SweepOptions

PathLike = str | os.PathLike[str]
# A path, a preset or a model id; a model's config; or shapes, as a frame or a list of rows.
Source = PathLike | Mapping[str, Any] | pd.DataFrame | Sequence[Mapping[str, Any]]

log = logging.getLogger("moetune")


class Client(AbstractContextManager["Client"]):
    """Asks the server at `url`, or opens the database at `db` and measures in this process.

    With neither, it takes MOETUNE_URL, else MOETUNE_DB, else `moetune.db`. The token defaults to
    MOETUNE_TOKEN. What a command would say on stderr goes to the logger `moetune`. Failures raise
    MoetuneError; bad input raises its subclass InputError.
    """

    def __init__(
        self, url: str | None = None, db: PathLike | None = None, *, token: str | None = None
    ) -> None:
        if url and db:
            raise InputError("give url or db, not both")
        url = url or (None if db else os.environ.get("MOETUNE_URL"))
        self._operations = connect(url, db or os.environ.get("MOETUNE_DB") or "moetune.db", token)

    def close(self) -> None:
        self._operations.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def sweep(
        self, *sources: Source, wait: bool = True, ray: str | None = None, **options: Any
    ) -> SweepView:
        """Tune shapes. `options` are those of `moetune sweep`, with `tries` for `--try`.

        A failure is in the `status` and `failed_shapes` of what is returned.
        """
        launch = Launch(_say, wait=wait, ray=ray)
        return self._operations.run(_raw_request(sources, options), launch)

    def plan(self, *sources: Source, ray: str | None = None, **options: Any) -> PlanView:
        """The keys and devices that `sweep` would measure."""
        return self._operations.plan(_raw_request(sources, options), Launch(_say, ray=ray))

    def resume(self, sweep_id: int, *, wait: bool = True, ray: str | None = None) -> SweepView:
        """Go on with a stopped sweep. On a server, this also waits for a queued or running one."""
        return self._operations.resume(sweep_id, Launch(_say, wait=wait, ray=ray))

    def cancel(self, sweep_id: int) -> SweepView:
        return self._operations.cancel(sweep_id)

    def show(self, sweep_id: int) -> SweepView:
        return self._operations.sweep(sweep_id)

    def sweeps(self, label: str | None = None) -> pd.DataFrame:
        """One row a sweep, newest first."""
        return _frame(self._operations.sweeps(label), SweepView)

    def report(self, sweep_id: int) -> Report:
        return self._operations.report(sweep_id)

    def benches(self, sweep_id: int) -> list[BenchView]:
        """A sweep's benches, newest first."""
        return self._operations.benches(sweep_id)

    def best(self, *, router: bool = False, patched: bool = False, **columns: Any) -> WinnerView:
        """The winner that serves a call. `columns` are its sizes, any other columns, and filters.

        Raises NothingFound or SeveralMatches (`moetune.kernels.matches`).
        """
        filters = {name: columns.pop(name) for name in Filters.model_fields if name in columns}
        selection = _selection(filters, "router" if router else "moe")
        return self._operations.best(selection, columns, patched)

    def winners(self, *, patched: bool = False, **filters: Any) -> pd.DataFrame:
        """One row for each key that something serves."""
        listed = self._operations.winners(_selection(filters), MOST_WINNERS, patched)
        return _frame(listed.winners, WinnerView)

    def trials(self, **filters: Any) -> pd.DataFrame:
        return self.export(format="trials", **filters)

    @overload
    def export(
        self,
        path: None = None,
        *,
        format: str | None = ...,
        merge: Sequence[PathLike] = ...,
        patched: bool = ...,
        shipped: bool = ...,
        **filters: Any,
    ) -> pd.DataFrame: ...

    @overload
    def export(
        self,
        path: PathLike,
        *,
        format: str | None = ...,
        merge: Sequence[PathLike] = ...,
        patched: bool = ...,
        shipped: bool = ...,
        **filters: Any,
    ) -> Path: ...

    def export(
        self,
        path: PathLike | None = None,
        *,
        format: str | None = None,
        merge: Sequence[PathLike] = (),
        patched: bool = False,
        shipped: bool = True,
        **filters: Any,
    ) -> pd.DataFrame | Path:
        """Write to `path` as `moetune export -o` does, and return where to point the engine.

        With no path, a CSV format comes back as a frame.
        """
        selection, tables = _selection(filters), read_tables(_paths(merge))
        options: dict[str, Any] = {"merge": tables, "patched": patched, "shipped": shipped}
        if path is not None:
            written, place = export_to(
                self._operations,
                format,
                selection,
                Path(path).expanduser(),
                in_folder=os.fspath(path).endswith("/"),
                notice=log.warning,
                **options,
            )
            log.info("%s", written.install_line(str(place.absolute())))
            return place
        written = self._operations.export(format, selection, **options)
        for warning in written.warnings:
            log.warning("%s", warning)
        if written.folder or not next(iter(written.files)).endswith(".csv"):
            raise InputError("is needed, since this format is no CSV", "path")
        return pd.read_csv(io.BytesIO(b"".join(files.pieces(files.as_one_file(written)))))

    def diff(
        self,
        old: PathLike,
        new: PathLike,
        *,
        backend: str | None = None,
        device: str | None = None,
        patched: bool = False,
    ) -> pd.DataFrame:
        """One row for each key that differs. A side is a path, or as `diff` spells stored rows."""
        sides, filters = (os.fspath(old), os.fspath(new)), Selection(backend, device)
        changes = compare(lambda: nullcontext(self._operations), *sides, filters, _say, patched)
        return _frame(map(change_view, changes), ChangeView)

    @overload
    def promote(  # type: ignore[overload-overlap]
        self, ids: int, to: str, *, replace: bool = ..., force: bool = ..., note: str = ...
    ) -> SweepView: ...

    @overload
    def promote(
        self,
        ids: int | str | Sequence[int | str],
        to: str,
        *,
        replace: bool = ...,
        force: bool = ...,
        note: str = ...,
        dry_run: bool = ...,
    ) -> Outcome: ...

    def promote(
        self,
        ids: int | str | Sequence[int | str],
        to: str,
        *,
        replace: bool = False,
        force: bool = False,
        note: str = "",
        dry_run: bool | None = None,
    ) -> SweepView | Outcome:
        """Put the rows of sweeps, or of `import:N`, into a label. Raises `moetune.db.Refused`.

        It returns what changed. For a bare sweep id with no `dry_run`, it returns that sweep.
        """
        is_bare = isinstance(ids, Integral)
        listed = [str(each) for each in ([ids] if is_bare or isinstance(ids, str) else ids)]  # type: ignore[union-attr]
        options = {"replace": replace, "force": force, "note": note, "dry_run": bool(dry_run)}
        outcome = self._operations.promote(checked(Promotion, ids=listed, to=to, **options))
        for warning in outcome.warnings:
            log.warning("%s", warning)
        return self.show(int(listed[0])) if is_bare and dry_run is None else outcome

    def rollback(
        self, label: str, to: int | None = None, *, note: str = "", dry_run: bool = False
    ) -> Outcome:
        """Undo a label's latest promotion, or go `to` a release. Raises Refused for no change."""
        asked = checked(Rollback, label=label, to=to, note=note, dry_run=dry_run)
        return self._operations.roll_back(asked)

    def withdraw(
        self, subject: int | str, *, note: str = "", dry_run: bool = False, **shape: Any
    ) -> WithdrawalView:
        """Stop the rows of a sweep or of `import:N` from serving: all, or those of a `shape`."""
        asked = checked(Withdrawal, id=str(subject), shape=shape, note=note, dry_run=dry_run)
        return self._operations.set_withdrawn(asked, True)

    def restore(
        self, subject: int | str, *, note: str = "", dry_run: bool = False, **shape: Any
    ) -> WithdrawalView:
        asked = checked(Withdrawal, id=str(subject), shape=shape, note=note, dry_run=dry_run)
        return self._operations.set_withdrawn(asked, False)

    def labels(self) -> pd.DataFrame:
        return _frame(self._operations.labels(), LabelView)

    def delete_label(self, label: str, *, note: str = "") -> Outcome:
        return self._operations.delete_label(label, note)

    def history(self, label: str | None = None) -> pd.DataFrame:
        """One row for each release, and each withdrawal that moved no label, oldest first."""
        return _frame(self._operations.history(label), HistoryEntry)

    def import_file(self, path: PathLike) -> ImportView:
        """Store a tuned table or a bundle."""
        return self._operations.store(*read_table(os.fspath(path), MAX_BUNDLE_BYTES))

    def imports(self) -> pd.DataFrame:
        return _frame(self._operations.imports(), StoredImport)


def _raw_request(sources: Sequence[Source], options: dict[str, Any]) -> RawRequest:
    tries, baseline = options.pop("tries", ()), options.pop("baseline", None)
    return RawRequest(
        [each for source in sources for each in _named(source)],
        SweepOptions.parse(options),
        tries=[read_tables([name]) for name in _paths(tries)],
        baseline=read_baseline(_paths(baseline or ())),
    )


def _named(source: Source) -> list[str | Document]:
    if isinstance(source, str | os.PathLike):
        return [os.fspath(source)]
    if isinstance(source, pd.DataFrame):
        return [("shapes", source.to_csv(index=False).encode())]
    if isinstance(source, Mapping):
        return [("model", json.dumps(dict(source)).encode())]
    if source and all(isinstance(each, str | os.PathLike) for each in source):
        return [os.fspath(each) for each in source]  # type: ignore[call-overload]
    return [("shapes", json.dumps(list(source)).encode())]


def _paths(given: Sequence[PathLike] | PathLike) -> list[str]:
    """One path or several, as a list of strings."""
    return [
        os.fspath(each) for each in ([given] if isinstance(given, str | os.PathLike) else given)
    ]


def _selection(filters: Mapping[str, Any], kind: str | None = None) -> Selection:
    if unknown := filters.keys() - Filters.model_fields:
        raise InputError("is no filter", min(unknown))
    return Filters.model_construct(**filters).selection(kind)


def _frame(views: Iterable[BaseModel], kind: type[BaseModel]) -> pd.DataFrame:
    """A frame with the JSON's fields as columns. An empty one has the required fields."""
    rows = [as_json(view) for view in views]
    required = [name for name, field in kind.model_fields.items() if field.is_required()]
    return pd.DataFrame(rows, columns=None if rows else required)


def _say(text: str) -> None:
    log.log(logging.WARNING if text.startswith("warning") else logging.INFO, "%s", text)
