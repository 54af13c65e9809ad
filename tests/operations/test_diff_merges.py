"""Adapters, judged by what PEFT itself made of them (make_merges.py)."""

import json
import shutil

import gguf
import pytest
import torch
from safetensors.torch import load_file, save

import inspector
from inspector.core.job import Job
from inspector.models.adapting.adapted import Adapted
from tests.helpers import DATA, as_json, model_files, randn, write_all, write_gguf

MERGES = DATA / "merges"
CASES = sorted(str(path.parent.relative_to(MERGES).as_posix()) for path in MERGES.glob("*/*/adapter"))
EXACT = [case for case in CASES if case != "llama/pissa"]
WEIGHTS = "adapter_model.safetensors"


def paths(case):
    return MERGES / case.partition("/")[0] / "base", MERGES / case / "adapter", MERGES / case / "merged"


def tensors(folder):
    return load_file(next(folder.glob("*.safetensors")))


def codes(result, *severities):
    return {each.check for each in result.findings if each.severity in (severities or ("error", "warning"))}


def edited(folder, case, rename=str, **settings):
    adapter = paths(case)[1]
    config = json.loads((adapter / "adapter_config.json").read_text()) | settings
    renamed = {rename(name): tensor for name, tensor in tensors(adapter).items()}
    return write_all(folder, {WEIGHTS: save(renamed), "adapter_config.json": as_json(config)})


@pytest.mark.parametrize("case", EXACT)
def test_base_plus_adapter_is_pefts_merge_in_any_window(case):
    base, adapter, merged = paths(case)
    ours, theirs = Adapted.of(inspector.open(base), inspector.open(adapter)), tensors(merged)
    assert set(ours) == set(theirs) and ours.changed
    for name, expected in theirs.items():
        assert ours[name].numpy() == pytest.approx(expected.numpy(), abs=2e-6), name
    for name, tensor in ours.changed.items():
        window = tuple(range(1 % length, length, 2) for length in tensor.shape)
        expected = theirs[name].numpy()[tuple(slice(axis.start, None, 2) for axis in window)]
        assert tensor.values.read(window, Job()) == pytest.approx(expected, abs=2e-6), name


@pytest.mark.parametrize("case", EXACT)
def test_pefts_merge_passes_and_the_base_fails(case):
    base, adapter, merged = paths(case)
    good = inspector.diff(adapter, merged, base=base, weights_only=True)
    assert good.passes and good.survival == pytest.approx(1, abs=1e-4) and good.fine_tune.carried == "all"
    updates_a_tied_table = case in ("tied/head", "tied/embedding", "tied/both", "tied/ensured")
    assert codes(good) == ({"adapter-tied"} if updates_a_tied_table else set())
    idle = inspector.diff(adapter, base, base=base, weights_only=True)
    assert not idle.passes and idle.survival == 0 and "fine-tune-lost" in codes(idle, "error")


@pytest.mark.parametrize("case", ["llama/patterns", "llama/ia3", "llama/tokens", "mixtral/experts", "gemma3/plain"])
def test_against_its_base_an_adapter_is_as_far_off_as_its_merge(case):
    base, adapter, merged = paths(case)
    before, after = tensors(base), tensors(merged)
    result = inspector.diff(base, adapter, weights_only=True)
    expected = {name: float((after[name].double() - each).norm() / each.norm()) for name, each in before.items()}
    assert {pair.a: pair.rel_error for pair in result.pairs} == pytest.approx(expected, rel=1e-4)
    assert not result.only_b and not any(code.startswith("adapter") for code in codes(result))


def test_the_first_pattern_that_matches_wins(tmp_path):
    base, adapter, merged = paths("llama/patterns")
    patterns = json.loads((adapter / "adapter_config.json").read_text())["alpha_pattern"]
    turned = edited(tmp_path, "llama/patterns", alpha_pattern=dict(reversed(patterns.items())))
    shares = {pair.a: pair.survival for pair in inspector.diff(turned, merged, base=base).pairs if pair.survival}
    assert shares.pop("model.layers.1.self_attn.q_proj.weight") == pytest.approx(32, rel=1e-3)
    assert list(shares.values()) == pytest.approx([1] * 5, rel=1e-3)


def test_a_merge_that_cannot_be_repeated_is_not_held_against_b(run):
    base, adapter, merged = paths("llama/pissa")
    result = inspector.diff(adapter, merged, base=base)
    assert codes(result) == {"adapter-scale", "fine-tune-undecided"} and result.survival is None
    assert run("diff", adapter, merged, "--base", base).status == 2


