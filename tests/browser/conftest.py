import os
import shutil
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.appserver import running_app

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
QUIET += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
PATIENCE_MS = 60_000


@pytest.fixture(scope="session")
def chromium():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not path:
        (pytest.fail if os.environ.get("INSPECTOR_TEST_BROWSER") else pytest.skip)("Chromium is not on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture(scope="session")
def app(chromium, hub_server, tmp_path_factory):
    with running_app(tmp_path_factory.mktemp("app"), HF_ENDPOINT=hub_server.endpoint) as process:
        yield process


@pytest.fixture
def visit(chromium, request):
    """Open the app as a new visitor. No page may throw, and a report at `url` may load nothing."""
    contexts, problems = [], []

    def new_visitor(server=None, url=None, **query):
        context = chromium.new_context(
            permissions=["clipboard-read", "clipboard-write"], viewport={"width": 1440, "height": 1000}
        )
        contexts.append(context)
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("dialog", lambda dialog: (problems.append("a script ran"), dialog.dismiss()))
        if url:
            page.on("request", lambda sent: sent.url.startswith(("file:", "data:")) or problems.append(sent.url))
            page.goto(url)
            return page
        page.goto((server or request.getfixturevalue("app")).url + "?" + urlencode(query))
        page.locator("#account-status p").wait_for(state="attached")
        return page

    yield new_visitor
    for context in contexts:
        context.close()
    assert not problems
