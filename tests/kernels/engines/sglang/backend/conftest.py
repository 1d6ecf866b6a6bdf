from tests.api.cli.conftest import moetune  # noqa: F401
