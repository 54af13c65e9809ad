"""The app as a Space shows it: behind TLS, in a sandboxed frame of another site."""

import re
from contextlib import closing
from urllib.parse import urlsplit

import httpx
import pytest
import torch
from playwright.sync_api import expect
from safetensors import safe_open

from tests.helpers import assert_same, model_files, randn, write
from tests.web.browser.space import Relay, behind, running_space
from tests.web.browser.steps import (
    back,
    download,
    enter,
    field,
    figure,
    go_to,
    paste,
    press,
    sign_in,
    transfer_ended,
    upload,
    wait_until,
    window,
)

pytestmark = [pytest.mark.browser, pytest.mark.journey]
TENSORS = {"first": randn(30, 20), "second": randn(9, seed=1)}
NO_STORAGE = (
    "Object.defineProperty(window, 'sessionStorage', { get() { throw new DOMException('', 'SecurityError') } })"
)


def fetch(space, link, **headers):
    """As a stranger who has the link."""
    return httpx.get(space.direct + urlsplit(link).path[1:], headers=headers)


def pick(page, name):
    page.locator(f".wi-row[title='{name}']").click()
    expect(page.locator("#heading h2")).to_have_text(name)
    expect(figure(page, "NaN")).to_have_text("0")


def test_two_visitors_share_nothing(visit, space, publish, tmp_path):
    repo = publish(model_files({"private_name": randn(9), "large": randn(600, 600)}), private=True, readers=("alice",))
    alice, bob = visit(space), visit(space)
    upload(alice, write(tmp_path / "mine.safetensors", {"w": randn(2)}))
    expect(alice.locator("#summary")).to_contain_text("mine.safetensors")
    sign_in(alice, "hf_alice")
    expect(alice.locator("#account-status")).to_contain_text("Signed in as alice")
    enter(alice, "source", repo)
    pick(alice, "private_name")
    link = download(alice, "Download .pt").url
    assert "sandbox" in window(alice).request.get(link).headers["content-security-policy"]
    assert window(bob).request.get(link).status == 404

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

    pick(alice, "large")
    press(alice, "Download .pt")
    expect(alice.get_by_role("alert")).to_contain_text(f"weight-inspector export {repo} large")
    assert str(space.home) not in alice.content()
    window(alice).close()
    wait_until(lambda: not [*(space.home / "gradio").rglob("mine.*"), *(space.home / "gradio").rglob("*private_name*")])


@pytest.mark.parametrize("cookies", ["kept", "dropped"])
def test_a_download_is_its_visitors_alone(visit, space, publish, cookies):
    space.relay.drops_cookies = cookies == "dropped"
    page = visit(space, source=publish(model_files(TENSORS)), tensor="first")
    expect(figure(page, "NaN")).to_have_text("0")
    file = download(page, "Download .pt")
    assert_same(torch.load(file.path()), TENSORS["first"])
    assert fetch(space, file.url).status_code == 404
    with window(page).expect_download() as again:
        page.locator("#saved a").click()
    assert again.value.path().read_bytes() == file.path().read_bytes()
    assert fetch(space, again.value.url, **{"If-Range": '"a guess"', "Range": "bytes=9-"}).status_code == 404


def test_a_broken_download_resumes_with_its_etag(visit, space):
    page = visit(
        space, source="demo", tensor="model.norm.weight", script="HTMLAnchorElement.prototype.click = () => {}"
    )
    expect(figure(page, "NaN")).to_have_text("0")
    press(page, "Download .pt")
    link = "/" + page.locator("#saved a").get_attribute("href")
    first = fetch(space, link)
    rest = fetch(space, link, **{"If-Range": first.headers["etag"], "Range": "bytes=100-"})
    assert (rest.status_code, rest.content) == (206, first.content[100:])


def test_a_copied_link_holds_only_our_parameters(visit, space):
    page = visit(space, __sign="SECRET", source="demo", tracking="1")
    pick(page, "model.norm.weight")
    press(page, "Copy link")
    expect(page.get_by_text("Link copied")).to_be_visible()
    copied = window(page).evaluate("navigator.clipboard.readText()")
    assert copied == f"{space.url}?source=demo&tensor=model.norm.weight"
    assert "__sign=SECRET" in page.url


