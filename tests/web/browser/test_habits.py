"""What people do on any web page: Back, reload, paste, Backspace, and changing their minds."""

import re

import pytest
import torch
from playwright.sync_api import expect
from safetensors.torch import save

from tests.helpers import assert_same, model_files, randn, tiny_llama, write
from tests.web.browser.steps import back, download, enter, field, figure, go_to, paste, press, sign_in, upload

pytestmark = [pytest.mark.browser, pytest.mark.journey]
UP, NORM, EMBEDDING = "model.layers.1.mlp.up_proj.weight", "model.norm.weight", "model.embed_tokens.weight"


def heading(page):
    return page.locator("#heading h2")


def click_at(page, locator, down=0.5, across=0.5):
    locator.scroll_into_view_if_needed()
    box = locator.bounding_box()
    page.mouse.click(box["x"] + across * box["width"], box["y"] + down * box["height"])


def clear(page, what):
    go_to(page, "Storage")
    page.get_by_label(f"Clear {what}").click()
    press(page, "Delete")
    expect(page.get_by_role("button", name="Delete")).to_have_count(0)


@pytest.mark.parametrize(
    ("job", "panel", "result"),
    [
        ("Look at a tensor", "stats", "FP8 E4M3"),
        ("Find what is broken", "verdict", "Damaged"),
        ("Check a conversion", "compare-verdict", "Broken"),
    ],
)
def test_each_job_is_one_click_from_a_result(visit, hub, job, panel, result):
    page = visit()
    page.get_by_role("button", name=job).click()
    expect(page.locator(f"#{panel}").get_by_text(result).first).to_be_visible()
    assert hub.requests == []
    back(page)
    expect(page.get_by_role("button", name=job)).to_be_visible()


def test_bold_text_keeps_the_typeface(visit):
    page = visit()
    page.evaluate("document.fonts.ready")
    tools = page.context.new_cdp_session(page)
    root = tools.send("DOM.getDocument")["root"]["nodeId"]
    tools.send("CSS.enable")
    for selector in ("h1", ".wi-welcome h2", ".wi-jobs strong", "#upload"):
        node = tools.send("DOM.querySelector", {"nodeId": root, "selector": selector})
        assert [font["isCustomFont"] for font in tools.send("CSS.getPlatformFontsForNode", node)["fonts"]] == [True]


def test_back_and_forward_go_through_the_views(visit):
    page = visit(source="demo-damaged")
    for name in (NORM, EMBEDDING):
        page.locator(f".wi-row[title='{name}']").click()
        expect(heading(page)).to_have_text(name)
    click_at(page, page.locator(".wi-cells"))
    expect(heading(page)).to_contain_text("[")
    go_to(page, "Health")
    expect(page).to_have_url(re.compile("tab=health"))
    press(page, "Scan")
    page.locator("#verdict").get_by_role("button", name="model.layers.2.self_attn.q_proj.weight").click()
    expect(page.locator("#values td.bad")).to_be_visible()
    expect(page.locator(".wi-row[aria-current]")).to_have_attribute("title", "model.layers.2.self_attn.q_proj.weight")

    page.go_back()
    expect(page.locator("#verdict .wi-verdict")).to_be_visible()
    page.reload()
    expect(page.locator("#verdict .wi-verdict")).to_contain_text("Damaged")
    for shown in (re.compile(rf"{EMBEDDING}\[\d"), EMBEDDING, NORM):
        page.go_back()
        expect(heading(page)).to_have_text(shown)
        expect(heading(page)).to_be_visible()
    page.go_forward()
    expect(heading(page)).to_have_text(EMBEDDING)
    expect(page.locator(".wi-row[aria-current]")).to_have_attribute("title", EMBEDDING)


def test_forward_overtakes_a_slow_back(visit, publish, hub):
    first, second = (publish(model_files({name: randn(3)})) for name in ("one", "two"))
    page = visit(source=first, tensor="one")
    expect(heading(page)).to_have_text("one")
    enter(page, "source", second)
    expect(page.locator("#summary")).to_contain_text(second)
    hub.latency = 1
    page.go_back()
    expect(field(page, "source")).to_have_value(first)
    page.go_forward()
    expect(field(page, "source")).to_have_value(second)
    page.wait_for_timeout(3000)
    expect(page.locator("#summary")).to_contain_text(second)


def test_a_link_that_fails_is_followed_on_the_next_try(visit, publish):
    repo = publish(model_files({"w": randn(9)}), gated=True, readers=("alice",))
    page = visit(source=repo, tensor="w", slice="2:4")
    expect(page.get_by_role("alert")).to_contain_text("is gated")
    sign_in(page, "hf_alice")
    expect(heading(page)).to_have_text("w[2:4]")


