"""`check`, with transformers as the judge. One file, so that one child process serves all of it."""

import json
import os
import random
import threading

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import inspector
from benchmarks import truth
from benchmarks.tiny_models import FAMILIES, save_tiny
from inspector.errors import CancelledError
from inspector.models import authority, families
from inspector.models.authority import Transformers
from inspector.models.fit import Fit
from inspector.operations.check import checker
from inspector.sources.cache import Cache
from tests.helpers import DATA, as_json, model_files, randn, tiny_llama, write, write_all

UP, EMBEDDING = "model.layers.3.mlp.up_proj.weight", "model.embed_tokens.weight"
BLUEPRINTS = {name: each for family in families.FAMILIES for name, each in family.blueprints.items()}


@pytest.fixture(scope="module")
def child():
    with Transformers() as shared:
        yield shared


@pytest.fixture
def check(child):
    return lambda source: checker.check(inspector.open(source), child)


def alarms(result):
    return [(each.check, each.severity) for each in result.findings if each.severity != "note"]


def status(result, aspect):
    return next(each.status for each in result.checked if each.aspect == aspect)


@pytest.mark.parametrize("family", ["albert", "llama", *random.Random(0).sample(sorted(FAMILIES), 3)])
def test_an_error_for_all_that_does_not_load_and_for_nothing_else(tmp_path, child, family):
    cases = list(truth.cases(tmp_path, [family], 1, child))
    assert [case.change for case in cases if case.loads == case.has_error] == []
    assert cases[0].result.is_clear
    assert sum(not case.loads for case in cases) >= 8


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("model_type", BLUEPRINTS)
def test_a_blueprint_answers_as_transformers_does(child, model_type, seed):
    blueprint, draw = BLUEPRINTS[model_type], random.Random(f"{model_type} {seed}")
    config = {key: draw.choice([2, 4]) for key in blueprint.sizes if key not in blueprint.defaults or seed % 2}
    config |= {key: draw.choice([64, 96]) for key in ("hidden_size", "n_embd", "vocab_size") if key in config}
    config |= {key: draw.random() < 0.5 for key in ("attention_bias", "mlp_bias", "tie_word_embeddings") if seed}
    config |= {"model_type": model_type, "architectures": [blueprint.classes[seed != 3]]}
    shapes = {blueprint.prefix + name: shape for name, shape in blueprint.tensors({**blueprint.defaults, **config})}
    if seed == 2:
        del shapes[draw.choice([name for name in sorted(shapes) if "experts" not in name])]
    ours, theirs = blueprint.fit(config, shapes), child.ask(config, shapes, False, Cache(limit=0), inspector.Job())
    assert isinstance(theirs, Fit), theirs
    assert (ours.model, ours.missing, ours.unexpected, ours.mismatched) == (
        theirs.model,
        theirs.missing,
        theirs.unexpected,
        theirs.mismatched,
    )


def renamed(change):
    def plant(tensors, config):
        for name in list(tensors):
            tensors[change(name)] = tensors.pop(name)

    return plant


def without(part):
    return lambda tensors, config: [tensors.pop(name) for name in list(tensors) if part in name]


