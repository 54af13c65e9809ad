import json

import gguf
import numpy as np
import pytest
import torch
from safetensors.numpy import save, save_file

import inspector
from inspector.errors import UsageError
from tests.helpers import write_gguf
from tests.quant.make_losses import FILE, figures, weights

WEIGHTS = weights()


def by_gguf(values, key):
    kind = gguf.GGMLQuantizationType[key.upper()]
    return gguf.dequantize(gguf.quantize(values, kind), kind)


def assert_figures(loss, expected):
    assert {key: getattr(loss, key) for key in expected} == pytest.approx(expected, rel=1e-4)


@pytest.fixture
def stored(tmp_path):
    def store(values, name="w"):
        save_file({name: np.ascontiguousarray(values)}, tmp_path / "w.safetensors")
        return inspector.open(tmp_path / "w.safetensors")[name]

    return store


@pytest.mark.parametrize("case", WEIGHTS)
def test_every_format_loses_what_its_makers_quantiser_does(stored, case):
    values = WEIGHTS[case]
    expected = json.loads(FILE.read_text())[case]
    expected |= {key: figures(values, by_gguf(values, key)) for key in ("q8_0", "q4_0", "mxfp4")}
    result = inspector.quantisation_loss(stored(values))
    assert {each.format for each in result.formats} == set(expected)
    for key, wanted in expected.items():
        assert_figures(result[key], wanted)


def test_fp8_rounds_every_bf16_value_as_torch_does(stored):
    values = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16).float()
    values = values[values.abs() <= 448][None]
    expected = figures(values, values.to(torch.float8_e4m3fn).float())
    assert_figures(inspector.quantisation_loss(stored(values.numpy()))["fp8"], expected)


@pytest.mark.parametrize(
    ("name", "shape", "part", "row"),
    [
        ("conv.weight", (24, 32, 3, 3), "", 288),
        ("mlp.experts.up_proj", (3, 10, 64), "", 64),
        ("norm.weight", (96,), "", 96),
        ("w", (20, 100), "::-2, 3:67", 64),
        ("w", (1100, 1024), "", 1024),
    ],
)
def test_groups_run_along_rows(stored, name, shape, part, row):
    tensor = stored(np.random.default_rng(1).standard_normal(shape, np.float32), name)[part]
    result, rows = inspector.quantisation_loss(tensor), tensor.numpy().reshape(-1, row)
    assert result.length == row
    assert_figures(result["Q4_0"], figures(rows, by_gguf(rows, "q4_0")))


def test_a_weight_stored_inputs_first_is_rounded_along_its_columns(stored, run, tmp_path):
    values = WEIGHTS["uneven"]
    tensor = stored(values.T, "h.0.mlp.c_fc.weight")
    assert "along its columns" in inspector.quantisation_loss(tensor).notes[-1]
    expected = json.loads(FILE.read_text())["uneven"]["int8"]
    assert_figures(inspector.quantisation_loss(tensor, "columns")["int8"], expected)
    with pytest.raises(UsageError, match="no columns"):
        inspector.quantisation_loss(tensor[0], "columns")


def test_a_format_that_cannot_hold_the_tensor_says_why(stored):
    result = inspector.quantisation_loss(stored(np.full((2, 96), 1e6, np.float32)))
    assert (result["int4_g128"].rel_error, result["q4_0"].rel_error) == (None, None)
    assert "groups of 128" in result["int4_g128"].problem and "too large" in result["q4_0"].problem
    assert result["q8_0"].rel_error < 1e-3
    assert {each.rel_error for each in inspector.quantisation_loss(stored(np.zeros((2, 128)))).formats} == {0}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.array([[1, np.nan]]), "1 NaN or Inf value"),
        (np.zeros((0, 32)), "no values"),
        (np.ones((2, 32), np.int32), "floating-point"),
        (np.ones((2, 32), np.complex64), "complex"),
        (np.full((2, 32), 1e100), "beyond float32"),
        (np.full((2, 32), 1e-100), "beyond float32"),
    ],
)
def test_what_has_no_loss_is_refused(stored, values, message):
    with pytest.raises(UsageError, match=message):
        inspector.quantisation_loss(stored(values))


def test_the_kurtosis_stands_beside_the_loss(stored, run, tmp_path):
    values = np.random.default_rng(0).standard_t(5, (64, 64))
    expected = ((values - values.mean()) ** 4).mean() / values.var() ** 2
    assert inspector.quantisation_loss(stored(values)).kurtosis == pytest.approx(expected, rel=1e-9)
    assert f"Kurtosis {expected:.3g}:" in run("show", tmp_path / "w.safetensors", "w", "--quantisation-loss").out


def test_a_quantised_weight_is_judged_on_its_real_values(tmp_path, run):
    kind, values = gguf.GGMLQuantizationType.Q8_0, WEIGHTS["gaussian"]
    path = write_gguf(tmp_path / "m.gguf", {"w": (gguf.quantize(values, kind), kind)})
    real = by_gguf(values, "q8_0")
    found = run("show", path, "w", "--quantisation-loss", "--json").json["quantisation_loss"]
    errors = {each["format"]: each["rel_error"] for each in found["formats"]}
    assert errors["q8_0"] == 0 and errors["q4_0"] == pytest.approx(figures(real, by_gguf(real, "q4_0"))["rel_error"])
    said = run("show", path, "w", "--quantisation-loss").out
    assert "not in the model's answers" in said and "Q8_0 already" in said


def test_a_remote_answer_is_fetched_once_and_then_cached(publish):
    repo, values = publish({"model.safetensors": save({"w": WEIGHTS["gaussian"]})}), WEIGHTS["gaussian"]
    results = []
    for expected in (values.nbytes, 0):
        tensor = inspector.open(repo)["w"]
        before = tensor.job.bytes_read
        results.append(inspector.quantisation_loss(tensor))
        assert tensor.job.bytes_read - before == expected
    assert results[0] == results[1]


def test_the_command_line_groups_along_columns(tmp_path, run):
    values = np.random.default_rng(0).standard_normal((64, 96), np.float32) * np.geomspace(1, 99, 96, dtype=np.float32)
    (path := tmp_path / "w.safetensors").write_bytes(save({"w": values}))
    found = run("show", path, "w", "--quantisation-loss", "--along", "columns", "--json").json["quantisation_loss"]
    turned = np.ascontiguousarray(values.T)
    errors = {each["format"]: each["rel_error"] for each in found["formats"]}
    assert errors["q4_0"] == pytest.approx(figures(turned, by_gguf(turned, "q4_0"))["rel_error"])
