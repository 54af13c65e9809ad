import json
import re

import pytest
import torch
from gradio_client import Client
from playwright.sync_api import expect

from tests.helpers import DATA, as_json, model_files, tiny_llama
from tests.web.browser.steps import download, enter, field, go_to, press

pytestmark = pytest.mark.browser
UP = "model.layers.1.mlp.up_proj.weight"


def test_a_fault_is_named_shown_and_shared(visit, publish):
    tensors, config = tiny_llama()
    base, spoilt = publish(model_files(tensors, config)), tensors | {UP: tensors[UP] * 4}
    tuned = publish(model_files(spoilt, config) | {"README.md": f"---\nbase_model:\n- {base}\n---\n".encode()})
    page = visit(source=tuned)
    expect(page.locator("#summary")).to_contain_text(tuned)
    go_to(page, "Compare")
    expect(page.locator("#compare-a input")).to_have_value(base)
    press(page, "Compare")
    expect(page.locator("#compare-verdict")).to_contain_text("is scaled by 4 in B")
    page = visit(a=base, b=tuned)
    page.locator("#compare-verdict").get_by_role("button", name=UP).click()
    expect(page.locator("#pair .wi-heatmap")).to_have_count(3)
    assert torch.equal(torch.load(download(page, "Download the delta as .pt").path()), 3 * tensors[UP].float())
    assert "broken,scaled" in download(page, "Download CSV").path().read_text()


@pytest.mark.journey
def test_a_merge_is_measured_against_the_base_that_its_adapter_names(visit, publish):
    def files(folder):
        return {path.name: path.read_bytes() for path in (DATA / "merges/llama" / folder).iterdir()}

    base, adapter, merged = publish(files("base")), files("plain/adapter"), files("plain/merged")
    adapter["adapter_config.json"] = as_json(
        json.loads(adapter["adapter_config.json"]) | {"base_model_name_or_path": base}
    )
    merged["generation_config.json"] = as_json({"temperature": 0.5})
    page = visit(a=publish(adapter), b=publish(merged))
    verdict = page.locator("#compare-verdict .wi-verdict")
    expect(page.locator("#compare-verdict [data-code=adapter-needs-base]")).to_be_visible()
    press(page, "Did the fine-tune survive?")
    expect(field(page, "compare-base")).to_have_value(base)
    expect(page.locator("[data-view=survival] .wi-tag")).to_have_text(["all of it"])
    expect(verdict).to_contain_class("warning")
    page.get_by_label("Weights only").check()
    press(page, "Compare")
    expect(verdict).to_contain_class("good")
    enter(page, "compare-b", base)
    expect(page.locator("[data-view=survival] .wi-tag")).to_have_text(["none"])
    expect(page).to_have_url(re.compile("base=.*weights_only=1"))
    page.reload()
    expect(page.locator("[data-view=survival] .wi-tag")).to_have_text(["none"])
    expect(page.get_by_label("Weights only")).to_be_checked()


def test_the_api_takes_a_base(app):
    adapter, base = (str(DATA / "merges/llama" / folder) for folder in ("plain/adapter", "base"))
    reply = Client(app.url, verbose=False).predict(adapter, base, base=base, weights_only=True, api_name="/diff")
    assert (reply["survival"], reply["passes"], reply["source"]["base"]) == (0, False, base)