# What is planted; then the one finding's code and severity, and what its message must hold.
FAULTS = {
    "compiled": (renamed("_orig_mod.{}".format), "wrapper-prefix", "error", "`_orig_mod.`"),
    "checkpointed": (
        renamed(lambda name: name.replace(".mlp.", ".mlp._checkpoint_wrapped_module.")),
        "wrapper-prefix",
        "error",
        "18 of 56",
    ),
    "foreign names": (renamed(str.upper), "missing-tensor", "error", "MODEL."),
    "role lost": (without("up_proj"), "missing-tensor", "error", "{0..5}.mlp.up_proj"),
    "no tensors": (without(""), "no-tensors", "error", "model.safetensors"),
    "flat piece": (lambda t, c: t.update({UP: randn(5120)}), "config-mismatch", "error", "flat piece"),
    "transposed": (lambda t, c: t.update({UP: randn(64, 160)}), "config-mismatch", "error", "transposed"),
    "dropped bias": (
        lambda t, c: t.update({UP[:-6] + "bias": randn(160)}),
        "unexpected-tensor",
        "warning",
        "up_proj.bias",
    ),
    "fewer layers": (lambda t, c: c.update(num_hidden_layers=4), "config-mismatch", "warning", "4 layers"),
    "bad rope": (lambda t, c: c.update(rope_scaling={"rope_type": "llama3"}), "refused-config", "error", "factor"),
    "head differs": (
        lambda t, c: t.update({"lm_head.weight": randn(300, 64).bfloat16()}),
        "tied-but-different",
        "warning",
        EMBEDDING,
    ),
    "cast to integers": (lambda t, c: t.update({UP: t[UP].to(torch.int8)}), "integer-weight", "error", "I8"),
    "eos outside": (lambda t, c: c.update(eos_token_id=[2, 300]), "id-outside-vocabulary", "warning", "300"),
}


@pytest.mark.parametrize("case", FAULTS)
def test_one_fault_is_one_finding_with_its_cause(tmp_path, check, case):
    plant, code, severity, fact = FAULTS[case]
    tensors, config = tiny_llama()
    plant(tensors, config)
    result = check(write_all(tmp_path, model_files(tensors, config)))
    assert (alarms(result), fact in result.findings[0].message) == ([(code, severity)], True)
    assert (status(result, result.findings[0].aspect), result.is_clear) == ("failed", False)


@pytest.mark.parametrize("family", ["qwen3_moe", "olmoe", "gpt_oss"])
def test_one_ranks_experts(tmp_path, check, family):
    folder = save_tiny(family, tmp_path / "sound", 0)
    model = truth.Model(
        truth.load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
        random.Random(0),
    )
    truth.CHANGES["experts lost"](model)
    model.write(tmp_path / "rank")
    assert ("missing-experts", "error") in alarms(check(tmp_path / "rank"))


def test_a_head_that_equals_its_embedding_and_heads_that_cannot_be_shared(tmp_path, check):
    tensors, config = tiny_llama()
    tensors["lm_head.weight"] = tensors[EMBEDDING].float()
    assert check(write_all(tmp_path / "equal", model_files(tensors, config))).is_clear
    tensors |= {name: randn(48, 64) for name in tensors if "k_proj" in name or "v_proj" in name}
    folder = write_all(tmp_path / "uneven", model_files(tensors, config | {"num_key_value_heads": 3}))
    with pytest.raises(RuntimeError):
        transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([[1, 2]]))
    assert alarms(check(folder)) == [("impossible-count", "error")]


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("saved_as", ["utf-8-sig", "utf-16", "cut"])
def test_json_is_read_as_strictly_as_transformers_reads_it(tmp_path, run, name, saved_as):
    tensors, config = tiny_llama()
    text = json.dumps(config if name == "config.json" else {"eos_token_id": 2})
    content = text[:-5].encode() if saved_as == "cut" else text.encode(saved_as)
    folder = write_all(tmp_path, model_files(tensors, config) | {name: content})
    for verb in ("check", "scan"):
        outcome = run(verb, folder, "--json")
        assert [each["check"] for each in outcome.json["findings"]] == ["bad-config"]
        assert outcome.status == (not truth.loads(folder, "llama"))


def configured(**changes):
    return lambda files: files | {"config.json": json.dumps(tiny_llama()[1] | changes).encode()}


def generating(**settings):
    return lambda files: files | {"generation_config.json": json.dumps(settings).encode()}


def moved(name, **more):
    return lambda files: {name: files.pop("model.safetensors")} | files | more


def indexed(*stale, **metadata):
    shard = "model-00001-of-00001.safetensors"
    index = {"weight_map": dict.fromkeys([*tiny_llama()[0], *stale], shard), **metadata}
    return moved(shard, **{"model.safetensors.index.json": json.dumps(index).encode()})


