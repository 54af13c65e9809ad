"""Pairs that need more than their names, and what is said when they cannot be compared."""

from pathlib import Path

import numpy as np
import pytest
import torch
from onnx import helper, numpy_helper

import inspector
from tests.helpers import model_files, onnx_model, randn, write, write_all

SUBCLASSES = Path(__file__).parents[1] / "data" / "subclasses"


def folder(path, tensors, config=None):
    return write_all(path, model_files({name: each.contiguous().clone() for name, each in tensors.items()}, config))


def graph(path, tensors, nodes):
    stored = [numpy_helper.from_array(np.asarray(each), name) for name, each in tensors.items()]
    return write(path / "model.onnx", onnx_model(stored, nodes).SerializeToString())


def faulty(result):
    return {pair.a for pair in result.pairs if pair.differs}


def serious(result):
    return {each.check for each in result.findings if each.severity != "note"}


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("channels", [(), (8,)])
def test_an_integer_bias_is_compared_on_its_real_values(tmp_path, is_fused, channels):
    state = {"fc.weight": randn(8, 16), "fc.bias": randn(8, seed=1)}
    scale = state["fc.weight"].abs().max() / 127 * (1 + torch.rand(channels, generator=torch.manual_seed(0)))
    tensors = {
        "x_scale": np.float32(0.05),
        "zero": np.int8(0),
        "fc.weight_quantized": (state["fc.weight"] / scale.reshape(-1, 1)).round().to(torch.int8),
        "fc.weight_scale": scale,
        "fc.bias_quantized": (state["fc.bias"] / scale / 0.05).round().int(),
    }
    if is_fused:
        inputs = ["x", "x_scale", "zero", "fc.weight_quantized", "fc.weight_scale", "zero", "fc.bias_quantized"]
        nodes = [helper.make_node("QGemm", inputs, ["y"], "/fc/Gemm", transB=1)]
    else:
        tensors["fc.bias_quantized_scale"] = scale * 0.05
        nodes = [
            helper.make_node("DequantizeLinear", ["fc.weight_quantized", "fc.weight_scale"], ["w"], axis=0),
            helper.make_node("DequantizeLinear", ["fc.bias_quantized", "fc.bias_quantized_scale"], ["b"], axis=0),
            helper.make_node("Gemm", ["x", "w", "b"], ["y"], "/fc/Gemm", transB=1),
        ]
    original = folder(tmp_path / "a", state)
    result = inspector.diff(original, graph(tmp_path, tensors, nodes))
    assert ([pair.verdict for pair in result.pairs], serious(result)) == (["rounded"] * 2, set())
    assert inspector.open(tmp_path / "model.onnx")["fc.bias_quantized"].caveat is None
    tensors["fc.bias_quantized"][3] += 500
    assert faulty(inspector.diff(original, graph(tmp_path / "spoilt", tensors, nodes))) == {"fc.bias"}


@pytest.mark.parametrize(("case", "name"), [("undecoded.pt", "nf4.weight"), ("older-undecoded.pt", "int4.weight")])
def test_codes_that_are_not_decoded_neither_differ_nor_pass(tmp_path, case, name):
    sides = [folder(tmp_path / "a", {name: randn(16, 64)}), SUBCLASSES / case]
    base = folder(tmp_path / "base", {name: randn(16, 64, seed=1)})
    picked = inspector.diff(*sides, "*d_[dw]*[at]")
    for result in (inspector.diff(*sides), inspector.diff(*sides[::-1]), inspector.diff(*sides, base=base), picked):
        assert (result.differs, result.passes, result.only_a, result.only_b) == (False, False, (), ())
        assert "undecoded-weight" in serious(result)


def test_the_rest_is_still_compared_beside_unknown_codes(tmp_path):
    rest = {"fc.bias": randn(16), "norm.weight": randn(16, seed=1)}
    original = folder(tmp_path / "a", rest | {"fc.weight": randn(16, 64)})
    codes = {"fc.W_q": torch.ones(8, 64, dtype=torch.uint8), "fc.meta": randn(16, seed=2)}
    result = inspector.diff(original, folder(tmp_path / "b", rest | codes))
    assert (result.differs, result.passes) == (False, False)
    assert [pair.verdict for pair in result.pairs] == ["identical", None, "identical"]
    result = inspector.diff(original, folder(tmp_path / "c", {"norm.weight": -rest["norm.weight"]} | codes))
    assert (faulty(result), result.only_a) == ({"norm.weight"}, ("fc.bias",))