def test_behind_a_proxy_that_keeps_the_prefix(visit, tmp_path):
    with closing(Relay()) as relay, behind(relay, tmp_path, "/app", GRADIO_ROOT_PATH="/app", INSPECTOR_PUBLIC=1) as app:
        page = visit(app)
        upload(page, write(tmp_path / "m.safetensors", TENSORS))
        pick(page, "first")
        file = download(page, "Download .pt")
        assert_same(torch.load(file.path()), TENSORS["first"])
        assert urlsplit(file.url).path.startswith("/app/download/")
        assert httpx.get(f"{app.direct}app/gradio_api/file={app.log}").status_code == 403


def test_the_hubs_login_there_and_back(visit, space, publish):
    repo = publish(model_files(TENSORS), gated=True, readers=("bob",))
    page = visit(space, source=repo, tensor="second", __sign="SECRET")
    expect(page.get_by_role("alert")).to_contain_text("is gated")
    press(page, "Sign in")
    press(page, "Sign in with Hugging Face")
    expect(figure(page, "std")).to_have_text(f"{TENSORS['second'].double().std():.6g}")
    assert "SECRET" not in str(space.provider.asked) + space.log.read_text()
    press(page, "bob")
    expect(page.locator("#account-status")).to_contain_text("Signed in as bob")
    other_tab = window(page).context.new_page()
    other_tab.goto(space.site.framing(page.url))
    expect(figure(other := other_tab.frame("app"), "NaN")).to_have_text("0")
    link = download(other, "Download .pt").url
    with window(page).expect_response(re.compile("/logout")):
        press(page, "Sign out")
    assert other_tab.request.get(link).status == 404
    go_to(other, "Overview")
    expect(other.locator("#account-status")).to_contain_text("Not signed in")
    page.goto(f"{space.url}?source={repo}")
    expect(page.get_by_role("alert")).to_contain_text("is gated")
    assert "hf_bob" not in space.log.read_text()


def test_without_cookies_the_login_ends_with_the_way_out(visit, space):
    space.relay.drops_cookies = True
    page = visit(space)
    press(page, "Sign in")
    press(page, "Sign in with Hugging Face")
    expect(page.locator("body")).to_contain_text("paste a token instead")


@pytest.mark.parametrize("how", ["sign out", "another account"])
def test_what_a_token_opened_goes_with_it(visit, space, publish, how):
    repo = publish(model_files({"hidden_name": torch.full((4,), 1234.5)}), gated=True, readers=("alice",))
    page = visit(space)
    sign_in(page, "hf_alice")
    expect(page.locator("#account-status")).to_contain_text("alice")
    enter(page, "source", repo)
    pick(page, "hidden_name")
    link = download(page, "Download .pt").url
    go_to(page, "Compare")
    expect(field(page, "compare-a")).to_have_value(repo)
    enter(page, "compare-b", repo)
    expect(page.locator("#compare-verdict")).to_contain_text("Identical")
    assert window(page).request.get(link).status == 200
    if how == "sign out":
        press(page, "Sign out")
    else:
        sign_in(page, "hf_bob")
    expect(page.locator("#account-status")).not_to_contain_text("alice")
    assert window(page).request.get(link).status == 404
    wait_until(lambda: not re.search(r"1234\.5|hidden_name", page.content() + page.url))
    assert not list((space.home / "gradio").rglob("*hidden_name*"))
    back(page, 2)
    expect(page.get_by_role("alert")).to_contain_text("is gated")


def test_a_cut_connection_ends_nothing(visit, space, publish, tmp_path):
    repo, page = publish(model_files(TENSORS), gated=True, readers=("alice",)), visit(space)
    sign_in(page, "hf_alice")
    upload(page, write(tmp_path / "mine.safetensors", TENSORS))
    expect(page.locator("#summary")).to_contain_text("mine.safetensors")
    expect(page.locator("#status")).to_contain_text("Done")
    window(page).wait_for_timeout(500)
    space.relay.cut()
    window(page).wait_for_timeout(8000)
    pick(page, "first")
    enter(page, "source", repo)
    expect(page.locator("#summary")).to_contain_text(repo)


