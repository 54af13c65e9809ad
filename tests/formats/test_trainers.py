"""Files that Keras, Flax and Orbax wrote (see make_trainers.py), and HDF5 and zarr in their other layouts."""

import json
import random
import shutil
import tarfile
import zipfile
from pathlib import Path

import h5py
import msgpack
import numpy as np
import pytest
import tensorstore

import inspector
from inspector.errors import FormatError
from inspector.operations.diff.matching.frameworks import Merged
from tests.helpers import randn, write_all

KINDS = ["kinds.msgpack", *(f"kinds_{store}_zarr{version}" for store in ("ocdbt", "files") for version in (2, 3))]


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    for name in ("trainers", "transformers_ports"):
        with tarfile.open(Path(__file__).parents[1] / f"data/{name}.tar.xz") as archive:
            archive.extractall(folder, filter="data")
    return folder


def values_of(source):
    with inspector.open(source) as checkpoint:
        return {name: np.asarray(tensor.numpy(), np.float64) for name, tensor in checkpoint.items()}


def contents(arrays):
    return sorted((each.shape, each.tobytes()) for each in arrays.values())


def faults(result):
    return [each for each in result.findings if each.severity != "note"]


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        *((each, "kinds") for each in KINDS),
        *((each, "flax") for each in ("port.msgpack", "port_orbax")),
        *((each, "trained") for each in ("checkpoint_4", "run/4", "run")),
    ],
)
def test_flax_and_orbax_have_their_tree_s_names_and_values(written, file, expected):
    found, wanted = values_of(written / file), dict(np.load(written / f"expected/{expected}.npz"))
    if file == "kinds.msgpack":
        assert inspector.info(written / file).metadata["count"] == wanted.pop("count")
    np.testing.assert_equal(found, wanted)


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        *((each, "keras") for each in ("port.keras", "port.weights.h5", "legacy.h5", "sharded")),
        *((each, "keras_trained") for each in ("trained.keras", "trained.h5")),
    ],
)
def test_keras_has_its_model_s_values(written, file, expected):
    assert contents(values_of(written / file)) == contents(np.load(written / f"expected/{expected}.npz"))


def test_keras_bfloat16(written):
    tensor = inspector.open(written / "bfloat16.weights.h5")["layers.dense.vars.0"]
    assert tensor.info.dtype == "BF16"
    np.testing.assert_equal(np.float64(tensor.numpy()), np.load(written / "expected/keras_bfloat16.npz")["kernel"])


@pytest.mark.parametrize("file", ["port.keras", "legacy.h5", "trained.keras", "trained.h5", "checkpoint_4", "run/4"])
def test_sound_files_scan_clean(written, file):
    result = inspector.scan(written / file)
    assert not faults(result) and result.coverage == 1


@pytest.mark.parametrize("file", KINDS)
def test_slices_across_chunks(written, file):
    wanted, tensor = np.load(written / "expected/kinds.npz")["spread"], inspector.open(written / file)["spread"]
    for key in (np.s_[7:10, 5:8], np.s_[::3, 1::5], np.s_[15, :]):
        np.testing.assert_equal(tensor[key].numpy(), wanted[key])


def test_a_keras_file_that_was_zipped_again(written, tmp_path):
    with zipfile.ZipFile(written / "port.keras") as old, zipfile.ZipFile(tmp_path / "a.keras", "w", 8) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    np.testing.assert_equal(values_of(tmp_path / "a.keras"), values_of(written / "port.keras"))


@pytest.mark.parametrize("options", [{}, {"chunks": (4, 3)}, {"chunks": (4, 7), "compression": "gzip"}])
@pytest.mark.parametrize("dtype", ["<f2", ">f4", "<i8"])
def test_hdf5_layouts(tmp_path, options, dtype):
    values = (np.random.default_rng(0).normal(size=(10, 7)) * 50).astype(dtype)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("bert/layer_._3/kernel:0", data=values, **options)
    np.testing.assert_equal(values_of(tmp_path / "a.h5"), {"bert.layer.3.kernel": np.float64(values)})


