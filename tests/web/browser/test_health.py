import json

import pytest
from playwright.sync_api import expect

from tests.web.browser.steps import download, go_to, press

pytestmark = pytest.mark.browser


def test_two_clicks_from_the_health_tab_to_a_planted_nan(visit):
    page = visit()
    press(page, "demo with defects")
    go_to(page, "Health")
    expect(page.locator("#verdict")).to_contain_text("A full scan reads 1.6 MB")
    press(page, "Scan")
    expect(page.locator("#verdict")).to_contain_text("Damaged: 1 error and 4 warnings")
    assert json.loads(download(page, "Download JSON").path().read_text())["coverage"] == 1
    press(page, "max")
    expect(page.locator("#health-table tr").nth(1)).to_contain_text("layers.1.self_attn.v_proj")
    page.locator("#verdict").get_by_role("button", name="model.layers.2.self_attn.q_proj.weight").click()
    expect(page.locator("#values td.bad")).to_be_visible()
    expect(page.locator("#values td.bad")).to_have_attribute("title", "[77, 31] = nan")
