"""Small files that must not cost much: descriptors, temporary bytes and steps are counted, never seconds."""

import io
import pickle
import pickletools
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
import pytest
import torch
from onnx import helper, numpy_helper

import inspector
from inspector.core import limits
from inspector.errors import LimitError, OutputError
from inspector.formats import onnx
from inspector.formats.pytorch import unpickle
from inspector.operations.check import guesses
from inspector.sources import spool
from tests.helpers import ROOT, assert_same, assert_stats, deflated, onnx_model, randn, torch_bytes, write


@pytest.fixture
def temporary_files(monkeypatch, tmp_path):
    """Every temporary file that is made, with the bytes written to it. None may take more than `room`."""

    class Counted(io.FileIO):
        written, room = 0, sys.maxsize

        def write(self, data):
            if self.written >= self.room:
                raise OSError(28, "No space left on device")
            count = super().write(data[: self.room - self.written])
            self.written += count
            return count

    made = []

    def make(**options):
        made.append(Counted(tmp_path / f"temporary-{len(made)}", "w+"))
        return made[-1]

    monkeypatch.setattr(tempfile, "TemporaryFile", make)
    return made


@pytest.mark.parametrize("verb", [["scan"], ["export", "*", "-o", "all.pt"]], ids=["scan", "export"])
def test_more_compressed_arrays_than_descriptors(tmp_path, verb):
    resource = pytest.importorskip("resource")
    np.savez_compressed(tmp_path / "m.npz", *randn(1100, 5).numpy())
    arguments = [tmp_path / each if each.endswith(".pt") else each for each in verb[1:]]
    limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (64, 64))
    command = [sys.executable, "-m", "inspector", verb[0], tmp_path / "m.npz", *arguments]
    done = subprocess.run(command, cwd=ROOT, preexec_fn=limit, capture_output=True, text=True)
    assert (done.returncode, "1,100 tensors" in done.stdout) == (0, True), done.stderr


def test_views_of_a_deflated_storage_share_one_copy(temporary_files):
    storage = randn(80, 8192)
    views = {f"v{number}": view for number, view in enumerate(storage)}
    model = inspector.open(io.BytesIO(deflated(torch_bytes(views))))
    for each in inspector.scan(model).tensors:
        assert_stats(each.stats, views[each.name])
    for name, view in views.items():
        assert_same(model[name].torch(), view)
    assert len(temporary_files) == 1
    assert temporary_files[0].written < 1.01 * storage.nbytes
    del model
    assert temporary_files[0].closed


def test_old_copies_are_dropped_and_made_again_when_needed(temporary_files, monkeypatch):
    monkeypatch.setattr(spool, "_SHARED_BYTES", 10_000)
    tensors = {f"t{number}": randn(1000, seed=number) for number in range(20)}
    opened = dict(inspector.open(io.BytesIO(deflated(torch_bytes(tensors)))))
    for name in [*tensors, *tensors]:
        assert_same(opened[name].torch(), tensors[name])
    assert len(temporary_files) > 10
    assert sum(not file.closed for file in temporary_files) == 2


def test_integer_fields_of_onnx_share_a_temporary_file(temporary_files):
    arrays = {f"t{number}": np.arange(3000) * number for number in range(30)}
    fields = [helper.make_tensor(name, 7, array.shape, array) for name, array in arrays.items()]
    opened = dict(inspector.open(io.BytesIO(onnx_model(fields).SerializeToString())))
    for name, array in arrays.items():
        np.testing.assert_array_equal(opened[name].numpy(), array)
    assert len(temporary_files) == 1


def test_a_full_disk_spoils_no_later_read(temporary_files):
    values = randn(600_000)
    tensor = inspector.open(io.BytesIO(deflated(torch_bytes(values))))["tensor"]
    tensor.first()
    temporary_files[0].room = 1_500_000
    with pytest.raises(OutputError, match="No space left"):
        tensor.torch()
    temporary_files[0].room = sys.maxsize
    assert_same(tensor.torch(), values)


def test_subgraphs_see_outer_names_without_a_copy_of_them(monkeypatch):
    def branch(number):
        codes = numpy_helper.from_array(np.full(2, number, np.int8), "codes")
        return helper.make_graph(
            [helper.make_node("DequantizeLinear", ["codes", "scale"], ["w"])], "g", [], [], [codes]
        )

    scopes, finder = [], onnx.ScaleFinder
    monkeypatch.setattr(onnx, "ScaleFinder", lambda graph, scope: scopes.append(scope) or finder(graph, scope))
    nodes = [helper.make_node("If", ["c"], [f"o{number}"], then_branch=branch(number)) for number in range(100)]
    outer = [numpy_helper.from_array(np.float32(0.5), name) for name in ["scale", *map(str, range(99))]]
    model = inspector.open(io.BytesIO(onnx_model(outer, nodes).SerializeToString()))
    # The nodes have no names, so all the branches have the same path.
    values = sorted(model[name].first(1)[0] for name in model if "codes" in name)
    assert values == [number * 0.5 for number in range(100)]
    assert sum({id(names): len(names) for scope in scopes for names in scope.maps}.values()) == 200


def test_layers_with_a_role_each_are_not_compared_in_pairs(tmp_path, monkeypatch):
    compared = []

    class Roles(frozenset):
        def __lt__(self, other):
            compared.append(other)
            return super().__lt__(other)

    monkeypatch.setattr(guesses, "frozenset", Roles, raising=False)
    tensors = {f"layers.{n}.{role}": torch.ones(1) for n in range(300) for role in ("shared", f"own{n}")}
    assert inspector.scan(write(tmp_path / "m.safetensors", tensors)).findings == ()
    assert len(compared) == 300


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_long_pickle_is_counted_before_it_is_followed(monkeypatch, protocol, zipped):
    items = [[number, -(2**70), 0.5, f"{number}.", b"." * number, complex(number)] for number in range(300)]
    content = {"items": items, "w": np.arange(3.0)}
    data = torch_bytes(content, pickle_protocol=protocol) if zipped else pickle.dumps(content, protocol)
    length = len(list(pickletools.genops(data[data.index(bytes([0x80, protocol])) :])))
    followed, step = [], unpickle.Machine.step
    monkeypatch.setattr(unpickle.Machine, "step", lambda *arguments: followed.append(step(*arguments)))
    monkeypatch.setattr(unpickle, "_STEPS_BETWEEN_CHECKS", 10)
    monkeypatch.setattr(limits, "PICKLE_STEPS", length - 1)
    with pytest.raises(LimitError, match="pickle instructions"):
        inspector.open(io.BytesIO(data))
    assert len(followed) < 10
    monkeypatch.setattr(limits, "PICKLE_STEPS", length)
    assert list(inspector.open(io.BytesIO(data))["w"].numpy()) == [0, 1, 2]
