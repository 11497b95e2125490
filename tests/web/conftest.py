import pytest

from tests.web.browser import Tab, chromium, serving


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with serving(tmp_path_factory.getbasetemp()) as running:
        yield running


@pytest.fixture(scope="package")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="package")
def tab(browser, server):
    return Tab(browser, server)


@pytest.fixture
def url(server, tmp_path):
    """Where this test's ./parts is served."""
    server.asked.clear()
    return f"/files/{tmp_path.name}/parts/"
