"""Every tab without a mouse, wide and narrow."""

import pytest
from playwright.sync_api import expect

from tests.helpers import DATA
from tests.web.browser.steps import figure

pytestmark = [pytest.mark.browser, pytest.mark.journey]
LOG = DATA / "conversion/llama-bf16.eval-callback.log"


@pytest.fixture(params=[1440, 390])
def page(visit, request):
    page = visit()
    page.set_viewport_size({"width": request.param, "height": 900})
    use(page, "#examples button", "demo with defects")
    expect(page.locator("#names")).to_be_visible()
    return page


def tab_to(page, selector, text="", key="Tab"):
    has_focus = (
        "([css, text]) => document.activeElement.matches(css) && document.activeElement.innerText.includes(text)"
    )
    for _ in range(250):
        page.keyboard.press(key)
        if page.evaluate(has_focus, [selector, text]):
            return
    raise AssertionError(f"{key} never reaches {selector} {text}")


def use(page, selector, text=""):
    tab_to(page, selector, text)
    page.keyboard.press("Enter")


def open_tab(page, name):
    if not page.get_by_role("tab", name=name).is_visible():
        use(page, ".overflow-menu > button")
    use(page, ".tab-wrapper button", name)


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def saved(page, text):
    with page.expect_download() as started:
        use(page, "button", text)
    return started.value.suggested_filename


def test_tensors(page):
    use(page, ".wi-row", "embed_tokens")
    expect(figure(page, "NaN")).to_have_text("0")
    tab_to(page, ".wi-cells")
    press_keys(page, "ArrowDown", "Shift+ArrowRight")
    expect(page.locator(".wi-cells output")).to_contain_text("row 0:11, column 20:22 of")
    page.keyboard.press("Enter")
    expect(page.locator("#slice input")).to_have_value("0:44, 14:28")
    tab_to(page, "#slice input", key="Shift+Tab")
    page.keyboard.type("3, 4\n")
    expect(page.locator("#values td")).to_have_count(1)
    assert saved(page, "Download .pt").endswith(".pt")


def test_overview(page):
    open_tab(page, "Overview")
    expect(page.locator(".wi-treemap")).to_be_visible()
    assert saved(page, "HTML").endswith(".html")


def test_health(page):
    open_tab(page, "Health")
    use(page, "button", "Scan")
    expect(page.locator("#verdict")).to_contain_text("Damaged")
    tab_to(page, ".wi-map-box")
    press_keys(page, "ArrowRight", "ArrowRight")
    expect(page.locator(".wi-legend output:visible")).to_contain_text("model.layers.1.input_layernorm.weight")
    page.keyboard.press("Enter")
    expect(page.locator("#heading")).to_contain_text("model.layers.1.input_layernorm.weight")


def test_compare(page):
    open_tab(page, "Compare")
    expect(page.locator("#compare-a input")).to_have_value("demo-damaged")
    use(page, "#compare-b input")
    expect(page.locator("#compare-verdict")).to_contain_text("Enter or upload B")
    page.keyboard.type("demo\n")
    expect(page.locator("#compare-verdict")).to_contain_text("Broken")
    expect(page.locator("#compare-table tr").nth(1)).to_contain_text("non-finite")
    use(page, "#compare-verdict button", "q_proj")
    expect(page.locator("#pair .wi-heatmap")).to_have_count(3)
    assert saved(page, "Download the delta").endswith(".pt")


def test_trace(page):
    open_tab(page, "Trace")
    for side in "AB":
        with page.expect_file_chooser() as chooser:
            use(page, "button", f"Upload {side}")
        chooser.value.set_files(LOG)
        expect(page.locator(f"#trace-{side.lower()} input")).not_to_have_value("")
    use(page, "button", "Compare traces")
    expect(page.locator(".wi-verdict.good")).to_be_visible()


def test_storage(page):
    use(page, ".wi-row", "embed_tokens")
    expect(figure(page, "NaN")).to_have_text("0")
    saved(page, "Download .pt")
    open_tab(page, "Storage")
    expect(page.locator("#storage .wi-card").first).not_to_contain_text("in 0 files")
    use(page, "#storage button", "Clear")
    expect(page.locator("#storage .danger")).to_be_visible()
    use(page, "#storage .danger")
    expect(page.locator("#storage .wi-card").first).to_contain_text("in 0 files")
