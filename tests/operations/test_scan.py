import csv
import json
import re

import pytest
import torch
from safetensors.torch import load_file

import inspector
from tests.helpers import DATA, as_json, assert_stats, model_files, randn, tiny_llama, torch_bytes, write, write_all

UP, EMBEDDING = "model.layers.3.mlp.up_proj.weight", "model.embed_tokens.weight"
NORM = "model.layers.3.input_layernorm.weight"


def setting(name, key, value):
    def plant(tensors, config):
        tensors[name] = tensors[name].clone()
        tensors[name][key] = value

    return plant


def replacing(name, make):
    return lambda tensors, config: tensors.update({name: make(tensors).contiguous().clone()})


def dropping(prefix):
    return lambda tensors, config: [tensors.pop(name) for name in list(tensors) if name.startswith(prefix)]


def one_more_layer(tensors, config):
    config["num_hidden_layers"] += 1


# What is planted; then the finding's code, severity and tensor, and the numbers and names in its message.
DEFECTS = {
    "NaN": (setting(UP, (100, 7), torch.nan), "non-finite", "error", UP, r"\b1 NaN.*\[100, 7\]"),
    "Inf": (setting(NORM, 5, -torch.inf), "non-finite", "error", NORM, r"\b1 Inf.*\[5\]"),
    "zeroed": (setting(UP, ..., 0), "zero-weight", "error", UP, UP),
    "zeroed norm": (setting(NORM, ..., 0), "zero-weight", "error", NORM, NORM),
    "constant": (setting(UP, ..., 0.25), "constant-weight", "warning", UP, r"0\.25"),
    "zero rows": (setting(UP, slice(64, 128), 0), "zero-rows", "warning", UP, r"\b64\D+127\b"),
    "zero columns": (setting(UP, (..., slice(8, 40)), 0), "zero-columns", "warning", UP, r"\b8\D+39\b"),
    "half a norm": (setting(NORM, slice(32, None), 0), "zero-gains", "warning", NORM, r"\b32\b"),
    "absurd": (setting(UP, (9, 33), -2048), "absurd-values", "warning", UP, r"-2048\D+\[9, 33\]"),
    "overflow": (setting(UP, (9, 33), 1e30), "absurd-values", "warning", UP, r"\[9, 33\].*float16"),
    "dropped scale": (replacing(UP, lambda t: t[UP] * 200), "out-of-scale", "warning", UP, r"\b\d{3} × larger"),
    "untrained": (
        setting(EMBEDDING, slice(200, 203), 1e-20),
        "untrained-rows",
        "warning",
        EMBEDDING,
        r"\b3 \D+200\b",
    ),
    "identical": (
        replacing(UP, lambda t: t[UP.replace("3", "1")]),
        "identical-weights",
        "warning",
        UP,
        r"model\.layers\.1\.",
    ),
    "ZeRO-3": (replacing(UP, lambda t: torch.empty(0)), "empty-tensor", "error", UP, "ZeRO-3"),
    "missing": (dropping(UP), "missing-tensor", "error", UP, UP),
    "missing norm": (dropping("model.norm"), "missing-tensor", "error", "model.norm.weight", "model.norm.weight"),
    "missing layer": (dropping("model.layers.2."), "missing-layer", "error", None, r"[Ll]ayer 2\b"),
    "missing last layer": (one_more_layer, "missing-layer", "error", None, r"config\D+(7|31)\b"),
    "shape": (replacing(UP, lambda t: t[UP].T), "config-mismatch", "error", UP, UP),
    "vocabulary": (lambda t, c: c.update(vocab_size=99_999), "config-mismatch", "error", EMBEDDING, "99,?999"),
    "no head": (lambda t, c: c.update(tie_word_embeddings=False), "missing-head", "error", "lm_head.weight", "head"),
}


def scanned(folder, tensors, config=None, **files):
    return inspector.scan(write_all(folder, model_files(tensors, config) | files))


def alarms(result):
    return [finding for finding in result.findings if finding.severity != "note"]


def assert_found_alone(folder, tensors, config, case):
    plant, code, severity, name, facts = DEFECTS[case]
    plant(tensors, config)
    (finding,) = scanned(folder, tensors, config).findings
    assert (finding.check, finding.severity, finding.tensor) == (code, severity, name)
    assert re.search(facts, finding.message)


