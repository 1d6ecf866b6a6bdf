import pytest

from tests.api.servers import PATIENCE_S, served
from tests.api.web import chromium


@pytest.fixture(scope="package")
def browser():
    if reason := chromium.lacking():
        pytest.skip(reason)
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


@pytest.fixture
def url(database, pool):
    with served(database.path, pool=pool) as url:
        yield url
