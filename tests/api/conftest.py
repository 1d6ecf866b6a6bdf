import pytest

from moetune.tuner.pools import open_pool


@pytest.fixture(scope="package")
def pool():
    """Shared, since a worker takes seconds to start."""
    with open_pool() as pool:
        yield pool