def test_pissa_added_to_the_unchanged_base_is_no_all_clear(tmp_path, run):
    base, adapter, merged = paths("llama/pissa")
    naive, factors = tensors(base), tensors(adapter)
    for down in (name for name in factors if "lora_A" in name):
        name = down.removeprefix("base_model.model.").replace("lora_A.", "")
        naive[name] = naive[name] + 2 * factors[down.replace("lora_A", "lora_B")] @ factors[down]
        assert not torch.allclose(naive[name], tensors(merged)[name], rtol=0.1)
    write_all(tmp_path, {"model.safetensors": save(naive), "config.json": (base / "config.json").read_bytes()})
    assert run("diff", adapter, tmp_path, "--base", base).status == 2


def test_an_adapter_without_a_base_gives_no_figure(tmp_path, run):
    base, _, merged = paths("llama/plain")
    adapter = edited(tmp_path, "llama/plain", base_model_name_or_path="owner/base")
    result = inspector.diff(adapter, merged)
    assert (codes(result), result.rel_error, result.suggested_base) == ({"adapter-needs-base"}, None, "owner/base")
    assert run("diff", adapter, merged).status == 2
    assert inspector.diff(adapter, base).rel_error > 0


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("model.model.", "model."),
        ("base_model.model.", ""),
        ("model.model.", "model._orig_mod.model."),
        ("base_", "module.base_"),
    ],
)
def test_names_that_peft_would_not_match_are_an_error(tmp_path, old, new):
    base, _, merged = paths("llama/plain")
    adapter = edited(tmp_path, "llama/plain", lambda name: name.replace(old, new))
    assert "adapter-targets" in codes(inspector.diff(base, adapter), "error")
    result = inspector.diff(adapter, merged, base=base)
    assert codes(result, "error") == {"adapter-targets"} and result.survival == pytest.approx(1, abs=1e-4)


def test_what_the_config_does_not_target_is_not_applied(tmp_path):
    base = paths("llama/plain")[0]
    result = inspector.diff(base, edited(tmp_path, "llama/plain", target_modules=["q_proj"]))
    assert {pair.a.split(".")[-2] for pair in result.pairs if pair.rel_error} == {"q_proj"}
    assert "adapter-targets" in codes(result, "warning")


@pytest.mark.parametrize(
    "settings", [{"alpha_pattern": {"(": 1}}, {"lora_alpha": "8"}, {"r": 3}, {"target_parameters": 1}], ids=str
)
def test_a_config_that_peft_refuses_fails(tmp_path, settings):
    base, _, merged = paths("llama/plain")
    result = inspector.diff(edited(tmp_path, "llama/plain", **settings), merged, base=base)
    assert codes(result, "error") & {"adapter-config", "adapter-rank"}


def test_another_base_is_named():
    _, adapter, merged = paths("llama/plain")
    assert "adapter-base" in codes(inspector.diff(adapter, merged, base=paths("tied/head")[0]), "error")
    with pytest.raises(inspector.errors.UsageError):
        inspector.diff(merged, merged, base=adapter)


def test_the_hubs_older_names_of_a_vision_tower_pair_too(tmp_path):
    def older(folder):
        named = {
            name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in tensors(folder).items()
        }
        return write_all(tmp_path / folder.name, model_files(named, json.loads((folder / "config.json").read_text())))

    base, adapter, merged = paths("llava/plain")
    result = inspector.diff(adapter, older(merged), base=older(base), weights_only=True)
    assert result.passes and not codes(result) and result.survival == pytest.approx(1, abs=1e-4)


def test_added_tokens_are_the_adapters_own_change_of_settings(tmp_path):
    base, adapter, _ = paths("llama/plain")
    merged, config = tensors(paths("llama/plain")[2]), json.loads((base / "config.json").read_text())
    tables = {name: torch.cat([merged[name], randn(3, 16)]) for name in ("lm_head.weight", "model.embed_tokens.weight")}
    saved = tensors(adapter) | {f"base_model.model.{name}": each for name, each in tables.items()}
    files = {WEIGHTS: save(saved), "adapter_config.json": (adapter / "adapter_config.json").read_bytes()}
    after = write_all(tmp_path / "merged", model_files(merged | tables, config | {"vocab_size": 43}))
    result = inspector.diff(write_all(tmp_path / "adapter", files), after, base=base)
    assert result.passes and not codes(result) and result.survival == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("holders", "expected"),
    [("adapter", {"one-sided-companion"}), ("base adapter", {"one-sided-companion"}), ("adapter merged", set())],
)
def test_an_adapters_own_tokenizer_stands_for_the_bases(tmp_path, holders, expected):
    for folder in paths("llama/plain"):
        shutil.copytree(folder, tmp_path / folder.name)
    for name in holders.split():
        shutil.copy(DATA / "tokenizer.model", tmp_path / name)
    result = inspector.diff(tmp_path / "adapter", tmp_path / "merged", base=tmp_path / "base")
    assert [each.check for each in result.findings if each.severity != "note"] == list(expected)