def test_a_link_highlights_its_tensor(visit, publish):
    tensors = {f"layers.{n}.{role}.weight": randn(2) for n in range(70) for role in ("up", "down")}
    page = visit(source=publish(model_files(tensors)), tensor="layers.66.up.weight")
    expect(page.locator(".wi-row[aria-current]")).to_have_text(re.compile("layers.66.up.weight"))
    expect(page.locator(".wi-row[aria-current]")).to_be_in_viewport()


def test_both_searches_follow_backspace_and_paste(visit):
    page = visit(source="demo")
    field(page, "search").click()  # Typing does not wait for the box to be shown.
    field(page, "search").press_sequentially("embedx")
    expect(page.locator("#names")).to_contain_text("No tensor matches")
    page.keyboard.press("Backspace")
    expect(page.locator("#names .wi-row")).to_have_text([re.compile(EMBEDDING)])
    paste(page, "search", NORM)
    expect(page.locator("#names .wi-row")).to_have_text([re.compile(NORM)])
    go_to(page, "Overview")
    expect(page.locator(".wi-treemap")).to_be_visible()
    field(page, "overview-search").press_sequentially("Filesx")
    expect(page.locator("#overview")).to_contain_text("Nothing matches")
    page.keyboard.press("Backspace")
    expect(page.locator("#overview h3")).to_have_text([re.compile("Files")])
    paste(page, "overview-search", "By dtype")
    expect(page.locator("#overview h3")).to_have_text([re.compile("By dtype")])


def test_a_download_takes_the_slice_in_the_box(visit, publish):
    values = randn(30, 20)
    page = visit(source=publish(model_files({"w": values})), tensor="w")
    expect(figure(page, "NaN")).to_have_text("0")
    field(page, "slice").press_sequentially("2:5, ::3")
    assert_same(torch.load(download(page, "Download .pt").path()), values[2:5, ::3])
    enter(page, "slice", "99")
    expect(page.get_by_role("alert")).to_contain_text("out of range")
    press(page, "Download .pt")
    expect(page.locator("#status")).to_contain_text("Failed")
    expect(page.locator("#saved")).to_have_text(re.compile("Index 99 is out of range"))


def test_real_and_stored_downloads_have_one_slice_and_two_names(visit):
    page = visit(source="demo", tensor=UP)
    expect(figure(page, "NaN")).to_have_text("0")
    paste(page, "slice", "0:8, 0:4")
    real = download(page, "Download .pt")
    page.get_by_label("As stored").check()
    expect(page.locator("#heading")).to_contain_text("F8_E4M3")
    stored = download(page, "Download .pt")
    assert real.suggested_filename != stored.suggested_filename
    assert [(each.dtype, each.shape) for each in map(torch.load, (real.path(), stored.path()))] == [
        (torch.float32, (8, 4)),
        (torch.float8_e4m3fn, (8, 4)),
    ]


def test_zooming_where_two_leading_indices_meet(visit, publish):
    values = randn(8, 300, 500)
    page = visit(source=publish({"model.safetensors": save({"w": values})}), tensor="w")
    seen = []
    for _ in range(4):
        expect(page.locator("#status")).to_contain_text("Done")
        expect(page.locator(".wi-heatmap")).to_be_visible()
        if "exact cells" in page.locator(".wi-heatmap").inner_text():
            break
        seen.append(heading(page).inner_text())
        click_at(page, page.locator(".wi-cells"))
        expect(heading(page)).not_to_have_text(seen[-1])
    expect(page.locator(".wi-heatmap")).to_contain_text("exact cells")
    page.locator(".wi-cells").hover(position={"x": 30, "y": 30})
    index, value = re.fullmatch(r"\[(.*)\]: (.*)", page.locator(".wi-cells output").inner_text()).groups()
    assert value == f"{values[tuple(map(int, index.split(',')))]:.5g}"
    press(page, "Zoom out")
    expect(heading(page)).to_have_text(seen[-1])


def test_a_mistyped_source_leaves_the_model_open(visit):
    page = visit(source="demo", tensor=NORM)
    expect(figure(page, "NaN")).to_have_text("0")
    enter(page, "source", "owner/mistyped")
    expect(page.get_by_role("alert")).to_contain_text("press Sign in")
    page.locator(f".wi-row[title='{EMBEDDING}']").click()
    expect(heading(page)).to_have_text(EMBEDDING)


