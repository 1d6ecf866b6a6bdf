"""The machine's own Chromium, headless, and able to reach loopback alone."""

import shutil
from contextlib import contextmanager
from importlib.util import find_spec

NAMES = ("chromium", "chromium-browser", "google-chrome")
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]


def _executable():
    return next(filter(None, map(shutil.which, NAMES)), None)


def lacking():
    """Why no browser can be driven here, or None."""
    if not find_spec("playwright"):
        return "playwright is not installed"
    return None if _executable() else f"none of {', '.join(NAMES)} is on PATH"


@contextmanager
def launched():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=_executable(), args=FLAGS)
        try:
            yield browser
        finally:
            browser.close()
