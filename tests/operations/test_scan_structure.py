"""Faults that lie along a model's structure: columns, heads, norms, experts and ids."""

import re

import gguf
import numpy as np
import pytest
import torch

import inspector
from inspector.core.dtypes import F32
from inspector.operations.scan.profile import Fraction, Profile
from inspector.stats.peaks import line_peaks
from tests.helpers import randn, tiny_llama, torch_bytes, write, write_gguf
from tests.operations.test_scan import NORM, UP, scanned

ATTENTION = "model.layers.3.self_attn."
STACKED = "mlp.experts.up_proj"
GEMMA = {"vocab_size": 8, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 4, "num_attention_heads": 4}


def only(result, code, severity="warning"):
    (finding,) = [each for each in result.findings if each.aspect == "values"]
    assert (finding.check, finding.severity) == (code, severity)
    return finding


def numbers(finding, noun):
    lists = re.findall(rf"{noun}s? ((?:\d+(?:, )?)+)", finding.message)
    return [int(number) for each in lists for number in re.findall(r"\d+", each)]


@pytest.mark.parametrize("density", [1, 0.5, 0.01, 0])
def test_zero_columns_are_those_that_numpy_finds(density):
    random = np.random.default_rng(0)
    values = (random.normal(size=(3, 100, 40)) * (random.random((3, 100, 40)) < density)).astype("f4")
    assert np.array_equal(line_peaks(values, F32, 2, False, with_columns=True).columns == 0, ~values.any(axis=1))


@pytest.mark.parametrize("transposed", [False, True])
def test_columns_and_twins_across_windows_in_either_storage_order(tmp_path, transposed):
    matrix, stack = randn(2100, 2100, dtype=torch.bfloat16), randn(5, 1000, 1000, dtype=torch.bfloat16)
    matrix[:, 1990:2010] = matrix[:-1, 100:200] = 0
    stack[4] = stack[1]
    tensors = {"a.weight": matrix, STACKED: stack}
    if transposed:
        tensors = {name: each.transpose(0, -1).contiguous().transpose(0, -1) for name, each in tensors.items()}
    columns, twins = inspector.scan(write(tmp_path / "m.pt", torch_bytes(tensors))).findings
    assert (columns.check, columns.where) == ("zero-columns", ":, 1988:2012")
    assert (twins.check, numbers(twins, "expert")) == ("identical-weights", [1, 4])


def test_a_sample_shows_zero_columns_and_invents_none_in_a_sparse_matrix(tmp_path):
    holed, sparse = randn(512, 512), randn(512, 512) * (randn(512, 512, seed=1) > 1)
    holed[:, 256:] = 0
    result = inspector.scan(write(tmp_path / "m", {"a.weight": holed, "b.weight": sparse}), budget=200_000)
    assert (only(result, "zero-columns").tensor, result.coverage < 0.2) == ("a.weight", True)


def test_a_head_that_is_dead_in_several_projections_is_one_finding(tmp_path):
    tensors, config = tiny_llama()
    size = config["hidden_size"] // config["num_attention_heads"]
    tensors[ATTENTION + "q_proj.weight"][size : 2 * size] = tensors[ATTENTION + "o_proj.weight"][:, size : 2 * size] = 0
    assert numbers(only(scanned(tmp_path, tensors, config), "dead-head"), "head") == [1]


@pytest.mark.parametrize(
    ("settings", "name", "shape", "place", "code", "head"),
    [
        ({"model_type": "gpt2"}, "h.0.attn.c_attn", (64, 192), np.s_[:, 160:176], "dead-head", "head 2 in V"),
        ({"model_type": "gpt2"}, "h.0.attn.c_proj", (64, 64), np.s_[48:], "dead-head", "head 3 in O"),
        ({"num_key_value_heads": 2}, "attn.qkv_proj", (128, 64), np.s_[80:96], "dead-head", "KV head 1 in K"),
        ({}, "attention.query_key_value", (192, 64), np.s_[64:80], "dead-head", "head 1 in K"),
        ({"head_dim": 32}, "attn.v_proj", (128, 64), np.s_[96:], "dead-head", "head 3 in V"),
        ({}, "attention.output.dense", (64, 64), np.s_[:, :16], "dead-head", "head 0 in O"),
        ({}, "attn.o_proj", (64, 64), np.s_[16:32], "zero-rows", ""),
        ({}, "attn.q_proj", (64, 64), np.s_[8:40], "zero-rows", ""),
        ({}, "attn.q_proj", (128, 64), np.s_[16:32], "zero-rows", ""),
    ],
)
def test_heads_are_found_in_each_layout(tmp_path, settings, name, shape, place, code, head):
    weight = randn(*shape)
    weight[place] = 0
    config = {"hidden_size": 64, "num_attention_heads": 4} | settings
    if "model_type" in config:
        config |= {"n_embd": 64, "n_head": 4, "n_layer": 1, "n_positions": 8, "vocab_size": 8}
    assert head in only(scanned(tmp_path, {f"{name}.weight": weight}, config), code).message


