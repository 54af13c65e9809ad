"""An rsLoRA adapter's update, judged by PEFT's own merge."""

import json

import pytest
from safetensors.torch import load_file

import inspector
from tests.helpers import DATA, as_json, write_all

BASE, MERGED, ADAPTER = (DATA / "rslora" / name for name in ("base.safetensors", "merged.safetensors", "adapter"))


def errors(adapter):
    result = inspector.diff(BASE, adapter)
    assert (result.only_a, result.only_b, result.findings) == ((), (), ())
    return {pair.a: pair.rel_error for pair in result.pairs}


def errors_of_the_merge():
    base, merged = load_file(BASE), load_file(MERGED)
    return {name: float((merged[name].double() - each).norm() / each.double().norm()) for name, each in base.items()}


def test_the_update_is_as_large_as_pefts():
    assert errors(ADAPTER) == pytest.approx(errors_of_the_merge(), rel=1e-6)


def test_without_the_setting_it_is_smaller_by_the_root_of_each_rank(tmp_path):
    files = {path.name: path.read_bytes() for path in ADAPTER.iterdir()}
    files["adapter_config.json"] = as_json(json.loads(files["adapter_config.json"]) | {"use_rslora": False})
    plain, merged = errors(write_all(tmp_path, files)), errors_of_the_merge()
    assert [merged[name] / plain[name] for name in ("q_proj.weight", "v_proj.weight")] == pytest.approx([2, 3])
