import numpy as np
import pytest
from playwright.sync_api import expect

from tests.operations.test_token_rows import NAME, ROWS, TABLE, TOKENIZER, files
from tests.web.browser.steps import enter, press

pytestmark = pytest.mark.browser


def test_an_embedding_unfolds_into_its_spectrum_loss_and_tokens(visit, publish):
    page = visit(source=publish(files()), tensor=NAME)
    expect(page.locator("#values .wi-token").first).to_have_text(f'"{TOKENIZER.decode([0])}"')
    expect(page.locator("#offers")).to_contain_text("Reads")
    press(page, "Singular values")
    largest = np.linalg.svd(TABLE.astype(float), compute_uv=False)[0]
    expect(page.locator("#closer .wi-bars span").first).to_have_attribute("title", f"1: {largest:.6g}")
    expect(page.locator("#offers")).not_to_contain_text("Reads")
    press(page, "Quantisation loss")
    expect(page.locator("#closer")).to_contain_text("not in the model's answers")

    press(page, "Profile the rows and columns")
    expect(page.locator(".wi-outliers .wi-token")).to_have_count(3)

    enter(page, "finder", "cat")
    press(page, '" cat"')
    expect(page.locator("#finder")).to_contain_text(f"Row {TOKENIZER.token_to_id('Ġcat')} is")
    expect(page.locator("#closer")).to_have_text("")
    page.locator("#stats .wi-cells").hover()
    expect(page.locator("#stats .wi-cells output")).to_contain_text('" cat"')
    press(page, "Nearest tokens")
    expect(page.locator("#found li")).to_have_count(20)

    enter(page, "finder", "onerror")
    expect(page.locator("#finder")).to_contain_text(f'Row {ROWS - 1} is "<img src=x')
    expect(page.locator("#values")).to_contain_text("<img src=x")
