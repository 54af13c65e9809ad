import json

import pytest
import torch
from safetensors.torch import save

from tests.helpers import as_json, randn, write_all

HOSTILE = "</script><img src=http://127.0.0.1:1/x onerror=alert(1)>\x1b[2J"


@pytest.fixture
def model(tmp_path):
    tensors = {f"model.layers.{n}.mlp.weight": randn(8, 4, seed=n).bfloat16() for n in range(3)}
    tensors["model.embed_tokens.weight"] = torch.arange(200.0).reshape(50, 4)
    files = {
        "model.safetensors": save(tensors, {"note": HOSTILE}),
        "config.json": as_json({"tie_word_embeddings": True}),
    }
    return write_all(tmp_path / "model", files)


def test_info_counts_by_dtype_and_module(model, run):
    info = run("info", model, "--json").json
    assert (info["parameters"], info["tensor_count"], info["metadata"]) == (296, 4, {"note": HOSTILE})
    assert [(share["name"], share["parameters"], share["nbytes"]) for share in info["dtypes"]] == [
        ("F32", 200, 800),
        ("BF16", 96, 192),
    ]
    assert [(each["name"], each["parameters"]) for each in info["modules"][0]["children"]] == [
        ("embed_tokens.weight", 200),
        ("layers.{0..2}.mlp.weight", 96),
    ]
    assert info["tied"][0]["tensors"] == ["model.embed_tokens.weight", "lm_head.weight"]


def test_reports_carry_statistics_and_keep_text_as_text(model, run, tmp_path):
    for suffix in ("json", "txt", "html"):
        assert run("report", model, "--stats", "--title", HOSTILE, "-o", tmp_path / f"r.{suffix}").status == 0
    first = json.loads((tmp_path / "r.json").read_text())["tensors"][0]
    assert (first["stats"]["mean"], first["last"][-1]) == (99.5, 199)
    text, page = (tmp_path / "r.txt").read_text(), (tmp_path / "r.html").read_text()
    assert "99.5" in text and "99.5" in page
    assert "\x1b" not in text and "<img" not in page
    assert run("report", model, "-o", tmp_path / "r.txt").status == 2


def test_a_report_is_pushed_only_when_asked_and_only_with_a_token(model, run, tmp_path, hub, monkeypatch):
    hub.uploads.clear()
    assert "needs your own Hub token" in run("report", model, "--push", "alice/reports").err
    monkeypatch.setenv("HF_TOKEN", "hf_alice")
    run("report", model, "-o", tmp_path / "quiet.html")
    assert "refused the push" in run("report", model, "--push", "bob/reports").err
    assert hub.uploads == []
    assert run("report", model, "-o", tmp_path / "r.json", "--push", "alice/new").status == 0
    assert hub.uploads == [("alice/new", "alice", "r.json", (tmp_path / "r.json").read_bytes())]
    assert hub.repos["alice/new"].private
