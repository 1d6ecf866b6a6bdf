"""Launching, watching, stopping and reporting on sweeps."""

import asyncio
import hashlib
import re
import time
from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate
from typing import Annotated
from urllib.parse import unquote

from fastapi import APIRouter, Depends, Header, Path, Query, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from moetune.api.http import examples
from moetune.api.http.bodies import parsed, request_body
from moetune.api.http.errors import documented, json_response
from moetune.api.http.service import RawBody, Service, ServiceOf
from moetune.api.http.sweep_body import INLINE_SOURCES, SweepBody
from moetune.api.schema.filters import Count
from moetune.api.schema.shapes import as_json
from moetune.api.schema.sweeps import DryRunView, SweepView
from moetune.api.schema.winners import TrialView
from moetune.api.service import sweep_views
from moetune.api.service.raw_request import RawRequest
from moetune.api.service.report import Report
from moetune.db import Selection, ShapeProgress, Sweep, UnknownSweep
from moetune.kernels.backends import dialect
from moetune.kernels.errors import InputError
from moetune.kernels.shapes import counted
from moetune.tuner import sweep
from moetune.tuner.sweep.request import SweepRequest

LISTED_SHAPES = 5000
MAX_PAGE = 10_000
LONGEST_WAIT_S = 5  # well within the time-outs of clients and proxies
WAIT_POLL_S = 0.1

router = APIRouter(prefix="/v1/sweeps", tags=["sweeps"], responses=documented(401, 403, 422))

_ID = Path(
    alias="id",
    description="A number, or `label:L` for the newest sweep that was run under that label.",
    examples=[examples.SWEEP, "1"],
)


def _sweep_id(named: Annotated[str, _ID], service: ServiceOf) -> int:
    if re.fullmatch(r"-?[0-9]{1,40}", named):
        return int(named)
    if not named.startswith("label:"):
        raise UnknownSweep("there is no such sweep; ids are whole numbers")
    label = unquote(named.removeprefix("label:"))
    if found := service.database.sweeps.newest_first(label, own_label=True, limit=1):
        return found[0].id
    raise UnknownSweep(f"no sweep was run under the label {label[:80]!r}")


SweepId = Annotated[int, Depends(_sweep_id)]


class SweepsQuery(BaseModel):
    progress: bool = Field(
        True, description=f"Include the newest sweeps' shapes, up to {LISTED_SHAPES:,} in all."
    )
    label: str | None = Field(
        None, description="Only those run under this label, or promoted to it."
    )
    before: Count | None = Field(None, description="Only those with a lower id.")
    limit: Count | None = Field(None, description="At most this many.")


class SweepQuery(BaseModel):
    progress: bool = Field(True, description="False leaves out its shapes and winners.")
    wait: float = Field(
        0, ge=0, le=LONGEST_WAIT_S, description="Answer when it has ended, or after these seconds."
    )


class TrialsQuery(BaseModel):
    limit: int = Field(100, ge=1, le=MAX_PAGE)
    after: Count = Field(0, description="Only trials with a higher id: the last page's `next`.")
    offset: Count = Field(0, description="Skip this many trials.")
    shape: Count | None = Field(None, description="Only this entry of `progress`, from 0.")


class TrialPage(BaseModel):
    trials: list[TrialView]
    total: int = Field(description="The trials on all pages.")
    next: int | None = Field(description="The `after` of the next page, if there is one.")


@router.post(
    "",
    status_code=202,
    responses={
        202: {"model": SweepView, "description": "The sweep, which is queued."},
        200: {"model": DryRunView, "description": "The plan of a dry run."},
        **documented(413, 429),
    },
    openapi_extra=request_body(
        "application/json", SweepBody.model_json_schema(), examples.SWEEP_EXAMPLES
    ),
)
async def launch_sweep(
    content: RawBody,
    service: ServiceOf,
    idempotency_key: Annotated[
        str | None, Header(description="The same key and body again give the same sweep.")
    ] = None,
) -> Response:
    """Queue a sweep. Sources come as content: the server opens no path and fetches no URL."""
    key = idempotency_key and hashlib.sha256(f"{idempotency_key}\n".encode() + content).hexdigest()
    if key and (known := await run_in_threadpool(service.database.sweeps.launched_by, key)):
        return await run_in_threadpool(_launched, known, service)
    notices: list[str] = []
    async with service.parsing:
        body = await run_in_threadpool(parsed, SweepBody, content, INLINE_SOURCES)
        raw = await run_in_threadpool(body.raw_request)
        request = await run_in_threadpool(raw.read, notices.append, service.database)
    async with service.planning[any(dialect(name).needs_gpu for name in body.backend_names())]:
        if body.dry_run:
            return await run_in_threadpool(_plan, request, notices, service)
        return await run_in_threadpool(_launch, raw, request, notices, key, service)


