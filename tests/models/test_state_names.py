import json
import random

import pytest
import torch
from safetensors.torch import save_file

import inspector
from inspector.models.authority import Transformers
from tests import optimisers
from tests.optimisers import Tiny


def saved(tmp_path, model, optimiser, layout=lambda weights, state: {"model": weights, "optimizer": state}):
    optimisers.step_at_random(model, optimiser)
    torch.save(layout(model.state_dict(), optimiser.state_dict()), tmp_path / "ckpt.pt")
    return inspector.open(tmp_path / "ckpt.pt")


def notes(checkpoint):
    return [each.message for each in checkpoint.findings if each.check == "numbered-state"]


@pytest.mark.parametrize("groups", [torch.nn.Module.parameters, torch.nn.Module.named_parameters, optimisers.by_rank])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor, torch.optim.RMSprop])
def test_all_state_is_named_as_the_optimiser_has_it(tmp_path, groups, kind):
    model = Tiny()
    checkpoint = saved(tmp_path, model, optimiser := kind(groups(model)))
    assert optimisers.judge(checkpoint, model, optimiser) == (len(list(model.parameters())), 0, 0)
    assert not notes(checkpoint)


def test_lightning_s_layout_and_the_stored_names(tmp_path):
    model = Tiny()
    optimiser = torch.optim.Adam(model.parameters())
    checkpoint = saved(tmp_path, model, optimiser, lambda one, two: {"state_dict": one, "optimizer_states": [two]})
    new, old = "optimizer_states.0.state.h.0.q.weight.exp_avg", "optimizer_states.0.state.3.exp_avg"
    assert new in list(checkpoint) and old not in list(checkpoint) and old in checkpoint
    for name in (new, old):
        assert (checkpoint[name].numpy() == optimiser.state[model.h[0].q.weight]["exp_avg"].numpy()).all()
    assert old in list(inspector.open(tmp_path / "ckpt.pt", raw=True))
    assert len(checkpoint.select("*.state.3.*")) == len(inspector.scan(checkpoint, "*.state.3.*").tensors) == 3


@pytest.mark.parametrize("seed", range(12))
def test_no_name_is_wrong_whatever_is_frozen_or_grouped(tmp_path, seed):
    rng, model = random.Random(seed), Tiny(layers=(2, 11)[seed % 8 == 2], width=4)
    for each in list(model.parameters())[1:]:
        each.requires_grad = rng.random() > (0, 0.1, 0.5)[seed % 3]
    groups = (torch.nn.Module.parameters, optimisers.by_rank, optimisers.by_name, optimisers.top_down)[seed % 4]
    checkpoint = saved(tmp_path, model, optimiser := torch.optim.SGD(groups(model), momentum=0.9))
    _, wrong, numbered = optimisers.judge(checkpoint, model, optimiser)
    assert not wrong and bool(numbered) == bool(notes(checkpoint))


def test_an_optimiser_takes_the_order_of_the_model_beside_it(tmp_path):
    model = Tiny()
    optimisers.step_at_random(model, optimiser := torch.optim.AdamW(optimisers.by_rank(model)))
    torch.save(optimiser.state_dict(), tmp_path / "optimizer.pt")
    assert "gives the order" in notes(inspector.open(tmp_path / "optimizer.pt"))[0]
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert optimisers.judge(inspector.open(tmp_path / "optimizer.pt"), model, optimiser)[1:] == (0, 0)


def test_transformers_gives_the_order_that_safetensors_lost(tmp_path):
    """OPT has K and V before Q, all of one shape, and a tied head."""
    from transformers import OPTConfig, OPTForCausalLM

    sizes = {"hidden_size": 8, "word_embed_proj_dim": 8, "ffn_dim": 16, "num_attention_heads": 2, "vocab_size": 20}
    model = OPTForCausalLM(OPTConfig(num_hidden_layers=2, **sizes))
    model.save_pretrained(tmp_path)
    optimisers.step_at_random(model, optimiser := torch.optim.AdamW(optimisers.by_rank(model)))
    torch.save(optimiser.state_dict(), tmp_path / "optimizer.pt")
    (tmp_path / "trainer_state.json").write_text(json.dumps({}))
    checkpoint = inspector.open(tmp_path / "optimizer.pt")
    assert optimisers.judge(checkpoint, model, optimiser)[1:] == (0, 0)
    assert not [each for each in inspector.scan(checkpoint).findings if each.severity != "note"]


def test_state_of_a_resized_parameter_keeps_its_number_and_is_reported(tmp_path):
    model = Tiny()
    checkpoint = saved(
        tmp_path,
        model,
        torch.optim.AdamW(model.parameters()),
        lambda _, state: {"model": Tiny(tokens=50).state_dict(), "optimizer": state},
    )
    (finding,) = (each for each in inspector.check(checkpoint).findings if each.check == "state-shape")
    assert "model.wte.weight" in finding.message and "optimizer.state.0.exp_avg" in list(checkpoint)


def test_lora_s_state_follows_the_modules_of_its_base(tmp_path, monkeypatch):
    """With twelve layers of equal shapes, which only the Trainer's habits set apart from an order by name."""
    modules = [f"model.layers.{layer}.{role}_proj" for layer in range(12) for role in "vq"]
    base = {"parameters": [[f"{module}.weight", [8, 8]] for module in modules]}
    monkeypatch.setattr(Transformers, "consult", lambda *question: base)
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_text(json.dumps({"model_type": "opt"}))
    parts = {"lora_A": (2, 8), "lora_B": (8, 2)}
    weights = {
        f"base_model.model.{module}.{part}.weight": torch.randn(parts[part]) for module in modules for part in parts
    }
    save_file(weights, tmp_path / "adapter_model.safetensors")
    optimiser = torch.optim.AdamW([{"params": list(weights.values())}, {"params": []}])
    for each in weights.values():
        each.grad = torch.randn_like(each)
    optimiser.step()
    torch.save(optimiser.state_dict(), tmp_path / "optimizer.pt")
    assert "base, whose config cannot be read" in notes(inspector.open(tmp_path / "optimizer.pt"))[0]
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(tmp_path / "base")}))
    (tmp_path / "trainer_state.json").write_text("{}")
    checkpoint = inspector.open(tmp_path / "optimizer.pt")
    for name, each in weights.items():
        assert (checkpoint[f"state.{name}.exp_avg"].numpy() == optimiser.state[each]["exp_avg"].numpy()).all()
