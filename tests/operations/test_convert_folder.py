"""`convert` to a folder, judged by transformers, safetensors, torch and the makers of the fixtures."""

import json
import random
import shutil
import warnings

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import inspector
from inspector.errors import FormatError, UsageError
from inspector.models import families
from tests.formats.split import archived
from tests.helpers import (
    DATA,
    FLOATS,
    ROOT,
    TORCH_DTYPES,
    as_json,
    assert_same,
    model_files,
    randn,
    random_bits,
    tiny_llama,
    torch_bytes,
    write,
    write_all,
)
from tests.operations.converting import few_children  # noqa: F401

TENSORS, CONFIG = tiny_llama(layers=2, hidden=32)
PROMPT, EMBEDDING, HEAD = torch.tensor([[0, 7, 20, 9]]), "model.embed_tokens.weight", "lm_head.weight"
STATE = TENSORS | {HEAD: TENSORS[EMBEDDING]}
BESIDE = {"config.json": as_json(CONFIG)}
MERGES, FAULTS = DATA / "merges", ROOT.parent / "shared/samples/faults"
QUANTISED = sorted(path.name for path in (DATA / "quantised").iterdir() if path.is_dir())


def built(tensors=TENSORS):
    model = LlamaForCausalLM(LlamaConfig(**CONFIG))
    model.load_state_dict(tensors, strict=False)
    return model.eval()


def loaded(folder, kind=AutoModelForCausalLM, dtype=torch.float32):
    model, report = kind.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(report.values()), report
    return model


def assert_same_logits(folder, tensors=TENSORS):
    assert torch.equal(loaded(folder)(PROMPT).logits, built(tensors)(PROMPT).logits)


def stored(folder):
    return {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}


def assert_all_same(found, expected):
    assert found.keys() == expected.keys()
    for name, each in expected.items():
        assert_same(found[name], each)


def prefixed(prefix, tensors=STATE):
    return {prefix + name: each for name, each in tensors.items()}


def trained():
    moments = {number: {"exp_avg": torch.ones_like(each)} for number, each in enumerate(TENSORS.values())}
    return {"state": moments, "param_groups": [{"lr": 0.1, "params": list(moments)}]}


def pickled(content, name="last.ckpt"):
    return lambda folder: write_all(folder, BESIDE | {name: torch_bytes(content)}) / name


def distributed(folder):
    with warnings.catch_warnings(action="ignore"):
        dcp.save({"app": {"model": STATE}}, checkpoint_id=folder, no_dist=True)
    return write_all(folder, BESIDE)


def zero_3(folder, ranks=3):
    """Laid out as in the saves of DeepSpeed's own that the test below reads."""
    model = torch_bytes(
        {
            "module": {},
            "buffer_names": [],
            "shared_params": {HEAD: EMBEDDING},
            "ds_version": "0.20.3",
            "param_shapes": [{name: each.shape for name, each in TENSORS.items()}],
        }
    )
    padded = [torch.nn.functional.pad(each.float().ravel(), (0, -each.numel() % ranks)) for each in TENSORS.values()]
    for rank in range(ranks):
        flat = torch.cat([each.chunk(ranks)[rank] for each in padded])
        state = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": [flat]}
        stem = folder / f"global_step1/zero_pp_rank_{rank}_mp_rank_00"
        write(stem.with_name(f"{stem.name}_optim_states.pt"), torch_bytes({"optimizer_state_dict": state}))
        write(stem.with_name(f"{stem.name}_model_states.pt"), model)
    return write_all(folder, BESIDE | {"latest": b"global_step1"})


SOURCES = {
    "bin": lambda folder: write_all(folder, BESIDE | {"pytorch_model.bin": torch_bytes(STATE)}),
    "bin by columns": pickled({name: each.t().contiguous().t() for name, each in STATE.items()}, "pytorch_model.bin"),
    "lightning": pickled({"state_dict": prefixed("model."), "optimizer_states": [trained()], "epoch": 3}),
    "own loop": pickled({"model": prefixed("module._orig_mod."), "optimizer": trained()}, "step.pt"),
    "with an average": pickled({"model": STATE, "ema": {name: each * 2 for name, each in STATE.items()}}, "step.pt"),
    "dcp": distributed,
    "zero": zero_3,
}


