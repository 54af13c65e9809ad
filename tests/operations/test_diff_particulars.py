"""Settings beyond those of a plain language model, on the real converter's files."""

import json
import shutil

import gguf
import numpy as np
import pytest
from safetensors.numpy import save

import inspector
from inspector.models import authority
from tests.helpers import as_json, write_all
from tests.models import conversions
from tests.models.conversions import Gguf

TYPES = gguf.GGUFValueType
WEIGHTS = save({"a": np.ones(2, "f4"), "b": np.ones(3, "f4")})
MODULES = [{"type": f"sentence_transformers.models.{kind}"} for kind in ("Transformer", "Pooling", "Normalize")]
SENTENCES = {"modules.json": MODULES, "1_Pooling/config.json": {"pooling_mode_mean_tokens": True}}
PREPROCESSOR = {"size": 224, "image_mean": [0.5] * 3}


@pytest.fixture(autouse=True)
def without_transformers(monkeypatch):
    monkeypatch.setattr(authority, "installed_version", lambda: None)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return conversions.unpack(tmp_path_factory.mktemp("converted"))


def faults(a, b):
    found = inspector.diff(a, b).findings
    return {f"{each.severity} {each.check}" for each in found if each.aspect in ("settings", "loading")}


def edited(source, target, keys):
    stored = Gguf(source)
    for key, value in keys.items():
        stored.keys[key] = value if isinstance(value, tuple) else (value, *stored.keys[key][1:])
    stored.keys = {key: typed for key, typed in stored.keys.items() if typed[0] is not None}
    return stored.write(target)


def copied(case, target, files):
    shutil.copytree(case / "original", target)
    return write_all(target, {name: as_json(each) for name, each in files.items()})


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gpt_neox", "gptneox.use_parallel_residual", False),
        ("falcon_mamba", "mamba.ssm.dt_b_c_rms", None),
        ("glm4_moe", "glm4moe.expert_gating_func", 1),
        ("mpt", "mpt.attention.max_alibi_bias", None),
        ("mpt", "mpt.attention.head_count", 2),
        ("phi", "phi2.feed_forward_length", 64),
        ("gpt2", "gpt2.feed_forward_length", 64),
        ("gpt_bigcode", "starcoder.feed_forward_length", 64),
        ("modernbert", "modern-bert.feed_forward_length", 64),
        ("nemotron", "nemotron.attention.layer_norm_epsilon", 0.01),
        ("bert-classifier", "bert.classifier.output_labels", ["yes", "maybe", "no"]),
    ],
)
def test_a_switch_of_one_architecture(cases, tmp_path, name, key, value):
    original, sound = cases / name / "original", cases / name / "gguf/model.gguf"
    assert not faults(original, sound)
    assert faults(original, edited(sound, tmp_path / "b.gguf", {key: value})) == {"error setting-differs"}


def test_the_gate_that_the_converter_forgets(cases, tmp_path):
    original, converted = cases / "deepseek_v3/original", cases / "deepseek_v3/gguf/model.gguf"
    assert faults(original, converted) == {"error setting-differs"}
    mended = edited(converted, tmp_path / "b.gguf", {"deepseek2.expert_gating_func": (2, TYPES.UINT32)})
    assert not faults(original, mended)


@pytest.mark.parametrize(
    ("name", "edits", "status"),
    [
        ("qwen3_moe", {"norm_topk_prob": True}, "passed"),
        ("qwen3_moe", {"norm_topk_prob": False}, "skipped"),
        ("bert", {"hidden_act": "gelu_new"}, "passed"),
        ("bert", {"hidden_act": "relu"}, "failed"),
    ],
)
def test_what_llama_cpp_fixes(cases, tmp_path, name, edits, status):
    config = json.loads((cases / name / "original/config.json").read_text()) | edits
    result = inspector.diff(copied(cases / name, tmp_path / "a", {"config.json": config}), cases / name / "gguf")
    assert {each.aspect: each.status for each in result.checked}["settings"] == status


