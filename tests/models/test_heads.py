"""Heads are where transformers' gradients say they are."""

import json
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers.pytorch_utils import Conv1D

import inspector
from inspector.core import names
from inspector.errors import UsageError
from inspector.models import heads
from tests.helpers import as_json, randn, write, write_all
from tests.models.conversions import unpack

HEADS = 8
SIZES = {"hidden_size": 32, "num_attention_heads": HEADS, "num_hidden_layers": 1, "vocab_size": 16}
SIZES |= {"intermediate_size": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
GROUPED = {"num_key_value_heads": 2}
LATENT = {"kv_lora_rank": 6, "qk_rope_head_dim": 2, "qk_nope_head_dim": 3, "v_head_dim": 5, "num_key_value_heads": 8}
SEPARATE = "q_proj k_proj v_proj o_proj"
CASES = [
    ("llama", GROUPED | {"head_dim": 6, "attention_bias": True}, SEPARATE),
    ("phi3", GROUPED, "qkv_proj o_proj"),
    ("gpt2", {}, "c_attn attn.c_proj"),
    ("gpt_bigcode", {"multi_query": True}, "c_attn attn.c_proj"),
    ("gpt_bigcode", {"multi_query": False}, "c_attn attn.c_proj"),
    ("gpt_neox", {"rotary_pct": 0.5}, "query_key_value attention.dense"),
    ("bloom", {}, "query_key_value attention.dense"),
    ("falcon", {"multi_query": True}, "query_key_value attention.dense"),
    ("falcon", {"multi_query": False}, "query_key_value attention.dense"),
    ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}, "query_key_value attention.dense"),
    ("codegen", {"rotary_dim": 2}, "qkv_proj out_proj"),
    ("mpt", {}, "Wqkv out_proj"),
    ("bert", {}, "query key value attention.output.dense"),
    ("deberta-v2", {}, "query_proj key_proj value_proj attention.output.dense"),
    ("distilbert", {}, "q_lin k_lin v_lin out_lin"),
    ("deepseek_v3", LATENT | {"q_lora_rank": 7}, "q_b_proj kv_b_proj o_proj"),
    ("deepseek_v3", LATENT | {"q_lora_rank": None}, "q_proj kv_b_proj o_proj"),
    ("qwen3_next", GROUPED | {"head_dim": 8, "layer_types": ["full_attention"], "num_experts": 0}, SEPARATE),
]


def feeding(result, outputs, position):
    """The (module, output) pairs at that position of the text on which `result` depends."""
    total = (result * randn(*result.shape)).sum()
    gradients = torch.autograd.grad(total, list(outputs.values()), retain_graph=True, allow_unused=True)
    found = (
        (name, each.flatten(0, -2)[position]) for name, each in zip(outputs, gradients, strict=True) if each is not None
    )
    return {(name, line) for name, each in found for line in each.nonzero().flatten().tolist()}


