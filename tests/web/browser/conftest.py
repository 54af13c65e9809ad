import os
import shutil
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.appserver import running_app
from tests.web.browser.space import OTHER_SITE, running_space

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
QUIET += [f"--host-resolver-rules=MAP {OTHER_SITE} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
QUIET += ["--ignore-certificate-errors"]
# Each new window would otherwise draw an address bar that nobody sees, in a process of its own.
QUIET += ["--disable-features=WebUIOmniboxPopup,WebUIOmniboxAimPopup,InitialWebUI,WebUIReloadButton"]
PATIENCE_MS = int(os.environ.get("INSPECTOR_TEST_PATIENCE_MS", 60_000))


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


@pytest.fixture(scope="session")
def space_server(chromium, hub_server, tmp_path_factory):
    limits = {"INSPECTOR_EXPORT_BYTES": "1MB", "INSPECTOR_UPLOAD_BYTES": "1MB"}
    with running_space(tmp_path_factory.mktemp("space"), HF_ENDPOINT=hub_server.endpoint, **limits) as process:
        yield process


@pytest.fixture
def space(space_server):
    space_server.relay.drops_cookies = space_server.relay.is_down = False
    return space_server


@pytest.fixture
def visit(chromium, request):
    """Open the app as a new visitor; of a Space, the frame. No page may throw, and a report may load nothing."""
    contexts, problems = [], []

    def new_visitor(server=None, url=None, script=None, **query):
        context = chromium.new_context(
            permissions=["clipboard-read", "clipboard-write"],
            viewport={"width": 1440, "height": 1000},
            ignore_https_errors=True,
        )
        contexts.append(context)
        context.set_default_timeout(PATIENCE_MS)
        if script:
            context.add_init_script(script)
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("dialog", lambda dialog: (problems.append("a script ran"), dialog.dismiss()))
        if url:
            page.on("request", lambda sent: sent.url.startswith(("file:", "data:")) or problems.append(sent.url))
            page.goto(url)
            return page
        server = server or request.getfixturevalue("app")
        if hasattr(server, "site"):
            page.goto(server.site.framing(f"{server.url}?{urlencode(query)}"))
            page = page.frame("app")
        else:
            page.goto(f"{server.url}?{urlencode(query)}")
        page.locator("#account-status p").wait_for(state="attached")
        return page

    yield new_visitor
    for context in contexts:
        context.close()
    assert not problems