@pytest.mark.parametrize("case", DEFECTS)
def test_a_planted_defect_is_found_and_nothing_else(tmp_path, case):
    assert_found_alone(tmp_path, *tiny_llama(), case)


@pytest.mark.hub
@pytest.mark.parametrize("case", DEFECTS)
def test_the_same_in_real_weights(tmp_path, case, real_file):
    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with open(real_file(repo, "config.json")) as config:
        assert_found_alone(tmp_path, load_file(real_file(repo, "model.safetensors")), json.load(config), case)
    (tmp_path / "model.safetensors").unlink()


@pytest.mark.hub
@pytest.mark.parametrize(
    "source",
    [
        "google/flan-t5-small",
        "timm/resnet18.a1_in1k",
        "facebook/dinov2-small",
        "Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx",
    ],
)
def test_working_models_raise_notes_at_most(source):
    result = inspector.scan(source)
    assert (alarms(result), result.coverage) == ([], 1)


def test_what_healthy_models_do_is_no_alarm(tmp_path):
    tensors, config = tiny_llama(vocabulary=320)
    for layer in range(6):
        tensors[f"model.layers.{layer}.attn.bias"] = torch.ones(1, 1, 64, 64).tril()
        tensors[f"model.layers.{layer}.mlp.up_proj.bias"] = torch.zeros(160)
    tensors |= {"mask": torch.full((8, 8), -torch.inf).triu(1), "mask_token": torch.zeros(1, 64)}
    tensors |= {"bn.num_batches_tracked": torch.tensor(375_272), "position_ids": torch.arange(512)[None]}
    tensors[EMBEDDING][300:] = tensors[EMBEDDING][0] = tensors[UP][::7] = 0
    result = scanned(tmp_path, tensors, config)
    assert (alarms(result), result.verdict.split(":")[0]) == ([], "Healthy")
    for each in result.tensors:
        assert_stats(each.stats, tensors[each.name])


@pytest.mark.parametrize(
    "source", [*sorted((DATA / "quantised").glob("*/")), DATA / "conversion/llama-q4_k_m.gguf", "demo"], ids=str
)
def test_sound_quantised_models_are_quiet(source):
    assert inspector.scan(source).findings == ()


def test_tokens_are_named_and_spare_ones_are_notes(tmp_path):
    tensors, config = tiny_llama()
    vocabulary = {f"t{token}": token for token in range(280)}
    added = [{"id": 280, "content": "<|eot_id|>"}, {"id": 281, "content": "<|reserved_special_token_0|>"}]
    tokenizer = {"tokenizer.json": as_json({"model": {"vocab": vocabulary}, "added_tokens": added})}
    tensors[EMBEDDING][280:] = 0
    warning, note = scanned(tmp_path, tensors, config, **tokenizer).findings
    assert (warning.check, note.check, note.severity) == ("untrained-rows", "padding-rows", "note")
    assert re.search(r"\b1 \D+280 '<\|eot_id\|>'", warning.message)
    assert "281..299" in note.message


def test_token_texts_come_from_a_sentencepiece_model_too(tmp_path):
    tensors, config = tiny_llama()
    tensors[EMBEDDING][[4, 30]] = 0
    files = {"tokenizer.model": (DATA / "tokenizer.model").read_bytes(), "added_tokens.json": as_json({"<|end|>": 30})}
    (warning,) = scanned(tmp_path, tensors, config, **files).findings
    assert (warning.check, "4 '▁s', 30 '<|end|>'" in warning.message) == ("untrained-rows", True)


def test_a_stray_file_is_not_held_to_the_config_beside_it(tmp_path):
    tensors, config = tiny_llama()
    write_all(tmp_path, model_files(tensors, config | {"tie_word_embeddings": False}))
    assert inspector.scan(write(tmp_path / "debug.pt", torch_bytes(randn(40, 40)))).findings == ()


def test_stacked_experts_are_named(tmp_path):
    tensors = {f"mlp.experts.{role}_proj": randn(8, 32, 16) for role in ("up", "down")}
    tensors["mlp.experts.up_proj"][5, 1, 2], tensors["mlp.experts.down_proj"][6] = torch.nan, 0
    first, second = scanned(tmp_path, tensors).findings
    assert (first.check, second.check) == ("non-finite", "zero-weight")
    assert ("expert 5" in first.message.lower(), "expert 6" in second.message.lower()) == (True, True)


