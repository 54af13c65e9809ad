import argparse
import io
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import inspector
from tests.helpers import TORCH_DTYPES, as_json, assert_same, assert_windows, randn, random_bits, torch_bytes, write

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning", "ignore::FutureWarning")
LAYOUTS = {"zip": {}, "protocol 5": {"pickle_protocol": 5}, "legacy": {"_use_new_zipfile_serialization": False}}


def opened(content, **options):
    return inspector.open(io.BytesIO(torch_bytes(content, **options)))


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4))
        self.head = torch.nn.Linear(4, 4)
        self.head.weight = self.body[0].weight
        self.register_buffer("shift", randn(4))

    def forward(self, x):
        return self.head(self.body(x)) + self.shift


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_dtype(layout):
    tensors = {str(dtype): random_bits(dtype, (5, 4))[1:, 1:] for dtype in TORCH_DTYPES}
    model = opened(tensors, **LAYOUTS[layout])
    assert model.findings == ()
    for name, expected in tensors.items():
        assert_same(model[name].torch(), expected)


@given(st.permutations(range(4)), st.integers(1, 3), st.integers(0, 2), st.booleans())
def test_views_read_and_export_in_row_major_order(tmp_path_factory, order, step, start, expanded):
    view = randn(4, 5, 6, 7).permute(order)[start:, ::step, :, start:]
    view = view[:, :, :1].expand(view.shape) if expanded else view
    tensor, path = opened(view)["tensor"], tmp_path_factory.mktemp("out") / "w.pt"
    assert_windows(tensor, view, count=3)
    inspector.save(tensor, path)
    assert_same(torch.load(path), view)


def test_a_large_transposed_tensor_is_read_once(tmp_path, monkeypatch):
    monkeypatch.setattr("inspector.operations.export.stream._BAND_BYTES", 1000)
    view = randn(2000, 1500).t()
    model = opened(view)
    inspector.save(model["tensor"], tmp_path / "w.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "w.npy"), view.numpy())
    assert model.bytes_read < 1.02 * view.nbytes


def test_lazy_negation_conjugation_and_fp4():
    values = torch.complex(randn(3), randn(3, seed=1))
    packed = random_bits(torch.uint8, (4, 3)).view(torch.float4_e2m1fn_x2)
    model = opened({"conj": values.conj(), "neg": values.clone().conj().imag, "fp4": packed[1:]})
    assert_same(model["conj"].torch(), values.conj().resolve_conj())
    assert_same(model["neg"].torch(), -values.imag.contiguous())
    assert_same(model["fp4"].torch(), packed[1:])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_training_checkpoint(layout):
    array = np.asfortranarray(randn(3, 4).numpy().astype(">f8"))
    content = {
        "model": Net(),
        "args": argparse.Namespace(rate=0.1, mean=array, best=np.float32(0.5)),
        "state": {0: [randn(2), None], "0": [randn(2, seed=1)]},
        "sparse": torch.eye(3).to_sparse(),
    }
    content["cycle"] = content
    model = opened(content, **LAYOUTS[layout])
    for name, expected in content["model"].state_dict().items():
        assert_same(model[f"model.{name}"].torch(), expected)
    assert_windows(model["args.mean"], array)
    assert_windows(model["state.0.0#2"], randn(2, seed=1))
    assert model["sparse.values"].numpy().tolist() == [1, 1, 1]
    info = inspector.info(model)
    assert [tie.tensors for tie in info.tied] == [("model.body.0.weight", "model.head.weight")]
    rows = {row[0]: row[1:] for section in info.sections if section.key == "objects" for row in section.rows}
    assert (rows["args.rate"][1], rows["args.best"][1], rows["args"][0]) == ("0.1", "0.5", "argparse.Namespace")
    assert (rows["model.head.bias"][2], rows["model.shift"][2]) == (True, False)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_nothing_is_run(tmp_path, layout, run):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    path = write(tmp_path / "m.pt", torch_bytes({"trap": Trap(), "w": randn(2)}, **LAYOUTS[layout]))
    imports = {row["name"]: row["kind"] for row in run("info", path, "--json").json["details"]["imports"]}
    assert "trust" in imports[f"{os.mkdir.__module__}.mkdir"]
    assert not (tmp_path / "sprung").exists()


def test_torchscript_with_code_constants_and_extra_files(tmp_path, run):
    net, path = Net().eval(), tmp_path / "m"
    torch.jit.save(torch.jit.script(net), path, _extra_files={"about.json": '{"rate":16000}'})
    for name, expected in net.state_dict().items():
        assert_same(inspector.open(path)[name].torch(), expected)
    details = run("info", path, "--json").json["details"]
    assert f"test_pytorch.py:{Net.forward.__code__.co_firstlineno + 1}" in "".join(
        each["text"] for each in details["code"]
    )
    assert '"rate": 16000' in details["files"][0]["text"]
    torch.jit.save(torch.jit.freeze(torch.jit.script(net)), path)
    assert any(torch.equal(tensor.torch(), net.shift) for tensor in inspector.open(path).values())


def test_pt2(tmp_path):
    net = Net()
    torch.export.save(torch.export.export(net, (randn(1, 4),)), tmp_path / "m.pt2")
    model = inspector.open(tmp_path / "m.pt2")
    for name, expected in net.state_dict().items():
        assert_same(model[name].torch(), expected)


def test_shards_folders_plain_pickles_and_rezipped_files(tmp_path):
    for number in (1, 2):
        write(tmp_path / f"bin/pytorch_model-0000{number}-of-00002.bin", torch_bytes({f"w{number}": randn(number)}))
    index = {"weight_map": {f"w{number}": f"pytorch_model-0000{number}-of-00002.bin" for number in (1, 2)}}
    assert_windows(
        inspector.open(write(tmp_path / "bin/pytorch_model.bin.index.json", as_json(index)).parent)["w2"], randn(2)
    )
    write(tmp_path / "debug/q.pt", torch_bytes(randn(3)))
    write(tmp_path / "debug/k.pt", torch_bytes({"a": randn(3)}))
    assert list(inspector.open(tmp_path / "debug")) == ["k.a", "q"]
    assert_windows(inspector.open(io.BytesIO(pickle.dumps({"a": randn(3, 2).numpy()})))["a"], randn(3, 2))
    original = zipfile.ZipFile(io.BytesIO(torch_bytes({"w": randn(900, 700)})))
    with zipfile.ZipFile(tmp_path / "again.pt", "w", zipfile.ZIP_DEFLATED) as again:
        for name in original.namelist():
            again.writestr(name, original.read(name))
    assert_windows(inspector.open(tmp_path / "again.pt")["w"], randn(900, 700), count=2)


def test_a_remote_file_is_read_by_range(publish, run):
    content = torch_bytes({f"w{number}": randn(500, 500) for number in range(20)} | {"small": randn(9)})
    shown = run("show", publish({"pytorch_model.bin": content}), "small", "--json").json
    assert shown["first"] == randn(9).tolist()
    assert shown["bytes_read"] < 100_000
