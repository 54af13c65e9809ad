import json
import random
import shutil

import numpy as np
import pytest
import transformers
from safetensors.numpy import save
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import inspector
from inspector.models import authority, meta_loader
from inspector.models.text import word_splitting
from tests.gguf_editing import changed, read_gguf, write_gguf
from tests.helpers import DATA, as_json, write_all

TEMPLATE = "{% for m in messages %}<|turn|>{{ m['role'] }}\n{{ m['content'] }}{{ eos_token }}{% endfor %}"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3["original_max_position_embeddings"] = 64
CONFIG = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 16, "num_attention_heads": 2}
CONFIG |= {"num_hidden_layers": 1, "max_position_embeddings": 512, "rope_theta": 5e5, "rope_scaling": LLAMA3}
CONFIG |= {"vocab_size": 340, "bos_token_id": 0, "eos_token_id": 1, "tie_word_embeddings": True}
NORM, TABLE = np.ones(16, "f4"), np.random.default_rng(0).normal(size=(340, 16)).astype("f4")
WEIGHTS = save({"model.norm.weight": NORM, "model.embed_tokens.weight": TABLE})


@pytest.fixture(autouse=True)
def asked(monkeypatch):
    """transformers answers in this process, which has imported it already."""
    questions = []

    def exchange(self, request, job):
        questions.append(request)
        return json.dumps(meta_loader._answer(json.loads(request)), default=str)

    monkeypatch.setattr(authority.Transformers, "_exchange", exchange)
    return questions