@router.get("", response_model_exclude_unset=True)
def list_sweeps(query: Annotated[SweepsQuery, Query()], service: ServiceOf) -> list[SweepView]:
    """The sweeps, newest first, without their winners."""
    listed = service.operations.sweeps(query.label, query.before, query.limit)
    if query.progress:
        fitting = bisect_right(list(accumulate(view.shapes for view in listed)), LISTED_SHAPES)
        sweep_views.add_progress(service.database, listed[: max(fitting, 1)])
    return listed


@router.get("/{id}", responses={200: {"model": SweepView}, **documented(404)})
async def get_sweep(
    sweep_id: SweepId, query: Annotated[SweepQuery, Query()], service: ServiceOf
) -> Response:
    """A sweep, with its progress per shape and its winners so far."""
    deadline = time.monotonic() + query.wait
    while time.monotonic() < deadline:
        if (await run_in_threadpool(service.database.sweeps.get, sweep_id)).status.ended:
            break
        await asyncio.sleep(WAIT_POLL_S)
    return await run_in_threadpool(_shown, sweep_id, query.progress, service)


@router.post("/{id}/cancel", responses=documented(404))
def cancel_sweep(sweep_id: SweepId, service: ServiceOf) -> SweepView:
    """Stop a sweep, and keep its trials. One that has ended stays as it is."""
    return service.operations.cancel(sweep_id)


@router.post("/{id}/resume", status_code=202, responses=documented(404, 409, 429))
def resume_sweep(sweep_id: SweepId, service: ServiceOf) -> SweepView:
    """Queue a stopped sweep again, or a finished one's failed shapes."""
    service.database.sweeps.get(sweep_id)
    with service.place_in_queue():
        service.queue.resume(sweep_id)
    return service.operations.sweep(sweep_id)


@router.get("/{id}/trials", responses=documented(404))
def list_trials(
    sweep_id: SweepId, query: Annotated[TrialsQuery, Query()], service: ServiceOf
) -> TrialPage:
    """A page of a sweep's trials, oldest first."""
    tally: Sweep | ShapeProgress = service.database.sweeps.get(sweep_id)
    selection = Selection(sweep_id=sweep_id)
    if query.shape is not None:
        progress = service.database.sweeps.progress(sweep_id)
        if query.shape >= len(progress):
            raise InputError(
                f"must be below the sweep's {counted(len(progress), 'shape')}", "shape"
            )
        tally = progress[query.shape]
        selection = replace(selection, kind=tally.shape.kind, columns=tally.shape.columns())
    found = service.database.trials.page(
        selection, limit=query.limit + 1, after=query.after, offset=query.offset
    )
    page = [TrialView.of_trial(trial) for trial in found[: query.limit]]
    total = tally.trials + tally.reused_trials
    return TrialPage(trials=page, total=total, next=page[-1].id if found[query.limit :] else None)


@router.get(
    "/{id}/report",
    responses={200: {"model": Report, "content": {"text/markdown": {}}}, **documented(404)},
)
def get_report(
    sweep_id: SweepId,
    service: ServiceOf,
    accept: Annotated[str, Header(description="`text/markdown` asks for that alone.")] = "",
) -> Response:
    """Kernels and times before and after, as `moetune report --json` prints them."""
    report = service.operations.report(sweep_id)
    if "text/markdown" in accept:
        return Response(report.markdown.encode(errors="replace"), media_type="text/markdown")
    return json_response(200, as_json(report))


def _shown(sweep_id: int, is_whole: bool, service: Service) -> Response:
    if is_whole:
        return json_response(200, as_json(service.operations.sweep(sweep_id)))
    (view,) = sweep_views.sweep_views(service.database, [service.database.sweeps.get(sweep_id)])
    sweep_views.add_progress(service.database, [view], shapes=False)
    return json_response(200, as_json(view))


def _plan(request: SweepRequest, notices: list[str], service: Service) -> Response:
    plan = sweep.plan(request, service.pool, notices.append, dry_run=True)
    return json_response(200, {**as_json(sweep_views.plan_view(plan)), "notices": notices})


def _launch(
    raw: RawRequest, request: SweepRequest, notices: list[str], key: str | None, service: Service
) -> Response:
    # The same launch may have been planned while this one waited for its turn.
    if key and (known := service.database.sweeps.launched_by(key)):
        return _launched(known, service)
    service.require_room()
    plan = sweep.plan(request, service.pool, notices.append)
    with service.place_in_queue():
        sweep_id = service.queue.submit(raw.with_provenance(plan, request, notices), key or None)
    return _launched(sweep_id, service)


def _launched(sweep_id: int, service: Service) -> Response:
    view = service.operations.sweep(sweep_id)
    return json_response(202, as_json(view), {"Location": f"{router.prefix}/{sweep_id}"})
