"""torchao and quanto, against what those libraries saved and decoded."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save

import inspector
from tests.helpers import as_json, assert_windows, write, write_all
from tests.quant.make_subclass_cases import FOLDER, original

CASES = ["torchao.safetensors", "torchao.pt", "older-torchao.pt", "quanto.safetensors", "quanto.pt"]
CASES += ["torchao-llama", "quanto-llama"]
NOT_REAL = ("quantisation", "missing-scale")


def expected_of(case):
    return dict(np.load(FOLDER / f"{case.partition('.')[0]}.npz"))


def flattened():
    with safe_open(FOLDER / "torchao.safetensors", "pt") as file:
        return load_file(FOLDER / "torchao.safetensors"), file.metadata()


@pytest.mark.parametrize("case", CASES)
def test_each_weight_equals_what_its_maker_decodes(case):
    model, expected = inspector.open(FOLDER / case), expected_of(case)
    assert {name for name in model if model[name].weight} == set(expected)
    assert not [name for name in model if any(part in name for part in ("qdata", "_data", "._", ".weight."))]
    assert not {finding.check for finding in model.findings} & set(NOT_REAL)
    for name, values in expected.items():
        np.testing.assert_array_equal(model[name].numpy(), values, name)


@pytest.mark.parametrize("name", ["qint4_5.weight", "qint2_7.weight", "qint2_8.weight", "qint4_ungrouped.weight"])
def test_any_window_of_stacked_rows(name):
    assert_windows(inspector.open(FOLDER / "quanto.safetensors")[name], expected_of("quanto")[name])


@pytest.mark.parametrize("case", CASES)
def test_each_weight_is_its_original_rounded(case, tmp_path):
    model, expected = inspector.open(FOLDER / case), expected_of(case)
    tensors = {name: model[name].torch() for name in model if not name.endswith("_scale")}
    tensors |= {name: original(*values.shape) for name, values in expected.items()}
    result = inspector.diff(write(tmp_path / "m.safetensors", tensors), model, weights_only=True)
    assert {pair.a: pair.verdict for pair in result.pairs if pair.a in expected} == dict.fromkeys(expected, "rounded")
    assert not result.differs


@pytest.mark.parametrize(
    ("case", "codes"),
    [("undecoded.pt", "nf4.weight.quantized_data"), ("older-undecoded.pt", "int4.weight.tensor_impl.packed_weight")],
)
def test_a_class_that_is_not_decoded_has_a_caveat(case, codes):
    model = inspector.open(FOLDER / case)
    assert model[codes].caveat.check in NOT_REAL
    assert codes in {finding.tensor for finding in model.findings}


def test_torchaos_parts_are_not_decoded_on_a_guess(tmp_path):
    tensors, metadata = flattened()
    said = json.loads(metadata["int8.weight"])
    metadata["int8.weight"] = json.dumps(said | {"_type": "Int4Tensor"})
    metadata["int8_groups.weight"] = metadata["int8_dynamic.weight"]
    metadata["int3.weight"] = "[]"
    del tensors["int4._weight_zero_point"], tensors["float8._weight_scale"], metadata["mxfp8.weight"]
    del tensors["nvfp4_tiled._weight_per_tensor_scale"]
    model = inspector.open(write(tmp_path / "m.safetensors", save(tensors, metadata)))
    spoilt = {
        f"{name}._weight_qdata" for name in ("int8", "int8_groups", "int3", "int4", "float8", "mxfp8", "nvfp4_tiled")
    }
    assert {finding.tensor for finding in model.findings if finding.check in NOT_REAL} == spoilt
    assert all(model[name].caveat for name in spoilt)


@pytest.mark.parametrize("config", [{}, {"hidden_size": 128}])
def test_quantos_shapes_are_not_guessed(tmp_path, config):
    shutil.copy(FOLDER / "quanto-llama/model.safetensors", tmp_path)
    model = inspector.open(write_all(tmp_path, {"config.json": as_json(config)}))
    assert model["model.layers.0.mlp.up_proj.weight"].caveat.check == "quantisation"


def test_narrow_integers_saturate_at_their_own_ends():
    codes = flattened()[0]["int2._weight_qdata"]
    usage = inspector.open(FOLDER / "torchao.safetensors")["int2.weight"].survey().usage
    assert [level for level, _ in usage.codes] == [-2, -1, 0, 1]
    assert usage.saturated >= float(torch.isin(codes, torch.tensor([-2, 1])).double().mean()) > 0


@pytest.mark.parametrize("case", ["torchao-llama", "quanto-llama"])
def test_what_the_makers_saved_passes_check(case):
    assert not inspector.check(FOLDER / case).count("error")


@pytest.mark.parametrize("case", ["torchao.pt", "older-torchao.pt"])
def test_transformers_admits_torchaos_classes_in_a_pickle(tmp_path, case):
    shutil.copy(FOLDER / "torchao-llama/config.json", tmp_path)
    shutil.copy(FOLDER / case, tmp_path / "pytorch_model.bin")
    codes = {finding.check for finding in inspector.check(tmp_path).findings}
    assert ("refused-pickle" in codes, "unknown-imports" in codes) == (False, True)