def test_a_budget_that_ends_the_search_for_partners_is_no_difference(tmp_path):
    tensors = {f"layers.{number}.weight": randn(256, seed=number) for number in range(60)}
    port = {f"block{number}/gain": each for number, each in enumerate(tensors.values())}
    sides = folder(tmp_path / "a", tensors), folder(tmp_path / "b", port)
    headers = inspector.diff(*sides, "layers.0.*").bytes_read
    result = inspector.diff(*sides, budget=headers // 2)
    assert (result.differs, result.passes, serious(result)) == (False, False, {"pairing-out-of-budget"})


def test_a_port_that_keeps_the_words_is_taken_at_them_outside_the_layers(tmp_path):
    modules = ("embed.norm", "final.norm", "head.dense", "pool.dense", "fc1", "fc2", "fc3", "fc4")
    modules += ("left", "right", "top", "bottom", "front", "back")
    tensors = {f"{module}.bias": randn(16, seed=number) for number, module in enumerate(modules)}
    original = folder(tmp_path / "a", tensors)

    def compare(path, state):
        counted = {f"fc{number + 1}.bias": f"fc{number}.bias" for number in range(4)}
        port = {"params/" + counted.get(name, name).replace(".", "/"): each for name, each in state.items()}
        return inspector.diff(original, folder(tmp_path / path, port))

    assert compare("sound", tensors).passes
    swap = {"embed.norm.bias": tensors["head.dense.bias"], "head.dense.bias": tensors["embed.norm.bias"]}
    assert faulty(compare("spoilt", tensors | swap)) == swap.keys()


def test_k_and_v_swapped_in_every_layer_of_a_port_whose_names_end_in_weight(tmp_path):
    places = [(layer, role) for layer in range(2) for role in ("query", "key", "value")]
    values = {place: randn(8, 8, seed=number) for number, place in enumerate(places)}
    original = {f"encoder.{layer}.attention.self.{role}.weight": values[layer, role] for layer, role in places}
    taken = {"query": "query", "key": "value", "value": "key"}
    port = {f"h{layer}.{role[0]}.weight": values[layer, taken[role]] for layer, role in places}
    result = inspector.diff(folder(tmp_path / "a", original), folder(tmp_path / "b", port))
    assert faulty(result) == {name for name in original if "query" not in name}


def test_a_module_with_several_weights_must_use_its_own(tmp_path):
    leaves = ("in_proj_weight", "out_proj.weight")
    names = [f"layers.{layer}.attn.{leaf}" for layer in (0, 1) for leaf in leaves]
    state = {name: randn(8, 8, seed=number) for number, name in enumerate(names)}

    def compare(path, order):
        nodes = [
            helper.make_node("Gemm", [f"x{n}", names[at]], [f"x{n + 1}"], f"/layers.{n // 2}/attn/Gemm_{n}", transB=1)
            for n, at in enumerate(order)
        ]
        return inspector.diff(folder(tmp_path / "a", state), graph(tmp_path / path, state, nodes))

    assert compare("sound", (0, 1, 2, 3)).passes
    assert faulty(compare("spoilt", (0, 3, 2, 1))) == {names[1], names[3]}


def test_a_bare_table_of_positions_is_compared_where_it_was_cut(tmp_path):
    state = {"pos": randn(1, 20, 8), "fc.weight": randn(9, 8, seed=1)}
    nodes = [
        helper.make_node("Add", ["x", "slice_1"], ["y"]),
        helper.make_node("Gemm", ["y", "fc.weight"], ["z"], "/fc/Gemm", transB=1),
    ]
    tensors = {"slice_1": state["pos"][:, :6].clone(), "fc.weight": state["fc.weight"]}
    tensors["slice_1"][0, 5, 7] += 1
    assert faulty(inspector.diff(folder(tmp_path / "a", state), graph(tmp_path, tensors, nodes))) == {"pos"}