@pytest.mark.parametrize("case", SOURCES)
def test_any_source_becomes_the_same_model_with_its_tie_stored_once(run, tmp_path, case):
    outcome = run("convert", SOURCES[case](tmp_path / "in"), "-o", tmp_path / "out")
    assert outcome.status == 0, outcome.err + outcome.out
    assert "Comparison: Identical" in outcome.out and "Check: " in outcome.out
    assert stored(tmp_path / "out").keys() == TENSORS.keys()
    assert_same_logits(tmp_path / "out")


@pytest.mark.parametrize("case", ["stage2", "stage3"])
def test_deepspeeds_own_saves_come_out_as_from_zero_to_fp32(tmp_path, case):
    found = stored(inspector.convert(archived.unpacked("zero", case, tmp_path), tmp_path / "out").output)
    truth = {name: each for name, each in archived.expected("zero", case).items() if not name.startswith("optimizer.")}
    assert_all_same(found | {"shift": found["shift"].float()}, truth)


def test_shards_have_their_size_index_metadata_and_companions(run, tmp_path):
    companions = {"tokenizer_config.json": b"{}", "chat_template.jinja": b"{{ 1 }}", "LICENSE": b"mine"}
    source = write_all(tmp_path / "in", model_files(TENSORS, CONFIG, shards=2) | companions)
    result = run("convert", source, "-o", out := tmp_path / "out", "--shard-size", "25KB", "--json").json
    assert {each["name"]: each["nbytes"] for each in result["files"]} == {
        each.name: each.stat().st_size for each in out.iterdir()
    }
    index, homes = json.loads((out / "model.safetensors.index.json").read_text()), {}
    for path in out.glob("*.safetensors"):
        with safe_open(path, "pt") as shard:
            assert (shard.metadata(), path.stat().st_size <= 25_000) == ({"format": "pt"}, True)
            homes |= dict.fromkeys(shard.keys(), path.name)
    assert index == {"metadata": {"total_size": sum(each.nbytes for each in TENSORS.values())}, "weight_map": homes}
    assert all((out / name).read_bytes() == data for name, data in companions.items())
    assert_same_logits(out)
    assert_all_same(load_file(inspector.convert(out, tmp_path / "one").output / "model.safetensors"), TENSORS)


def test_a_processors_subfolder_comes_along_and_others_are_named(tmp_path):
    below = {"qformer_tokenizer/vocab.txt": b"a", "language_model/5gram.bin": b"b", "runs/1/log.txt": b"c"}
    result = inspector.convert(write_all(tmp_path / "in", model_files(TENSORS, CONFIG) | below), tmp_path / "out")
    assert [name for name in below if (result.output / name).exists()] == ["qformer_tokenizer/vocab.txt"]
    assert [each.details for each in result.changes] == [("language_model/", "runs/")]


def test_a_pipelines_files_are_set_by_their_paths_and_an_emptied_part_is_named(tmp_path):
    files = {
        "model_index.json": as_json({"_class_name": "P"}),
        "scheduler/scheduler_config.json": as_json({"steps": 1}),
    }
    for part in ("unet", "vae"):
        files |= {f"{part}/{name}": data for name, data in model_files({"w": randn(3)}, {"size": 1}).items()}
    source, edits = (
        write_all(tmp_path / "in", files),
        {"scheduler/scheduler_config.json:steps": 2, "vae/config.json:size": 3},
    )
    result = inspector.convert(source, tmp_path / "a", set=edits)
    assert {each.name: json.loads((result.output / each.name).read_text()) for each in result.files} == {
        "scheduler/scheduler_config.json": {"steps": 2},
        "vae/config.json": {"size": 3},
    }
    with pytest.raises(UsageError, match="name a file"):
        inspector.convert(source, tmp_path / "b", set={"size": 3})
    assert "without the weights of vae." in repr(inspector.convert(source, tmp_path / "c", only="unet.*"))