@pytest.mark.parametrize("storage", ["allowed", "denied"])
def test_a_cut_in_mid_transfer_stops_it_and_the_visit_goes_on(visit, space, publish, hub, storage):
    space.relay.drops_cookies = storage == "denied"
    repo = publish(model_files(TENSORS | {"big": torch.zeros(8000, 1000)}), gated=True, readers=("alice",))
    page = visit(space, script=NO_STORAGE if storage == "denied" else None)
    sign_in(page, "hf_alice")
    expect(page.locator("#account-status")).to_contain_text("alice")
    enter(page, "source", repo)
    pick(page, "first")
    go_to(page, "Health")
    hub.connection_rate = 100_000
    press(page, "Scan")
    expect(page.locator("#status")).to_contain_text("of 32 MB")
    space.relay.is_down = True
    space.relay.cut()
    wait_until(lambda: transfer_ended(hub))
    assert hub.sent < 20_000_000
    hub.connection_rate, space.relay.is_down = None, False
    expect(page.locator("#news")).to_contain_text("lost its connection")
    press(page, "Scan")
    expect(page.locator("#verdict")).to_contain_text("100% of 32 MB")
    go_to(page, "Tensors")
    expect(page.locator("#heading h2")).to_have_text("first")


def test_a_visit_that_has_ended_says_so_and_reopens_its_model(visit, publish, hub, tmp_path):
    repo, settings = publish(model_files(TENSORS)), {"HF_ENDPOINT": hub.endpoint, "INSPECTOR_PUBLIC": 1}
    with closing(Relay()) as relay:
        with behind(relay, tmp_path, **settings) as app:
            page = visit(app, source=repo, tensor="first")
            sign_in(page, "hf_alice")
            expect(page.locator("#account-status")).to_contain_text("alice")
            expect(figure(page, "NaN")).to_have_text("0")
            page.wait_for_timeout(500)
        with behind(relay, tmp_path, **settings):
            pick(page, "second")
            expect(page.locator("#news")).to_contain_text("This visit had ended")
            expect(page.locator("#account-status")).to_contain_text("Not signed in")


def test_an_upload_that_is_cut_says_what_to_do(visit, space, tmp_path):
    page = visit(space)
    window(page).route("**/gradio_api/upload", lambda route: route.abort("connectionreset"))
    upload(page, write(tmp_path / "m.safetensors", TENSORS))
    expect(page.get_by_text("The upload was lost")).to_be_visible()


def test_past_the_upload_limit_one_sentence_gives_the_whole_command(visit, space, tmp_path):
    page, large = visit(space), write(tmp_path / "tuned.safetensors", {"w": randn(600, 600)})
    upload(page, large)
    expect(page.get_by_role("alert")).to_have_text(
        "That upload is 1.4 MB, and this server's limit is 1.0 MB; on your own machine, run `pip install "
        "git+https://huggingface.co/spaces/owner/space` and then `weight-inspector info ./tuned.safetensors`."
    )
    go_to(page, "Compare")
    upload(page, write(tmp_path / "base.safetensors", TENSORS), button="Upload A")
    expect(field(page, "compare-a")).to_have_value("upload:1/base.safetensors")
    with window(page).expect_response(re.compile("queue/data")):
        paste(page, "compare-rename", "old=new")
    upload(page, large, button="Upload B")
    expect(page.locator("#compare-verdict")).to_contain_text(
        "`weight-inspector diff ./base.safetensors ./tuned.safetensors --rename=old=new`"
    )
    expect(page.locator(".toast-body")).to_have_count(0)


@pytest.mark.hub
def test_a_new_user_gets_a_real_tensor_over_a_shaky_network(visit, tmp_path, real_file):
    repo, name = "HuggingFaceTB/SmolLM2-135M-Instruct", "model.layers.3.mlp.up_proj.weight"
    with safe_open(real_file(repo, "model.safetensors"), "pt") as reference:
        expected = reference.get_tensor(name)
    with running_space(tmp_path) as space:
        page = visit(space)
        press(page, "Open")
        enter(page, "search", name)
        expect(page.locator("#names .wi-row")).to_have_count(1)
        pick(page, name)
        expect(figure(page, "std")).to_have_text(f"{expected.double().std():.6g}")
        space.relay.cut()
        window(page).wait_for_timeout(8000)
        assert_same(torch.load(download(page, "Download .pt").path(), weights_only=True), expected)


def test_an_event_that_joins_as_the_last_one_ends_is_answered(visit, space, publish):
    page = visit(space)
    enter(page, "source", publish(model_files({f"w{number}": torch.ones(4) for number in range(12)})))
    pick(page, "w0")
    two_events = """async ([name, delay]) => {
        weightInspector.send("check");
        await new Promise((resolve) => setTimeout(resolve, delay));
        weightInspector.send("tensor", JSON.stringify(name));
    }"""
    for number in range(1, 12):
        page.evaluate(two_events, [f"w{number}", 5 * number])
        expect(page.locator("#heading h2")).to_have_text(f"w{number}")
        page.wait_for_timeout(200)
