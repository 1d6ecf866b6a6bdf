import pytest

from moetune.db import Database


@pytest.fixture
def database(tmp_path):
    with Database(tmp_path / "moetune.db") as database:
        yield database
