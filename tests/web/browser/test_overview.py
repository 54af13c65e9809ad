import json

import pytest
from playwright.sync_api import expect

from tests.helpers import public_sample, randn, sharded, write_all
from tests.web.browser.steps import download, enter, figure, go_to, press, sign_in, upload

pytestmark = pytest.mark.browser


@pytest.mark.parametrize(
    ("name", "query", "section"), [("silero_vad.jit", "reset_states", "code/"), ("silero_vad.onnx", "LSTM", "Nodes")]
)
def test_upload_browse_and_download_the_reports(visit, tmp_path, name, query, section):
    path, page = public_sample(name), visit()
    go_to(page, "Overview")
    upload(page, path)
    expect(page.locator(".wi-treemap")).to_be_visible()
    enter(page, "overview-search", query)
    expect(page.locator("#overview")).not_to_contain_text("By dtype")
    expect(page.locator("#overview")).to_contain_text(section)
    assert json.loads(download(page, "Download JSON").path().read_text())["source"] == f"upload:1/{name}"
    download(page, "Download HTML").save_as(tmp_path / "r.html")
    report = visit(url=(tmp_path / "r.html").as_uri())
    report.get_by_label("Search this report").fill(query)
    expect(report.get_by_role("heading", name="By dtype")).to_be_hidden()
    expect(report.get_by_role("heading", name=section).first).to_be_visible()


def test_files_that_belong_together_open_together(visit, tmp_path):
    page = visit()
    upload(page, *write_all(tmp_path, sharded({"a": randn(3), "b": randn(7).abs() * 0}, 2)).iterdir())
    page.locator(".wi-row[title=b]").click()
    expect(figure(page, "zeros")).to_have_text("7 (100%)")


def test_pushing_needs_the_visitors_own_token(visit, hub):
    hub.uploads.clear()
    page = visit(source="demo")
    expect(page.locator("#summary")).to_contain_text("synthetic")
    go_to(page, "Overview")
    page.get_by_text("Report options").click()
    enter(page, "dataset", "bob/reports")
    expect(page.get_by_role("alert")).to_contain_text("your own Hub token")
    sign_in(page, "hf_bob")
    expect(page.locator("#account-status")).to_contain_text("bob")
    press(page, "Push report")
    expect(page.locator("#overview-saved")).to_contain_text("Pushed")
    assert [upload[:3] for upload in hub.uploads] == [("bob/reports", "bob", "demo__report.html")]
