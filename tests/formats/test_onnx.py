import io

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper

import inspector
from inspector.errors import FormatError
from tests.helpers import assert_windows, onnx_model, randn, write
from tests.operations.exported import exported, input_of

TYPES = [name for name, number in TensorProto.DataType.items() if name not in ("UNDEFINED", "STRING")]
WEIGHT = randn(40, 50).numpy()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("shape", [(3, 5), (61, 101)], ids=str)
@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("name", TYPES)
def test_every_dtype_in_raw_and_typed_fields(name, raw, shape):
    number = TensorProto.DataType.Value(name)
    values = (randn(*shape) * 3).numpy()
    values = (np.abs(values) if name.startswith("U") or "E8M0" in name else values).astype(
        helper.tensor_dtype_to_np_dtype(number)
    )
    tensor = numpy_helper.from_array(values, "w") if raw else helper.make_tensor("w", number, shape, values.ravel())
    expected = numpy_helper.to_array(tensor)
    model = inspector.open(io.BytesIO(onnx_model([tensor]).SerializeToString()))
    assert_windows(
        model["w"], np.abs(expected.astype(np.complex128)) if "COMPLEX" in name else expected, 1e-15, count=4
    )


def test_constants_subgraphs_and_the_graph(tmp_path, run):
    def branch(shift):
        node = helper.make_node("Constant", [], ["inner"], value=numpy_helper.from_array(WEIGHT + shift))
        return helper.make_graph([node], "branch", [], [helper.make_tensor_value_info("inner", 1, None)])

    nodes = [
        helper.make_node("Constant", [], ["axes"], value_ints=[1, 2]),
        helper.make_node("If", ["x"], ["y"], "choose", then_branch=branch(1), else_branch=branch(2)),
    ]
    ends = [[helper.make_tensor_value_info(name, 9, ["batch", 3])] for name in "xy"]
    path = write(tmp_path / "m", onnx_model([], nodes, *ends).SerializeToString())
    model = inspector.open(path)
    assert model["axes"].numpy().tolist() == [1, 2]
    assert_windows(model["inner"], WEIGHT + 2)
    assert_windows(model["choose/then_branch/inner"], WEIGHT + 1)
    details = run("info", path, "--json").json["details"]
    assert details["inputs"] == [{"name": "x", "dtype": "BOOL", "shape": ["batch", 3]}]
    assert details["operators"][0] == {"operator": "Constant", "count": 3}
    assert {"name": "x", "producer": "graph input", "consumers": ["choose"]} in details["values"]


@pytest.fixture
def external(tmp_path):
    (tmp_path / "model").mkdir()
    model = onnx_model([numpy_helper.from_array(WEIGHT + number, f"w{number}") for number in range(2)])
    onnx.save(model, tmp_path / "model/m.onnx", save_as_external_data=True, location="m.data")
    return tmp_path / "model/m.onnx"


def test_external_data_on_disk_on_the_hub_and_in_its_cache(external, publish, hub):
    repo = publish(external.parent)
    assert_windows(inspector.open(repo)["w1"], WEIGHT + 1)
    cached = [hf_hub_download(repo, name, endpoint=hub.endpoint) for name in ("m.onnx", "m.data")]
    for source in (external, cached[0]):
        assert_windows(inspector.open(source)["w1"], WEIGHT + 1)


@pytest.mark.parametrize("escape", ["../m.data", "absolute", "link"])
def test_external_data_stays_in_the_folder(external, escape):
    outside = (external.parent / "m.data").rename(external.parent.parent / "m.data")
    if escape == "link":
        (external.parent / "m.data").symlink_to(outside)
    else:
        model = onnx.load(external, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = str(outside) if escape == "absolute" else escape
        external.write_bytes(model.SerializeToString())
    with pytest.raises(FormatError, match="outside the model's folder"):
        inspector.open(external)["w0"].numpy()


def test_missing_external_data_is_named(external):
    (external.parent / "m.data").unlink()
    for source in (external, io.BytesIO(external.read_bytes())):
        model = inspector.open(source)
        assert [finding.check for finding in model.findings] == ["missing-shard"]
        with pytest.raises(inspector.InspectorError, match=r"m\.data.* is missing"):
            model["w0"].stats()


def test_weights_are_named_and_oriented_by_their_nodes(tmp_path, run):
    state, graph = exported()
    path, name = write(tmp_path / "m.onnx", graph.SerializeToString()), "layers.1.up.weight"
    stored, model = input_of(graph, "/layers.1/up/MatMul").name, inspector.open(path)
    assert_windows(model[name], state[name])
    assert_windows(model[stored], state[name].T)
    assert (stored in model, stored in list(model), len(model.select("onnx::MatMul_*"))) == (True, False, 17)
    (listed,) = run("ls", path, name, "--json").json["tensors"]
    assert (listed["name"], listed["shape"], listed["stored_as"], listed["transposed"]) == (
        name,
        [24, 16],
        stored,
        True,
    )
    assert stored in run("ls", path, name).out
    assert run("show", path, stored, "--json").json["shape"] == [16, 24]
    assert {each.name for each in graph.graph.initializer} <= set(model.as_stored())
    assert (model.counterpart(stored), model.as_stored().counterpart(name)) == (name, stored)


def test_a_quantised_weight_is_named_by_its_node():
    codes, scales = (WEIGHT * 20).astype(np.int8), np.linspace(1, 2, 50, dtype=np.float32)
    tensors = [numpy_helper.from_array(codes, "val_1_quantized"), numpy_helper.from_array(scales, "val_1_scale")]
    nodes = [
        helper.make_node("DequantizeLinear", [each.name for each in tensors], ["real"]),
        helper.make_node("MatMul", ["x", "real"], ["y"], "/blocks/blocks.0/fc/MatMul"),
    ]
    model = inspector.open(io.BytesIO(onnx_model(tensors, nodes).SerializeToString()))
    assert list(model) == ["blocks.0.fc.weight"]
    assert_windows(model["blocks.0.fc.weight"], (codes * scales).T)
    assert_windows(model["val_1"], codes * scales)
