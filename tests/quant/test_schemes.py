"""Verdicts follow a scheme's fields and a tensor's values, whatever the label says and wherever the files lie."""

import json

import numpy as np
import pytest

import inspector
from inspector.quant.scheme import Scheme
from tests.helpers import DATA, as_json, model_files, randn, write, write_all
from tests.operations.test_diff import awq

CASES = sorted(DATA.glob("*/*.expected.npz"))


def verdicts(a, b):
    return [(pair.verdict, pair.cause, pair.transform) for pair in inspector.diff(a, b).pairs]


@pytest.mark.parametrize("label", ["reworded", "AWQ GPTQ Q1_0 packed"])
@pytest.mark.parametrize("case", CASES, ids=lambda path: path.name.split(".")[0])
def test_rewording_a_label_changes_no_verdict(case, label, tmp_path, monkeypatch):
    folder = case.with_name(case.name.split(".")[0])
    ((name, values),) = np.load(case).items()
    noise = randn(*values.shape) * float(values.std())
    originals = [
        write(tmp_path / f"{level}.safetensors", {name: noise * level + noise.new_tensor(values)})
        for level in (0.001, 0.03, 0.1, 0.2, 0.4, 2)
    ]
    before = [verdicts(original, folder) for original in originals]
    assert before[0][0][0] == "rounded" != before[-1][0][0]
    monkeypatch.setattr(Scheme, "label", label)
    assert inspector.open(folder)[name].info.scheme == label
    assert [verdicts(original, folder) for original in originals] == before


def test_awq_is_recognised_under_another_label(tmp_path, monkeypatch):
    monkeypatch.setattr(Scheme, "label", "reworded")
    gate, factors = randn(320, 128), (randn(128, seed=2) / 2).exp()
    config = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 32}}
    norm = 1 + randn(128) / 10
    original = {"l.0.gate.weight": gate, "l.0.norm.weight": norm}
    parts = {f"l.0.gate.{key}": part.contiguous() for key, part in awq(gate * factors).items()}
    parts["l.0.norm.weight"] = norm / factors
    result = inspector.diff(write(tmp_path / "a", original), write_all(tmp_path / "b", model_files(parts, config)))
    assert (result.pairs[0].verdict, [finding.check for finding in result.findings]) == ("rounded", ["folded-scales"])


@pytest.mark.parametrize(
    ("case", "label"),
    [
        ("quantised/fp8-block", "FP8 E4M3, 128 × 128 blocks"),
        ("quantised/bnb-int8", "bitsandbytes INT8, a scale for each channel"),
        ("makers/awq-32", "AWQ 4-bit, groups of 32"),
        ("makers/mlx-mxfp8-8", "MLX MXFP8, groups of 32"),
    ],
)
def test_labels(case, label):
    assert [info.scheme for info in inspector.open(DATA / case).listing().tensors] == [label]


def test_one_gptq_file_under_two_versions_differs_on_disk_and_on_the_hub(tmp_path, publish):
    folder = DATA / "makers/gptq-4"
    config = json.loads((folder / "config.json").read_text())
    sides = []
    for form in ("gptq", "gptq_v2"):
        config["quantization_config"] |= {"checkpoint_format": form, "sym": False}
        sides.append({"model.safetensors": (folder / "model.safetensors").read_bytes(), "config.json": as_json(config)})
    on_disk = inspector.diff(*(write_all(tmp_path / str(number), side) for number, side in enumerate(sides)))
    repos = [publish(side) for side in sides]
    assert on_disk.differs
    assert inspector.diff(*repos).pairs == on_disk.pairs
    assert [finding.check for finding in inspector.diff(repos[0], publish(sides[0])).findings] == ["equal-hashes"]


def test_a_renamed_file_with_an_equal_hash_is_not_read(publish):
    data = model_files({"w": randn(9, 9), "v": randn(9)})["model.safetensors"]
    result = inspector.diff(publish({"a.safetensors": data}), publish({"b.safetensors": data}))
    assert [finding.check for finding in result.findings] == ["equal-hashes"]
