import re

import pytest
import torch
from playwright.sync_api import expect
from safetensors import safe_open
from safetensors.torch import save

from tests.appserver import running_app
from tests.helpers import as_json, assert_same, randn, sharded
from tests.web.browser.steps import download, enter, figure, go_to, press, sign_in, transfer_ended, wait_until

pytestmark = pytest.mark.browser
LAYERS = {f"layers.{n}.{role}.weight": randn(300, 200, seed=n).bfloat16() for n in range(24) for role in ("up", "down")}


def test_from_a_repo_name_to_a_downloaded_tensor(visit, publish, hub):
    repo, name = publish(sharded(LAYERS, 3)), "layers.10.up.weight"
    page = visit()
    enter(page, "source", repo)
    page.get_by_text("up.weight", exact=True).click()
    page.get_by_text(name).click()
    expect(figure(page, "std")).to_have_text(f"{LAYERS[name].double().std():.6g}")
    expect(page.locator("#log")).to_contain_text(f"Reading 120 KB of {name}")
    expect(page).to_have_url(re.compile(f"tensor={name}"))
    file = download(page, "Download .pt")
    assert file.suggested_filename == f"{repo.replace('/', '_')}__{name}.pt"
    assert_same(torch.load(file.path(), weights_only=True), LAYERS[name])
    # The check reads the other shards' headers, and no more of them.
    assert sum(request.sent for request in hub.seen("cdn")) < sum(each.nbytes for each in LAYERS.values()) / 2

    enter(page, "slice", "0, 999")
    expect(page.get_by_role("alert")).to_contain_text("out of range for axis 1")
    enter(page, "slice", "7:9, 3:5")
    expect(page.locator("#values td")).to_have_text([f"{value:.5g}" for value in LAYERS[name][7:9, 3:5].flatten()])
    go_to(page, "Storage")
    page.get_by_label("Clear exports").click()
    press(page, "Delete")
    expect(page.locator("#storage section").first).to_contain_text("0 B in 0 files")


def test_a_link_opens_the_view_and_the_heatmap_zooms_to_a_bad_cell(visit, publish):
    values = randn(2000, 900)
    values[1234, 567] = torch.nan
    page = visit(source=publish({"model.safetensors": save({"w": values})}), tensor="w")
    expect(figure(page, "NaN")).to_have_text("1")
    for shown in ("largest of each 2 × 1", "exact cells"):
        ring = page.locator(".wi-ring.nan")
        if ring.count():
            ring.scroll_into_view_if_needed()
            box = ring.bounding_box()
            page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        expect(page.locator(".wi-heatmap")).to_contain_text(shown)
    expect(figure(page, "NaN")).to_have_text("1")
    press(page, "[1234, 567]")
    expect(page.locator("#values td.bad")).to_have_attribute("title", "[1234, 567] = nan")


def test_hostile_names_stay_text(visit, publish):
    name = "<img src=x onerror=alert(1)>${alert(2)}{{value}}\"'`"
    page = visit(
        source=publish({"model.safetensors": save({name: randn(4)}), "config.json": as_json({"model_type": name})})
    )
    page.locator(".wi-row").click()
    expect(page.locator("#heading h2")).to_have_text(name)
    assert re.fullmatch(r"[\w.-]+", download(page, "Download .pt").suggested_filename)


def test_a_huge_list_is_folded_searched_and_copied(visit, publish):
    names = [f"model.layers.{n // 3000}.experts.{n // 3 % 1000}.w{n % 3}.weight" for n in range(150_000)]
    index = as_json({"weight_map": dict.fromkeys(names, "a.safetensors")})
    page = visit(source=publish({"model.safetensors.index.json": index, "a.safetensors": b"never read"}))
    expect(page.locator("#names")).to_contain_text("model.layers.{0..49}")
    assert page.locator("#names .wi-row").count() < 500
    enter(page, "search", "layers.49.experts.999.")
    expect(page.locator("#names .wi-row")).to_have_text(names[-3:])
    press(page, "Copy names")
    wait_until(lambda: page.evaluate("navigator.clipboard.readText()").split() == names[-3:])


@pytest.mark.parametrize("how", ["stop", "close"])
def test_a_slow_job_can_be_ended_and_holds_nobody_up(visit, publish, hub, how):
    repo = publish({"model.safetensors": save({"w": torch.zeros(16_000, 1000)})})
    hub.connection_rate = 100_000
    page = visit(source=repo, tensor="w")
    expect(page.locator("#status")).to_contain_text(re.compile(r"of 64 MB · .*/s · .* left"))
    expect(figure(visit(source="demo", tensor="model.norm.weight"), "NaN")).to_have_text("0")
    if how == "stop":
        press(page, "Stop")
        expect(page.locator("#stats")).to_contain_text("Stopped before")
    else:
        page.close()
    wait_until(lambda: transfer_ended(hub))
    assert hub.sent < 50_000_000


def test_a_token_belongs_to_one_visitor(visit, publish, app):
    repo = publish(sharded(LAYERS, 2), gated=True, readers=("alice",))
    alice, stranger = visit(), visit()
    sign_in(alice, "hf_wrong")
    expect(alice.get_by_role("alert")).to_contain_text("rejected the token")
    sign_in(alice, " hf_alice ")
    expect(alice.locator("#account-status")).to_contain_text("Signed in as alice")
    expect(alice.get_by_placeholder("hf_…")).to_have_value("")
    enter(alice, "source", repo)
    expect(alice.locator("#summary")).to_contain_text("48 tensors")
    enter(stranger, "source", repo)
    expect(stranger.get_by_role("alert")).to_contain_text("is gated")
    press(alice, "Sign out")
    expect(alice.locator("#summary")).not_to_contain_text("48 tensors")
    press(alice, "Open")
    expect(alice.get_by_role("alert")).to_contain_text("is gated")
    assert "hf_alice" not in app.log.read_text() + alice.content()


@pytest.mark.hub
def test_real_models_in_the_browser(chromium, visit, tmp_path, real_file):
    with running_app(tmp_path) as server:
        page = visit(server)
        for repo, name in [
            ("HuggingFaceTB/SmolLM2-135M-Instruct", "model.layers.3.mlp.up_proj.weight"),
            ("openai-community/gpt2", "h.3.attn.c_proj.weight"),
        ]:
            with safe_open(real_file(repo, "model.safetensors"), "pt") as reference:
                expected = reference.get_tensor(name)
            enter(page, "source", repo)
            expect(page.locator("#summary")).to_contain_text(repo)
            enter(page, "search", name)
            expect(page.locator("#names .wi-row")).to_have_count(1)
            page.locator("#names .wi-row").click()
            expect(figure(page, "std")).to_have_text(f"{expected.double().std():.6g}")
            assert_same(torch.load(download(page, "Download .pt").path(), weights_only=True), expected)


def test_the_switch_between_real_and_stored_values(visit):
    page = visit(source="demo", tensor="model.layers.1.mlp.up_proj.weight")
    expect(page.locator("#stats")).to_contain_text("FP8 E4M3, 64 × 64 blocks")
    expect(figure(page, "max")).to_have_text(re.compile(r"^0\."))
    page.get_by_label("As stored").check()
    expect(figure(page, "max")).to_have_text("448")
    expect(page).to_have_url(re.compile("raw=1"))
    expect(page.locator("#names")).to_contain_text("weight_scale_inv")
