import pytest

from tests.api.servers import client_for, served


@pytest.fixture
def client(database, pool):
    """A client of a server whose sweeps stay queued."""
    with served(database.path, pool=pool) as url, client_for(url) as client:
        yield client
