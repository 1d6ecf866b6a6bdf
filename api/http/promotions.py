"""Changing what labels serve, and the record of each change."""

from typing import Annotated, Any

from fastapi import APIRouter, Path, Query
from pydantic import BaseModel, Field

from moetune.api.http import examples
from moetune.api.http.bodies import parsed, request_body
from moetune.api.http.errors import documented
from moetune.api.http.service import OperationsOf, RawBody
from moetune.api.http.sweeps import SweepId
from moetune.api.schema.filters import Count
from moetune.api.schema.releases import (
    Note,
    Outcome,
    Promotion,
    PromotionOptions,
    Rollback,
    Withdrawal,
    WithdrawalView,
)
from moetune.api.schema.sweeps import SweepView
from moetune.api.service.local import LocalOperations
from moetune.db import HistoryEntry, LabelView, StoredImport

router = APIRouter(prefix="/v1", tags=["releases"], responses=documented(401, 403, 404, 422))

ImportId = Annotated[int, Path(alias="id", examples=[1])]


class HistoryQuery(BaseModel):
    label: str | None = Field(None, description="Only this label's releases.")
    limit: Count | None = Field(None, description="Only the newest this many.")


class DeletionQuery(BaseModel):
    label: str
    note: Note = ""


def _taking(body: type[BaseModel], example: dict[str, Any]) -> dict[str, Any]:
    """The specification of a route that reads a JSON body, and that a label may refuse."""
    described = request_body("application/json", body.model_json_schema(), {"example": example})
    return {"responses": documented(409, 413), "openapi_extra": described}


@router.post("/sweeps/{id}/promote", **_taking(PromotionOptions, {"to": examples.PROMOTED_LABEL}))
def promote_sweep(sweep_id: SweepId, content: RawBody, operations: OperationsOf) -> SweepView:
    """`/v1/promote` for one sweep. It answers with the sweep."""
    operations.promote(Promotion(ids=[sweep_id], **dict(parsed(PromotionOptions, content))))
    return operations.sweep(sweep_id)


@router.post("/promote", **_taking(Promotion, {"ids": [2, "import:1"], "to": "prod"}))
def promote(content: RawBody, operations: OperationsOf) -> Outcome:
    """Put the rows of sweeps and imports into a label. A dry run lists refusals, with 200."""
    return operations.promote(parsed(Promotion, content))


@router.post("/rollback", **_taking(Rollback, {"label": examples.PROMOTED_LABEL, "dry_run": True}))
def roll_back(content: RawBody, operations: OperationsOf) -> Outcome:
    """Undo a label's latest promotion, or go to one of its releases."""
    return operations.roll_back(parsed(Rollback, content))


@router.post("/withdraw", **_taking(Withdrawal, {"id": 2, "shape": {"token": 16}}))
def withdraw(content: RawBody, operations: OperationsOf) -> WithdrawalView:
    """Stop the rows of a sweep or an import from serving, or only some of them."""
    return operations.set_withdrawn(parsed(Withdrawal, content), True)


@router.post("/restore", **_taking(Withdrawal, {"id": 2}))
def restore(content: RawBody, operations: OperationsOf) -> WithdrawalView:
    """Undo a withdrawal."""
    return operations.set_withdrawn(parsed(Withdrawal, content), False)


@router.get("/labels")
def list_labels(operations: OperationsOf) -> list[LabelView]:
    """Each label, with its release and its last change."""
    return operations.labels()


@router.delete("/labels")
def delete_label(query: Annotated[DeletionQuery, Query()], operations: OperationsOf) -> Outcome:
    """Remove a label. Its history stays, and a rollback brings it back."""
    return operations.delete_label(query.label, query.note)


@router.post("/sweeps/{id}/restore")
def restore_sweep(sweep_id: SweepId, operations: OperationsOf) -> SweepView:
    """`/v1/restore` for a whole sweep. It answers with the sweep."""
    operations.set_withdrawn(Withdrawal(id=sweep_id), False)
    return operations.sweep(sweep_id)


@router.post("/sweeps/{id}/withdraw")
def withdraw_sweep(sweep_id: SweepId, operations: OperationsOf) -> SweepView:
    """`/v1/withdraw` for a whole sweep. It answers with the sweep."""
    operations.set_withdrawn(Withdrawal(id=sweep_id), True)
    return operations.sweep(sweep_id)


@router.post("/imports/{id}/restore")
def restore_import(import_id: ImportId, operations: OperationsOf) -> StoredImport:
    """`/v1/restore` for a whole import. It answers with the import."""
    return _set_import(operations, import_id, withdrawn=False)


@router.post("/imports/{id}/withdraw")
def withdraw_import(import_id: ImportId, operations: OperationsOf) -> StoredImport:
    """`/v1/withdraw` for a whole import. It answers with the import."""
    return _set_import(operations, import_id, withdrawn=True)


@router.get("/history")
def list_history(
    query: Annotated[HistoryQuery, Query()], operations: OperationsOf
) -> list[HistoryEntry]:
    """Every release, and every withdrawal or restoration that moved no label, oldest first."""
    return operations.history(query.label, query.limit)


def _set_import(operations: LocalOperations, import_id: int, *, withdrawn: bool) -> StoredImport:
    operations.set_withdrawn(Withdrawal(id=f"import:{import_id}"), withdrawn)
    return next(stored for stored in operations.imports() if stored.id == import_id)
