"""One headless Chromium with one tab, which all browser tests share: a new context costs more than most tests."""

import shutil

import pytest

DESKTOP = {"width": 1280, "height": 720}
OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="session")
def shared_tab():
    """The tab, and the list of its context's requests, uncaught errors and CSP violations."""
    playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright")
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable:
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=executable, args=OFFLINE_FLAGS)
        context, errors = browser.new_context(offline=True, viewport=DESKTOP, has_touch=True), []
        context.on("request", lambda request: request.url.endswith("/report.html") or errors.append(request.url))
        context.on("weberror", lambda error: errors.append(error.error))
        context.on("console", lambda message: errors.append(message.text))
        yield context.new_page(), errors


@pytest.fixture
def tab(shared_tab):
    """The shared tab, with empty storage. Any request, uncaught error or CSP violation fails the test."""
    page, errors = shared_tab
    errors.clear()
    yield page
    for other_page in page.context.pages[1:]:
        other_page.close()
    page.evaluate("() => location.protocol === 'file:' && localStorage.clear()")
    page.emulate_media(media="screen", color_scheme="light")
    page.set_viewport_size(DESKTOP)
    assert not errors


@pytest.fixture
def isolated_tab(shared_tab):
    """A tab in a new context, for tests of storage across tabs: Chromium caches it in each renderer process."""
    with shared_tab[0].context.browser.new_context(offline=True, viewport=DESKTOP) as context:
        errors = []
        context.on("weberror", lambda error: errors.append(error.error))
        yield context.new_page()
    assert not errors
