"""Takes the manual's picture of the web page: python -m tests.bench.screenshot DB OUT.png"""

import argparse
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.api.servers import served
from tests.api.web import chromium


@contextmanager
def copied(db):
    """A server writes beside its database, which may be read-only or in use."""
    with tempfile.TemporaryDirectory() as folder:
        for part in (db, db.with_name(f"{db.name}-wal")):
            if part.exists():
                shutil.copyfile(part, Path(folder, part.name))
        yield Path(folder, db.name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("db", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--sweep", type=int, help="default: the newest")
    parser.add_argument("--width", type=int, default=1440)
    parser.add_argument("--height", type=int, help="default: that of the whole page")
    parser.add_argument("--scale", type=float, default=1.5, help="pixels per CSS pixel")
    parser.add_argument("--dark", action="store_true")
    given = parser.parse_args()
    if not given.db.is_file():
        parser.error(f"there is no {given.db}")
    if reason := chromium.lacking():
        parser.error(reason)

    with copied(given.db) as copy, served(copy) as url, chromium.launched() as browser:
        page = browser.new_page(
            viewport={"width": given.width, "height": 600},
            device_scale_factor=given.scale,
            color_scheme="dark" if given.dark else "light",
        )
        page.goto(f"{url}/#sweep/{given.sweep}" if given.sweep else url)
        page.wait_for_selector("#sweep, #launch:not([hidden]), #trouble:not([hidden])")
        if not page.is_visible("#sweep"):
            parser.error(page.text_content("#trouble") or f"{given.db} holds no sweep")
        # The side bar is as high as the window, so the window must be as high as the page.
        height = given.height or page.evaluate("document.documentElement.scrollHeight")
        page.set_viewport_size({"width": given.width, "height": height})
        page.screenshot(path=given.out)


if __name__ == "__main__":
    main()
