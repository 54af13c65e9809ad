import pytest
from playwright.sync_api import expect

from tests.operations.test_history import UP, saved, walk
from tests.web.browser.steps import back, enter, field, go_to, press, upload

pytestmark = [pytest.mark.browser, pytest.mark.journey]


def test_from_a_run_to_its_first_bad_tensor_and_back(visit, tmp_path):
    states = walk(6)
    states[4][UP] = states[4][UP] * 8
    page = visit()
    go_to(page, "History")
    enter(page, "history-run", saved(tmp_path / "my run", states))
    expect(page.locator("#history-verdict")).to_contain_text(f"First anomaly at checkpoint-500, in {UP}")
    press(page, "Norm")
    expect(page.locator("#history-layer")).to_contain_text("Norm in layers.2")

    page.locator(".wi-steps td.error").first.click()
    expect(page.locator(".wi-heading h2")).to_have_text(UP)
    expect(field(page, "source")).to_have_value(str(tmp_path / "my run/checkpoint-500"))
    back(page)
    press(page, "Compare with checkpoint-400")
    expect(page.locator("#pair")).to_contain_text(UP)
    expect(field(page, "compare-a")).to_have_value(str(tmp_path / "my run/checkpoint-400"))
    back(page)
    expect(page.locator("#history-layer")).to_be_visible()
    page.reload()
    expect(page.locator("#history-layer")).to_contain_text("Norm in layers.2")

    upload(page, *tmp_path.glob("my run/*/model.safetensors"), button="Upload steps")
    expect(page.get_by_text("Several files are named model.safetensors").first).to_be_visible()
    upload(page, *saved(tmp_path / "flat", states, "step-{}.pt").iterdir(), button="Upload steps")
    expect(field(page, "history-run")).to_have_value("upload:1")
    press(page, "Follow the run")
    expect(page.locator("#history-verdict")).to_contain_text("First anomaly at step-500.pt")
