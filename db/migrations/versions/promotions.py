"""Promotions and withdrawals, imports in several transactions, and sweeps from bundles."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

# Decisions had no time. The latest start of a sweep so far keeps them in the order of their ids.
_LATEST_STARTS = """
    SELECT max(created_at) OVER (ORDER BY decisions.id) AS decided_at, decisions.id
    FROM decisions JOIN sweeps ON sweeps.id = sweep_id
"""


def upgrade() -> None:
    for table, name, kind, default in (
        ("sweeps", "withdrawn", sa.Boolean(), "0"),
        ("imports", "complete", sa.Boolean(), "1"),
        ("imports", "withdrawn", sa.Boolean(), "0"),
        ("decisions", "decided_at", sa.Float(), "0"),
    ):
        op.add_column(table, sa.Column(name, kind, nullable=False, server_default=default))
    op.add_column("sweeps", sa.Column("finished_at", sa.Float))
    op.add_column("sweeps", sa.Column("bundle", sa.Text))
    op.add_column("sweeps", sa.Column("request_key", sa.Text))
    op.create_index("sweeps_by_request_key", "sweeps", ["request_key"], unique=True)
    op.create_index("decisions_by_time", "decisions", ["decided_at"])
    op.create_table(
        "events",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("action", sa.Text, nullable=False),
        sa.Column("sweep_id", sa.Integer, sa.ForeignKey("sweeps.id")),
        sa.Column("import_id", sa.Integer, sa.ForeignKey("imports.id")),
        sa.Column("label", sa.Text),
        sa.Column("created_at", sa.Float, nullable=False),
    )
    op.execute("UPDATE sweeps SET finished_at = ended_at WHERE status = 'done'")
    connection = op.get_bind()
    if times := connection.exec_driver_sql(_LATEST_STARTS).all():
        update = "UPDATE decisions SET decided_at = ? WHERE id = ?"
        connection.exec_driver_sql(update, list(map(tuple, times)))
