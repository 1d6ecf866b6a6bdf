import pytest

from moetune.api.http.app import create_app
from moetune.api.http.service import Service
from moetune.db import Database
from moetune.tuner.sweep import SweepQueue
from tests.api.servers import PATIENCE_S, listening
from tests.api.web import chromium


@pytest.fixture(scope="package")
def browser():
    if reason := chromium.lacking():
        pytest.skip(reason)
    from playwright.sync_api import expect

    expect.set_options(timeout=1000 * PATIENCE_S)
    with chromium.launched() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A page that must raise no error, break no content policy and ask no other host."""
    page, faults = browser.new_page(), []
    page.set_default_timeout(1000 * PATIENCE_S)
    page.on("pageerror", faults.append)
    page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    page.on("request", lambda sent: "//127.0.0.1:" in sent.url or faults.append(sent.url))
    yield page
    page.close()
    assert faults == []


def _service(database, pool):
    """Its queue is never started, so its sweeps stay queued."""
    return Service(database, pool, SweepQueue(database, pool, print))


@pytest.fixture(scope="package")
def shared_server(pool, tmp_path_factory):
    """Shared, since building the routes and their specification costs more than most tests."""
    with Database(tmp_path_factory.mktemp("server") / "unused.db") as database:
        app = create_app(_service(database, pool))
        with listening(app) as url:
            yield app, url


@pytest.fixture
def url(shared_server, page, database, pool):
    """The shared server, on this test's database."""
    app, url = shared_server
    app.state.service = _service(database, pool)
    yield url
    page.close()  # It must not poll the next test's database, or this one once it is closed.
