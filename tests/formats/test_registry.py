import pytest
import torch

import inspector
from inspector import formats
from inspector.core.dtypes import DTYPES
from inspector.core.manifest import Entry, Manifest
from inspector.errors import NotFoundError
from tests.helpers import as_json, assert_same, randn, write_all


def parse_toy(reader):
    entry = Entry("embed_tokens.weight", DTYPES["F32"], (40, 8), reader.name, 4, 40 * 8 * 4)
    return Manifest("toy", reader.name, reader.size, (entry,))


TOY = formats.Format(
    "Toy",
    (".toy",),
    lambda head: head.startswith(b"TOY!"),
    parse_toy,
    settings=lambda manifest: {"model_type": "plaything", "hidden_size": 8, "vocab_size": 40},
    tokenizer=lambda reader: {
        "origin": "toy",
        "consumer": "toys",
        "texts": {n: f"word{n}" for n in range(40) if n != 9},
    },
    implied_head="top.weight",
)


def test_one_registration_adds_a_format(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "FORMATS", (TOY, *formats.FORMATS))
    table = randn(40, 8).index_fill(0, torch.tensor([9]), 0)
    files = {"model.toy": b"TOY!" + table.numpy().tobytes(), "config.json": as_json({"hidden_size": 99})}
    folder = write_all(tmp_path, files)
    assert_same(inspector.open(folder)["embed_tokens.weight"].torch(), table)
    overview = inspector.info(folder)
    assert overview.headline.architecture == "plaything"
    assert overview.tied[0].tensors == ("embed_tokens.weight", "top.weight")
    assert [finding.check for finding in inspector.scan(folder).findings] == ["padding-rows"]
    with pytest.raises(NotFoundError, match="no file or folder"):
        inspector.open("absent.toy")
