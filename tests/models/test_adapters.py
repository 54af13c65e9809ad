import pytest
import torch

import inspector
from inspector.models.adapting import adapters
from tests.helpers import model_files, randn, tiny_llama, write_all

NAMINGS = {
    "PEFT": ("{}.lora_A.weight", "{}.lora_B.weight"),
    "PEFT in training": ("{}.lora_A.default.weight", "{}.lora_B.default.weight"),
    "diffusers": ("{}.lora.down.weight", "{}.lora.up.weight"),
    "diffusers' processors": ("{}_lora.down.weight", "{}_lora.up.weight"),
    "diffusers' text encoders": ("{}.lora_linear_layer.down.weight", "{}.lora_linear_layer.up.weight"),
    "kohya": ("{}.lora_down.weight", "{}.lora_up.weight"),
}
MODULE = "model.layers.1.self_attn.q_proj"


def codes(result):
    return [finding.check for finding in result.findings if finding.severity != "note"]


@pytest.mark.parametrize(
    "name",
    [
        "exploration_head.weight",
        "flora_bias.weight",
        "attn.w_lora.lora.0.weight",
        f"{MODULE}.lora_A.weight",
        "time_embed.lora_a.bias",
        "lora_te_gate.weight",
    ],
)
def test_lora_in_a_name_does_not_hide_a_missing_layer(tmp_path, name):
    tensors, config = tiny_llama()
    tensors = {key: tensor for key, tensor in tensors.items() if ".layers.3." not in key} | {name: randn(8, 64)}
    found = codes(inspector.scan(write_all(tmp_path, model_files(tensors, config))))
    assert [code for code in found if code != "unexpected-tensor"] == ["missing-layer"]


@pytest.mark.parametrize("naming", NAMINGS)
def test_a_scan_expects_no_whole_model_of_an_adapter(tmp_path, naming):
    down, up = NAMINGS[naming]
    modules = [f"model.layers.{layer}.self_attn.{role}_proj" for layer in (0, 1, 2, 4) for role in "qkv"]
    tensors = {down.format(module): randn(4, 64, seed=seed) for seed, module in enumerate(modules)}
    tensors |= {up.format(module): torch.zeros(64, 4) for module in modules}
    assert codes(inspector.scan(write_all(tmp_path, model_files(tensors, tiny_llama()[1])))) == ["idle-lora"]


@pytest.mark.parametrize("naming", NAMINGS)
def test_a_diff_applies_an_adapter(tmp_path, naming):
    weight, down, up = randn(16, 8), randn(2, 8, seed=1), randn(16, 2, seed=2)
    base = write_all(tmp_path / "base", model_files({f"{MODULE}.weight": weight, "model.norm.weight": randn(8)}))
    factors = {name.format(MODULE): factor for name, factor in zip(NAMINGS[naming], (down, up), strict=True)}
    result = inspector.diff(base, write_all(tmp_path / "adapter", model_files(factors, {"lora_alpha": 4})))
    assert not result.only_a and not result.only_b
    error = max(pair.rel_error for pair in result.pairs)
    assert error == pytest.approx(float((2 * up @ down).norm() / weight.norm()), rel=1e-5)


def test_the_factor_that_starts_at_zero_is_the_other_one_for_an_embedding():
    names = ["q.lora_A.weight", "q.lora_B.weight", "embed.lora_embedding_A", "embed.lora_embedding_B"]
    assert list(filter(adapters.starts_at_zero, names)) == ["q.lora_B.weight", "embed.lora_embedding_A"]


def test_a_model_saved_with_its_adapter_is_a_model():
    assert not adapters.is_adapter(["q.base_layer.weight", "q.lora_A.weight", "q.lora_B.weight"])
