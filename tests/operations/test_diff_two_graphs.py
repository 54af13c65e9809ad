import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import inspector
from tests.helpers import model_files, write, write_all
from tests.operations.exported import Convolutional, change, exported, input_of, without_node_names


def graph(rows=4, opset=20, maker="maker", **edits):
    """Each edit replaces the node that makes the value of that name, or the constant."""
    random = np.random.default_rng(0)
    shapes = {"fc.weight": (4, 4), "norm.weight": (4,)}
    stored = {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    stored |= {"scale": edits.pop("scale", np.float32(0.5)), "shape": np.array([rows * 4])}
    steps = {
        "product": ("MatMul", ["x", "fc.weight"], {}),
        "scaled": ("Mul", ["product", "scale"], {}),
        "active": ("Erf", ["scaled"], {}),
        "shares": ("Softmax", ["active"], {"axis": 1}),
        "rest": ("Sub", ["shares", "x"], {}),
        "normed": ("LayerNormalization", ["rest", "norm.weight"], {}),
        "y": ("Reshape", ["normed", "shape"], {}),
    } | edits
    nodes = [helper.make_node(kind, inputs, [name], name, **options) for name, (kind, inputs, options) in steps.items()]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, s) for name, s in (("x", [rows, 4]), ("y", None)))
    tensors = [numpy_helper.from_array(np.asarray(each), name) for name, each in stored.items()]
    body = helper.make_graph(nodes, "graph", [x], [y], tensors)
    return helper.make_model(body, producer_name=maker, opset_imports=[helper.make_opsetid("", opset)])


def moves(model):
    feed = {"x": np.random.default_rng(1).normal(size=(4, 4)).astype(np.float32)}
    ours, theirs = (ReferenceEvaluator(each).run(None, feed)[0] for each in (graph(), model))
    return not np.allclose(ours, theirs, atol=1e-5)


@pytest.fixture
def compare(tmp_path):
    def run(a, b, **options):
        paths = [write(tmp_path / name / "model.onnx", each.SerializeToString()) for name, each in (("a", a), ("b", b))]
        return inspector.diff(*paths, **options)

    return run


def of_graphs(result):
    codes = ("graph-differs", "graph-not-compared")
    return {(each.check, each.severity) for each in result.findings if each.check in codes}


TANH = {"active": ("Tanh", ["scaled"], {})}
FAULTS = {
    "is Erf in A": TANH,
    "is 1e-05 in A and 0.1 in B": {"normed": ("LayerNormalization", ["rest", "norm.weight"], {"epsilon": 0.1})},
    "axis of the Softmax node shares is 1 in A and 0 in B": {"shares": ("Softmax", ["active"], {"axis": 0})},
    "is 0.5 in A and 0.25 in B": {"scale": np.float32(0.25)},
    "wire the same operators differently, first at the Sub node rest": {"rest": ("Sub", ["x", "shares"], {})},
    "A has more of Erf": {"active": ("Identity", ["scaled"], {})},
}


@pytest.mark.parametrize("said", FAULTS)
def test_a_computation_that_moves_the_output_fails(compare, said):
    spoilt = graph(**FAULTS[said])
    assert moves(spoilt)
    result = compare(graph(), spoilt)
    assert not result.passes
    assert any(said in each.message for each in result.findings if each.severity == "error")


@pytest.mark.parametrize(
    "edits",
    [
        {},
        {"opset": 17},
        {"scaled": ("Mul", ["scale", "product"], {})},
        {"normed": ("LayerNormalization", ["rest", "norm.weight"], {"epsilon": 1e-5, "axis": -1})},
    ],
)
def test_another_spelling_is_identical(compare, edits):
    sound = graph(**edits)
    without_node_names(sound)
    assert not moves(sound)
    result = compare(graph(), sound, fail_on="warning")
    assert (result.passes, result.verdict.split(":")[0], of_graphs(result)) == (True, "Identical", set())


def test_an_axis_counted_from_the_end_is_only_doubted(compare):
    sound = graph(shares=("Softmax", ["active"], {"axis": -1}))
    assert not moves(sound)
    assert of_graphs(compare(graph(), sound)) == {("graph-differs", "warning")}


def test_another_size_of_input_passes_and_hides_no_operator(compare):
    result = compare(graph(), graph(rows=6))
    assert (result.passes, of_graphs(result)) == (True, {("graph-not-compared", "note")})
    assert not compare(graph(), graph(rows=6, **TANH)).passes


def test_graphs_built_differently_are_not_called_identical_and_their_activations_are_counted(compare):
    other = {"maker": "another", "rest": ("Sum", ["shares", "minus"], {}), "minus": ("Neg", ["x"], {})}
    result = compare(graph(), graph(**other))
    assert (result.passes, result.gaps, of_graphs(result)) == (True, ["settings"], {("graph-not-compared", "note")})
    assert ("graph-differs", "warning") in of_graphs(compare(graph(), graph(**other, **TANH)))


@pytest.mark.parametrize(("edits", "passes"), [({}, True), (TANH, False)])
def test_a_float16_copy_with_its_casts_listed_last(compare, edits, passes):
    copy = graph(product=("MatMul", ["x", "wide"], {}), wide=("Cast", ["fc.weight"], {"to": 1}), **edits)
    change(copy.graph.initializer[0], np.float16)
    assert compare(graph(), copy, fail_on="warning").passes == passes


@pytest.mark.parametrize("options", [{"weights_only": True}, {"pattern": "*.weight"}])
def test_asking_for_tensors_skips_the_graph(compare, options):
    result = compare(graph(), graph(**TANH), **options)
    assert (result.passes, result.gaps, of_graphs(result)) == (True, [], set())


def test_graphs_with_a_single_tensor_are_compared_too(compare):
    a, b = graph(), graph(**TANH)
    for each in (a, b):
        del each.graph.initializer[1:], each.graph.node[3:], each.graph.node[1]
        each.graph.node[1].input[0], each.graph.node[1].output[0] = "product", "y"
    assert of_graphs(compare(a, b)) == {("graph-differs", "error")}


def test_a_further_output_is_a_warning(compare):
    more = graph()
    more.graph.output.add(name="shares")
    assert of_graphs(compare(graph(), more)) == {("graph-differs", "warning")}


def test_a_checkpoint_against_its_export_says_that_the_computation_was_not_compared(run, tmp_path):
    state, model = exported()
    onnx.save(model, tmp_path / "model.onnx")
    done = run("diff", write_all(tmp_path / "original", model_files(state)), tmp_path / "model.onnx")
    assert (done.status, "The graph's computation was not compared" in done.out) == (0, True)


@pytest.mark.parametrize(("factor", "passes"), [(1 + 2**-22, True), (1.0001, False)])
def test_two_tools_may_fold_a_batch_norm_to_other_last_digits(compare, factor, passes):
    (_, a), (_, b) = exported(Convolutional), exported(Convolutional)
    b.producer_name = "another"
    change(input_of(b, "/conv1/Conv"), lambda values: values * np.float32(factor))
    assert compare(a, b).passes == passes