@pytest.fixture(scope="module")
def documents():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<s>", "<|over|>", "<|turn|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=340, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([*word_splitting.TRIALS, "2024 " * 9], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    settings = {"bos_token": "<s>", "eos_token": "<|over|>", "tokenizer_class": "PreTrainedTokenizerFast"}
    return {
        "config.json": CONFIG,
        "generation_config.json": {"bos_token_id": 0, "eos_token_id": 1, "do_sample": True, "temperature": 0.7},
        "tokenizer.json": json.loads(tokenizer.to_str()),
        "tokenizer_config.json": settings | {"chat_template": TEMPLATE},
    }


@pytest.fixture(scope="module")
def metadata(documents):
    model, config = documents["tokenizer.json"]["model"], transformers.LlamaConfig(**json.loads(json.dumps(CONFIG)))
    divisors = 5e5 ** (-np.arange(0, 8, 2) / 8) / ROPE_INIT_FUNCTIONS["llama3"](config)[0].numpy()
    own = {"block_count": 1, "context_length": 512, "embedding_length": 16, "attention.head_count": 2}
    own |= {"rope.freq_base": 5e5, "attention.layer_norm_rms_epsilon": 1e-6}
    tokens = {"model": "gpt2", "pre": "gpt-2", "tokens": sorted(model["vocab"], key=model["vocab"].get)}
    tokens |= {"merges": list(map(" ".join, model["merges"])), "token_type": [3] * 3 + [1] * 337}
    tokens |= {"bos_token_id": 0, "eos_token_id": 1, "add_bos_token": True}
    return (
        {"general.architecture": "llama", "tokenizer.chat_template": TEMPLATE, "general.sampling.temp": 0.7}
        | {f"llama.{key}": value for key, value in own.items()}
        | {f"tokenizer.ggml.{key}": value for key, value in tokens.items()}
        | {"output_norm.weight": NORM, "token_embd.weight": TABLE, "rope_freqs.weight": divisors.astype("f4")}
    )


@pytest.fixture
def folder(tmp_path, documents):
    def written(name, edits=()):
        files = changed(documents, dict(edits))
        encoded = {file: each.encode() if isinstance(each, str) else as_json(each) for file, each in files.items()}
        return write_all(tmp_path / name, encoded | {"model.safetensors": WEIGHTS})

    return written


def editing(file, **edits):
    return {file: lambda old: changed(old, edits)}


def faults(result):
    return {(each.severity, each.check) for each in result.findings if each.aspect != "values"}


def statuses(result):
    return [each.status for each in result.checked if each.aspect in ("settings", "tokenizer", "template")]


def expected(fault):
    return {tuple(fault.split())} if fault else set()


@pytest.mark.parametrize(
    ("edits", "fault"),
    [
        ({"general.name": "Another", "llama.attention.head_count_kv": 2, "llama.attention.sliding_window": 4}, None),
        ({"llama.rope.scaling.type": "none", "llama.rope.scaling.factor": 2.0, "tokenizer.ggml.pre": "olmo"}, None),
        ({"llama.rope.freq_base": None}, "error setting-differs"),
        ({"llama.rope.scaling.factor": 2.0}, "error setting-differs"),
        ({"llama.attention.layer_norm_rms_epsilon": 1e-5}, "error setting-differs"),
        ({"llama.attention.layer_norm_rms_epsilon": None}, "error setting-differs"),
        ({"llama.context_length": 1024}, "warning setting-differs"),
        ({"rope_freqs.weight": None}, "error setting-differs"),
        ({"rope_freqs.weight": lambda old: old * 1.01}, "error setting-differs"),
        ({"general.sampling.temp": 1.5}, "error generation-differs"),
        ({"tokenizer.ggml.eos_token_id": 2}, "error special-token-differs"),
        ({"tokenizer.ggml.eot_token_id": 100}, "error special-token-differs"),
        ({"tokenizer.ggml.token_type": lambda old: [3, 3, 1, *old[3:]]}, "error special-token-differs"),
        ({"tokenizer.ggml.token_type": lambda old: [1, *old[1:]]}, "error special-token-differs"),
        ({"tokenizer.ggml.token_type": lambda old: [*old[:-1], 3]}, "error special-token-differs"),
        ({"tokenizer.ggml.model": "llama", "tokenizer.ggml.add_space_prefix": False}, "error merges-differ"),
        ({"llama.rope.scaling.attn_factor": 1.5}, "error setting-differs"),
        ({"tokenizer.ggml.add_bos_token": None}, "error bos-rule-differs"),
        ({"tokenizer.ggml.add_eos_token": True}, "error bos-rule-differs"),
        ({"tokenizer.ggml.tokens": lambda old: [*old[:-2], old[-1], old[-2]]}, "error tokens-differ"),
        ({"tokenizer.ggml.merges": lambda old: old[:-1]}, "error merges-differ"),
        ({"tokenizer.ggml.pre": "qwen2"}, "error splitting-differs"),
        ({"tokenizer.ggml.pre": None}, "error splitting-differs"),
        ({"tokenizer.chat_template": None}, "error template-differs"),
    ],
)
def test_a_gguf_against_its_original_and_its_sound_self(folder, metadata, tmp_path, asked, edits, fault):
    edited = write_gguf(tmp_path / "edited.gguf", changed(metadata, edits))
    for original in (folder("a"), write_gguf(tmp_path / "sound.gguf", metadata)):
        result = inspector.diff(original, edited)
        assert (faults(result), result.differs) == (expected(fault), "error" in str(fault))
        assert fault or statuses(result) == ["passed"] * 3
    assert not asked


NEW_ROPE = {"rope_theta": None, "rope_scaling": None, "rope_parameters": LLAMA3 | {"rope_theta": 500000}}
NOISE = {"transformers_version": "4.1", "torch_dtype": "float16", "attention_dropout": 0.1, "is_mine": True}
TOOLS = TEMPLATE + "{% if sources %}Cite them.{% endif %}"


@pytest.mark.parametrize(
    ("edits", "fault"),
    [
        (editing("config.json", **NEW_ROPE, **NOISE, rms_norm_eps=1e-6, head_dim=8, quantization_config={}), None),
        (editing("config.json", rope_theta=None), "error setting-differs"),
        (editing("config.json", rope_scaling=LLAMA3 | {"factor": 32.0}), "error setting-differs"),
        (editing("config.json", tie_word_embeddings=False), "error setting-differs"),
        (editing("config.json", eos_token_id=2), "warning generation-differs"),
        ({"config.json": None}, "warning one-sided-companion"),
        (editing("generation_config.json", eos_token_id=[1], top_k=50, transformers_version="5"), None),
        (editing("generation_config.json", eos_token_id=[1, 2]), "error generation-differs"),
        (editing("generation_config.json", temperature=None), "error generation-differs"),
        ({"generation_config.json": None}, "warning one-sided-companion"),
        (editing("tokenizer.json", post_processor=None), "error bos-rule-differs"),
        (editing("tokenizer.json", normalizer={"type": "Lowercase"}), "error splitting-differs"),
        (editing("tokenizer.json", normalizer={"type": "Replace", "pattern": {"String": "a"}, "content": "a"}), None),
        (editing("tokenizer.json", model=lambda old: old | {"merges": list(map(" ".join, old["merges"]))}), None),
        (editing("tokenizer.json", decoder={"type": "Fuse"}), "error splitting-differs"),
        ({"tokenizer.json": "version https://git-lfs"}, "error bad-tokenizer"),
        ({"tokenizer.json": None, "tokenizer_config.json": None}, "warning one-sided-companion"),
        (editing("tokenizer_config.json", eos_token=None), "error special-token-differs"),
        (editing("tokenizer_config.json", bos_token=None), "warning special-token-differs"),
        (editing("tokenizer_config.json", eos_token="<|turn|>"), "error special-token-differs"),
        (editing("tokenizer_config.json", chat_template=None) | {"chat_template.jinja": TEMPLATE}, None),
        ({"chat_template.jinja": TEMPLATE.replace("['role']", ".role").replace("{{ eos_token }}", "<|over|>")}, None),
        ({"chat_template.jinja": TEMPLATE.replace("['content']", "['content'] | trim")}, "error template-differs"),
        ({"chat_template.jinja": TEMPLATE.replace("messages", "messages[-8:]")}, "error template-differs"),
        ({"chat_template.jinja": TOOLS}, "warning template-differs"),
    ],
)
def test_a_folder_against_its_original(folder, edits, fault):
    result = inspector.diff(folder("a"), folder("b", edits))
    assert (faults(result), result.differs) == (expected(fault), "error" in str(fault))
    assert fault or (statuses(result), result.config) == (["passed"] * 3, ())
    assert bool(result.template_diff) == ("template" in str(fault))


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        (
            {"added_tokens_decoder": {"2": {"content": "<|turn|>", "special": True, "lstrip": True}}},
            "error splitting-differs",
        ),
        ({"added_tokens_decoder": {"2": {"content": "<|turn|>", "special": True, "lstrip": False}}}, None),
        ({"padding_side": "left"}, "warning batching-differs"),
        ({"truncation_side": "left"}, "warning batching-differs"),
        ({"model_max_length": 8}, "warning batching-differs"),
        ({"padding_side": "right", "truncation_side": "right"}, None),
    ],
)
def test_a_tokenizers_settings_count_just_where_a_batch_changes(folder, settings, fault):
    usual = {"pad_token": "<|over|>", "model_max_length": 16}
    sides = [
        folder(name, editing("tokenizer_config.json", **usual | own)) for name, own in (("a", {}), ("b", settings))
    ]
    texts = ["a <|turn|>", "x y z 1 2 3 4 5 6 7 8 9 q w"]
    first, second = (
        transformers.AutoTokenizer.from_pretrained(side)(texts, padding=True, truncation=True).input_ids
        for side in sides
    )
    assert (faults(inspector.diff(*sides)), first != second) == (expected(fault), bool(fault))


