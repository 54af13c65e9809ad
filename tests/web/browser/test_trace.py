import pytest
from playwright.sync_api import expect

from tests.helpers import DATA, write
from tests.web.browser.steps import go_to, press

pytestmark = pytest.mark.browser
LOG = DATA / "conversion/llama-bf16.eval-callback.log"


def test_two_uploaded_traces_then_a_tolerance(visit, tmp_path):
    before, marker, after = LOG.read_text().partition("ffn_up-1")
    page = visit()
    go_to(page, "Trace")
    for side, path in (
        ("A", LOG),
        ("B", write(tmp_path / "port.log", (before + marker + after.replace(" 0.", " 7.")).encode())),
    ):
        with page.expect_file_chooser() as chooser:
            press(page, f"Upload {side}")
        chooser.value.set_files(path)
        expect(page.locator(f"#trace-{side.lower()} input")).not_to_have_value("")
    press(page, "Compare traces")
    expect(page.locator(".wi-verdict")).to_contain_text("diverge in layer 1, at blk.1.ffn_up")

    page.locator("#trace-a input").fill(str(DATA / "released/trace"))
    page.locator("#trace-b input").fill(str(DATA / "conversion/llama-q4_k_m.eval-callback.log"))
    press(page, "Compare traces")
    expect(page.locator(".wi-verdict.warning")).to_contain_text("cannot decide")
    for typed, outcome in (("much", ".wi-notice.error"), ("0.9", ".wi-verdict.good")):
        page.get_by_label("Tolerance").fill(typed)
        page.get_by_label("Tolerance").press("Enter")
        expect(page.locator(f"#trace {outcome}")).to_contain_text(typed)