def test_a_head_that_differs_or_is_not_tied_is_kept(tmp_path):
    cases = {"differs": (TENSORS[EMBEDDING] * 2, True), "untied": (TENSORS[EMBEDDING].clone(), False)}
    for name, (head, is_tied) in cases.items():
        files = model_files(TENSORS | {HEAD: head}, CONFIG | {"tie_word_embeddings": is_tied})
        result = inspector.convert(write_all(tmp_path / name, files), tmp_path / f"{name}-out")
        assert_same(stored(result.output)[HEAD], head)


def test_rename_only_and_a_given_config(tmp_path):
    tensors = {name.replace("model.layers", "blocks"): each for name, each in TENSORS.items()}
    source = write(tmp_path / "in.safetensors", prefixed("text.", tensors) | {"vision.w": randn(3)})
    config = write(tmp_path / "given/config.json", as_json(CONFIG))
    renames = ["text.=", "blocks=model.layers"]
    result = inspector.convert(source, tmp_path / "out", only="text.*", rename=renames, config=config)
    assert result.check.loads
    assert_same_logits(result.output)
    base = inspector.convert(
        result.output, tmp_path / "base", rename={"model.": ""}, set={"architectures": ["LlamaModel"]}
    )
    assert torch.equal(loaded(base.output, AutoModel)(PROMPT)[0], built().model(PROMPT)[0])


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--rename", "k_proj=v_proj"], "both be named"),
        (["--rename", "absent=x"], "changes no name"),
        (["--only", "absent"], "matches"),
        (["--dtype", "int8"], "bfloat16"),
        (["--shard-size", "big"], "500MB"),
        (["--adapter", MERGES / "llama/base"], "no adapter"),
    ],
)
def test_a_mistaken_option_is_refused(run, tmp_path, options, said):
    outcome = run("convert", write_all(tmp_path / "in", model_files(TENSORS, CONFIG)), "-o", tmp_path / "out", *options)
    assert (outcome.status, said in outcome.err, len(list(tmp_path.iterdir()))) == (2, True, 1), outcome.err


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_cast_model_loads_in_its_new_type(tmp_path, dtype):
    source = write_all(tmp_path / "in", model_files(TENSORS, CONFIG | {"dtype": "bfloat16"}))
    out = inspector.convert(source, tmp_path / "out", dtype=dtype).output
    assert loaded(out, dtype="auto").dtype == dtype
    assert_same_logits(out, {name: each.to(dtype) for name, each in TENSORS.items()})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_spares_what_transformers_keeps_in_float32(tmp_path, dtype):
    config = transformers.T5Config(vocab_size=8, d_model=8, d_ff=8, d_kv=4, num_layers=1, num_heads=2)
    kind = transformers.T5ForConditionalGeneration
    kind(config).save_pretrained(tmp_path / "in")
    out = inspector.convert(tmp_path / "in", tmp_path / "out", dtype=dtype).output
    meant = loaded(tmp_path / "in", kind, dtype).state_dict()
    assert_all_same(loaded(out, kind, "auto").state_dict(), meant)
    assert all(each.dtype == meant[name].dtype for name, each in stored(out).items())


def test_a_cast_spares_router_biases_and_ids_without_a_config(tmp_path):
    spared = {"gate.e_score_correction_bias": randn(8), "position_ids": torch.arange(512.0)}
    source = write(tmp_path / "in.safetensors", spared | {"w": randn(8)})
    found = stored(inspector.convert(source, tmp_path / "out", dtype="bfloat16").output)
    assert_all_same(found, spared | {"w": randn(8).bfloat16()})


def test_of_the_classes_on_record_only_one_with_a_router_bias_keeps_float32():
    """A cast does not ask transformers about the others."""
    for kind in (kind for family in families.FAMILIES for kind in family.blueprints):
        model = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[kind]]
        kept = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
        assert not kept or "e_score_correction_bias" in kept, kind