def test_an_upload_in_compare_stays_when_another_model_opens(visit, tmp_path):
    page = visit(source="demo", tab="compare")
    expect(field(page, "compare-a")).to_have_value("demo")
    press(page, "demo with defects")
    expect(field(page, "compare-a")).to_have_value("demo-damaged")
    upload(page, write(tmp_path / "a.safetensors", {"w": randn(2)}), button="Upload A")
    expect(field(page, "compare-a")).to_have_value("upload:1/a.safetensors")
    press(page, "demo")
    expect(page).to_have_url(re.compile("source=demo&"))
    page.reload()
    enter(page, "compare-b", "upload:1/a.safetensors")
    expect(page.locator("#compare-verdict")).to_contain_text("Identical")


def test_a_pair_opens_in_view(visit):
    page = visit(a="demo", b="demo-damaged")
    page.set_viewport_size({"width": 1200, "height": 600})
    for row in (-1, 1):
        button = page.locator("#compare-table tr").nth(row).get_by_role("button")
        name = button.inner_text()
        button.click()
        expect(page.locator("#pair h2")).to_have_text(name)
        expect(page.locator("#pair .wi-heatmap").first).to_be_in_viewport()
        expect(page.locator("#pair h2")).to_be_in_viewport()


def test_a_panel_that_grows_on_the_way_to_it_does_not_push_the_page_back(visit):
    page = visit(a="demo", b="demo-damaged")
    page.set_viewport_size({"width": 1200, "height": 600})
    expect(page.locator("#compare-table tr").last).to_be_visible()
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    page.wait_for_timeout(500)
    before, after = page.evaluate("""async () => {
        const before = scrollY;
        await weightInspector.effects.reveal(["title", "start"]);
        document.querySelector("#title h1").style.cssText = "display: block; height: 600px";
        return [before, scrollY];
    }""")
    assert 0 < after <= before


def test_old_links_go(visit):
    page = visit(source="demo", tensor=NORM)
    expect(figure(page, "NaN")).to_have_text("0")
    download(page, "Download .pt")
    go_to(page, "Health")
    press(page, "Scan")
    expect(page.locator("#verdict")).to_contain_text("Healthy")
    download(page, "Download JSON")
    expect(page.locator("#health-saved")).to_contain_text("Saved")
    press(page, "Scan")
    expect(page.locator("#health-saved")).not_to_contain_text("Saved")
    clear(page, "exports")
    expect(page.locator("#saved")).not_to_contain_text("Saved")


def test_clearing_exports_during_an_export(visit, publish, hub):
    page = visit(source=publish(model_files({"w": torch.zeros(4000, 1000)})), tensor="w", slice="0")
    expect(figure(page, "NaN")).to_have_text("0")
    download(page, "Download .pt")
    hub.connection_rate = 100_000
    paste(page, "slice", ":")
    press(page, "Download .pt")
    expect(page.locator("#status")).to_contain_text("Exporting")
    clear(page, "exports")
    expect(page.locator("#saved")).to_contain_text("Exports were cleared")


def test_clearing_the_open_models_repo(visit, publish):
    tensors = {"a": randn(9), "b": randn(9, seed=1)}
    repo = publish(model_files(tensors))
    page = visit(source=repo, tensor="a")
    page.get_by_label("Download the whole shard").check()
    expect(page.locator("#log")).to_contain_text(re.compile("into the Hub's cache.*Done", re.DOTALL))
    page.get_by_label("Download the whole shard").uncheck()
    clear(page, repo)
    go_to(page, "Tensors")
    page.locator(".wi-row[title=b]").click()
    expect(figure(page, "std")).to_have_text(f"{tensors['b'].double().std():.6g}")


@pytest.mark.parametrize("failure", ["outage", "saved again"])
def test_our_failure_gives_no_verdict_and_the_next_try_works(visit, publish, hub, tmp_path, failure):
    tensors, config = tiny_llama()
    path = write(tmp_path / "model.safetensors", tensors)
    page = visit(source=publish(model_files(tensors, config)) if failure == "outage" else path, tab="health")
    expect(page.locator("#verdict")).to_contain_text("A full scan reads")
    expect(page.locator("#checked .wi-verdict")).to_be_visible()
    hub.faults = [403] * 200
    write(path, tensors)
    press(page, "Scan")
    expect(page.locator("#verdict").get_by_role("alert")).to_contain_text("403" if failure == "outage" else "changed")
    expect(page.locator(".wi-verdict")).to_have_count(0)
    hub.faults = []
    press(page, "Scan")
    expect(page.locator(".wi-verdict")).to_contain_text("Healthy")