def test_hdf5_never_leaves_its_file(tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["w"] = np.ones(4)
    (tmp_path / "raw").write_bytes(bytes(32))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["own"], file["loop"] = np.arange(4.0), file
        file["linked"], file["soft"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "/"), h5py.SoftLink("/linked/w")
        file.create_dataset("stored", (4,), "f8", external=[(str(tmp_path / "raw"), 0, 32)])
        layout = h5py.VirtualLayout((4,), "f8")
        layout[:] = h5py.VirtualSource(str(tmp_path / "other.h5"), "w", (4,))
        file.create_virtual_dataset("virtual", layout)
    checkpoint = inspector.open(tmp_path / "a.h5")
    (finding,) = checkpoint.findings
    assert list(checkpoint) == ["own"] and all(each in finding.message for each in ("linked", "stored", "virtual"))


def write_orbax(folder, arrays, driver="zarr", **metadata):
    """With tensorstore, as Orbax does, but with values outside the index and an index of several levels."""
    config = {"max_decoded_node_bytes": 600, "max_inline_value_bytes": 20}
    for name, values in arrays.items():
        store = {"driver": "ocdbt", "base": f"file://{folder}/", "path": f"{name}/", "config": config}
        spec = {"driver": driver, "kvstore": store, "metadata": metadata}
        tensorstore.open(spec, create=True, shape=values.shape, dtype=values.dtype).result().write(values).result()
    kept = {"skip_deserialize": False}
    tree = {name: {"key_metadata": [{"key": name}], "value_metadata": kept} for name in arrays}
    (folder / "_METADATA").write_text(json.dumps({"tree_metadata": tree}))


SHARDED = {"name": "sharding_indexed", "configuration": {"chunk_shape": [2, 3], "codecs": ["bytes", "zstd"]}}


@pytest.mark.parametrize(
    "metadata",
    [
        {"chunks": [4, 3], "compressor": {"id": "zstd"}, "dtype": "<f4", "fill_value": 0},
        {"chunks": [4, 3], "compressor": {"id": "gzip"}, "order": "F"},
        {"chunks": [4, 7], "compressor": None},
        {"chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [4, 6]}}, "codecs": [SHARDED]},
    ],
)
def test_zarr_layouts(tmp_path, metadata):
    arrays = {f"layer.{n}": np.random.default_rng(n).normal(size=(10, 7)).astype(np.float32) for n in range(2)}
    arrays["layer.1"][:4] = 0
    write_orbax(tmp_path, arrays, "zarr3" if "codecs" in metadata else "zarr", **metadata)
    np.testing.assert_equal(values_of(tmp_path), arrays)


def test_orbax_and_flax_are_read_by_range(tmp_path):
    arrays = {name: np.random.default_rng(0).normal(size=(512, 512)).astype(np.float32) for name in "abc"}
    write_orbax(tmp_path, arrays, chunks=[128, 512], compressor={"id": "zstd"})
    packed = {name: msgpack.ExtType(1, msgpack.packb([a.shape, "float32", a.tobytes()])) for name, a in arrays.items()}
    (tmp_path / "flax").write_bytes(msgpack.packb(packed))
    for source in (tmp_path, tmp_path / "flax"):
        checkpoint = inspector.open(source)
        np.testing.assert_equal(checkpoint["c"][300:310].numpy(), arrays["c"][300:310])
        assert checkpoint.bytes_read < arrays["c"].nbytes / 3


@pytest.mark.parametrize(
    ("folder", "lost"), [("kinds_files_zarr2", "spread/1.0"), ("sharded", "port_00001.weights.h5")]
)
def test_a_lost_file_is_an_error_that_names_it(written, tmp_path, folder, lost):
    (shutil.copytree(written / folder, tmp_path / "copy") / lost).unlink()
    assert any(each.severity == "error" and lost in each.message for each in inspector.scan(tmp_path / "copy").findings)


def test_orbax_never_leaves_its_folder(written, tmp_path):
    copy = shutil.copytree(written / "kinds_files_zarr2", tmp_path / "copy")
    (copy / "spread").rename(tmp_path / "spread")
    (copy / "spread").symlink_to(tmp_path / "spread")
    assert "outside its folder" in inspector.open(copy).known_info("spread").problem


@pytest.mark.parametrize("file", ["port.msgpack", "port.weights.h5", "port.keras"])
def test_no_cut_goes_unnoticed(written, tmp_path, file):
    data = (written / file).read_bytes()
    for length in [len(data) - 1, *random.Random(0).sample(range(20, len(data)), 8)]:
        (tmp_path / file).write_bytes(data[:length])
        try:
            assert any(each.check == "truncated" for each in inspector.open(tmp_path / file).findings)
        except FormatError as error:
            assert "truncated" in str(error)


def test_other_frameworks_files_do_not_make_a_folder_ambiguous(written, tmp_path):
    for name in ("original.safetensors", "port.msgpack", "legacy.h5"):
        shutil.copy(written / name, tmp_path)
    assert "conv.weight" in inspector.open(tmp_path)


@pytest.mark.parametrize("port", ["port.keras", "legacy.h5", "sharded", "port.msgpack", "port_orbax"])
def test_a_sound_port_agrees_with_torch(written, port):
    for sides in (
        (written / "original.safetensors", written / port),
        (written / port, written / "original.safetensors"),
    ):
        result = inspector.diff(*sides)
        assert not faults(result) and len(result.pairs) == 38 and not any(pair.rel_error for pair in result.pairs)


def test_keras_agrees_with_flax(written):
    result = inspector.diff(written / "port.keras", written / "port.msgpack")
    assert not faults(result) and not any(pair.rel_error for pair in result.pairs)


def swap(one, other):
    def change(weights):
        weights[one], weights[other] = weights[other], weights[one]

    return change


def transpose(*chosen):
    def change(weights):
        weights.update({name: weights[name].swapaxes(-1, -2).copy() for name in chosen})

    return change


SQUARE = [f"layers.{layer}.{role}_proj.weight" for layer in (0, 1) for role in "qkvo"]


@pytest.mark.parametrize("port", ["legacy.h5", "port.msgpack"])
@pytest.mark.parametrize(
    "spoil",
    [
        swap("layers.0.q_proj.weight", "layers.0.k_proj.weight"),
        swap("layers.0.up.weight", "layers.1.up.weight"),
        swap("layers.0.v_proj.weight", "layers.1.v_proj.weight"),
        swap("layers.1.norm.weight", "layers.1.norm.bias"),
        swap("bn.running_mean", "bn.running_var"),
        swap("layers.1.down.bias", "layers.1.o_proj.bias"),
        transpose("layers.1.o_proj.weight"),
        transpose(*SQUARE),
        transpose("conv.weight"),
    ],
)
def test_a_spoilt_port_fails(written, tmp_path, port, spoil):
    """A port of the changed weights is to the original as the original's port is to the changed weights."""
    from safetensors.numpy import load_file, save_file

    spoil(weights := load_file(written / "original.safetensors"))
    save_file(weights, tmp_path / "a.safetensors")
    assert any(each.severity == "error" for each in inspector.diff(tmp_path / "a.safetensors", written / port).findings)


def test_square_kernels_that_were_all_left_as_they_are_take_the_blame(tmp_path):
    shapes = [(24, 16), *[(16, 16)] * 5, (16, 4)]
    kernels = [randn(*shape, seed=number) for number, shape in enumerate(shapes)]
    with h5py.File(tmp_path / "model.h5", "w") as file:
        for number, kernel in enumerate(kernels):
            layer = f"dense_{number}" if number else "dense"
            file[f"model_weights/{layer}/sequential/{layer}/kernel"] = kernel.numpy()
    port = {f"{n}.weight": each if each.shape == (16, 16) else each.T.contiguous() for n, each in enumerate(kernels)}
    write_all(tmp_path, {"port.safetensors": port})
    result = inspector.diff(tmp_path / "model.h5", tmp_path / "port.safetensors")
    assert {pair.b for pair in result.pairs if pair.rel_error != 0} == {f"{n}.weight" for n in range(1, 6)}


def test_optax_state_is_checked_and_left_out_of_a_comparison(written, tmp_path):
    result = inspector.diff(written / "checkpoint_4", written / "port.msgpack")
    assert "state-left-out" in {each.check for each in result.findings} and not result.only_a
    data = (written / "checkpoint_4").read_bytes()
    (tmp_path / "swapped").write_bytes(
        data.replace(b"\xa2mu", b"\xa2??").replace(b"\xa2nu", b"\xa2mu").replace(b"\xa2??", b"\xa2nu")
    )
    assert "negative-moment" in {each.check for each in faults(inspector.scan(tmp_path / "swapped"))}


def test_keras_state_is_checked(written, tmp_path):
    with h5py.File(shutil.copy(written / "trained.h5", tmp_path), "r+") as file:
        file["optimizer_weights/adam/sequential_fc_kernel_velocity"][...] = 0
    assert [each.check for each in faults(inspector.scan(tmp_path / "trained.h5"))] == ["impossible-moments"]


def test_a_keras_file_equals_the_h5_of_the_same_model(written):
    result = inspector.diff(written / "trained.keras", written / "trained.h5")
    assert result.verdict.startswith("Identical: 14 pairs") and not faults(result)


def test_a_keras_learning_rate_is_compared_and_checked(written, tmp_path):
    with h5py.File(spoilt := shutil.copy(written / "trained.h5", tmp_path), "r+") as file:
        file["optimizer_weights/adam/learning_rate"][...] = -0.25
    result = inspector.diff(written / "trained.keras", spoilt)
    assert [pair.b for pair in result.pairs if pair.differs] == ["optimizer_weights.adam.learning_rate"]
    assert [each.check for each in faults(inspector.scan(spoilt))] == ["bad-optimiser-setting"]


@pytest.mark.parametrize("port", ["tf_model.h5", "flax_model.msgpack"])
@pytest.mark.parametrize(
    ("model", "square"), [("bert", "encoder.layer.1.attention.self.key"), ("gpt2", "h.1.attn.c_proj")]
)
def test_transformers_own_ports(written, tmp_path, model, square, port):
    import torch

    original, port = written / model / "pytorch_model.bin", written / model / port
    result = inspector.diff(original, port)
    assert not faults(result) and not any(pair.rel_error for pair in result.pairs)
    assert not faults(inspector.scan(port))
    weights = torch.load(original)
    weights[f"{square}.weight"] = weights[f"{square}.weight"].T
    torch.save(weights, tmp_path / "turned.pt")
    assert [each.tensor for each in faults(inspector.diff(tmp_path / "turned.pt", port, weights_only=True))] == [
        f"{square}.weight"
    ]


@pytest.mark.parametrize("name", ["port.keras", "legacy.h5", "kinds.msgpack", "kinds_ocdbt_zarr3", "kinds_files_zarr2"])
def test_from_the_hub(written, publish, name):
    paths = [each for each in (written / name, *(written / name).rglob("*")) if each.is_file()]
    repo = publish({each.relative_to(written).as_posix(): each.read_bytes() for each in paths})
    np.testing.assert_equal(values_of(repo), values_of(written / name))


def test_joined_heads_read_any_window(written):
    tensor = inspector.open(written / "port.msgpack")["params.FlaxBlock_0.MultiHeadDotProductAttention_0.key.kernel"]
    for axis, shape in ((0, (36, 4)), (1, (12, 12))):
        for window in ((range(1, 11, 3), range(1, 4)), (range(5, 6), range(3, shape[1], 2))):
            wanted = tensor.numpy().reshape(shape)[np.ix_(*window)]
            np.testing.assert_equal(Merged(tensor.values, axis).read(window, tensor.job), wanted)
