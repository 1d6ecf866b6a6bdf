"""The operations that the front ends call, whether on a local database or on a server."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from moetune.api.schema.changes import ChangeView
from moetune.api.schema.filters import FilterChoices
from moetune.api.schema.history import EventView, ImportView, StoredImport
from moetune.api.schema.sweeps import PlanView, SweepView
from moetune.api.schema.winners import WinnerList, WinnerView
from moetune.api.service.raw_request import RawRequest, Table
from moetune.api.service.report import Report
from moetune.db import Selection, Sweep
from moetune.kernels.backends.formats import Export
from moetune.tuner.sources import Notice


@dataclass(frozen=True)
class Launch:
    """How to run a sweep, and the callbacks that follow it.

    `progress` gets the sweep and its share done, now and then. `check` sees the plan before
    anything is queued, and may refuse it. Without `wait`, the sweep is left queued for a server.
    `ray` is the address of a cluster to measure on. Ctrl-C cancels a sweep that is waited for.
    """

    notice: Notice
    progress: Callable[[Sweep | SweepView, float], None] = lambda sweep, share: None
    check: Callable[[PlanView], None] | None = None
    wait: bool = True
    ray: str | None = None


class Operations(Protocol):
    """Implemented by `LocalOperations` and `RemoteOperations`, which raise the same errors."""

    def close(self) -> None: ...

    def plan(self, raw: RawRequest, launch: Launch) -> PlanView: ...

    def run(self, raw: RawRequest, launch: Launch) -> SweepView: ...

    def resume(self, sweep_id: int, launch: Launch) -> SweepView: ...

    def cancel(self, sweep_id: int) -> SweepView: ...

    def sweeps(self, label: str | None = None) -> list[SweepView]:
        """The sweeps, newest first. A `label` keeps those run under it, and those it serves."""

    def sweep(self, sweep_id: int) -> SweepView: ...

    def report(self, sweep_id: int) -> Report: ...

    def best(self, filters: Selection, call: Mapping[str, Any], patched: bool) -> WinnerView: ...

    def winners(self, filters: Selection, limit: int, patched: bool) -> WinnerList:
        """The winners in force: measured ones, newest first, and then imported ones."""

    def filter_choices(self) -> FilterChoices: ...

    def export(
        self,
        format_name: str | None,
        filters: Selection,
        merge: Table = (),
        patched: bool = False,
        shipped: bool = True,
    ) -> Export: ...

    def diff(self, old: str, new: str, filters: Selection, patched: bool) -> list[ChangeView]:
        """The keys that differ between two stored sides, each `sweep:ID` or `label:L`."""

    def store(self, name: str, content: bytes) -> ImportView:
        """Import a table or a bundle, gzipped or not."""

    def imports(self) -> list[StoredImport]: ...

    def promote(self, sweep_id: int, label: str) -> SweepView: ...

    def withdraw_sweep(self, sweep_id: int, withdrawn: bool) -> SweepView: ...

    def withdraw_import(self, import_id: int, withdrawn: bool) -> StoredImport: ...

    def history(self) -> list[EventView]: ...
