"""gpt-oss stores experts as [in, out], with gate and up interleaved. transformers judges which split is right."""

import pytest
import torch

import inspector
from tests.helpers import model_files, randn, write_all, write_gguf

# Square, so that no shape gives a missed transposition away.
EXPERTS, WIDTH = 3, 32
STEM = "model.layers.0.mlp.experts"
SPLITS = {
    "interleaved": lambda rows: (rows[:, 0::2], rows[:, 1::2]),
    "swapped": lambda rows: (rows[:, 1::2], rows[:, 0::2]),
    "halves": lambda rows: rows.chunk(2, dim=1),
}


def stored_experts(packed):
    """The tensors of the checkpoint, and the module that transformers makes of them."""
    from transformers import GptOssConfig
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

    config = GptOssConfig(hidden_size=WIDTH, intermediate_size=WIDTH, num_local_experts=EXPERTS)
    module, random = GptOssExperts(config), torch.Generator().manual_seed(0)
    values = {name: randn(*each.shape, seed=seed) / 4 for seed, (name, each) in enumerate(module.named_parameters())}
    stored = dict(values)
    for name in ("gate_up_proj", "down_proj") if packed else ():
        outputs = stored.pop(name).shape[2]
        blocks = torch.randint(256, (EXPERTS, outputs, 1, 16), dtype=torch.uint8, generator=random)
        scales = torch.randint(122, 125, blocks.shape[:-1], dtype=torch.uint8, generator=random)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    module.load_state_dict(values)
    return {f"{STEM}.{name}": tensor for name, tensor in stored.items()}, module.requires_grad_(False)


def converted(module, split):
    """One stack of [out, in] matrices for each role, as in a GGUF."""
    weights = (*split(module.gate_up_proj.mT), module.down_proj.mT)
    biases = (*split(module.gate_up_proj_bias), module.down_proj_bias)
    return dict(zip(("gate", "up", "down"), zip(weights, biases, strict=True), strict=True))


def computes_the_same(module, stacks):
    inputs = randn(EXPERTS, WIDTH, seed=9)

    def through(role, rows):
        weight, bias = stacks[role]
        return torch.einsum("eoi,ei->eo", weight, rows) + bias

    gate, up = through("gate", inputs).clamp(max=module.limit), through("up", inputs).clamp(-module.limit, module.limit)
    outputs = through("down", (up + 1) * gate * torch.sigmoid(gate * module.alpha))
    return torch.allclose(outputs, module(inputs, torch.arange(EXPERTS)[:, None], torch.ones(EXPERTS, 1)), atol=1e-4)


@pytest.mark.parametrize("packed", [False, True], ids=["float", "mxfp4"])
@pytest.mark.parametrize("split", SPLITS)
def test_a_conversion_differs_exactly_if_it_computes_something_else(tmp_path, split, packed):
    tensors, module = stored_experts(packed)
    stacks = converted(module, SPLITS[split])
    config = {"model_type": "gpt_oss"} | ({"quantization_config": {"quant_method": "mxfp4"}} if packed else {})
    arrays = {
        f"blk.0.ffn_{role}_exps.{kind}": tensor.contiguous().numpy()
        for role, pair in stacks.items()
        for kind, tensor in zip(("weight", "bias"), pair, strict=True)
    }
    original = write_all(tmp_path / "original", model_files(tensors, config))
    result = inspector.diff(original, write_gguf(tmp_path / "m.gguf", arrays, "gpt-oss"))
    assert (result.only_a, result.only_b, len(result.pairs)) == ((), (), EXPERTS * len(arrays))
    assert computes_the_same(module, stacks) == (not result.differs) == (split == "interleaved")
    unequal = {pair.b for pair in result.pairs if pair.verdict != "identical"}
    assert unequal == {name for name in arrays if result.differs and "down" not in name}
