import numpy as np
import pytest
import torch
from onnx import helper, numpy_helper

import inspector
from tests.helpers import model_files, onnx_model, randn, write, write_all
from tests.operations.exported import (
    Convolutional,
    as_dynamo_names_it,
    change,
    exported,
    input_of,
    node_of,
    rewire,
    swap,
    without_node_names,
)

NAMINGS = pytest.mark.parametrize("naming", [lambda graph: None, as_dynamo_names_it, without_node_names])


@pytest.fixture
def compare(tmp_path):
    def run(state, graph, config=None, reverse=False, **options):
        original = write_all(tmp_path / "original", model_files(state, config))
        sides = [original, write(tmp_path / "model.onnx", graph.SerializeToString())]
        return inspector.diff(*(sides[::-1] if reverse else sides), weights_only=True, **options)

    return run


def faulty(result):
    return {pair.a: pair.cause for pair in result.pairs if pair.differs}


def codes(result, *severities):
    return {finding.check for finding in result.findings if finding.severity in severities}


@NAMINGS
@pytest.mark.parametrize(("options", "reverse"), [({}, True), ({"fresh": True}, False), ({"tied": True}, False)])
def test_a_sound_export_passes_and_says_what_it_leaves_out(compare, naming, options, reverse):
    state, graph = exported(**options)
    if options.get("tied"):
        del state["lm_head.weight"]
    naming(graph)
    result = compare(state, graph, reverse=reverse)
    assert ({pair.verdict for pair in result.pairs}, codes(result, "error", "warning")) == ({"identical"}, set())
    assert {pair.b if reverse else pair.a for pair in result.pairs} == state.keys() - {"pooler.weight", "pooler.bias"}
    assert [each.tensor for each in result.findings if each.check == "unused-part"] == ["pooler.bias"]
    assert "graph-constants" in codes(result, "note")


FAULTS = {
    "roles": (
        lambda graph: swap(input_of(graph, "/layers.1/q/MatMul"), input_of(graph, "/layers.1/k/MatMul")),
        {"layers.1.q.weight": "swapped", "layers.1.k.weight": "swapped"},
    ),
    "layers": (
        lambda graph: rewire(node_of(graph, "/layers.0/up/MatMul"), node_of(graph, "/layers.2/up/MatMul")),
        {"layers.0.up.weight": "swapped", "layers.2.up.weight": "swapped"},
    ),
    "named": (
        lambda graph: rewire(*(node_of(graph, f"/layers.{layer}/norm/LayerNormalization") for layer in (1, 2))),
        {"layers.1.norm.weight": "swapped", "layers.2.norm.weight": "swapped"},
    ),
    "square": (
        lambda graph: change(input_of(graph, "/layers.3/k/MatMul"), np.transpose),
        {"layers.3.k.weight": "transposed"},
    ),
    "transB": (lambda graph: node_of(graph, "/mix/Gemm").ClearField("attribute"), {"mix.weight": "transposed"}),
}


@pytest.mark.parametrize("naming", [as_dynamo_names_it, without_node_names])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_weight_is_judged_by_the_node_that_uses_it(compare, naming, fault):
    state, graph = exported()
    spoil, expected = FAULTS[fault]
    spoil(graph)
    naming(graph)
    assert faulty(compare(state, graph)) == expected


def test_two_graphs_pair_by_their_nodes(tmp_path):
    (_, sound), (_, spoilt) = exported(), exported()
    FAULTS["layers"][0](spoilt)
    paths = [write(tmp_path / f"{name}.onnx", each.SerializeToString()) for name, each in (("a", sound), ("b", spoilt))]
    assert faulty(inspector.diff(*paths)) == FAULTS["layers"][1]


@pytest.mark.parametrize(("skipped", "lost"), [("3", "layers.3.q.weight"), ("final_norm", "final_norm.weight")])
def test_a_lost_layer_is_no_unused_part(compare, skipped, lost):
    result = compare(*exported(skipped=skipped))
    assert (result.differs, lost in result.only_a) == (True, True)