def test_a_given_config_names_the_type_of_the_weights(tmp_path):
    tensors = {name: each.float() * 1.001 for name, each in TENSORS.items()}
    config = write(tmp_path / "base/config.json", as_json(CONFIG | {"dtype": "bfloat16"}))
    out = inspector.convert(write(tmp_path / "in.safetensors", tensors), tmp_path / "out", config=config).output
    assert torch.equal(loaded(out, dtype="auto")(PROMPT).logits, built(tensors)(PROMPT).logits)


def test_an_adapter_is_not_sharded(tmp_path):
    with pytest.raises(UsageError, match="only from one file"):
        inspector.convert(MERGES / "llama/dora/adapter", tmp_path / "out", shard_size="2KB")


@pytest.mark.parametrize("seed", range(4))
def test_any_bits_are_copied_and_cast_as_torch_does(tmp_path, seed):
    chance, target = random.Random(seed), FLOATS[seed]
    shapes = [(), (0, 3), (257,), (9, 31), (2, 3, 5)]
    tensors = {str(dtype)[6:]: random_bits(dtype, chance.choice(shapes), seed) for dtype in TORCH_DTYPES}
    source = write(tmp_path / "in.safetensors", tensors)
    assert_all_same(
        stored(inspector.convert(source, tmp_path / "a", shard_size=chance.randrange(1, 3000)).output), tensors
    )
    cast = stored(inspector.convert(source, tmp_path / "b", dtype=target, force=True).output)
    for name, each in tensors.items():
        expected = each.to(target) if each.is_floating_point() else each
        if each.is_floating_point():
            torch.testing.assert_close(cast[name], expected, atol=0, rtol=0, equal_nan=True)
        else:
            assert_same(cast[name], expected)


def test_a_cast_that_loses_values_is_refused_unless_forced(run, tmp_path):
    tensors = {"a.large": randn(99) * 1e6, "b.fine": randn(99), "c.tiny": randn(99) * 1e-9}
    command = ("convert", write(tmp_path / "in.safetensors", tensors), "-o", tmp_path / "out", "--dtype", "float16")
    for more in ([], ["--dry-run"], ["--shard-size", "300"]):
        outcome = run(*command, *more)
        assert (outcome.status, [name for name in tensors if name in outcome.err]) == (2, ["a.large", "c.tiny"])
        assert f"{tensors['a.large'].half().isinf().sum()} to infinity" in outcome.err
        assert len(list(tmp_path.iterdir())) == 1
    (loss,) = (each for each in run(*command, "--force", "--json").json["changes"] if each["kind"] == "loss")
    assert [line.partition(":")[0] for line in loss["details"]] == ["a.large", "c.tiny"]
    assert_all_same(stored(tmp_path / "out"), {name: each.half() for name, each in tensors.items()})


@pytest.mark.parametrize("case", QUANTISED)
def test_quantised_weights_stay_as_stored_or_get_their_makers_values(tmp_path, case):
    source, truth = DATA / "quantised" / case, np.load(DATA / f"quantised/{case}.expected.npz")
    kept = inspector.convert(source, tmp_path / "kept", shard_size=1).output
    assert_all_same(stored(kept), stored(source))
    real = inspector.convert(kept, tmp_path / "real", dtype="float32").output
    assert stored(real).keys() == set(truth)
    for name, each in stored(real).items():
        np.testing.assert_allclose(each.numpy(), truth[name], rtol=1e-2, atol=1e-6)
    assert not any("quantization" in path.read_text() for path in real.glob("*.json"))


