"""Changing what serves: promoting, withdrawing and restoring, and the record of each."""

from typing import Annotated

from fastapi import APIRouter, Path
from pydantic import BaseModel, Field

from moetune.api.http import examples
from moetune.api.http.bodies import parsed, request_body
from moetune.api.http.errors import documented
from moetune.api.http.service import RawBody, ServiceOf
from moetune.api.http.sweeps import SweepId
from moetune.api.schema.sweeps import SweepView
from moetune.db import EventView, StoredImport

router = APIRouter(prefix="/v1", tags=["releases"], responses=documented(401, 403, 404, 422))

ImportId = Annotated[int, Path(alias="id", examples=[1])]


class Promotion(BaseModel):
    to: str = Field(description="The label, such as prod.")


@router.post(
    "/sweeps/{id}/promote",
    responses=documented(413),
    openapi_extra=request_body(
        "application/json", Promotion.model_json_schema(), {"label": {"to": examples.LABEL}}
    ),
)
def promote_sweep(sweep_id: SweepId, content: RawBody, service: ServiceOf) -> SweepView:
    """Make a label serve a finished sweep's winners. An older sweep rolls the label back."""
    return service.operations.promote(sweep_id, parsed(Promotion, content).to)


@router.post("/sweeps/{id}/restore")
def restore_sweep(sweep_id: SweepId, service: ServiceOf) -> SweepView:
    """Undo a sweep's withdrawal."""
    return service.operations.withdraw_sweep(sweep_id, False)


@router.post("/sweeps/{id}/withdraw")
def withdraw_sweep(sweep_id: SweepId, service: ServiceOf) -> SweepView:
    """Stop a sweep's winners from serving, and its trials from being reused."""
    return service.operations.withdraw_sweep(sweep_id, True)


@router.post("/imports/{id}/restore")
def restore_import(import_id: ImportId, service: ServiceOf) -> StoredImport:
    """Undo an import's withdrawal."""
    return service.operations.withdraw_import(import_id, False)


@router.post("/imports/{id}/withdraw")
def withdraw_import(import_id: ImportId, service: ServiceOf) -> StoredImport:
    """Stop an import's rows from serving and from being exported."""
    return service.operations.withdraw_import(import_id, True)


@router.get("/history")
def list_history(service: ServiceOf) -> list[EventView]:
    """Every promotion, withdrawal and restoration, oldest first."""
    return service.operations.history()
