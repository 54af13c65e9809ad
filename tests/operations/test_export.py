import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import inspector
from inspector.errors import OutputError
from inspector.operations.export.writers import file_name
from tests.helpers import TORCH_DTYPES, as_float64, assert_same, randn, random_bits, write


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 6)], ids=str)
@pytest.mark.parametrize("dtype", TORCH_DTYPES, ids=str)
def test_exports_are_bit_exact(tmp_path, dtype, shape):
    expected = random_bits(dtype, shape)
    tensor = inspector.open(write(tmp_path / "m", {"w": expected}))["w"]
    for name in ("w.pt", "w.safetensors", "w.npy"):
        inspector.save(tensor, tmp_path / name)
    for mmap in (False, True):
        assert_same(torch.load(tmp_path / "w.pt", weights_only=True, mmap=mmap), expected)
    assert zipfile.ZipFile(tmp_path / "w.pt").testzip() is None
    assert_same(load_file(tmp_path / "w.safetensors")["w"], expected)
    np.testing.assert_array_equal(as_float64(torch.from_numpy(np.load(tmp_path / "w.npy"))), as_float64(expected))


def test_fp4_is_exported_as_safetensors_loads_it(tmp_path):
    source = write(tmp_path / "m", {"w": random_bits(torch.uint8, (3, 5)).view(torch.float4_e2m1fn_x2)})
    for name in ("w.pt", "w.safetensors"):
        inspector.save(inspector.open(source)["w"], tmp_path / name)
    assert_same(torch.load(tmp_path / "w.pt", weights_only=True), load_file(source)["w"])
    assert_same(load_file(tmp_path / "w.safetensors")["w"], load_file(source)["w"])


def test_a_pattern_exports_several_and_a_slice_applies(tmp_path, run):
    tensors = {"a.weight": randn(1500, 1000), "b.weight": randn(9, 3, dtype=torch.bfloat16), "b.bias": randn(3)}
    source = write(tmp_path / "m", tensors)
    for name, load in (("all.pt", torch.load), ("all.safetensors", load_file)):
        assert run("export", source, "*.weight", "--slice", "1:", "-o", tmp_path / name).status == 0
        loaded = load(tmp_path / name)
        assert sorted(loaded) == ["a.weight", "b.weight"]
        for key, value in loaded.items():
            assert_same(value, tensors[key][1:])
    assert "holds one tensor" in run("export", source, "*.weight", "-o", tmp_path / "all.npy").err


def test_an_existing_file_needs_force(tmp_path, run):
    source, output = write(tmp_path / "m", {"w": randn(3)}), write(tmp_path / "w.pt", b"mine")
    refused = run("export", source, "w", "-o", output)
    assert (refused.status, "--force" in refused.err, output.read_bytes()) == (2, True, b"mine")
    assert run("export", source, "w", "-o", output, "--force").status == 0
    assert_same(torch.load(output), randn(3))


def test_a_failed_export_leaves_the_old_file_and_nothing_else(tmp_path, hub, publish):
    tensor = inspector.open(publish({"model.safetensors": write(tmp_path / "m", {"w": randn(99)})}))["w"]
    output = write(tmp_path / "out/w.pt", b"mine")
    hub.faults = [404]
    with pytest.raises(inspector.InspectorError):
        inspector.save(tensor, output, force=True)
    assert [path.read_bytes() for path in output.parent.iterdir()] == [b"mine"]
    with pytest.raises(OutputError, match=r"End it in \.pt"):
        inspector.save(tensor, tmp_path / "w.txt")


def test_file_names_are_safe():
    assert file_name("a/b", "../../x\n<y>.weight", suffix=".pt") == "a_b__x_y_.weight.pt"
    assert len(file_name("a" * 999, "b" * 999, "c" * 999, suffix=".safetensors")) < 255
