"""Re-checks and verdicts as rows of their own, baselines on decisions, and warnings on sweeps."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

# The first schema let a winner go on serving after its newest trial was found wrong.
_WRONG_CANDIDATES = """
    INSERT INTO verdicts (sweep_id, target_id, candidate_id, key, failure)
    SELECT sweep_id, target_id, candidate_id,
        json_extract(fields, '$.token', '$.model_dim', '$.inter_dim', '$.expert', '$.topk',
            '$.act_type', '$.dtype', '$.q_dtype_a', '$.q_dtype_w', '$.q_type', '$.use_g1u1',
            '$.doweight_stage1', '$.grounded'),
        'wrong: ' || reason
    FROM trials JOIN shapes ON shapes.id = shape_id
    WHERE status = 'wrong' AND NOT EXISTS (
        SELECT 1 FROM trials AS later
        WHERE later.shape_id = trials.shape_id AND later.candidate_id = trials.candidate_id
            AND later.target_id = trials.target_id AND later.id > trials.id
    )
"""


def upgrade() -> None:
    for table, name, kind, default in (
        ("sweeps", "warnings", sa.JSON(), "[]"),
        ("sweep_shapes", "reused_trials", sa.Integer(), "0"),
        ("trials", "transient", sa.Boolean(), "0"),
        ("trials", "reused", sa.Boolean(), "0"),
    ):
        op.add_column(table, sa.Column(name, kind, nullable=False, server_default=default))
    op.add_column("decisions", sa.Column("baseline", sa.JSON))
    op.add_column("decisions", sa.Column("noise", sa.Float))
    op.add_column("decisions", sa.Column("peer", sa.Text))
    op.add_column("decisions", sa.Column("peer_us", sa.Float))
    op.create_table(
        "rechecks",
        sa.Column("id", sa.Integer, primary_key=True),
        _reference("trial"),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("error", sa.Float),
        sa.Column("reason", sa.Text, nullable=False),
        sa.Column("timings", sa.JSON, nullable=False),
        sa.Column("transient", sa.Boolean, nullable=False),
        sa.Index("rechecks_by_trial", "trial_id"),
    )
    op.create_table(
        "verdicts",
        sa.Column("id", sa.Integer, primary_key=True),
        *map(_reference, ("sweep", "target", "candidate")),
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("failure", sa.Text),
        sa.Index("verdicts_by_candidate", "candidate_id", "key"),
    )
    op.execute("UPDATE trials SET transient = 1 WHERE reason LIKE 'while compiling: %'")
    op.execute(_WRONG_CANDIDATES)


def _reference(name: str) -> sa.Column[int]:
    return sa.Column(f"{name}_id", sa.Integer, sa.ForeignKey(f"{name}s.id"), nullable=False)