def test_damage_in_an_adapters_own_tokenizer_is_reported(tmp_path):
    base, adapter, merged = paths("llama/plain")
    for folder, settings in ((adapter, b"{,"), (merged, b"{}")):
        shutil.copy(DATA / "tokenizer.model", shutil.copytree(folder, tmp_path / folder.name))
        write_all(tmp_path / folder.name, {"tokenizer_config.json": settings})
    assert "bad-config" in codes(inspector.diff(tmp_path / "adapter", tmp_path / "merged", base=base))


def kohya(folder, alpha=None, gain=1.0):
    stem = "lora_unet_blocks_0_attn_proj"
    parts = {f"{stem}.lora_down.weight": randn(16, 32), f"{stem}.lora_up.weight": gain * randn(32, 16, seed=1)}
    parts |= {} if alpha is None else {f"{stem}.alpha": torch.tensor(float(alpha))}
    return write_all(folder, {"lora.safetensors": save(parts)}) / "lora.safetensors"


@pytest.mark.parametrize(
    ("first", "second", "gain", "is_same"),
    [(None, 1, 1, False), (8, None, 1, False), (8, 4, 1, False), (None, 16, 1, True), (4, None, 0.25, True)],
)
def test_kohyas_alphas_are_judged_by_their_effect(tmp_path, first, second, gain, is_same):
    result = inspector.diff(kohya(tmp_path / "a", first), kohya(tmp_path / "b", second, gain))
    assert codes(result, "error") == (set() if is_same else {"adapter-strength"}) and result.passes == is_same


def test_a_kohya_lora_merges_with_its_alpha(tmp_path):
    weight, name = randn(32, 32, seed=2), "model.diffusion_model.blocks.0.attn.proj.weight"
    merged = weight + 4 / 16 * randn(32, 16, seed=1) @ randn(16, 32)
    base, after = (
        write_all(tmp_path / label, model_files({name: each})) for label, each in (("base", weight), ("b", merged))
    )
    result = inspector.diff(kohya(tmp_path / "a", 4), after, base=base)
    assert result.passes and result.survival == pytest.approx(1, abs=1e-5)


def test_mlxs_and_llama_cpps_loras_merge_with_their_scales(tmp_path):
    weight, down, up = randn(32, 64, seed=2), randn(4, 64), randn(32, 4, seed=1)
    stem, weights = "model.layers.0.mlp.up_proj", {"base": weight, "b": weight + 5 * up @ down}
    factors = {f"{stem}.lora_a": down.T.contiguous(), f"{stem}.lora_b": up.T.contiguous()}
    files = {"adapters.safetensors": save(factors), "adapter_config.json": as_json({"lora_parameters": {"scale": 5}})}
    base, merged = (write_all(tmp_path / key, model_files({f"{stem}.weight": each})) for key, each in weights.items())
    assert inspector.diff(write_all(tmp_path / "mlx", files), merged, base=base).survival == pytest.approx(1, abs=1e-5)
    name = "blk.0.ffn_up.weight"
    base, merged = (write_gguf(tmp_path / f"{key}.gguf", {name: each.numpy()}) for key, each in weights.items())
    factors = {f"{name}.lora_a": down.numpy(), f"{name}.lora_b": up.numpy()}
    adapter = write_gguf(tmp_path / "lora.gguf", factors, metadata={"adapter.lora.alpha": 20})
    assert inspector.diff(adapter, merged, base=base).survival == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    ("times", "code"), [(1, "fine-tune-undecided"), (0, "fine-tune-lost"), (2, "fine-tune-repeated")]
)
def test_a_merge_into_the_original_of_a_quantised_base_is_not_blamed(tmp_path, times, code):
    name, weight, down, up = "blk.0.attn_q.weight", randn(256, 256), randn(4, 256, seed=1), 0.05 * randn(256, 4, seed=2)
    rounded = gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType.Q4_0)
    stem = "lora_unet_blk_0_attn_q"
    parts = {f"{stem}.lora_down.weight": down, f"{stem}.lora_up.weight": up}
    write_gguf(tmp_path / "base.gguf", {name: (rounded, gguf.GGMLQuantizationType.Q4_0)})
    write_all(tmp_path, {"lora.safetensors": save(parts), "b.safetensors": save({name: weight + times * up @ down})})
    result = inspector.diff(
        tmp_path / "lora.safetensors", tmp_path / "b.safetensors", base=tmp_path / "base.gguf", weights_only=True
    )
    assert code in codes(result) and result.differs == (times != 1) and not result.passes


def test_a_dora_without_its_magnitudes_does_not_pass_for_a_plain_merge(tmp_path, run):
    base, _, merged = paths("llama/plain")
    assert run("diff", edited(tmp_path, "llama/plain", use_dora=True), merged, "--base", base).status == 2
