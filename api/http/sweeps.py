"""Launching, watching and stopping sweeps."""

from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Path, Query, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from moetune.api import views
from moetune.api.http.errors import documented, json_response
from moetune.api.http.requests import SWEEP_EXAMPLES, SweepBody, TrialsQuery, request_body
from moetune.api.http.service import RawBody, Service, ServiceOf
from moetune.api.views import PlanView, SweepView, TrialView
from moetune.db import Selection, ShapeProgress, Sweep
from moetune.kernels.backends import dialect
from moetune.kernels.errors import InputError
from moetune.tuner import sweep
from moetune.tuner.request import SweepRequest

router = APIRouter(prefix="/v1/sweeps", tags=["sweeps"], responses=documented(401, 403, 422))

SweepId = Annotated[int, Path(alias="id", examples=[1])]
_NOTICES = Field(description="What the command line would have said on stderr.")


class Launched(SweepView):
    notices: list[str] = _NOTICES


class Planned(PlanView):
    notices: list[str] = _NOTICES


class TrialPage(BaseModel):
    trials: list[TrialView]
    total: int = Field(description="The trials on all pages.")
    next: int | None = Field(description="The `after` of the next page, if there is one.")


@router.post(
    "",
    status_code=202,
    responses={
        202: {"model": Launched, "description": "The sweep, which is queued."},
        200: {"model": Planned, "description": "The plan of a dry run."},
        **documented(413, 429),
    },
    openapi_extra=request_body("application/json", SweepBody.model_json_schema(), SWEEP_EXAMPLES),
)
async def launch_sweep(content: RawBody, service: ServiceOf) -> Response:
    """Queue a sweep. Sources come as content: the server opens no path and fetches no URL."""
    notices: list[str] = []
    async with service.parsing:
        body = await run_in_threadpool(SweepBody.parse, content)
        request = await run_in_threadpool(body.request, notices.append)
    async with service.planning[any(dialect(name).needs_gpu for name in request.backends())]:
        return await run_in_threadpool(_launch, body, request, notices, service)


@router.get("", response_model_exclude_unset=True)
def list_sweeps(
    service: ServiceOf,
    progress: Annotated[bool, Query(description="Include each sweep's shapes.")] = True,
) -> list[SweepView]:
    """Every sweep, newest first, without its winners."""
    sweeps = service.database.sweeps.newest_first()
    return [views.sweep_view(service.database, one, progress=progress) for one in sweeps]


@router.get("/{id}", responses=documented(404))
def get_sweep(sweep_id: SweepId, service: ServiceOf) -> SweepView:
    """A sweep, with its progress per shape and its winners so far."""
    found = service.database.sweeps.get(sweep_id)
    return views.sweep_view(service.database, found, progress=True, winners=True)


@router.post("/{id}/cancel", responses=documented(404))
def cancel_sweep(sweep_id: SweepId, service: ServiceOf) -> SweepView:
    """Stop a sweep, and keep its trials. One that has ended stays as it is."""
    sweep.cancel(service.database, sweep_id)
    return get_sweep(sweep_id, service)


@router.post("/{id}/resume", status_code=202, responses=documented(404, 409, 429))
def resume_sweep(sweep_id: SweepId, service: ServiceOf) -> SweepView:
    """Queue a stopped sweep again, or a finished one's failed shapes."""
    service.database.sweeps.get(sweep_id)
    with service.place_in_queue():
        service.queue.resume(sweep_id)
    return get_sweep(sweep_id, service)


@router.get("/{id}/trials", responses=documented(404))
def list_trials(
    sweep_id: SweepId, query: Annotated[TrialsQuery, Query()], service: ServiceOf
) -> TrialPage:
    """A page of a sweep's trials, oldest first."""
    counted: Sweep | ShapeProgress = service.database.sweeps.get(sweep_id)
    selection = Selection(sweep_id=sweep_id)
    if query.shape is not None:
        progress = service.database.sweeps.progress(sweep_id)
        if query.shape >= len(progress):
            raise InputError(f"must be below the sweep's {len(progress)} shapes", "shape")
        counted = progress[query.shape]
        shape = counted.shape
        selection = replace(selection, kind=shape.kind, columns=shape.columns())
    found = service.database.trials.page(
        selection, limit=query.limit + 1, after=query.after, offset=query.offset
    )
    page = [views.trial_view(trial) for trial in found[: query.limit]]
    total = counted.trials + counted.reused_trials
    return TrialPage(trials=page, total=total, next=page[-1].id if found[query.limit :] else None)


def _launch(
    body: SweepBody, request: SweepRequest, notices: list[str], service: Service
) -> Response:
    if not body.dry_run:
        service.require_room()
    plan = sweep.plan(request, service.pool, notices.append, dry_run=body.dry_run)
    if body.dry_run:
        return json_response(200, {**views.as_json(views.plan_view(plan)), "notices": notices})
    with service.place_in_queue():
        queued = service.queue.submit(plan)
    view = views.sweep_view(service.database, queued, progress=True, winners=True)
    place = {"Location": f"{router.prefix}/{queued.id}"}
    return json_response(202, {**views.as_json(view), "notices": notices}, place)