@pytest.mark.parametrize(
    ("value", "fault"), [(None, "error missing-key"), ((64, TYPES.INT32), "error bad-key"), (64, None)]
)
def test_keys_that_llama_cpp_refuses(cases, tmp_path, value, fault):
    keys = {"tokenizer.ggml.model": ("llama", TYPES.STRING), "llama.context_length": value}
    keys["tokenizer.ggml.tokens"] = (list(map(str, range(40))), TYPES.ARRAY, TYPES.STRING)
    port = edited(cases / "llama/gguf/model.gguf", tmp_path / "b.gguf", keys)
    assert faults(cases / "llama/original", port) == ({fault} if fault else set())
    assert not faults(port, port)


@pytest.mark.parametrize(
    ("stored", "is_fault"), [(gguf.PoolingType.MEAN, False), (gguf.PoolingType.CLS, True), (None, True)]
)
def test_the_pooling_of_a_gguf(cases, tmp_path, stored, is_fault):
    port = edited(cases / "bert/gguf/model.gguf", tmp_path / "b.gguf", {"bert.pooling_type": (stored, TYPES.UINT32)})
    assert bool(faults(copied(cases / "bert", tmp_path / "a", SENTENCES), port)) == is_fault


@pytest.mark.parametrize(
    ("keys", "is_fault"),
    [({}, False), ({"clip.vision.image_mean": [0.4] * 3}, True), ({"clip.vision.attention.head_count": 4}, True)],
)
def test_the_settings_of_a_vision_tower(cases, tmp_path, keys, is_fault):
    original = copied(cases / "idefics3", tmp_path / "a", {"preprocessor_config.json": PREPROCESSOR})
    port = shutil.copytree(cases / "idefics3/gguf", tmp_path / "b")
    edited(cases / "idefics3/gguf/mmproj.gguf", port / "mmproj.gguf", keys)
    for name in ("model.gguf", "mmproj.gguf"):
        assert bool(faults(original, port / name)) == is_fault
    assert not inspector.diff(original, port / "model.gguf", weights_only=True).differs


@pytest.mark.parametrize(
    ("files", "fault"),
    [
        ({"1_Pooling/config.json": {"pooling_mode": "mean", "include_prompt": True}}, None),
        ({"1_Pooling/config.json": {"pooling_mode": "cls"}}, "error setting-differs"),
        ({"modules.json": MODULES[:2]}, "error setting-differs"),
        ({"preprocessor_config.json": PREPROCESSOR | {"size": {"height": 224, "width": 224}, "do_pad": False}}, None),
        ({"preprocessor_config.json": PREPROCESSOR | {"size": {"shortest_edge": 256}}}, "error setting-differs"),
        ({"preprocessor_config.json": PREPROCESSOR | {"do_normalize": False}}, "warning setting-unknown"),
    ],
)
def test_the_steps_around_a_model(tmp_path, files, fault):
    def folder(name, edits):
        documents = SENTENCES | {"preprocessor_config.json": PREPROCESSOR} | edits
        encoded = {file: as_json(each) for file, each in documents.items()}
        return write_all(tmp_path / name, encoded | {"model.safetensors": WEIGHTS})

    assert faults(folder("a", {}), folder("b", files)) == ({fault} if fault else set())


@pytest.mark.parametrize(
    ("name", "edits"),
    [
        ("phimoe", {"router_jitter_noise": 0.3}),
        ("modernbert", {"layer_types": ["sliding_attention", "full_attention"]}),
    ],
)
def test_settings_that_are_noise_only_in_other_models(cases, tmp_path, name, edits):
    config = json.loads((cases / name / "original/config.json").read_text()) | edits
    other = copied(cases / name, tmp_path / "b", {"config.json": config})
    assert faults(cases / name / "original", other) == {"error setting-differs"}


def test_the_companions_of_an_onnx_folder_lie_above_it(cases, tmp_path):
    config = json.loads((cases / "bert/original/config.json").read_text())
    files = {"onnx/model.safetensors": (cases / "bert/original/model.safetensors").read_bytes()}
    export = write_all(tmp_path / "b", files | {"config.json": as_json(config | {"layer_norm_eps": 0.1})})
    assert faults(cases / "bert/original", export) == {"error setting-differs"}
    write_all(export, {"onnx/config.json": as_json(config)})
    assert not faults(cases / "bert/original", export)
