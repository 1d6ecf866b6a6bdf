"""The first schema."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.execute("PRAGMA application_id = 0x4D6F4554")
    _create(
        "targets",
        *_required(backend=sa.Text, arch=sa.Text, cu_num=sa.Integer),
        *_required(name=sa.Text, software=sa.Text),
        sa.UniqueConstraint("backend", "arch", "cu_num", "name", "software"),
    )
    _create(
        "shapes",
        *_required(kind=sa.Text, layer=sa.Text, fields=sa.Text),
        sa.UniqueConstraint("layer", "kind", "fields"),
    )
    _create("candidates", *_required(fields=sa.Text), sa.UniqueConstraint("fields"))
    _create(
        "shipped_tables",
        *_required(digest=sa.Text, content=sa.Text),
        sa.UniqueConstraint("digest"),
    )
    _create(
        "layer_notes",
        *_references("target", "shape"),
        *_required(content=sa.Text),
        sa.UniqueConstraint("target_id", "shape_id"),
    )
    _create(
        "sweeps",
        *_required(status=sa.Text, message=sa.Text, cancel_requested=sa.Boolean),
        *_required(created_at=sa.Float, seconds=sa.JSON),
        *_optional(label=sa.Text, ended_at=sa.Float),
        *_references("shipped_table", nullable=True),
        *_required(options=sa.JSON),
        sa.Index("sweeps_by_status", "status"),
    )
    _create(
        "sweep_shapes",
        *_references("sweep", "shape", "target"),
        *_required(state=sa.Text, reason=sa.Text, trials=sa.Integer, failed_trials=sa.Integer),
        sa.UniqueConstraint("sweep_id", "shape_id"),
    )
    _create(
        "trials",
        *_references("sweep", "shape", "target", "candidate"),
        *_required(status=sa.Text, reason=sa.Text, timings=sa.JSON, retimings=sa.JSON),
        *_optional(error=sa.Float),
        sa.UniqueConstraint("shape_id", "candidate_id", "sweep_id"),
        sa.Index("trials_by_sweep", "sweep_id"),
    )
    _create(
        "imports",
        *_required(name=sa.Text, digest=sa.Text, created_at=sa.Float),
        sa.UniqueConstraint("digest"),
        sqlite_autoincrement=True,
    )
    _create(
        "decisions",
        *_references("shape", "target", "candidate"),
        *_references("sweep", "import", nullable=True),
        *_optional(us=sa.Float, default_us=sa.Float, error=sa.Float, line=sa.Integer),
        *_required(is_default=sa.Boolean, patched=sa.Boolean, serves=sa.Boolean),
        *_required(stage_us=sa.JSON, cells=sa.JSON),
        sa.Index("decisions_by_shape", "shape_id"),
        sa.UniqueConstraint("sweep_id", "shape_id", "patched"),
        sa.Index("decisions_by_import", "import_id"),
        sqlite_autoincrement=True,
    )


def _create(table: str, *items: Any, **options: Any) -> None:
    op.create_table(table, sa.Column("id", sa.Integer, primary_key=True), *items, **options)


def _required(**kinds: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name, kind in kinds.items()]


def _optional(**kinds: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name, kind in kinds.items()]


def _references(*names: str, nullable: bool = False) -> list[sa.Column[Any]]:
    return [
        sa.Column(f"{name}_id", sa.Integer, sa.ForeignKey(f"{name}s.id"), nullable=nullable)
        for name in names
    ]
