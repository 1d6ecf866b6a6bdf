import pytest

from moetune.db import Database
from moetune.tuner.pools import open_pool


@pytest.fixture
def database(tmp_path):
    with Database(tmp_path / "moetune.db") as database:
        yield database


@pytest.fixture(scope="package")
def pool():
    """Shared, since a worker takes seconds to start."""
    with open_pool() as pool:
        yield pool