def test_a_layer_that_is_stored_and_bypassed(compare):
    state, graph = exported()
    norm = node_of(graph, "/layers.2/norm/LayerNormalization")
    node_of(graph, "/layers.2/q/MatMul").input[0] = norm.input[0]
    result = compare(state, graph)
    assert {each.tensor for each in result.findings if each.check == "unused-weight"} == {
        "layers.2.norm.weight",
        "layers.2.norm.bias",
    }


def test_an_unknown_part_that_is_left_out_is_a_warning_unless_the_pattern_skips_it(compare):
    state, graph = exported()
    state["extra.weight"] = randn(3, 7)
    assert codes(compare(state, graph), "error", "warning") == {"unused-part"}
    assert not codes(compare(state, graph, pattern="layers.1"), "error", "warning")


def test_an_untied_head_is_not_held_against_the_embedding(compare):
    state, graph = exported()
    config = {"tie_word_embeddings": False}
    assert ("lm_head.weight",) * 2 in {(pair.a, pair.b) for pair in compare(state, graph, config).pairs}
    change(input_of(graph, "/lm_head/MatMul"), lambda _: state["embed_tokens.weight"].T.numpy())
    assert list(faulty(compare(state, graph, config))) == ["lm_head.weight"]


@pytest.mark.parametrize("naming", [lambda graph: None, without_node_names])
def test_batch_norms_are_folded_and_compared(compare, naming):
    state, graph = exported(Convolutional)
    naming(graph)
    result = compare(state, graph)
    assert (result.differs, len(result.pairs), "folded-batch-norm" in codes(result, "note")) == (False, 4, True)
    for part in ("weight", "bias", "running_mean", "running_var"):
        name = f"bn2.{part}"
        assert compare(state | {name: state[name] * torch.tensor([1, 1, 1.01, 1])}, graph).differs, part
    other = {"bn1": "bn2", "bn2": "bn1"}
    assert compare({other.get(name[:3], name[:3]) + name[3:]: each for name, each in state.items()}, graph).differs


def chain(tensors, steps):
    """Each step is a module, an operator, and the tensor that it takes."""
    nodes = [
        helper.make_node(operator, [f"x{number}", tensor], [f"x{number + 1}"], f"/{module}/{operator}")
        for number, (module, operator, tensor) in enumerate(steps)
    ]
    return onnx_model([numpy_helper.from_array(value.numpy(), name) for name, value in tensors.items()], nodes)


def test_a_square_conv1d_lies_as_the_rest_of_its_layer(compare):
    state = {"h.0.c_attn.weight": randn(8, 24), "h.0.c_proj.weight": randn(8, 8, seed=1)}
    steps = [(name.removesuffix(".weight"), "Gemm", name) for name in state]
    assert not compare(state, chain(state, steps)).differs
    spoilt = state | {"h.0.c_proj.weight": state["h.0.c_proj.weight"].T}
    assert faulty(compare(state, chain(spoilt, steps))) == {"h.0.c_proj.weight": "transposed"}


def test_rows_that_the_exporter_looked_up_are_compared(compare):
    state = {"fc.weight": randn(9, 8), "position_embeddings.weight": randn(20, 8, seed=1)}
    steps = [("embeddings", "Add", "embedding_1"), ("fc", "MatMul", "val_2")]
    rows = state["position_embeddings.weight"][None, 2:7].clone()
    assert not compare(state, chain({"embedding_1": rows, "val_2": state["fc.weight"].T}, steps)).differs
    rows[0, 4, 7] += 1
    result = compare(state, chain({"embedding_1": rows, "val_2": state["fc.weight"].T}, steps))
    assert list(faulty(result)) == ["position_embeddings.weight"]


def test_a_weight_that_the_exporter_computed_with_is_said_to_be_unchecked(compare):
    state = {"fc.weight": randn(9, 8), "layers.0.mixer.A_log": randn(8)}
    tensors = {"val_1": -state["layers.0.mixer.A_log"].exp(), "val_2": state["fc.weight"].T}
    result = compare(state, chain(tensors, [("layers.0/mixer", "Mul", "val_1"), ("fc", "MatMul", "val_2")]))
    assert (result.differs, codes(result, "warning")) == (False, {"precomputed-weight"})


