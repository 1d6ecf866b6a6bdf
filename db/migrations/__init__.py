"""Alembic migrations. A released one is never edited."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection

from moetune.db.migrations import old_labels

FIRST_WITH_RELEASES = "0005"


def revisions() -> set[str]:
    return {script.revision for script in ScriptDirectory.from_config(_config()).walk_revisions()}


def upgrade(connection: Connection) -> None:
    """Bring the schema up to date inside the connection's open transaction."""
    config = _config()
    config.attributes["connection"] = connection
    before = MigrationContext.configure(connection).get_current_revision()
    command.upgrade(config, "head")
    # This writes releases through today's code, so it has to wait for today's schema.
    if (before or "") < FIRST_WITH_RELEASES:
        old_labels.upgrade(connection)


def _config() -> Config:
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    return config