FOLDERS = {
    "another family's type": configured(model_type="qwen2", architectures=["LlamaForCausalLM"]),
    "another family's class": configured(architectures=["Qwen2ForCausalLM"]),
    "a misspelt class without its head": configured(architectures=["LLaMAForCausalLM"], tie_word_embeddings=False),
    "theta as text": configured(rope_parameters={"rope_type": "default", "rope_theta": "1e4"}),
    "an empty quantisation": configured(quantization_config={}),
    "float8": configured(dtype="float8_e4m3fn", torch_dtype=None),
    "labels without numbers": configured(id2label={"a": "b"}),
    "weights elsewhere": configured(transformers_weights="other.safetensors"),
    "several greedy answers": generating(num_return_sequences=3),
    "several sampled answers": generating(num_return_sequences=3, do_sample=True),
    "more answers than beams": generating(num_return_sequences=3, num_beams=2),
    "an unknown cache": generating(cache_implementation="fast"),
    "an old cache": generating(cache_implementation="hybrid"),
    "no new tokens": generating(max_new_tokens=0),
    "no config": lambda files: generating(eos_token_id=2)({"model.safetensors": files["model.safetensors"]}),
    "a broken params.json": lambda files: files | {"params.json": b"{"},
    "safetensors called .bin": moved("pytorch_model.bin"),
    "an index without metadata": indexed(),
    "a stale name in the index": indexed("model.layers.0.self_attn.rotary_emb.inv_freq", metadata={}),
}


@pytest.mark.parametrize("case", FOLDERS)
def test_folders_edited_by_hand_load_where_transformers_loads_them(tmp_path, check, case):
    folder = write_all(tmp_path, FOLDERS[case](model_files(*tiny_llama())))
    try:
        _, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        loads = not info["missing_keys"]
    except Exception:
        loads = False
    assert check(folder).loads is loads


@pytest.mark.parametrize("settings", [{"do_sample": True, "temperature": 0.0}, {"eos_token_id": "</s>"}])
def test_settings_at_which_generating_fails(tmp_path, check, settings):
    folder = write_all(tmp_path, generating(**settings)(model_files(*tiny_llama())))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with pytest.raises((ValueError, TypeError)):
        model.generate(torch.tensor([[1, 2]]), max_new_tokens=1)
    assert alarms(check(folder)) == [("cannot-generate", "warning")]


def test_a_lone_variant_must_be_asked_for(tmp_path, check):
    result = check(write_all(tmp_path, moved("model.fp16.safetensors")(model_files(*tiny_llama()))))
    assert (alarms(result), 'variant="fp16"' in result.findings[0].message) == ([("refused-file", "warning")], True)


def test_every_norm_lost(tmp_path, run):
    tensors, config = tiny_llama()
    tensors |= {name: each * 0 for name, each in tensors.items() if "norm" in name}
    outcome = run("scan", write_all(tmp_path, model_files(tensors, config)), "--json")
    assert (outcome.status, {each["check"] for each in outcome.json["findings"]}) == (1, {"zero-weight"})


def test_a_wrapper_without_a_config_is_a_warning(tmp_path, check):
    torch.save({"model": {f"_orig_mod.{name}": each for name, each in tiny_llama()[0].items()}}, tmp_path / "ckpt.pt")
    assert alarms(check(tmp_path / "ckpt.pt")) == [("wrapper-prefix", "warning")]


@pytest.mark.parametrize(
    "change",
    [{"model_type": "not_yet_known"}, {"model_type": None}, {"hidden_act": "new", "transformers_version": "99.0.0"}],
)
def test_what_cannot_be_told_is_skipped_and_never_green(tmp_path, check, change):
    tensors, config = tiny_llama()
    result = check(write_all(tmp_path, model_files(tensors, config | change)))
    assert (alarms(result), status(result, "loading"), result.loads, result.is_clear) == ([], "skipped", None, False)


