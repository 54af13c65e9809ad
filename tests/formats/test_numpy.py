import io
import os

import ml_dtypes
import numpy as np
import pytest

import inspector
from tests.helpers import assert_windows, randn

VALUES = randn(30, 4, 20).numpy() * 9
ARRAYS = {
    "plain": VALUES,
    "fortran": np.asfortranarray(VALUES),
    "big-endian": VALUES.astype(">i2"),
    "big-endian complex": VALUES.astype(">c8"),
    "bfloat16": VALUES.astype(ml_dtypes.bfloat16),
    "scalar": np.array(2.5),
    "empty": VALUES[:0],
}


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("case", ARRAYS)
def test_arrays(case, save):
    buffer, array = io.BytesIO(), ARRAYS[case]
    save(buffer, array)
    tensor = inspector.open(buffer)["tensor" if save is np.save else "arr_0"]
    assert_windows(tensor, np.abs(array) if "complex" in case else array)


def test_objects_are_flagged_and_never_unpickled():
    buffer = io.BytesIO()
    np.savez(buffer, objects=np.array([{}]), w=VALUES)
    model = inspector.open(buffer)
    assert [(finding.check, finding.tensor) for finding in model.findings] == [("unknown-dtype", "objects")]
    assert_windows(model["w"], VALUES)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_a_saved_dict_opens_as_its_arrays(tmp_path, save, run):
    ragged = np.array([VALUES[0], VALUES[1, 0]], object)
    path = tmp_path / ("m.npy" if save is np.save else "m.npz")
    save(path, {"layer": ARRAYS, "ragged": ragged, "step": 7})
    loaded = np.load(path, allow_pickle=True)
    saved, prefix = (loaded.item(), "") if save is np.save else (loaded["arr_0"].item(), "arr_0.")
    expected = {f"{prefix}layer.{name}": array for name, array in saved["layer"].items()}
    expected |= {f"{prefix}ragged.{number}": array for number, array in enumerate(saved["ragged"])}
    model = inspector.open(path)
    assert (set(model), model.findings) == (set(expected), ())
    for name, array in expected.items():
        assert_windows(model[name], np.abs(array) if "complex" in name else array)
    outcome = run("scan", path, "--json")
    assert (outcome.status, outcome.json["coverage"]) == (0, 1)


def test_nothing_in_a_saved_dict_is_run(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    np.save(tmp_path / "m.npy", {"other": Maker(), "w": VALUES})
    assert_windows(inspector.open(tmp_path / "m.npy")["w"], VALUES)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("content", [{"step": 7}, np.array(["a", None]), np.array(["text"]), np.empty(0)], ids=repr)
def test_a_scan_of_no_values_does_not_pass(tmp_path, run, content):
    np.save(tmp_path / "m.npy", content)
    outcome = run("scan", tmp_path / "m.npy", "-o", tmp_path / "r.html")
    assert (outcome.status, outcome.out.split(":")[0]) == (2, "Unchecked")
    assert "wi-verdict warning" in (tmp_path / "r.html").read_text()