def test_an_fp8_model_gives_the_logits_of_its_real_values(tmp_path):
    tensors, real = dict(TENSORS), dict(TENSORS)
    for seed, name in enumerate(name for name in TENSORS if "_proj" in name):
        scales = 2.0 ** randn(*(length // 16 for length in TENSORS[name].shape), seed=seed).round() / 64
        codes = (TENSORS[name] * 64).to(torch.float8_e4m3fn)
        tensors |= {name: codes, f"{name}_scale_inv": scales}
        real[name] = codes.float() * torch.kron(scales, torch.ones(16, 16))
    claim = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    source = write_all(tmp_path / "in", model_files(tensors, CONFIG | {"quantization_config": claim}))
    assert_same_logits(inspector.convert(source, tmp_path / "real", dtype="float32").output, real)
    kept = inspector.convert(source, tmp_path / "kept", shard_size="20KB").output
    assert_all_same(stored(kept), tensors)
    assert (kept / "config.json").read_bytes() == (source / "config.json").read_bytes()
    one = inspector.convert(source, tmp_path / "one.safetensors", only="*.0.mlp.up_proj.weight")
    assert [each.name for each in one.files] == ["one.safetensors"]
    assert set(load_file(one.output)) == {f"model.layers.0.mlp.up_proj.weight{part}" for part in ("", "_scale_inv")}


def test_a_remote_model_is_read_once(publish, hub, tmp_path):
    spare = {"spare": randn(1 << 20)}
    repo = publish(BESIDE | {"pytorch_model.bin": torch_bytes(STATE)})
    assert_same_logits(inspector.convert(repo, tmp_path / "out", shard_size="30KB").output)
    hub.requests.clear()
    result = inspector.convert(publish(model_files(spare)), tmp_path / "spare")
    assert_all_same(stored(result.output), spare)
    assert (result.comparison.startswith("Identical"), hub.sent < 1.1 * spare["spare"].nbytes) == (True, True)


def test_a_live_module_is_a_source(tmp_path):
    assert_same_logits(inspector.convert(built(), tmp_path / "out").output)


def test_damage_is_not_hidden_in_new_files(tmp_path):
    files = model_files(TENSORS, CONFIG, shards=2)
    second = "model-00002-of-00002.safetensors"
    source = write_all(tmp_path / "in", files | {second: files[second][:-9]})
    with pytest.raises(FormatError, match="hide"):
        inspector.convert(source, tmp_path / "out")
    (source / second).unlink()
    with pytest.raises(FormatError, match=second):
        inspector.convert(source, tmp_path / "out")


MERGED = sorted(path.parent.relative_to(MERGES).as_posix() for path in MERGES.glob("*/*/adapter"))


@pytest.mark.parametrize("case", MERGED)
def test_a_merge_is_pefts(tmp_path, case, monkeypatch):
    # Asking a child process for the check of each takes seconds. `benchmarks/convert.py` loads them all.
    monkeypatch.setattr("inspector.models.authority.installed_version", lambda: None)
    base, adapter = MERGES / case.partition("/")[0] / "base", MERGES / case / "adapter"
    if case == "llama/pissa":
        with pytest.raises(UsageError, match="PEFT"):
            inspector.convert(base, tmp_path / "out", adapter=adapter)
        return
    out = inspector.convert(base, tmp_path / "out", adapter=adapter).output
    torch.testing.assert_close(stored(out), stored(MERGES / case / "merged"), atol=2e-6, rtol=0)


@pytest.mark.parametrize(
    "case",
    [
        "compiled-prefix/pretrained",
        "compiled-prefix/ckpt.pt",
        "config-is-not-json",
        "eos-is-not-end-of-turn",
        "stale-quantization-config",
        "index-names-absent-tensor",
        "clip-position-ids-drifted/merged.safetensors",
    ],
)
def test_the_mendable_samples_pass_afterwards(tmp_path, case):
    if not (FAULTS / case).exists():
        pytest.skip("the sample files are not beside this checkout")
    before = {each.check for each in inspector.scan(FAULTS / case).findings if each.fix}
    result = inspector.convert(FAULTS / case, fixed := tmp_path / "fixed", fix=True)
    if result.advice:
        fixed = shutil.copytree(fixed, shutil.copytree(FAULTS / case, tmp_path / "copy"), dirs_exist_ok=True)
    assert before and not before & {each.check for each in inspector.scan(fixed).findings}
    assert inspector.check(fixed, fail_on="warning").passes
