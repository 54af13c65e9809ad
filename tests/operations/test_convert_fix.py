"""`convert --fix` and `--set` on folders, judged by transformers."""

import json
import shlex
import shutil

import pytest
import torch
from safetensors.torch import load_file, save
from transformers import AutoModelForCausalLM, GenerationConfig, LlamaConfig, LlamaForCausalLM

import inspector
from inspector.operations.check.json_repair import repaired
from tests.helpers import as_json, model_files, tiny_llama, torch_bytes, write, write_all
from tests.operations.converting import few_children  # noqa: F401

TENSORS, CONFIG = tiny_llama(layers=2, hidden=32)
CONFIG |= {"bos_token_id": 0, "eos_token_id": 1, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
INDEX, WEIGHTS, GENERATION = "model.safetensors.index.json", "model.safetensors", "generation_config.json"
SOUND, SHARDED = model_files(TENSORS, CONFIG), model_files(TENSORS, CONFIG, shards=2)
HOMES = json.loads(SHARDED[INDEX])["weight_map"]
FIRST, SECOND = sorted(set(HOMES.values()))
NORM, PROMPT = "model.norm.weight", torch.tensor([[0, 7, 20, 9]])


def renamed(change, tensors=TENSORS):
    return {change(name): tensor.clone() for name, tensor in tensors.items()}


def indexed(homes, files=SHARDED):
    return files | {INDEX: as_json({"metadata": {}, "weight_map": homes})}


def without(mapping, key):
    return {name: value for name, value in mapping.items() if name != key}


def chat(ending="<|end_turn|>"):
    special = ["<s>", "</s>", "<|turn|>", "<|end_turn|>"]
    vocabulary = {token: number for number, token in enumerate(special + [f"w{n}" for n in range(296)])}
    added = [{"id": vocabulary[token], "content": token, "special": True} for token in special]
    template = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}" + ending + "{% endfor %}"
    return SOUND | {
        GENERATION: as_json({"bos_token_id": 0, "eos_token_id": 1}),
        "tokenizer.json": as_json({"added_tokens": added, "model": {"type": "WordLevel", "vocab": vocabulary}}),
        "tokenizer_config.json": as_json({"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}),
    }


def nested_wrappers(name):
    return "_orig_mod." + name.replace("mlp.", "_checkpoint_wrapped_module.mlp.").replace(
        "model.", "_fsdp_wrapped_module.model."
    )


STALE = CONFIG | {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
COMPILED = renamed("_orig_mod.{}".format)
WHOLE = None
MENDABLE = {
    "compiled": (model_files(COMPILED, CONFIG), WHOLE),
    "nested wrappers": (model_files(renamed(nested_wrappers), CONFIG, shards=2), WHOLE),
    "a prefix of its own": (model_files(renamed("policy.{}".format), CONFIG), WHOLE),
    "a wrapped pickle": (
        {"config.json": as_json(CONFIG), "pytorch_model.bin": torch_bytes(renamed("module.{}".format))},
        WHOLE,
    ),
    "trailing bytes": (SOUND | {WEIGHTS: SOUND[WEIGHTS] + b"junk"}, WHOLE),
    "faults behind faults": (model_files(COMPILED) | {"config.json": as_json(STALE)[:-1] + b",}"}, WHOLE),
    "wrong name": (without(SOUND, WEIGHTS) | {"weights.safetensors": SOUND[WEIGHTS]}, WHOLE),
    "index omits and invents": (indexed(without(HOMES, NORM) | {"mtp.fc.weight": FIRST}), [INDEX]),
    "index misplaces": (indexed(HOMES | {NORM: FIRST}), [INDEX]),
    "index is stale": (indexed(dict.fromkeys(HOMES, "model-00001-of-00009.safetensors")), [INDEX]),
    "index is cut": (SHARDED | {INDEX: SHARDED[INDEX][:99]}, [INDEX]),
    "index has a BOM": (SHARDED | {INDEX: b"\xef\xbb\xbf" + SHARDED[INDEX]}, [INDEX]),
    "index has no metadata": (SHARDED | {INDEX: as_json({"weight_map": HOMES})}, [INDEX]),
    "no index": (without(SHARDED, INDEX), [INDEX]),
    "stale quantisation": (model_files(TENSORS, STALE), ["config.json"]),
    "empty quantisation": (model_files(TENSORS, CONFIG | {"quantization_config": {}}), ["config.json"]),
    "trailing comma": (SOUND | {"config.json": as_json(CONFIG)[:-1] + b",\n}"}, ["config.json"]),
    "UTF-16": (SOUND | {"config.json": json.dumps(CONFIG).encode("utf-16")}, ["config.json"]),
    "stop token": (chat(), [GENERATION]),
    "stop token, with only a config": (without(chat(), GENERATION), [GENERATION]),
}
UNSETTLED = {
    "a lost weight": (model_files(without(TENSORS, NORM), CONFIG), "missing-tensor"),
    "a lost weight that the index names": (
        indexed(HOMES, model_files(without(TENSORS, NORM), CONFIG, shards=2)),
        "missing-tensor",
    ),
    "two wrapped copies": (model_files(COMPILED | renamed("module.{}".format), CONFIG), "wrapper-prefix"),
    "student and teacher": (
        model_files(renamed("student.{}".format) | renamed("teacher.{}".format), CONFIG),
        "wrapper-prefix",
    ),
    "a cut config": (SOUND | {"config.json": as_json(CONFIG)[:-30]}, "bad-config"),
    "no end of turn": (chat(ending=""), "turn-end-ignored"),
    "another model's template": (chat(ending="<|end_turn|><|eot|>"), "turn-end-ignored"),
}


@pytest.fixture(scope="module")
def meant():
    model = LlamaForCausalLM(LlamaConfig(**CONFIG))
    model.load_state_dict(TENSORS, strict=False)
    return model.eval()(PROMPT).logits


@pytest.mark.parametrize("case", MENDABLE)
def test_the_command_that_is_shown_mends_it(run, tmp_path, monkeypatch, meant, case):
    files, small = MENDABLE[case]
    source = write_all(tmp_path / "my model", files)
    monkeypatch.chdir(tmp_path)
    faults = [each for each in run("check", source, "--json").json["findings"] if each["severity"] != "note"]
    (command,) = {each["fix"] for each in faults}
    result = run(*shlex.split(command)[1:], "--json").json
    assert (result["passes"], result["left"], result["check"]["loads"]) == (True, [], True)
    assert result["changes"]
    assert {each.name: each.read_bytes() for each in source.iterdir()} == files
    fixed = tmp_path / "fixed"
    if small:
        assert [each.name for each in fixed.iterdir()] == small
        assert str(source) in result["advice"]
        fixed = shutil.copytree(fixed, source, dirs_exist_ok=True)
    assert inspector.check(fixed).is_clear
    model = AutoModelForCausalLM.from_pretrained(fixed, dtype=torch.float32)
    assert torch.equal(model(PROMPT).logits, meant)
    if case.startswith("stop token"):
        assert (model.generation_config.eos_token_id, model.generation_config.bos_token_id) == ([1, 3], 0)


@pytest.mark.parametrize("case", UNSETTLED)
def test_what_is_not_settled_shows_no_command_and_is_left(tmp_path, case):
    files, code = UNSETTLED[case]
    source = write_all(tmp_path / "model", files)
    found = inspector.check(source).findings
    assert code in {each.check for each in found}
    assert not any(each.fix for each in found)
    result = inspector.convert(source, tmp_path / "out", fix=True)
    (left,) = (each for each in result.left if each.check == code)
    assert left.why in repr(result)
    assert code in {each.check for each in result.check.findings}
    assert (result.changes, result.output.exists(), result.summary) == ((), False, "Nothing was written.")


@pytest.mark.parametrize(("folder", "here"), [("model", "model"), ("model", "model/logs"), ("fixed", "")])
def test_the_command_that_is_shown_writes_outside_the_source(run, tmp_path, monkeypatch, folder, here):
    source = write_all(tmp_path / folder, model_files(TENSORS, STALE) | {"logs/loss": b"1"})
    monkeypatch.chdir(tmp_path / here)
    (command,) = {each.fix for each in inspector.check(source).findings}
    assert run(*shlex.split(command)[1:]).status == 0
    assert json.loads((tmp_path / f"{folder}-fixed/config.json").read_text()) == CONFIG


def test_an_index_is_not_rebuilt_over_a_lost_shard_or_rival_copies(tmp_path):
    first = {name: TENSORS[name] for name, home in HOMES.items() if home == FIRST}
    bom = {INDEX: b"\xef\xbb\xbf" + SHARDED[INDEX]}
    for name, files in (
        ("lost", without(SHARDED, SECOND)),
        ("rival", SHARDED | {FIRST: save(first | {NORM: TENSORS[NORM] * 2})}),
    ):
        found = inspector.check(write_all(tmp_path / name, files | bom)).findings
        assert {each.fix for each in found if each.check == "index-encoding"} == {None}


def test_a_base_model_keeps_its_stop_tokens(tmp_path):
    (finding,) = inspector.check(write_all(tmp_path / "llama-base", chat())).findings
    assert (finding.check, finding.fix) == ("turn-end-ignored", None)


@pytest.mark.parametrize(("drift", "is_settled"), [(-1e-5, True), (-0.3, True), (0.7, False)])
def test_position_ids_are_rounded_only_to_a_count(tmp_path, drift, is_settled):
    ids, table = torch.arange(77)[None], torch.randn(77, 8, generator=torch.Generator().manual_seed(0))
    drifted = ids + drift * (ids > 0)
    path = write(tmp_path / "merged.safetensors", {"text.position_ids": drifted, "text.table": table})
    (finding,) = inspector.scan(path).findings
    assert finding.fix == (f"weight-inspector convert {path} --fix -o fixed.safetensors" if is_settled else None)
    result = inspector.convert(path, tmp_path / "fixed.safetensors", fix=True)
    written = load_file(result.output)
    torch.testing.assert_close(
        written, {"text.position_ids": ids if is_settled else drifted, "text.table": table}, atol=0, rtol=0
    )
    assert [each.check for each in result.left] == ([] if is_settled else ["fractional-ids"])


def test_a_remote_model_is_mended_without_its_weights_unless_it_is_wanted_whole(publish, tmp_path):
    padded = TENSORS | {"spare": torch.zeros(1 << 19)}
    repo = publish(model_files(padded, STALE))
    result = inspector.convert(repo, tmp_path / "small", fix=True)
    assert (result.check.loads, result.bytes_read < 1 << 19) == (True, True)
    assert inspector.convert(repo, tmp_path / "dry", fix=True, dry_run=True).changes == result.changes
    inspector.convert(repo, tmp_path / "whole", fix=True, whole=True)
    torch.testing.assert_close(load_file(tmp_path / "whole" / WEIGHTS), padded, atol=0, rtol=0)
    assert json.loads((tmp_path / "whole/config.json").read_text()) == CONFIG
    assert sorted(each.name for each in tmp_path.iterdir()) == ["small", "whole"]


def test_every_report_shows_the_command(run, tmp_path):
    source = write_all(tmp_path / "model", model_files(TENSORS, STALE))
    command = f"weight-inspector convert {source} --fix -o fixed"
    for verb, suffix in (("check", ".md"), ("scan", ".html")):
        assert command in run(verb, source, "-o", tmp_path / f"report{suffix}").out
        assert command in (tmp_path / f"report{suffix}").read_text()
    assert "convert --fix" in run("rules", "stale-quantisation").out
    assert "--fix" not in run("rules", "missing-layer").out


@pytest.mark.parametrize(
    ("text", "reading"),
    [
        (b'{"a": [1, 2, ], "b": ",}", "c": "\\",]", }', {"a": [1, 2], "b": ",}", "c": '",]'}),
        *((each, None) for each in (b'{"a": [,]}', b'{"a": 1,,}', b'{"a": 1 "b": 2}', b"[1,]", b'{"a": "\xe9"}')),
    ],
)
def test_json_is_repaired_only_where_it_has_one_reading(text, reading):
    assert json.loads(repaired(text) or "null") == reading


def test_set_edits_the_files_that_hold_the_key(run, tmp_path):
    source = write_all(tmp_path / "model", chat() | {"chat_template.jinja": b"old"})
    template = write(tmp_path / "new.jinja", b"{% for m in messages %}{{ m.content }}<|end_turn|>{% endfor %}")
    settings = [
        *("rope_parameters.rope_theta=500000", "eos_token_id=[1,3]", "temperature=0.5", "do_sample=True"),
        *(
            f"chat_template=@{template}",
            "tokenizer_config.json:pad_token=</s>",
            "notes.by=me",
            "architectures.0=LlamaForCausalLM",
        ),
        "transformers.js_config.kv_cache_dtype=16",
    ]
    options = [part for each in settings for part in ("--set", each)]
    outcome = run("convert", source, "-o", tmp_path / "out", *options, "--unset", "config.json:bos_token_id")
    assert outcome.status == 0, outcome.err
    written = {each.name: each.read_text() for each in (tmp_path / "out").iterdir()}
    assert written.keys() == {"config.json", GENERATION, "tokenizer_config.json", "chat_template.jinja"}
    assert (
        written["chat_template.jinja"]
        == json.loads(written["tokenizer_config.json"])["chat_template"]
        == template.read_text()
    )
    assert json.loads(written["config.json"]) == without(CONFIG, "bos_token_id") | {
        "eos_token_id": [1, 3],
        "notes": {"by": "me"},
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e5},
        "transformers.js_config": {"kv_cache_dtype": "16"},
    }
    assert "500000.0" in written["config.json"]
    generation = GenerationConfig.from_pretrained(tmp_path / "out")
    assert (generation.eos_token_id, generation.temperature, generation.do_sample) == ([1, 3], 0.5, True)
    assert "new key notes.by" in outcome.out


def test_set_reaches_the_files_that_tokenizers_and_processors_read(run, tmp_path):
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    files = without(chat(), "tokenizer_config.json") | {"preprocessor_config.json": as_json({"do_resize": True})}
    source = write_all(tmp_path / "model", files)
    out = inspector.convert(source, tmp_path / "a", set={"chat_template": template, "do_resize": False}).output
    assert {each.name: json.loads(each.read_text()) for each in out.iterdir()} == {
        "tokenizer_config.json": {"chat_template": template},
        "preprocessor_config.json": {"do_resize": False},
    }
    older = {"chat_template.json": {"chat_template": "old"}, "special_tokens_map.json": {"eos_token": "</s>"}}
    write_all(source, chat() | {name: as_json(each) for name, each in older.items()})
    out = inspector.convert(source, tmp_path / "b", set={"chat_template": template, "eos_token": "<s>"}).output
    assert [json.loads((out / name).read_text()) for name in older] == [
        {"chat_template": template},
        {"eos_token": "<s>"},
    ]


def test_set_goes_with_new_weights_and_the_check_sees_it(tmp_path):
    source = write_all(tmp_path / "model", SOUND)
    inspector.convert(source, tmp_path / "a", set={"+hidden_sizes": [1], "top_k": 5}, dtype="float32")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "a")
    assert (model.config.hidden_sizes, model.generation_config.top_k, model.generation_config.eos_token_id) == (
        [1],
        5,
        1,
    )
    assert not inspector.convert(source, tmp_path / "b", set={"intermediate_size": 8}).passes


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("hiden_size=1", "hidden_size"),
        ("temprature=1", "temperature"),
        ("rope_theta=1e6", "rope_parameters.rope_theta"),
        ("rope_parameters.rope_thta=1", "rope_parameters.rope_theta"),
        ("rope_paramters.rope_theta=1", "rope_parameters"),
        ("hidden_size=big", "a number"),
        ("tie_word_embeddings=no", "true or false"),
        ("hidden_size.x=1", "no place"),
        ("architectures.5=x", "no place"),
        ("confg.json:a=1", "config.json"),
        ("../config.json:a=1", "There is no"),
        ("chat_template=x", "no tokenizer"),
        ("hidden_size:u32=1", "GGUF"),
    ],
)
def test_a_mistaken_setting_is_refused(run, tmp_path, setting, said):
    outcome = run("convert", write_all(tmp_path / "model", SOUND), "-o", tmp_path / "out", "--set", setting)
    assert (outcome.status, said in outcome.err, (tmp_path / "out").exists()) == (2, True, False), outcome.err