def test_every_norm_half_zero_is_found_unless_zero_means_one(tmp_path):
    tensors = {f"layers.{n}.norm.weight": (1 + randn(64, seed=n) / 10) * (torch.arange(64) < 32) for n in range(4)}
    assert [each.check for each in scanned(tmp_path / "a", tensors).findings] == ["zero-gains"] * 4
    assert "zero-gains" not in {
        each.check for each in scanned(tmp_path / "b", tensors, {"model_type": "gemma"} | GEMMA).findings
    }


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize(("copies", "severity"), [([5, 7], "warning"), (range(8), "note")])
def test_copied_experts_are_one_finding(tmp_path, stacked, copies, severity):
    tensors = {}
    for seed, role in enumerate(("up_proj", "down_proj")):
        stack = randn(8, 32, 32, seed=seed)
        stack[list(copies)] = stack[2].clone()
        separate = {f"layers.0.experts.{n}.{role}.weight": each.clone() for n, each in enumerate(stack)}
        tensors |= {f"layers.0.experts.{role}": stack} if stacked else separate
    finding = only(scanned(tmp_path, tensors), "identical-weights", severity)
    assert severity == "note" or numbers(finding, "expert") == [2, 5, 7]


def test_ternary_experts_are_no_copies(tmp_path):
    assert scanned(tmp_path, {STACKED: randn(8, 64, 64).round().clamp(-1, 1)}).findings == ()


@pytest.mark.parametrize(
    ("place", "value", "code", "severity"),
    [
        (np.s_[0], torch.nan, "non-finite", "error"),
        (np.s_[:], 0, "zero-weight", "error"),
        (np.s_[8:20], 0, "zero-rows", "warning"),
        (np.s_[:, 8:20], 0, "zero-columns", "warning"),
        (np.s_[3, 3], 1e4, "absurd-values", "warning"),
    ],
)
def test_every_affected_expert_is_named(tmp_path, place, value, code, severity):
    stack, spoilt = randn(16, 32, 32), [1, 3, 5, 8, 11, 14]
    for expert in spoilt:
        stack[expert][place] = value
    assert sorted(numbers(only(scanned(tmp_path, {STACKED: stack}), code, severity), "expert")) == spoilt


def test_nan_block_scales_name_their_experts_and_their_cause(tmp_path):
    blocks = gguf.quants.quantize(randn(8, 32, 64).numpy(), gguf.GGMLQuantizationType.Q8_0)
    blocks[[2, 5, 7], 0, :2] = 255
    write_gguf(tmp_path / "m.gguf", {"blk.0.ffn_down_exps.weight": (blocks, gguf.GGMLQuantizationType.Q8_0)})
    finding = only(inspector.scan(tmp_path / "m.gguf"), "non-finite", "error")
    assert (numbers(finding, "expert"), "scale" in finding.message) == ([2, 5, 7], True)


@pytest.mark.parametrize(("drift", "found"), [(-1e-5, ["warning"]), (1e-5, ["note"]), (0, [])])
def test_ids_are_judged_by_what_a_cast_makes_of_them(tmp_path, drift, found):
    ids = torch.arange(77.0)[None]
    ids[0, 3] += drift
    findings = scanned(tmp_path, {"embeddings.position_ids": ids}).findings
    assert [each.severity for each in findings if each.check == "fractional-ids"] == found
    assert (found == ["warning"]) == (ids.long() != torch.arange(77)).any()


@pytest.mark.parametrize(("name", "quantised", "blamed"), [(UP, False, False), (UP, True, True), (NORM, True, False)])
def test_quantisation_is_blamed_only_where_there_is_some(tmp_path, name, quantised, blamed):
    tensors, _ = tiny_llama()
    tensors[name] = tensors[name] * 500
    if quantised:
        tensors |= {"a.weight": randn(32, 32, dtype=torch.float8_e4m3fn), "a.weight_scale": torch.tensor(0.02)}
    assert ("quantis" in only(scanned(tmp_path, tensors), "out-of-scale").message) == blamed


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_cast_is_blamed_only_in_a_narrow_type(tmp_path, dtype):
    weight = randn(32, 32, dtype=dtype)
    weight[0, 0] = torch.inf
    finding = only(scanned(tmp_path, {"a.weight": weight}), "non-finite", "error")
    assert ("overflow" in finding.message) == (dtype == torch.float16)


@pytest.mark.parametrize("gain", [1e4, 1e5])
def test_float16_overflow_is_what_torch_makes_infinite(tmp_path, gain):
    weight = randn(32, 32) * gain
    codes = [each.check for each in scanned(tmp_path, {"a.weight": weight}).findings]
    assert codes == (["float16-overflow"] if weight.half().isinf().any() else [])


def test_a_profile_survives_the_cache():
    fraction = Fraction(0.9, 2.9, (0, 3))
    profile = Profile(zero_columns=((1, 9),), expert_peaks=(1.0, np.inf), twin_experts=((0, 2),), fraction=fraction)
    assert Profile.from_bytes(profile.to_bytes()) == profile
