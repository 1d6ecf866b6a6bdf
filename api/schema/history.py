"""Imports, promotions and withdrawals as JSON."""

from datetime import datetime

from pydantic import BaseModel, Field

from moetune import db
from moetune.api.schema.problems import Problem


class ImportView(BaseModel):
    """What became of a table or a bundle."""

    summary: str
    id: int | None = Field(description="The table's id. Null for a bundle or a dry run.")
    rows: int = Field(description="A table's sound rows, which are stored.")
    sweeps: list[int] = Field(description="The ids that a bundle's new sweeps have here.")
    is_new: bool = Field(description="False if all of it was stored before.")
    devices: list[str] = Field(examples=[["gfx950/256"]])
    skipped: list[Problem] = Field(description="One for each damaged row.")
    warnings: list[str] = Field(description="Includes each other row that `check` calls an error.")


class StoredImport(BaseModel):
    id: int
    name: str
    backend: str
    rows: int
    created_at: datetime
    withdrawn: bool


class EventView(BaseModel):
    """A promotion, withdrawal or restoration, of a sweep or of an import."""

    action: db.Action
    sweep_id: int | None
    import_id: int | None
    label: str | None = Field(description="The label that a promotion moved.")
    created_at: datetime
