"""The front ends' operations on a database of this machine. The HTTP routes call these too."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from moetune.api.schema.benches import BenchView
from moetune.api.schema.changes import ChangeView, change_view
from moetune.api.schema.checks import sentences
from moetune.api.schema.filters import FilterChoices
from moetune.api.schema.problems import Problem
from moetune.api.schema.sweeps import PlanView, SweepView
from moetune.api.schema.uploads import ImportView
from moetune.api.schema.winners import WinnerList, WinnerView
from moetune.api.service import sweep_views
from moetune.api.service.raw_request import Launch, RawRequest
from moetune.api.service.releasing import Releasing
from moetune.api.service.report import Report, report
from moetune.db import Check, Database, Selection, StoredImport, Sweep
from moetune.kernels.backends.formats import Export
from moetune.kernels.errors import InputError
from moetune.kernels.table import TableRow
from moetune.kernels.table.text import unpacked
from moetune.tuner.bench.results import Bench
from moetune.tuner.formats import bundle
from moetune.tuner.formats.export import export
from moetune.tuner.formats.imports import import_table
from moetune.tuner.pools import Pool, open_pool
from moetune.tuner.results import diff
from moetune.tuner.results.active import active_winners, check_filters
from moetune.tuner.results.best import find_best
from moetune.tuner.sweep import Plan, lifecycle, planning
from moetune.tuner.sweep.request import SweepRequest


class LocalOperations(Releasing):
    def __init__(self, database: Database, user: str | None = None) -> None:
        super().__init__(user)
        self._database = database

    @property
    def database(self) -> Database:
        """The database. A missing file reads as empty until something creates it."""
        if not self._database.is_stored and self._database.path.exists():
            return self.created()
        return self._database

    def created(self) -> Database:
        if not self._database.is_stored:
            self._database.close()
            self._database = Database(self._database.path)
        return self._database

    def close(self) -> None:
        self._database.close()

    def plan(self, raw: RawRequest, launch: Launch) -> PlanView:
        request = raw.read(launch.notice, self.database)
        with open_pool(launch.ray) as pool:
            return sweep_views.plan_view(_checked_plan(request, pool, replace(launch, wait=False)))

    def run(self, raw: RawRequest, launch: Launch) -> SweepView:
        said: list[str] = []

        def notice(text: str) -> None:
            said.append(text)
            launch.notice(text)

        request = raw.read(notice, self.database)
        with open_pool(launch.ray) as pool:
            plan = _checked_plan(request, pool, replace(launch, notice=notice))
            plan, database = raw.with_provenance(plan, request, said), self.created()
            if launch.wait:
                show = _progress(launch, raw.options.budget)
                sweep_id = lifecycle.run(database, plan, pool, launch.notice, on_progress=show).id
            else:
                with lifecycle.enter(database, plan) as claim:
                    sweep_id = claim.sweep_id
                launch.notice(f"It runs under `moetune serve`, or `moetune resume {sweep_id}`.")
        return self.sweep(sweep_id)

    def resume(self, sweep_id: int, launch: Launch) -> SweepView:
        database = self.database
        show = _progress(launch, database.sweeps.options(sweep_id).get("budget"))
        if launch.wait:
            with open_pool(launch.ray) as pool:
                lifecycle.resume(database, sweep_id, pool, launch.notice, on_progress=show)
        else:
            with database.sweeps.claim(sweep_id) as claim:
                lifecycle.requeue(database, claim)
        return self.sweep(sweep_id)

    def sweeps(
        self, label: str | None = None, before: int | None = None, limit: int | None = None
    ) -> list[SweepView]:
        """The sweeps, newest first. A `label` keeps those run under it, and those it serves."""
        found = self.database.sweeps.newest_first(label, before=before, limit=limit)
        return sweep_views.sweep_views(self.database, found)

    def sweep(self, sweep_id: int) -> SweepView:
        return sweep_views.whole_sweep_view(self.database, sweep_id)

    def cancel(self, sweep_id: int) -> SweepView:
        lifecycle.cancel(self.database, sweep_id)
        return self.sweep(sweep_id)

    def report(self, sweep_id: int) -> Report:
        return report(self.database, sweep_id)

    def add_bench(self, sweep_id: int, bench: Bench) -> BenchView:
        content = bench.model_dump(mode="json", include=set(Bench.model_fields))
        return BenchView.of(self.database.benches.add(sweep_id, bench.verdict.value, content))

    def benches(self, sweep_id: int) -> list[BenchView]:
        return [BenchView.of(stored) for stored in self.database.benches.of_sweep(sweep_id)]

    def best(self, filters: Selection, call: Mapping[str, Any], patched: bool) -> WinnerView:
        return WinnerView.of_winner(find_best(self.database, filters, call, patched=patched))

    def winners(self, filters: Selection, limit: int, patched: bool) -> WinnerList:
        """The winners in force: measured ones, newest first, and then imported ones."""
        check_filters(filters)
        found = self.database.winners.usable(filters, patched=patched, limit=limit + 1)
        listed = [WinnerView.of_winner(winner) for winner in active_winners(found[:limit])]
        return WinnerList(winners=listed, more=len(found) > limit)

    def filter_choices(self) -> FilterChoices:
        targets = {tally.target for tally in self.database.winners.tallies(Selection())}
        devices = [target.device for target in targets]
        return FilterChoices(
            backend=sorted({target.backend for target in targets}),
            device=sorted({name for d in devices for name in (d.arch, d.name) if name}),
            cu_num=sorted({device.cu_num for device in devices}),
            software=sorted({device.software for device in devices} - {""}),
            label=self.database.labels.sweeps(),
        )

    def export(self, format_name: str | None, filters: Selection, **options: Any) -> Export:
        return export(self.database, format_name, filters, **options)

    def diff(
        self, old: str | None, new: str, filters: Selection, patched: bool
    ) -> list[ChangeView]:
        """The keys that differ between two stored sides, such as `sweep:ID` and `label:L`.

        With no `old` side, every row of the new one is added.
        """
        sides: list[list[TableRow]] = []
        for field, reference in (("old", old), ("new", new)):
            if reference is None:
                sides.append([])
            elif selection := diff.stored_selection(reference, filters):
                sides.append(diff.stored_rows(self.database, selection, patched=patched))
            else:
                raise InputError("must be sweep:ID, import:N or label:L", field)
        return [change_view(change) for change in diff.changes(*sides)]

    def store(self, name: str, content: bytes, dry_run: bool = False) -> ImportView:
        """Import a table or a bundle, gzipped or not."""
        if bundle.is_bundle(content):
            if dry_run:
                raise InputError("is for tables, and this is a bundle", "dry_run")
            return self._store_bundle(name, content)
        table = import_table(
            self.database if dry_run else self.created(), name, unpacked(content), dry_run=dry_run
        )
        return ImportView(
            summary=str(table),
            id=table.id,
            rows=table.rows,
            sweeps=[],
            is_new=table.is_new,
            devices=list(table.devices),
            skipped=[Problem.of(fault) for fault in table.skipped],
            warnings=[*table.warnings, *map(str, table.errors)],
        )

    def imports(self) -> list[StoredImport]:
        return self.database.imports.newest_first()

    def record_checks(
        self, checks: Sequence[Check], started_at: float, user: str | None = None
    ) -> list[str]:
        """Store what `verify` found, and say what that changed."""
        # A failure must outlast this run, even where there is no database yet.
        database = self.created() if any(check.failure for check in checks) else self.database
        if not database.is_stored:
            return []
        return sentences(database.bars.record(checks, started_at, user or self.user))

    def identity(self) -> int:
        return self.database.identity

    def copy_database(self, path: Path) -> None:
        self.database.copy_to(path)

    def _store_bundle(self, name: str, content: bytes) -> ImportView:
        arrival = bundle.import_bundle(self.created(), name, content, self.user)
        return ImportView(
            summary=f"{name}: {bundle.describe(arrival)}",
            id=None,
            rows=0,
            sweeps=list(arrival.sweeps.values()),
            is_new=bool(bundle.news(arrival)),
            devices=[],
            skipped=[],
            warnings=list(bundle.warnings(arrival)),
        )


def _checked_plan(request: SweepRequest, pool: Pool, launch: Launch) -> Plan:
    plan = planning.plan(request, pool, launch.notice, dry_run=not launch.wait)
    if launch.check:
        launch.check(sweep_views.plan_view(plan))
    return plan


def _progress(launch: Launch, budget: int | None) -> Callable[[Sweep], None]:
    return lambda sweep: launch.progress(sweep, sweep_views.share_done(sweep, budget))
