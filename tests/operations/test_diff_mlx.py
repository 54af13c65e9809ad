"""The expected tensors are made as mlx-lm's `sanitize` methods make them."""

import json

import pytest
import torch
from safetensors.torch import save_file

import inspector
from tests.helpers import randn

LAYER = "model.layers.0"


@pytest.fixture
def faulty(tmp_path):
    def run(original, port, model_type):
        for maker, tensors in (("pt", original), ("mlx", port)):
            (folder := tmp_path / maker).mkdir(exist_ok=True)
            whole = {name: each.contiguous() for name, each in tensors.items()} | {"lm_head.weight": randn(9, 8)}
            save_file(whole, folder / "model.safetensors", {"format": maker})
            (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
        result = inspector.diff(tmp_path / "pt", tmp_path / "mlx", weights_only=True)
        found = {each.tensor for each in result.findings if each.severity != "note"}
        return found | {pair.a for pair in result.pairs if pair.differs}

    return run


def test_latent_attention_is_split_by_head(faulty):
    name, whole = f"{LAYER}.self_attn.kv_b_proj.weight", randn(3 * (4 + 4), 4)

    def port(keys, values):
        return {name.replace("kv_b_proj", "embed_q"): keys, name.replace("kv_b_proj", "unembed_out"): values}

    keys, values = whole.reshape(3, 8, 4).split(4, dim=1)
    assert not faulty({name: whole}, port(keys.mT, values), "deepseek_v3")
    assert faulty({name: whole}, port(keys, values), "deepseek_v3") == {name}


def test_kernels_move_and_norms_gain_one_in_their_own_type(faulty):
    kernel, norm = f"{LAYER}.linear_attn.conv1d.weight", f"{LAYER}.input_layernorm.weight"
    original = {kernel: randn(8, 1, 4), norm: randn(32).to(torch.bfloat16), "mtp.fc.weight": randn(8, 16)}
    moved = {kernel: original[kernel].movedim(2, 1), norm: original[norm]}
    assert not faulty(original, moved | {norm: original[norm] + 1}, "qwen3_next")
    assert faulty(original, moved, "qwen3_next") == {norm}
    assert not faulty(original, moved, "mamba")