def test_a_scan_is_not_healthy_if_loading_is_unchecked_and_shared_layers_are_no_alarm(tmp_path, monkeypatch):
    folder = save_tiny("albert", tmp_path, 0)
    monkeypatch.setattr(authority, "installed_version", lambda: None)
    result = inspector.scan(folder)
    assert (alarms(result), result.unchecked, result.verdict.startswith("Healthy")) == ([], ["loading"], False)


def test_a_repos_code_is_never_run(tmp_path, check):
    tensors, config = tiny_llama()
    code = f"open({str(tmp_path / 'ran')!r}, 'w')".encode()
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    for number, model_type in enumerate(("own", "olmo2")):
        files = model_files(tensors, config | own | {"model_type": model_type, "architectures": ["Model"]})
        result = check(write_all(tmp_path / str(number), files | {"own.py": code}))
        assert (status(result, "loading") != "passed", (tmp_path / "ran").exists()) == (True, False)


@pytest.mark.own_child
def test_an_answer_is_cached(check, monkeypatch):
    first = check(DATA / "families/phi3")
    monkeypatch.setattr(authority, "_start", None)
    assert inspector.check(DATA / "families/phi3").checked == first.checked
    assert first.is_clear


@pytest.mark.parametrize("how", ["too slow", "stopped"])
@pytest.mark.own_child
def test_the_child_is_ended(monkeypatch, how):
    started, start, job = [], authority._start, inspector.Job()
    monkeypatch.setattr(authority, "_start", lambda: started.append(start()) or started[0])
    if how == "stopped":
        threading.Timer(0.3, job.cancel).start()
        with pytest.raises(CancelledError):
            inspector.check(DATA / "families/phi3", job=job)
    else:
        monkeypatch.setattr(authority, "_SECONDS", 0.2)
        assert status(inspector.check(DATA / "families/phi3"), "loading") == "skipped"
    assert all(each.poll() is not None for each in started)


@pytest.mark.skipif(not os.path.exists("/proc/self/environ"), reason="needs /proc")
def test_the_child_gets_no_token(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    with authority._start() as child, open(f"/proc/{child.pid}/environ", "rb") as environment:
        seen = environment.read()
        child.kill()
    assert (b"hf_secret" in seen, b"HF_HUB_OFFLINE=1" in seen) == (False, True)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 10**12) | st.floats(allow_nan=False) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "factor"]), inner),
    max_leaves=3,
)
KEYS = [*tiny_llama()[1], "auto_map", "rope_scaling", "layer_types", "head_dim", "text_config", "pad_token_id", "dtype"]


@given(st.dictionaries(st.sampled_from(KEYS), JSON, min_size=1, max_size=2))
def test_any_config_gives_a_verdict(tmp_path, monkeypatch, change):
    monkeypatch.setattr(authority, "installed_version", lambda: None)
    tensors, config = tiny_llama(layers=1)
    assert inspector.check(write_all(tmp_path, model_files(tensors, config | change))).verdict


def test_only_headers_and_companions_are_read(publish, hub, run):
    outcome = run("check", publish(model_files(*tiny_llama(hidden=256), shards=3)), "--json")
    assert (outcome.status, outcome.json["loads"], hub.sent < 120_000) == (0, True, True)
    aspects = ["files", "loading", "settings", "tokenizer", "template", "values"]
    assert [each["aspect"] for each in outcome.json["checked"]] == aspects


def test_sentence_transformers_need_no_head(tmp_path, check):
    folder = save_tiny("mpnet", tmp_path, 0)
    transformers.AutoModel.from_pretrained(folder).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    write(folder / "config.json", as_json(config | {"architectures": ["MPNetForMaskedLM"]}))
    assert not check(folder).loads
    write(folder / "modules.json", b"[]")
    assert check(folder).is_clear


def test_an_untied_t5_is_no_alarm(tmp_path, check):
    folder = save_tiny("t5", tmp_path, 0)
    tensors, config = truth.load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    tensors["lm_head.weight"] = randn(*tensors["shared.weight"].shape)
    assert check(write_all(folder, model_files(tensors, config | {"tie_word_embeddings": False}))).is_clear