def test_a_template_that_is_not_utf_8_fails(folder):
    damaged = write_all(folder("b"), {"chat_template.jinja": TEMPLATE.encode("utf-16")})
    assert faults(inspector.diff(folder("a"), damaged)) == {("error", "bad-config")}


def test_a_damaged_config_fails(folder):
    assert ("error", "bad-config") in faults(inspector.diff(folder("a"), folder("b", {"config.json": "{,}"})))


def test_what_transformers_saves_again_is_the_same(folder):
    original, saved = folder("a"), folder("b", dict.fromkeys(["tokenizer_config.json", "generation_config.json"]))
    for kind in (transformers.AutoConfig, transformers.AutoTokenizer, transformers.GenerationConfig):
        kind.from_pretrained(original).save_pretrained(saved)
    result = inspector.diff(original, saved)
    assert (result.findings, result.config, statuses(result)) == ((), (), ["passed"] * 3)


def test_transformers_supplies_the_defaults_of_other_models(folder, monkeypatch):
    def against(name, **edits):
        configs = {"model_type": "olmoe"}, {"model_type": "olmoe", **edits}
        return inspector.diff(*(folder(f"{name}{n}", {"config.json": each}) for n, each in enumerate(configs)))

    default = transformers.OlmoeConfig().num_experts_per_tok
    assert not faults(against("same", num_experts_per_tok=default, left_over=1))
    assert [(each.key, each.a, each.b) for each in against("other", norm_topk_prob=True).config] == [
        ("norm_topk_prob", None, True)
    ]
    monkeypatch.setattr(authority, "installed_version", lambda: None)
    assert faults(against("light", num_experts_per_tok=default)) == expected("warning setting-unknown")


def test_the_tensors_alone_are_judged_on_request(folder):
    a, b = folder("a"), folder("b", editing("config.json", rope_theta=5))
    for options in ({"weights_only": True}, {"pattern": "*norm*"}):
        result = inspector.diff(a, b, fail_on="warning", **options)
        assert (result.passes, statuses(result)) == (True, ["skipped"] * 3)
        assert [(each.key, each.a, each.b) for each in result.config] == [("rope_theta", 5e5, 5)]


def test_a_bare_file_is_unchecked_and_not_at_fault(folder):
    bare = shutil.copy(folder("a") / "model.safetensors", folder("b", {"config.json": "{}"}) / "step-100.safetensors")
    result = inspector.diff(folder("a"), bare)
    assert (result.findings, result.gaps) == ((), ["settings", "tokenizer", "template"])


