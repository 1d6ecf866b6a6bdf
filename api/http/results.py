"""Winners: asking for one, and importing more."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from moetune.api import views
from moetune.api.http.errors import Problem, documented
from moetune.api.http.requests import (
    TABLE_EXAMPLE,
    ImportQuery,
    MoeQuery,
    RouterQuery,
    request_body,
)
from moetune.api.http.service import RawBody, ServiceOf
from moetune.api.views import WinnerView
from moetune.tuner.results.best import find_best
from moetune.tuner.results.imports import import_table

router = APIRouter(prefix="/v1", tags=["results"], responses=documented(401, 403, 404, 422))


@router.get("/best")
def best_moe(query: Annotated[MoeQuery, Query()], service: ServiceOf) -> WinnerView:
    """The winner of a token count's bucket. 404 says what is tuned nearby; 422 lists matches."""
    filters = query.selection("moe")
    winner = find_best(service.database, filters, query.call(), patched=query.patched)
    return views.winner_view(winner)


@router.get("/routers/best")
def best_router(query: Annotated[RouterQuery, Query()], service: ServiceOf) -> WinnerView:
    """The same for a router size."""
    return views.winner_view(find_best(service.database, query.selection("router"), query.call()))


class ImportView(BaseModel):
    rows: int = Field(description="The sound rows, which are stored.")
    is_new: bool = Field(description="False if the same table was stored before.")
    devices: list[str] = Field(examples=[["gfx950/256"]])
    skipped: list[Problem] = Field(description="One for each damaged row.")
    warnings: list[str]


@router.post(
    "/imports",
    responses=documented(413),
    response_model_exclude_unset=True,
    openapi_extra=request_body("text/csv", {"type": "string"}, {"table": TABLE_EXAMPLE}),
)
def import_tuned_table(
    query: Annotated[ImportQuery, Query()], content: RawBody, service: ServiceOf
) -> ImportView:
    """Store the tuned table that is the body. A damaged row is skipped, and the rest load."""
    imported = import_table(service.database, query.name, content)
    return ImportView(
        rows=imported.rows,
        is_new=imported.is_new,
        devices=list(imported.devices),
        skipped=[Problem(detail=str(e), field=e.field, line=e.line) for e in imported.skipped],
        warnings=[*imported.warnings, *map(str, imported.errors)],
    )
