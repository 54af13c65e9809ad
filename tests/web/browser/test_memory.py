import pytest
from playwright.sync_api import expect

from tests.helpers import DATA
from tests.web.browser.steps import enter, go_to

pytestmark = [pytest.mark.browser, pytest.mark.journey]


def test_will_it_fit(visit, publish):
    files = {f"m-{name}.gguf": (DATA / f"conversion/llama-{name}.gguf").read_bytes() for name in ("bf16", "q4_k_m")}
    page = visit(source=f"{publish(files)}:bf16")
    go_to(page, "Overview")
    card = page.locator("#overview-memory")
    expect(card).to_contain_text("KV cache")
    enter(page, "context", "lots")
    expect(card).to_contain_text("Cannot read the context")
    enter(page, "context", "32k")
    expect(card).to_contain_text("32,768 tokens of context")
    page.get_by_role("button", name="Compare all its GGUFs").click()
    expect(card.locator(".wi-quants")).to_contain_text("m-q4_k_m.gguf")