def test_a_budget_skips_the_tokenizer_and_not_the_values(folder):
    padded = editing("tokenizer.json", version="x" * 200_000)
    result = inspector.diff(folder("a", padded), folder("b", padded), budget="150KB")
    assert (result.findings, result.gaps, result.coverage) == ((), ["tokenizer"], 1)
    assert result.bytes_read <= 150_000


@pytest.mark.parametrize(
    ("edits", "is_fault"), [({}, False), ({"norm_eps": 1e-5}, True), ({"use_scaled_rope": None}, True)]
)
def test_params_json(folder, metadata, tmp_path, edits, is_fault):
    params = {"dim": 16, "n_heads": 2, "n_layers": 1, "norm_eps": 1e-6, "rope_theta": 5e5, "use_scaled_rope": True}
    native = folder("native", {"config.json": None, "params.json": changed(params, edits)})
    for other in (folder("a"), write_gguf(tmp_path / "m.gguf", metadata)):
        assert faults(inspector.diff(native, other)) == expected(is_fault and "error setting-differs")


@pytest.mark.parametrize(
    ("edits", "is_fault"),
    [
        ({"use_dora": False, "peft_version": "1", "lora_dropout": 0.1, "base_model_name_or_path": "x"}, False),
        ({"target_modules": lambda old: old[::-1]}, False),
        ({"lora_alpha": lambda old: 2 * old}, True),
        ({"use_rslora": None}, True),
        ({"target_modules": ["other"]}, True),
    ],
)
def test_adapter_against_adapter(tmp_path, edits, is_fault):
    file = shutil.copytree(DATA / "rslora/adapter", tmp_path / "b") / "adapter_config.json"
    file.write_text(json.dumps(changed(json.loads(file.read_text()), edits)))
    result = inspector.diff(DATA / "rslora/adapter", file.parent)
    assert faults(result) == expected(is_fault and "error setting-differs")


@pytest.mark.parametrize(
    ("edits", "fault"),
    [
        ({"add_bos_token": False}, "error bos-rule-differs"),
        ({"add_space_prefix": False}, "error splitting-differs"),
        ({"scores": lambda old: old[::-1]}, "error merges-differ"),
        ({}, None),
    ],
)
def test_a_sentencepiece_model_against_a_gguf(tmp_path, edits, fault):
    stored = read_gguf(DATA / "conversion/llama-bf16.gguf")
    content = changed(stored, {f"tokenizer.ggml.{key}": edit for key, edit in edits.items()})
    header = {key: value for key, value in content.items() if not key.endswith(".weight") or "norm" in key}
    assert faults(inspector.diff(DATA / "conversion/llama", write_gguf(tmp_path / "m.gguf", header))) == expected(fault)


def test_our_splitting_is_that_of_tokenizers(documents):
    tokenizer = Tokenizer.from_str(json.dumps(documents["tokenizer.json"]))
    ranks = {" ".join(pair): rank for rank, pair in enumerate(documents["tokenizer.json"]["model"]["merges"])}
    dice, pieces = random.Random(0), [*" \n\t.,'_(/", "s", "the", "The", "2024", "7", "é", "  ", "'RE"]
    texts = ["".join(dice.choices(pieces, k=12)) for _ in range(100)]
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    ways = {"gpt-2": words, "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), words])}
    ways["qwen2"] = transformers.Qwen2Tokenizer().backend_tokenizer.pre_tokenizer
    for way, pre_tokenizer in ways.items():
        tokenizer.pre_tokenizer = pre_tokenizer
        assert word_splitting.filed(json.loads(tokenizer.to_str())["pre_tokenizer"]) == way
        for text in texts:
            assert word_splitting.tokens(text, way, ranks) == tokenizer.encode(text, add_special_tokens=False).tokens


def test_no_value_of_a_wrong_type_ends_the_comparison(folder, documents, metadata, tmp_path, monkeypatch):
    monkeypatch.setattr(authority, "installed_version", lambda: None)
    dice, original = random.Random(0), folder("a")
    port = write_gguf(tmp_path / "m.gguf", metadata)
    strays = [None, -1, 0, 10**400, float("nan"), "text", [], [[1]], {"a": {"b": []}}, True]
    places = [(file, key) for file, document in documents.items() for key in document if key != "chat_template"]
    for number, (file, key) in enumerate(dice.sample(places, 12)):
        spoilt = folder(str(number), {file: documents[file] | {key: dice.choice(strays)}})
        assert all(inspector.diff(other, spoilt).coverage == 1 for other in (original, port))