def test_an_idle_lora_is_one_warning(tmp_path):
    tensors = {f"layers.{n}.q.lora_A.weight": randn(8, 64, seed=n) for n in range(4)}
    tensors |= {f"layers.{n}.q.lora_B.weight": torch.zeros(64, 8) for n in range(4)}
    assert [(each.check, each.severity) for each in scanned(tmp_path, tensors).findings] == [("idle-lora", "warning")]


@pytest.mark.parametrize(
    ("gain", "scale", "check"), [(60, 0.0, "zero-scale"), (60, torch.nan, "non-finite"), (900, 1, "saturation")]
)
def test_bad_scales(tmp_path, gain, scale, check):
    scales = torch.ones(2, 2)
    scales[1, 0] = scale
    tensors = {
        "a.weight": (randn(256, 256) * gain).clamp(-448, 448).to(torch.float8_e4m3fn),
        "a.weight_scale_inv": scales / 1000,
    }
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    assert [(each.check, each.tensor) for each in scanned(tmp_path, tensors, config).findings] == [(check, "a.weight")]


def test_exit_status_json_and_reports(tmp_path, run):
    assert run("scan", "demo").status == 0
    assert run("scan", "demo-damaged", "layers.0.").status == 0
    assert run("scan", "demo", "no such tensor").status == 2
    outcome = run("scan", "demo-damaged", "--json", "-o", tmp_path / "r.html")
    assert (outcome.status, outcome.json["coverage"], len(outcome.json["findings"])) == (1, 1, 5)
    assert "Damaged: 1 error" in (tmp_path / "r.html").read_text()
    run("scan", write(tmp_path / "m", {"=cmd|x": torch.tensor([-2.0])}), "-o", tmp_path / "r.csv")
    (row,) = csv.DictReader((tmp_path / "r.csv").read_text().splitlines())
    assert (row["name"], row["min"]) == ("'=cmd|x", "-2.0")


def test_the_same_finding_in_many_layers_is_one_line(tmp_path):
    tensors, config = tiny_llama()
    for layer in range(6):
        tensors[UP.replace("3", str(layer))][0, 0] = torch.nan
    _, line = repr(scanned(tmp_path, tensors, config)).splitlines()
    assert line.endswith("The same in 5 more: model.layers.{1..5}.mlp.up_proj.weight.")


def test_a_lost_shard_lowers_the_coverage_and_blames_no_layer(publish):
    files = model_files(*tiny_llama(), shards=3)
    del files["model-00002-of-00003.safetensors"]
    result = inspector.scan(publish(files))
    assert [finding.check for finding in result.findings] == ["missing-shard"]
    assert 0.6 < result.coverage < 0.75


@pytest.mark.parametrize("budget", [60_000, 300_000, 1_000_000])
def test_a_budget_holds_and_never_says_healthy(publish, hub, run, budget):
    result = run("scan", publish(model_files(*tiny_llama(hidden=256))), "--budget", budget, "--json").json
    assert 0.6 * budget < result["bytes_read"] == hub.sent <= budget
    assert 0 < result["coverage"] < 1
    assert "the rest is unchecked" in result["verdict"]


def test_too_small_a_budget_names_the_least_that_works(run):
    refused = run("scan", DATA / "conversion/llama", "--budget", "1KB")
    least = re.search(r"least that works is (\w+)", refused.err)[1]
    assert (refused.status, run("scan", DATA / "conversion/llama", "--budget", least).status) == (2, 0)
    headers_only = run("scan", DATA / "conversion/llama", "--budget", re.search(r"take (\d+) bytes", refused.err)[1])
    assert (headers_only.status, "Raise the budget" in headers_only.out) == (2, True)


@pytest.mark.parametrize("format", ["safetensors", "pytorch"])
def test_small_neighbours_share_a_request(publish, hub, format):
    tensors = {f"t{number}": randn(20, 20, seed=number) for number in range(300)}
    model = inspector.open(publish(model_files(tensors) if format == "safetensors" else {"m.pt": torch_bytes(tensors)}))
    hub.requests.clear()
    assert inspector.scan(model).coverage == 1
    assert len(hub.seen("cdn")) == 1
