import shutil
from contextlib import contextmanager

from tests.conftest import unavailable


@contextmanager
def opened(page, width):
    """A page in headless Chromium, which must ask for no other file and be no wider than its window."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        unavailable("Chromium is not installed")
    with sync_playwright() as playwright:
        browser, address = playwright.chromium.launch(executable_path=chromium), page.absolute().as_uri()
        tab, requests = browser.new_page(viewport={"width": width, "height": 740}), []
        tab.on("request", lambda request: requests.append(request.url))
        tab.goto(address)
        assert [url for url in requests if not url.startswith("data:")] == [address]
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
        yield tab
        browser.close()
