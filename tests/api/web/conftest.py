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


@pytest.fixture(scope="package")
def shared_page(browser):
    """A page and its faults. It is shared, since opening one costs more than most tests."""
    page, faults = browser.new_page(), []
    page.set_default_timeout(1000 * PATIENCE_S)
    page.on("pageerror", faults.append)
    page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    page.on("request", lambda sent: "//127.0.0.1:" in sent.url or faults.append(sent.url))
    return page, faults


@pytest.fixture
def page(shared_page):
    """A blank page that must raise no error, break no content policy and ask no other host."""
    page, faults = shared_page
    faults.clear()
    page.set_viewport_size({"width": 1280, "height": 720})
    yield page
    _leave(page)
    assert faults == []


def _leave(page):
    if page.url.startswith("http"):
        page.evaluate("sessionStorage.clear(), localStorage.clear()")
        page.goto("about:blank")
    page.unroute_all(behavior="ignoreErrors")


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
    _leave(page)  # It must not poll the database once that is closed.
