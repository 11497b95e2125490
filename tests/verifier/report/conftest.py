import contextlib
from pathlib import Path

import pytest

from tests.verifier.report.chains import alternating
from tests.web.browser import chromium
from verifier import verify


@pytest.fixture(scope="package")
def browser():
    """Playwright keeps an event loop running, so this must not outlive the package's tests."""
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="package")
def _tab(browser):
    page = browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()
    page.set_default_timeout(20_000)
    return page


@pytest.fixture
def visit(_tab):
    """Open a page in the one tab. A script error, or a request for anything but a page, fails the test."""
    troubles = []
    listeners = {
        "pageerror": lambda error: troubles.append(error),
        "request": lambda request: request.url.endswith(".html") or troubles.append(request.url),
    }

    def opened(file="report/report.html", width=1280, height=720, scheme="light"):
        _tab.set_viewport_size({"width": width, "height": height})
        _tab.emulate_media(color_scheme=scheme)
        _tab.goto(Path(file).absolute().as_uri())
        return _tab

    for event, listener in listeners.items():
        _tab.on(event, listener)
    yield opened
    for event, listener in listeners.items():
        _tab.remove_listener(event, listener)
    assert troubles == []


@pytest.fixture(scope="package")
def long_report(tmp_path_factory):
    """The page of 102 parts, whose third is wrong."""
    with contextlib.chdir(tmp_path_factory.mktemp("long")):
        alternating(102)
        return verify("model.onnx", "parts", samples=1, report="report").report.absolute() / "report.html"
