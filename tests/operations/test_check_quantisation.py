import json

import pytest
import torch
from safetensors.torch import load_file

import inspector
from tests.helpers import DATA, model_files, randn, tiny_llama, write_all

GROUPS = {"0": {"targets": ["Linear"], "weights": {"num_bits": 4}}}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": GROUPS}


def errors(folder, tensors, config):
    result = inspector.check(write_all(folder, model_files(tensors, config)))
    return [each.check for each in result.findings if each.severity == "error" and each.aspect == "settings"]


def case(name):
    folder = DATA / "quantised" / name
    (claim,) = json.loads((folder / "config.json").read_text()).values()
    return load_file(folder / "model.safetensors"), claim


@pytest.mark.parametrize("folder", sorted([*DATA.glob("quantised/*/"), *DATA.glob("makers/*/")]), ids=lambda f: f.name)
def test_what_the_makers_wrote_is_quiet(folder):
    assert inspector.check(folder).findings == ()


@pytest.mark.parametrize(
    ("claim", "is_stale"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, True),
        ({"quant_method": "gptq", "bits": 4}, True),
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, True),
        (COMPRESSED, True),
        (COMPRESSED | {"format": "dense"}, False),
        (COMPRESSED | {"quantization_status": "frozen"}, False),
        (COMPRESSED | {"config_groups": {}, "kv_cache_scheme": {"num_bits": 8}}, False),
        ({"quant_algo": None, "kv_cache_quant_algo": "FP8"}, False),
        ({"quant_method": "bitnet", "quantization_mode": "online"}, False),
        ({"quant_method": "torchao"}, False),
    ],
)
def test_a_claim_over_floats(tmp_path, claim, is_stale):
    tensors, config = tiny_llama()
    assert errors(tmp_path, tensors, config | {"quantization_config": claim}) == ["stale-quantisation"] * is_stale


@pytest.mark.parametrize(
    ("name", "change", "is_wrong"),
    [
        ("awq", {"quant_method": "gptq"}, True),
        ("gptq-act-order", {"quant_method": "awq"}, True),
        ("gptq-act-order", {"quant_method": "bitsandbytes"}, True),
        ("gptq-act-order", {"bits": 8}, True),
        ("gptq-v2", {"group_size": 32}, True),
        ("awq", {"bits": 8}, True),
        ("awq", {"group_size": 32}, True),
        ("bnb-int8", {"load_in_8bit": False, "load_in_4bit": True}, True),
        ("fp8-block", {"weight_block_size": [32, 32]}, True),
        ("int4-packed", {"config_groups": {"0": {"weights": {"num_bits": 8, "group_size": 64}}}}, True),
        ("int4-packed", {"config_groups": {"0": {"weights": {"num_bits": 4, "group_size": 32}}}}, True),
        ("mlx-affine", {"bits": 8}, True),
        ("awq", {"version": "gemv"}, False),
        ("awq", {"quant_method": "hqq"}, False),
        ("gptq-act-order", {"checkpoint_format": "marlin"}, False),
        ("gptq-v2", {"group_size": 32, "dynamic": {"+:.*": {"group_size": 64}}}, False),
    ],
)
def test_method_bits_and_groups(tmp_path, name, change, is_wrong):
    tensors, claim = case(name)
    assert errors(tmp_path, tensors, {"quantization_config": claim | change}) == ["quantisation-mismatch"] * is_wrong


@pytest.mark.parametrize("name", ["awq", "bnb-int8", "bnb-nf4", "fp8-block", "int4-packed", "mlx-affine"])
def test_a_lost_scale_is_an_error_and_one_under_an_unknown_name_is_not(tmp_path, name):
    tensors, claim = case(name)
    (key,) = [key for key in tensors if key.endswith(("scales", "SCB", ".absmax", "scale_inv", "weight_scale"))]
    scale = tensors.pop(key)
    tensors.pop(key.replace(".absmax", ".nested_absmax"), None)
    assert errors(tmp_path / "a", tensors, {"quantization_config": claim}) == ["lost-scale"]
    assert errors(tmp_path / "b", tensors | {f"{key}_tiled": scale}, {"quantization_config": claim}) == []


def test_codes_that_no_config_declares_matter_only_to_transformers(tmp_path):
    tensors, config = tiny_llama()
    name = "model.layers.0.mlp.up_proj.weight"
    tensors |= {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(0.5)}
    assert errors(tmp_path / "a", tensors, config) == ["undeclared-quantisation"]
    assert errors(tmp_path / "b", tensors, {"hidden_size": 64}) == []
    assert errors(tmp_path / "c", tensors, config | {"quantization_config": {"quant_method": "fp8"}}) == []


@pytest.mark.parametrize(("bits", "group", "is_wrong"), [(2, 128, False), (8, 32, True)])
def test_mlx_bits_that_fit_the_parts_but_not_the_model(tmp_path, bits, group, is_wrong):
    stem = "model.layers.0.mlp.gate_proj."
    tensors = {stem + "weight": torch.ones(64, 16, dtype=torch.uint32)}
    tensors |= {stem + "scales": randn(64, 2), stem + "biases": randn(64, 2)}
    config = {"model_type": "llama", "hidden_size": 256, "quantization": {"bits": bits, "group_size": group}}
    assert errors(tmp_path, tensors, config) == ["quantisation-mismatch"] * is_wrong
    tensor = inspector.open(tmp_path)[stem + "weight"]
    assert (tensor.shape, bool(tensor.caveat)) == ((64, 16 if is_wrong else 256), is_wrong)


def test_an_undecoded_weight_leaves_loading_unchecked(tmp_path):
    tensors, config = tiny_llama()
    tensors["model.layers.0.mlp.up_proj.W_q"] = torch.ones(80, 64, dtype=torch.uint8)
    del tensors["model.layers.0.mlp.up_proj.weight"]
    assert errors(tmp_path, tensors, config | {"quantization_config": {"quant_method": "hqq"}}) == []
    assert {each.aspect: each.status for each in inspector.check(tmp_path).checked}["loading"] == "skipped"