def assert_heads(folder, model_type, settings, endings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    config.save_pretrained(folder)
    write(folder / "model.safetensors", {name: each.detach().clone() for name, each in model.named_parameters()})
    modules = dict(model.named_modules())
    *makers, last = (next(name for name in modules if name.endswith(each)) for each in endings.split())
    outputs, inputs, ours = {}, [], {}
    for name in makers:
        modules[name].register_forward_hook(lambda _, given, made, name=name: outputs.update({name: made}))
    modules[last].register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
    (attention,) = model(torch.tensor([[3, 4, 5]]), output_attentions=True, use_cache=False).attentions

    checkpoint = inspector.open(folder)
    for name in (*makers, last):
        division = inspector.channels(checkpoint, f"{name}.weight", "head").division
        assert division.axes == (int((name == last) != isinstance(modules[name], Conv1D)),)
        if name != last and modules[name].bias is not None:
            assert inspector.channels(checkpoint, f"{name}.bias", "head").division.heads == division.heads
        for head, span in division.heads:
            ours.setdefault(head.role, {})[head.number] = {(name, line) for line in span}
    for number in range(HEADS):
        own = {role: each[number * len(each) // HEADS] for role, each in ours.items()}
        weights, made = attention[0, number, -1], inputs[0][0, -1, sorted(line for _, line in own["O"])]
        # Of an earlier token, the weights read only the key, and the head's output only the key and the value.
        assert feeding(weights, outputs, 0) == own["K"]
        assert feeding(weights, outputs, -1) == own["K"] | own["Q"]
        assert feeding(made, outputs, 0) == own["K"] | own["V"]
        assert feeding(made, outputs, -1) == own["K"] | own["V"] | own["Q"] | own.get("gate", set())


@pytest.mark.parametrize(("model_type", "settings", "endings"), CASES, ids=[case[0] for case in CASES])
def test_heads_are_the_lines_that_transformers_uses(tmp_path, model_type, settings, endings):
    assert_heads(tmp_path, model_type, settings, endings)


@pytest.mark.parametrize(
    ("name", "shape", "settings", "reason"),
    [
        ("mlp.up_proj.weight", (32, 32), {}, "its name is not"),
        ("self_attn.q_proj.weight", (32, 32), {"num_attention_heads": None}, "no config says"),
        ("self_attn.k_proj.weight", (16, 32), {}, "take 32 rows, and it has 16"),
        ("self_attn.k_proj.weight", (12, 32), {"num_key_value_heads": 3}, "do not fit together"),
        (
            "self_attn.qkv_proj.weight",
            (96, 32),
            {"model_type": "new"},
            "order of Q, K and V in it is not known for new",
        ),
        ("self_attn.kv_a_proj_with_mqa.weight", (32, 32), LATENT, "which all heads share"),
        ("self_attn.o_proj.bias", (32,), {}, "after the heads are summed"),
        ("linear_attn.out_proj.weight", (32, 32), {}, "linear attention"),
        ("vision_tower.attn.q_proj.weight", (32, 32), {}, "no `vision_config`"),
    ],
)
def test_what_cannot_be_told_is_refused(tmp_path, name, shape, settings, reason):
    write_all(tmp_path, {"config.json": as_json(SIZES | settings), "model.safetensors": {name: randn(*shape)}})
    with pytest.raises(UsageError, match=reason):
        inspector.channels(tmp_path, name, "head")


@pytest.mark.parametrize("model_type", ["swin", "segformer", "moonshine", "nemotron_h", "internvl_vision"])
def test_every_attention_has_heads_of_the_size_that_its_module_says(model_type):
    config = transformers.AutoConfig.for_model(model_type)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    settings, sizes = json.loads(config.to_json_string()), set()
    for path, module in model.named_modules():
        for name, child in module.named_children() if hasattr(module, "q_proj") else ():
            if isinstance(child, torch.nn.Linear):
                info = SimpleNamespace(name=f"{path}.{name}.weight", shape=tuple(child.weight.shape), scheme=None)
                sizes |= {(head.size, module.head_dim) for head in heads.require(info, settings, {}.get).heads}
    assert sizes and all(ours == theirs for ours, theirs in sizes)


def test_a_layer_with_longer_heads_than_the_config_says_is_refused(tmp_path):
    tensors = {"attn.q_proj.weight": randn(64, 32), "attn.k_proj.weight": randn(8, 32)}
    write_all(tmp_path, {"config.json": as_json(SIZES | GROUPED), "model.safetensors": tensors})
    with pytest.raises(UsageError, match="this layer has others"):
        inspector.channels(tmp_path, "attn.k_proj.weight", "head")


def norms_by_head(model):
    found = {}
    for name in model:
        if name.endswith("weight") and names.counters(name):
            with suppress(UsageError):
                own = inspector.channels(model, name, "head")
                found |= {(names.counters(name), label): l2 for label, l2 in zip(own.labels, own.l2, strict=True)}
    return found


def test_a_gguf_has_the_heads_of_its_original(tmp_path):
    """llama.cpp's converter permutes, gathers, transposes and splits these."""
    unpack(tmp_path)
    for case in ("smollm3", "gpt_neox", "falcon", "phi3", "gpt_bigcode", "deepseek_v3"):
        (converted,) = (tmp_path / case / "gguf").glob("*.gguf")
        ours, original = (norms_by_head(inspector.open(each)) for each in (converted, tmp_path / case / "original"))
        assert {label[0] for _, label in ours} == set("QKVO")
        assert ours == pytest.approx({key: original[key] for key in ours}, rel=1e-6)
