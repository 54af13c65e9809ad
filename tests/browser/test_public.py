import base64
import hashlib
import json
import re
import time

import pytest
from itsdangerous import TimestampSigner
from playwright.sync_api import expect

from tests.appserver import running_app
from tests.browser.steps import download, enter, figure, go_to, press, sign_in, wait_until
from tests.helpers import model_files, randn, write

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def space(chromium, hub_server, tmp_path_factory):
    """Set up as a Space is, but on loopback."""
    home = tmp_path_factory.mktemp("space")
    settings = {
        "SYSTEM": "spaces",
        "SPACE_ID": "owner/space",
        "GRADIO_SERVER_NAME": "127.0.0.1",
        "INSPECTOR_EXPORT_BYTES": "1MB",
    }
    oauth = {
        "OAUTH_CLIENT_ID": "id",
        "OAUTH_CLIENT_SECRET": "secret",
        "OAUTH_SCOPES": "openid",
        "OPENID_PROVIDER_URL": hub_server.endpoint,
    }
    with running_app(home, HF_ENDPOINT=hub_server.endpoint, **settings, **oauth) as process:
        process.home = home
        yield process


def test_two_visitors_share_nothing(visit, space, publish, tmp_path):
    repo = publish(model_files({"private_name": randn(9), "large": randn(600, 600)}), private=True, readers=("alice",))
    alice, bob = visit(space), visit(space)
    with alice.expect_file_chooser() as chooser:
        press(alice, "Upload")
    chooser.value.set_files(write(tmp_path / "mine.safetensors", {"w": randn(2)}))
    expect(alice.locator("#summary")).to_contain_text("mine.safetensors")
    sign_in(alice, "hf_alice")
    expect(alice.locator("#account-status")).to_contain_text("Signed in as alice")
    enter(alice, "source", repo)
    alice.locator(".wi-row[title=private_name]").click()
    link = download(alice, "Download .pt").url
    assert "sandbox" in alice.request.get(link).headers["content-security-policy"]
    assert bob.request.get(link).status == 404

    for source, message in (
        (repo, "or is private"),
        ("upload:1/mine.safetensors", "upload is gone"),
        (space.log, "public server"),
    ):
        enter(bob, "source", source)
        expect(bob.get_by_role("alert")).to_contain_text(message)
    go_to(bob, "Storage")
    expect(bob.locator("#storage section")).to_have_text([re.compile("0 B in 0 files")] * 2)
    assert not [secret for secret in ("hf_alice", "private_name") if secret in bob.content()]

    alice.locator(".wi-row[title=large]").click()
    expect(figure(alice, "NaN")).to_have_text("0")
    expect(alice.locator("#heading h2")).to_have_text("large")
    press(alice, "Download .pt")
    expect(alice.get_by_role("alert")).to_contain_text(f"weight-inspector export {repo} large")
    assert str(space.home) not in alice.content()
    alice.close()
    wait_until(
        lambda: not [path for path in (space.home / "gradio").rglob("*") if path.is_file() and path.stat().st_size]
    )


def test_an_oauth_login_opens_a_gated_link(visit, space, publish):
    repo = publish(model_files({"w": randn(9)}), gated=True, readers=("bob",))
    page = visit(space)
    press(page, "Sign in")
    expect(page.get_by_role("button", name="Sign in with Hugging Face")).to_be_visible()
    # The cookie that Gradio's callback leaves once the Hub has confirmed the login.
    user = {"name": "Bob", "preferred_username": "bob", "profile": "", "picture": ""}
    login = {"access_token": "hf_bob", "scope": "openid", "expires_at": time.time() + 600, "userinfo": user}
    signed = TimestampSigner(hashlib.sha256(b"secret-v4").hexdigest()).sign(
        base64.b64encode(json.dumps({"oauth_info": login}).encode())
    )
    page.context.add_cookies([{"name": "session", "value": signed.decode(), "url": space.url}])
    page.goto(f"{space.url}?source={repo}&tensor=w")
    expect(figure(page, "NaN")).to_have_text("0")
    expect(page.locator("#account-status")).to_contain_text("Signed in as bob")
