"""Each decision keeps the notes on its layer that were current when it was made."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

# Notes are stored for the layer's shape at one token.
_COPY_NOTES = """
    UPDATE decisions SET layer_notes = (
        SELECT content FROM shapes AS own
        JOIN shapes AS noted ON noted.layer = own.layer AND noted.kind = own.kind
            AND noted.fields = json_set(own.fields, '$.token', 1)
        JOIN layer_notes ON layer_notes.shape_id = noted.id
        WHERE own.id = decisions.shape_id AND layer_notes.target_id = decisions.target_id
    )
    WHERE sweep_id IS NOT NULL
"""


def upgrade() -> None:
    op.add_column("decisions", sa.Column("layer_notes", sa.Text))
    op.execute(_COPY_NOTES)
