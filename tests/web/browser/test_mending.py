import json
import zipfile

import pytest
from playwright.sync_api import expect

from tests.helpers import model_files, tiny_llama
from tests.web.browser.steps import download, enter
from tests.web.browser.test_check import chat_model_that_never_stops

pytestmark = [pytest.mark.browser, pytest.mark.journey]


def test_a_public_server_offers_the_small_files_that_mend_a_model(visit, publish, space):
    files = chat_model_that_never_stops()
    repo = publish(files)
    page = visit(space, source=repo, tab="health")
    expect(page.locator("#checked .wi-fix")).to_contain_text(f"weight-inspector convert {repo}")
    saved = download(page, "Download the mended files")
    assert saved.suggested_filename == "generation_config.json"
    assert json.loads(saved.path().read_text()) == {"bos_token_id": 0, "eos_token_id": [1, 3]}
    expect(page.locator("#mend-saved")).to_contain_text("finds no fault")

    enter(page, "source", publish(files | {"config.json": files["config.json"][:-1] + b",}"}))
    expect(page.locator("#checked [data-code=bad-config] .wi-fix")).to_be_visible()
    with zipfile.ZipFile(download(page, "Download the mended files").path()) as archive:
        assert archive.namelist() == ["config.json", "generation_config.json"]
        assert archive.read("config.json") == files["config.json"]

    tensors, config = tiny_llama(layers=2)
    del tensors["model.norm.weight"]
    enter(page, "source", publish(model_files(tensors, config)))
    expect(page.locator("#checked [data-code=missing-tensor]")).to_be_visible()
    expect(page.locator(".wi-fix, #mend-offer button, #mend-saved a")).to_have_count(0)
