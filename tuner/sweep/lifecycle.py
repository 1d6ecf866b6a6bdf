"""Starting, resuming and cancelling a sweep, from any process that has its database."""

import time
from contextlib import suppress
from dataclasses import replace

from moetune.db import Claim, Database, StorageError, Sweep, SweepBusy, SweepStatus, WritesStopped
from moetune.kernels.candidates import Candidate
from moetune.kernels.shapes import Shape
from moetune.tuner.measure.ledger import START_UP, WALL
from moetune.tuner.pools import Pool
from moetune.tuner.sources import Notice
from moetune.tuner.sweep.coordinator import Coordinator, OnProgress
from moetune.tuner.sweep.history import label_row
from moetune.tuner.sweep.planning import Plan

CANCEL_PATIENCE_S = 5.0
CANCEL_POLL_S = 0.05


def enter(database: Database, plan: Plan, request_key: str | None = None) -> Claim:
    """Store a planned sweep as queued."""
    if plan.baseline_label:
        plan = _against_label(database, plan, plan.baseline_label)
    seconds = dict.fromkeys((WALL, START_UP), round(plan.planning_s, 3))
    stored, label = plan.stored.to_json(), plan.stored.options.label
    return database.sweeps.add(
        plan.targets, stored, label, seconds, plan.warnings, request_key=request_key
    )


def requeue(database: Database, claim: Claim) -> bool:
    """Queue a claimed sweep again. False if it is done, and no shape of it has failed."""
    try:
        return database.sweeps.requeue(claim.sweep_id)
    except WritesStopped:
        raise
    except StorageError as error:  # Claiming it has wiped the note of why it stopped.
        claim.note_failure(str(error))
        raise


def run(
    database: Database,
    plan: Plan,
    pool: Pool,
    notice: Notice,
    *,
    on_progress: OnProgress | None = None,
) -> Sweep:
    """Run a new sweep in this process. A failure is in the status of what is returned."""
    with enter(database, plan) as claim:
        return Coordinator(database, claim, pool, notice, on_progress=on_progress).run()


def resume(
    database: Database,
    sweep_id: int,
    pool: Pool,
    notice: Notice,
    *,
    on_progress: OnProgress | None = None,
) -> Sweep:
    """Go on with a sweep in this process, its failed shapes included. Raises SweepBusy."""
    with database.sweeps.claim(sweep_id) as claim:
        if not requeue(database, claim):
            return database.sweeps.get(sweep_id)
        return Coordinator(database, claim, pool, notice, on_progress=on_progress).run()


def cancel(database: Database, sweep_id: int) -> Sweep:
    """Stop a sweep, and wait a few seconds for it to end. One that has ended stays as it is."""
    deadline = time.monotonic() + CANCEL_PATIENCE_S
    if not database.sweeps.get(sweep_id).status.ended:
        database.sweeps.request_cancel(sweep_id)
    while not (sweep := database.sweeps.get(sweep_id)).status.ended:
        if time.monotonic() >= deadline or not database.sweeps.cancel_requested(sweep_id):
            return database.sweeps.get(sweep_id)
        # With its lock free, no process is there to see the request.
        with suppress(SweepBusy), database.sweeps.claim(sweep_id, CANCEL_POLL_S):
            if database.sweeps.cancel_requested(sweep_id):
                database.sweeps.set_status(sweep_id, SweepStatus.CANCELLED)
    return sweep


def _against_label(database: Database, plan: Plan, label: str) -> Plan:
    """The plan with the rows of the label's present release as its baseline."""
    release, patched = None, plan.stored.options.patched
    rows: dict[Shape, tuple[Candidate, ...]] = {}
    while release != (release := database.labels.release_of(label)):  # It may move meanwhile.
        rows = {
            shape: (row,)
            for shape, target in plan.targets.items()
            if (row := label_row(database, label, target, shape, patched=patched))
        }
    if len(rows) < len(plan.targets):
        lack = f"{label} has no row for some shapes on this device"
        warning = f"{lack}, so the engine's own is their baseline"
        plan = replace(plan, warnings=(*plan.warnings, warning))
    return replace(plan, stored=replace(plan.stored, baseline=rows))