def test_relative_positions_that_the_exporter_projected_are_said_to_be_unchecked(compare):
    state = {"layer.0.attn.q.weight": randn(9, 8), "layer.0.attn.pos_key_proj.weight": randn(8, 8, seed=1)}
    state["rel_embeddings.weight"] = randn(6, 8, seed=2)
    keys = state["rel_embeddings.weight"] @ state["layer.0.attn.pos_key_proj.weight"].T
    tensors = {"val_1": state["layer.0.attn.q.weight"].T, "val_2": keys.T.reshape(2, 4, 6)}
    steps = [("layer.0/attn/q", "MatMul", "val_1"), ("layer.0/attn", "MatMul", "val_2")]
    result = compare(state, chain(tensors, steps))
    assert (result.differs, codes(result, "warning")) == (False, {"precomputed-weight"})
    assert compare(state, chain({"val_1": tensors["val_1"]}, steps[:1])).differs


@pytest.mark.parametrize(("model_type", "is_lost"), [("convnext", False), ("vit", True)])
def test_a_last_norm_may_be_left_out_if_only_the_pooled_output_passes_it(compare, model_type, is_lost):
    state = {"stem.weight": randn(9, 8), "layernorm.weight": randn(9, seed=1)}
    graph = chain({"val_1": state["stem.weight"].T}, [("stem", "MatMul", "val_1")])
    assert compare(state, graph, {"model_type": model_type}).differs == is_lost


@pytest.mark.parametrize("traded", [(), (0, 1), (1, 2), (3, 4)])
def test_renamed_norms_are_held_to_the_order_of_the_layers(compare, traded):
    names = [f"layers.{layer}.{role}_norm.weight" for layer in (0, 1) for role in ("pre", "post")] + ["norm.weight"]
    state = {name: randn(16, seed=number) for number, name in enumerate(names)}
    other = dict(zip(traded, traded[::-1], strict=True))
    steps = [("", "Mul", f"val_{other.get(number, number)}") for number in range(5)]
    graph = chain({f"val_{number}": each for number, each in enumerate(state.values())}, steps)
    result = faulty(compare(state, graph))
    # With two layers, nothing says which of them has its norms the wrong way round.
    assert len(result) == 2 if traded == (0, 1) else result == {names[number]: "swapped" for number in traded}


@pytest.mark.parametrize(("roles", "expected"), [(("gate", "up"), set()), (("up", "gate"), {"unusual-order"})])
def test_a_numbered_port_that_has_up_before_gate_is_doubted(tmp_path, roles, expected):
    names = [f"layers.{layer}.{role}_proj.weight" for layer in range(3) for role in roles]
    state = {name: randn(12, 8, seed=number) for number, name in enumerate(names)}
    port = {f"arr_{number}": each for number, each in enumerate(state.values())}
    sides = [write_all(tmp_path / name, model_files(each)) for name, each in (("a", state), ("b", port))]
    assert codes(inspector.diff(*sides, weights_only=True), "error", "warning") == expected


def test_a_table_that_is_moved_about_before_it_is_dequantised(compare):
    codes = np.random.default_rng(0).integers(-127, 128, (32, 4), np.int8)
    stored = {"table.weight_quantized": codes, "table.weight_scale": np.array(0.25, np.float32)}
    nodes = [
        helper.make_node("Gather", ["table.weight_quantized", "x"], ["rows"]),
        helper.make_node("Transpose", ["rows"], ["turned"]),
        helper.make_node("DequantizeLinear", ["turned", "table.weight_scale"], ["y"]),
    ]
    graph = onnx_model([numpy_helper.from_array(each, name) for name, each in stored.items()], nodes)
    result = compare({"table.weight": torch.from_numpy(codes) / 4}, graph)
    assert (result.passes, result.rel_error, len(result.pairs)) == (True, 0, 1)


def test_a_shared_layer_may_be_stored_once_for_each_call(compare):
    state = {"shared.ffn.weight": randn(9, 8)}
    tensors = {f"val_{number}": state["shared.ffn.weight"].T for number in range(3)}
    result = compare(state, chain(tensors, [("", "MatMul", name) for name in tensors]))
    assert (result.passes, len(result.pairs)) == (True, 3)
