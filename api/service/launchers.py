"""Running a sweep and waiting for its end: in this process, or on a server."""

import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from moetune.api.schema import views
from moetune.api.schema.uploads import Upload
from moetune.api.schema.views import PlanView, SweepView
from moetune.api.service.orders import Order
from moetune.db import Sweep, SweepBusy
from moetune.kernels.errors import MoetuneError
from moetune.tuner import pools, sweep
from moetune.tuner.sources import Notice
from moetune.tuner.sources.documents import as_document
from moetune.tuner.sweep import Plan, lifecycle
from moetune.tuner.sweep.request import SweepRequest

if TYPE_CHECKING:
    from moetune.api.service.local import Operations
    from moetune.api.service.remote import RemoteOperations

POLL_S = 1.0
# How long a server may be away, as for a restart, before the wait for its sweep is given up.
SERVER_PATIENCE_S = 300.0


@dataclass(frozen=True)
class Watcher:
    """What a caller is told: each notice, and now and then the sweep with its share done.

    `check` sees the plan before anything is queued, and may refuse it.
    """

    notice: Notice
    progress: Callable[[Sweep | SweepView, float], None] = lambda sweep, share: None
    check: Callable[[PlanView], None] | None = None


class Planned(PlanView):
    notices: list[str]


class LocalLauncher:
    """Measures on this machine, or on a Ray cluster. Ctrl-C cancels the sweep."""

    def __init__(self, operations: "Operations", ray: str | None) -> None:
        self._operations, self._ray = operations, ray

    def plan(self, order: Order, watcher: Watcher) -> PlanView:
        request = order.request(watcher.notice)
        with pools.open_pool(self._ray) as pool:
            return views.plan_view(_planned(order, request, pool, watcher, dry_run=True))

    def run(self, order: Order, watcher: Watcher, wait: bool = True) -> SweepView:
        """Without `wait`, the sweep is left queued for a server of this database."""
        said: list[str] = []

        def notice(text: str) -> None:
            said.append(text)
            watcher.notice(text)

        request = order.request(notice)
        with pools.open_pool(self._ray) as pool:
            plan = _planned(
                order, request, pool, Watcher(notice, check=watcher.check), dry_run=not wait
            )
            plan, database = order.recorded(plan, request, said), self._operations.created()
            if wait:
                show = _showing(watcher, request.budget)
                sweep_id = sweep.run(database, plan, pool, watcher.notice, on_progress=show).id
            else:
                with lifecycle.enter(database, plan) as claim:
                    sweep_id = claim.sweep_id
                watcher.notice(f"It runs under `moetune serve`, or `moetune resume {sweep_id}`.")
        return self._operations.sweep(sweep_id)

    def resume(self, sweep_id: int, watcher: Watcher, wait: bool = True) -> SweepView:
        database = self._operations.database
        show = _showing(watcher, database.sweeps.options(sweep_id).get("budget"))
        if wait:
            with pools.open_pool(self._ray) as pool:
                sweep.resume(database, sweep_id, pool, watcher.notice, on_progress=show)
        else:
            with database.sweeps.claim(sweep_id) as claim:
                lifecycle.requeue(database, claim)
        return self._operations.sweep(sweep_id)


class RemoteLauncher:
    """Reads the sources here, and has a server measure them. Ctrl-C cancels the sweep."""

    def __init__(self, operations: "RemoteOperations") -> None:
        self._operations = operations

    def plan(self, order: Order, watcher: Watcher) -> PlanView:
        plan = self._planned(_body(order), watcher)
        for text in plan.notices:
            watcher.notice(text)
        return PlanView(**{name: plan[name] for name in PlanView.model_fields})

    def run(self, order: Order, watcher: Watcher, wait: bool = True) -> SweepView:
        body = _body(order)
        if watcher.check:
            self._planned(body, watcher)
        # With its key, a launch that is sent again after a lost reply makes no second sweep.
        headers = {"Idempotency-Key": uuid.uuid4().hex}
        queued = self._operations.ask(SweepView, "POST", "sweeps", json=body, headers=headers)
        for text in queued.notices:
            watcher.notice(text)
        return self._ended(queued.id, watcher) if wait else queued

    def resume(self, sweep_id: int, watcher: Watcher, wait: bool = True) -> SweepView:
        """One that the server is running already is waited for."""
        with suppress(SweepBusy):
            self._operations.ask(SweepView, "POST", f"sweeps/{sweep_id}/resume")
        return self._ended(sweep_id, watcher) if wait else self._operations.sweep(sweep_id)

    def _planned(self, body: dict[str, Any], watcher: Watcher) -> Planned:
        plan = self._operations.ask(Planned, "POST", "sweeps", json={**body, "dry_run": True})
        if watcher.check:
            watcher.check(plan)
        return plan

    def _ended(self, sweep_id: int, watcher: Watcher) -> SweepView:
        try:
            while not (standing := self._standing(sweep_id, watcher)).status.ended:
                watcher.progress(standing, standing.share_done)
        except KeyboardInterrupt:
            return self._operations.cancel(sweep_id)
        return self._operations.sweep(sweep_id)

    def _standing(self, sweep_id: int, watcher: Watcher) -> SweepView:
        from moetune.api.service.remote import ServerUnreachable

        lost_at, query = None, {"progress": "false", "wait": POLL_S}
        while True:
            try:
                return self._operations.ask(SweepView, "GET", f"sweeps/{sweep_id}", query)
            except ServerUnreachable as error:
                if lost_at is None:
                    lost_at = time.monotonic()
                    watcher.notice(f"warning: {error}; still waiting for sweep {sweep_id}")
                if time.monotonic() - lost_at >= SERVER_PATIENCE_S:
                    advice = f"`moetune resume {sweep_id}` waits for the sweep again"
                    raise MoetuneError(f"{error}; {advice}") from error


def _planned(
    order: Order, request: SweepRequest, pool: pools.Pool, watcher: Watcher, *, dry_run: bool
) -> Plan:
    plan = sweep.plan(request, pool, watcher.notice, skip=order.skip, dry_run=dry_run)
    if watcher.check:
        watcher.check(views.plan_view(plan))
    return plan


def _showing(watcher: Watcher, budget: int | None) -> Callable[[Sweep], None]:
    return lambda standing: watcher.progress(standing, views.share_done(standing, budget))


def _body(order: Order) -> dict[str, Any]:
    sources = (as_document(each) if isinstance(each, str) else each for each in order.sources)
    return {
        **order.options.given(),
        "sources": [each if isinstance(each, str) else vars(Upload.of(*each)) for each in sources],
        "try": [[vars(Upload.of(*file)) for file in table] for table in order.tries],
        "baseline": [vars(Upload.of(*file)) for file in order.baseline],
        "skip": list(order.skip),
    }
