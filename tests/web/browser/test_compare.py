import pytest
import torch
from playwright.sync_api import expect

from tests.helpers import model_files, tiny_llama
from tests.web.browser.steps import download, go_to, press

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
