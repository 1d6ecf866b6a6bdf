"""What the browser tests do again and again."""


def poll(page):
    """Makes the page ask the server now, and not in a few seconds."""
    page.evaluate("dispatchEvent(new Event('redraw'))")


def press(page, name):
    page.get_by_role("button", name=name).click()


def texts(page, selector):
    page.wait_for_selector(selector, state="attached")
    return page.locator(selector).all_text_contents()


def download(page, name):
    with page.expect_download() as started:
        page.get_by_role("link", name=name, exact=True).click()
    assert started.value.suggested_filename == name
    return started.value.path()
