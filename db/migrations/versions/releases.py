"""Releases, benches, checks without a sweep, and rows that are barred or withdrawn one by one.

`old_labels` fills the releases once the schema is up to date.
"""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

# A check named its shape's key. It now names a shape: any one with that key will do.
_COPY_VERDICTS = """
    INSERT INTO verdicts (id, sweep_id, run, target_id, shape_id, candidate_id, failure)
    SELECT old.id, sweep_id, sweeps.created_at, target_id, keyed.id, candidate_id, failure
    FROM old_verdicts AS old
    JOIN sweeps ON sweeps.id = sweep_id
    JOIN (
        SELECT min(id) AS id,
            json_extract(fields, '$.token', '$.model_dim', '$.inter_dim', '$.expert', '$.topk',
                '$.act_type', '$.dtype', '$.q_dtype_a', '$.q_dtype_w', '$.q_type', '$.use_g1u1',
                '$.doweight_stage1', '$.grounded') AS key
        FROM shapes GROUP BY key
    ) AS keyed ON keyed.key = old.key
"""


def upgrade() -> None:
    op.rename_table("verdicts", "old_verdicts")
    _create(
        "verdicts",
        _reference("sweep", nullable=True),
        _required("run", sa.Float()),
        *map(_reference, ("target", "shape", "candidate")),
        sa.Column("failure", sa.Text),
        sa.Column("withdrawn", sa.Boolean, nullable=False, server_default="0"),
        sa.Index("verdicts_by_shape", "shape_id"),
    )
    op.execute(_COPY_VERDICTS)
    op.drop_table("old_verdicts")

    op.execute("ALTER TABLE decisions ADD COLUMN kept_for INTEGER REFERENCES sweeps (id)")
    op.add_column("decisions", sa.Column("failure", sa.Text))
    op.add_column(
        "decisions", sa.Column("withdrawn", sa.Boolean, nullable=False, server_default="0")
    )
    op.create_index("decisions_by_keeper", "decisions", ["kept_for"])
    for name in ("cause", "user", "note"):
        op.add_column("events", sa.Column(name, sa.Text, nullable=False, server_default=""))

    _create(
        "releases",
        _required("label", sa.Text()),
        _required("number", sa.Integer()),
        sa.Column("rollback_id", sa.Integer, sa.ForeignKey("releases.id")),
        *(_required(name, sa.Text()) for name in ("action", "cause", "user", "note")),
        *(_reference(name, nullable=True) for name in ("sweep", "import", "event")),
        _required("created_at", sa.Float()),
        *(_required(name, sa.Integer()) for name in ("rows", "added", "changed", "dropped")),
        sa.UniqueConstraint("label", "number"),
    )
    _create(
        "release_rows",
        *map(_reference, ("release", "decision")),
        _required("serves", sa.Boolean()),
        sa.UniqueConstraint("decision_id", "release_id"),
        sa.Index("release_rows_by_release", "release_id"),
    )
    _create(
        "labels",
        _required("name", sa.Text()),
        _reference("release"),
        _required("reviewed", sa.Boolean()),
        sa.UniqueConstraint("name"),
        sa.UniqueConstraint("release_id"),
    )
    _create(
        "benches",
        _reference("sweep"),
        _required("created_at", sa.Float()),
        _required("verdict", sa.Text()),
        _required("content", sa.JSON()),
        sa.Index("benches_by_sweep", "sweep_id"),
    )


def _create(name: str, *parts: sa.schema.SchemaItem) -> None:
    op.create_table(name, sa.Column("id", sa.Integer, primary_key=True), *parts)


def _required(name: str, kind: sa.types.TypeEngine) -> sa.Column:
    return sa.Column(name, kind, nullable=False)


def _reference(name: str, nullable: bool = False) -> sa.Column[int]:
    return sa.Column(f"{name}_id", sa.Integer, sa.ForeignKey(f"{name}s.id"), nullable=nullable)
