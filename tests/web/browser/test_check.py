import re

import pytest
from playwright.sync_api import expect

from tests.helpers import as_json, model_files, tiny_llama
from tests.web.browser.steps import download, enter, press, sign_in

pytestmark = pytest.mark.browser


def chat_model_that_never_stops():
    tensors, config = tiny_llama(layers=2)
    special = ["<s>", "</s>", "<|turn|>", "<|end_turn|>"]
    vocabulary = {token: number for number, token in enumerate(special + [f"w{n}" for n in range(296)])}
    added = [{"id": vocabulary[token], "content": token, "special": True} for token in special]
    template = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end_turn|>{% endfor %}"
    ids = {"bos_token_id": 0, "eos_token_id": 1}
    companions = {
        "generation_config.json": ids,
        "tokenizer.json": {"added_tokens": added, "model": {"type": "WordLevel", "vocab": vocabulary}},
        "tokenizer_config.json": {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template},
    }
    return model_files(tensors, config | ids) | {name: as_json(each) for name, each in companions.items()}


def test_a_wrong_end_of_turn_is_told_on_opening(visit, publish):
    repo = publish(chat_model_that_never_stops(), gated=True, readers=("alice",))
    page = visit()
    sign_in(page, "hf_alice")
    expect(page.locator("#account-status")).to_contain_text("alice")
    enter(page, "source", repo)
    told, standing = page.locator("#source-notes [data-code]").first, page.locator(".wi-standing")
    expect(told).to_contain_text("<|end_turn|>")
    expect(standing).to_have_class(re.compile("error|warning"))
    code = told.get_attribute("data-code")

    standing.focus()
    page.keyboard.press("Enter")
    expect(page.locator(f"#checked [data-status=failed] [data-code={code}]")).to_be_visible()
    expect(page.locator("[data-aspect=values] .wi-tag")).to_have_class("wi-tag note")
    assert code in download(page, "Download Markdown").path().read_text()
    page.reload()
    expect(page.locator(f"#checked [data-code={code}]")).to_be_visible()
    press(page, "Scan")
    expect(page.locator("#verdict [data-aspect=values]")).to_have_attribute("data-status", "passed")
    expect(page.locator(f"#verdict [data-code={code}]")).to_be_visible()
    expect(page.locator(".wi-verdict")).to_have_count(1)
    page.go_back()
    expect(told).to_be_visible()
    press(page, "alice")
    press(page, "Sign out")
    expect(page.locator(".wi-standing, [data-code]")).to_have_count(0)


def test_many_shards_wait_for_a_click_and_an_outage_is_no_verdict(visit, publish, hub):
    tensors, config = tiny_llama()
    del tensors["model.norm.weight"]
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"][:200].clone()
    page = visit(source=publish(model_files(tensors, config, shards=12)), tab="health")
    standing = page.locator(".wi-standing")
    expect(page.locator("#checked")).to_contain_text("12")
    assert not [each for each in hub.requests if each.path.endswith(".safetensors")]
    hub.faults = [403] * 200
    standing.click()
    expect(page.locator(".wi-unfinished")).to_contain_text("403")
    expect(page.locator(".wi-verdict, [data-code]")).to_have_count(0)
    hub.faults = []
    press(page, "Check again")
    expect(standing).to_have_class(re.compile("error"))
    expect(page.locator(".wi-unfinished")).to_have_count(0)
    expect(page.locator("#checked [data-code=missing-tensor]")).to_contain_text("model.norm.weight")
    expect(page.locator("#checked .wi-link")).to_have_text(["model.embed_tokens.weight"])
    page.locator("#checked .wi-link").click()
    expect(page.locator("#heading h2")).to_have_text("model.embed_tokens.weight")
