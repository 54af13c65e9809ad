"""The aspects `tokenizer` and `template`, judged by transformers and llama.cpp."""

import copy
import re
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import inspector
from inspector.errors import NetworkError
from inspector.models.text import template_sandbox, token_lists, tokenizer_files
from tests.helpers import as_json, model_files, tiny_llama, write_all

SPECIAL = ["<s>", "</s>", "<|turn|>", "<|over|>", "<|user|>"]
BOS, EOS, TURN, OVER, USER = range(5)
ROWS = 32
CHAT = [{"role": "user", "content": "w7"}, {"role": "assistant", "content": "w8"}]
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
SETTINGS, GENERATION = "tokenizer_config.json", "generation_config.json"


def looping(body, before="", after=""):
    return before + "{% for m in messages %}" + body + "{% endfor %}" + after


TEMPLATE = looping("<|turn|>{{ m.role }} {{ m.content }}<|over|>")
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-simple"), reason="needs llama.cpp on PATH")


def tokenizer_json(extra=(), adds_bos=False):
    texts = SPECIAL + [f"w{token}" for token in range(len(SPECIAL), ROWS)]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    added = [*enumerate(SPECIAL), *enumerate(extra, ROWS)]
    pieces = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    processor = {"type": "TemplateProcessing", "single": pieces, "pair": pieces}
    processor["special_tokens"] = {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}}
    return {
        "version": "1.0",
        "added_tokens": [{"id": token, "content": text, **flags} for token, text in added],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": processor if adds_bos else None,
        "model": {"type": "WordLevel", "unk_token": "w5", "vocab": {text: n for n, text in enumerate(texts)}},
    }


def documents(template=TEMPLATE, stops=(EOS, OVER), config=(), roles=(), **options):
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"} | dict(roles)
    return {
        "config.json": tiny_llama(1, vocabulary=ROWS)[1] | {"bos_token_id": BOS, "eos_token_id": EOS} | dict(config),
        GENERATION: {"eos_token_id": list(stops)},
        SETTINGS: {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template, **named},
        "tokenizer.json": tokenizer_json(**options),
    }


def as_files(companions):
    present = {name: each for name, each in companions.items() if each is not None}
    encoded = {name: each if isinstance(each, bytes) else as_json(each) for name, each in present.items()}
    return model_files(tiny_llama(1, vocabulary=ROWS)[0]) | encoded


def saved(tmp_path, companions, name="model"):
    write_all(tmp_path / name, as_files(companions))
    return tmp_path / name


def found(source):
    """Codes, with the severity unless it is a warning."""
    own = (each for each in inspector.check(source).findings if each.aspect in ("tokenizer", "template"))
    return sorted(each.check + ("" if each.severity == "warning" else f":{each.severity}") for each in own)


def statuses(result):
    return tuple(each.status for each in result.checked if each.aspect in ("tokenizer", "template"))


def with_merges(merges):
    document = tokenizer_json()
    vocabulary = {{"w30": "w", "w31": "7"}.get(text, text): n for text, n in document["model"]["vocab"].items()}
    return {"tokenizer.json": document | {"model": {"type": "BPE", "vocab": vocabulary, "merges": merges}}}


NOVEL = {"type": "Novel"}
ONLY_LAST = looping("<|turn|>{{ m.content }}{{ '</s>' if loop.last else '<|over|>' }}")
OPENERS_ONLY = looping("{{ '<|user|>' if m.role == 'user' else '<|turn|>' }}{{ m.content }}")
PARTS_ONLY = looping("{% for part in m.content %}{{ part.text + ' ' }}{% endfor %}<|over|>")
EXTENDED = looping("{% generation %}{{ m.content | tojson }}{% endgeneration %}<|over|>{% continue %}")
CASES = {
    "sound": (documents(), []),
    "stops only in the last turn": (documents(ONLY_LAST, [EOS]), []),
    "stops at the next turn's opening": (documents(OPENERS_ONLY, [EOS, USER]), []),
    "takes only lists of parts": (documents(PARTS_ONLY), ["template-fails"]),
    "a processor's takes only parts": (
        documents() | {"chat_template.json": {"chat_template": PARTS_ONLY}},
        ["template-fails:note"],
    ),
    "a multimodal model's takes only parts": (
        documents(PARTS_ONLY, config={"image_token_id": USER}),
        ["template-fails:note"],
    ),
    "reads the first part": (documents(TEMPLATE.replace("m.content", "m.content[0]['text']")), ["template-fails"]),
    "drops the answer": (documents(looping("{{ m.content if m.role == 'user' }}<|over|>")), ["template-fails"]),
    "extra special tokens": (documents(roles={"extra_special_tokens": ["<|tool|>"]}), ["tokens-past-rows"]),
    "additional special tokens": (documents(roles={"additional_special_tokens": ["<|x|>"]}), ["tokens-past-rows"]),
    "extra tokens that it has": (documents(roles={"extra_special_tokens": ["<|over|>"]}), []),
    "another kind of class": (documents(roles={"tokenizer_class": "BertTokenizerFast"}), ["wrong-tokenizer-class"]),
    "no vocabulary": (documents() | {"tokenizer.json": None}, ["no-vocabulary"]),
    "a vocabulary in another form": (documents() | {"tokenizer.json": None, "spm.model": b"\n"}, []),
    "bytes need no vocabulary": (documents(roles={"tokenizer_class": "ByT5Tokenizer"}) | {"tokenizer.json": None}, []),
    "no merges": (documents() | with_merges([]), ["no-merges"]),
    "an unknown step": (
        documents() | {"tokenizer.json": tokenizer_json() | {"decoder": {"type": "Sequence", "decoders": [NOVEL]}}},
        ["unknown-tokenizer-part"],
    ),
    "uses transformers' extensions": (documents("{{ strftime_now('%Y') }}" + EXTENDED), []),
    "does not generate": (documents(config={"architectures": ["LlamaModel"]}) | {GENERATION: None}, []),
    "a file replaces the template": (documents("{% if") | {"chat_template.jinja": TEMPLATE.encode()}, []),
    "stop strings": (documents() | {GENERATION: {"eos_token_id": EOS, "stop_strings": ["<|over|>"]}}, []),
    "an EOS after the last turn only": (documents(TEMPLATE + "</s>", [EOS]), ["turn-end-ignored"]),
    "added tokens": (documents(extra=["<|tool|>"]), ["tokens-past-rows"]),
    "an image token": (documents(extra=["<image_soft_token>"]), ["tokens-past-rows:note"]),
    "a mask token": (documents(extra=["<mask>"]), ["tokens-past-rows:note"]),
    "padding past the rows": (documents(extra=["<pad>"], roles={"pad_token": "<pad>"}), ["tokens-past-rows"]),
    "an EOS that is no token": (documents(roles={"eos_token": "<|gone|>"}), ["undefined-special-token"]),
    "a plain model never stops": (documents(None, [OVER]), ["special-tokens-disagree"]),
    "another BOS": (documents(config={"bos_token_id": TURN}), ["special-tokens-disagree:note"]),
    "two EOS": (documents() | {"special_tokens_map.json": {"eos_token": "<|over|>"}}, ["special-tokens-disagree"]),
    "two ids": (documents() | {"added_tokens.json": {"<|over|>": TURN}}, ["special-tokens-disagree"]),
    "BOS twice": (documents("{{ bos_token }}<s>" + TEMPLATE), ["doubled-bos"]),
    "BOS in both": (documents("{{ bos_token }}" + TEMPLATE, adds_bos=True), ["doubled-bos:note"]),
    "BOS in the template only": (documents("{{ bos_token }}" + TEMPLATE), []),
    "an unknown token": (documents(TEMPLATE.replace("<|turn|>", "<|trun|>")), ["template-unknown-token"]),
    "a role in plain text": (documents("<|system|>" + TEMPLATE), ["template-unknown-token:note"]),
    "drops the messages": (documents(TEMPLATE.replace("m.content", "m.value")), ["template-fails"]),
    "runs away": (documents("{{ 9**(9**9) }}" + TEMPLATE), ["template-fails"]),
    "a named file": (
        documents() | {"chat_template.jinja": TEMPLATE.encode(), "additional_chat_templates/rag.jinja": b"{% if"},
        ["template-syntax"],
    ),
    "a named template needs tools": (
        documents([{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": "{{ tools[0].a }}"}]),
        ["template-fails:note"],
    ),
    "the processor's": (documents() | {"chat_template.json": {"chat_template": "{{"}}, ["template-syntax"]),
}


@pytest.mark.parametrize("case", CASES)
def test_folders(tmp_path, case):
    companions, expected = CASES[case]
    assert found(saved(tmp_path, companions)) == expected


@pytest.mark.parametrize(
    ("generation", "config", "runs_on"),
    [
        ({"eos_token_id": [EOS, OVER]}, EOS, False),
        ({"eos_token_id": EOS}, OVER, True),
        ({"max_length": 20}, OVER, True),
        (None, [EOS, OVER], False),
        (None, EOS, True),
    ],
)
def test_a_turn_runs_on_exactly_where_generate_does(tmp_path, generation, config, runs_on):
    from transformers import LlamaForCausalLM

    folder = saved(tmp_path, documents(config={"eos_token_id": config}) | {GENERATION: generation})
    model = LlamaForCausalLM.from_pretrained(folder)
    written = model.generate(torch.tensor([[TURN]]), max_new_tokens=3, sequence_bias=[[[OVER], 1e4]])
    assert ("turn-end-ignored" in found(folder), written.shape[1] > 2) == (runs_on, runs_on)


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"tokenizer.json": LFS}, "bad-tokenizer:error"),
        ({"tokenizer.json": as_json(tokenizer_json())[:-9]}, "bad-tokenizer:error"),
        ({"tokenizer.json": {"added_tokens": []}}, "bad-tokenizer:error"),
        ({"chat_template.jinja": b"\xff\xfe{\0"}, "bad-tokenizer:error"),
        ({"chat_template.jinja": b"{% for m in messages %}"}, "template-syntax"),
        ({"chat_template.jinja": b"{{ messages | nonesuch }}"}, "template-syntax"),
        ({"chat_template.jinja": b"{{ raise_exception('No') }}"}, "template-fails"),
        ({"chat_template.jinja": b"{{ sep_token + messages[0].content }}"}, "template-fails"),
        ({"chat_template.jinja": b"{{ tools | length }}" + TEMPLATE.encode()}, "template-fails"),
        (with_merges([["w", "7"]]), None),
        (with_merges(["w 7"]), None),
        (with_merges(["w 8"]), "bad-tokenizer:error"),
        (with_merges([["7", "w"]]), "bad-tokenizer:error"),
        (with_merges(["w7"]), "bad-tokenizer:error"),
        ({"tokenizer.model": LFS, "chat_template.jinja": EXTENDED.encode()}, None),
    ],
)
def test_faults_are_those_at_which_transformers_stops(tmp_path, changes, code):
    from transformers import AutoTokenizer

    folder, fails_at = saved(tmp_path, documents() | changes), "loading"
    try:
        tokenizer, fails_at = AutoTokenizer.from_pretrained(folder), "chatting"
        tokenizer.apply_chat_template(CHAT)
        fails_at = None
    except Exception:
        pass
    assert found(folder) == ([code] if code else [])
    assert fails_at == (code and ("loading" if code.endswith(":error") else "chatting"))


@pytest.mark.parametrize(
    ("name", "code"), [("Tiny-1B-Base", "turn-end-ignored:note"), ("Tiny-1B-Base-SFT", "turn-end-ignored")]
)
def test_a_base_model_may_carry_a_chat_template(tmp_path, publish, hub, name, code):
    hub.add(f"owner/{name}", as_files(documents(stops=[EOS])))
    assert found(saved(tmp_path, documents(stops=[EOS]), name)) == found(f"owner/{name}") == [code]


@pytest.mark.parametrize(
    ("name", "severity"),
    [("smol-pt-br", ""), ("my-knowledge-base-bot", ""), ("tiny-pt", ":note"), ("Tiny-Base-v0.1-Q4_K_M", ":note")],
)
def test_only_the_end_of_a_name_tells_a_base_model(tmp_path, name, severity):
    assert found(saved(tmp_path, documents(stops=[EOS]), name)) == ["turn-end-ignored" + severity]


@pytest.mark.parametrize("closer", ["", "<|over|>"])
def test_a_template_that_closes_no_turn_is_to_be_repaired_first(tmp_path, closer):
    folder = saved(tmp_path, documents(TEMPLATE.replace("<|over|>", closer), [EOS]))
    (finding,) = (each for each in inspector.check(folder).findings if each.check == "turn-end-ignored")
    assert ("Repair the template first" in str(finding)) == (not closer)


@pytest.mark.parametrize(
    ("model_type", "eos", "end", "name", "code"),
    [
        ("qwen2", "<|endoftext|>", "<|im_end|>", "Tiny-1B", "turn-end-ignored:note"),
        ("qwen2", "<|endoftext|>", "<|im_end|>", "Tiny-1B-Instruct", "turn-end-ignored"),
        ("gemma2", "<eos>", "<end_of_turn>", "tiny-it", "turn-end-ignored:note"),
        ("gemma3_text", "<eos>", "<end_of_turn>", "tiny-it", "turn-end-ignored"),
    ],
)
def test_the_habits_of_qwen_and_gemma_are_notes(tmp_path, monkeypatch, model_type, eos, end, name, code):
    monkeypatch.setattr("inspector.models.authority.installed_version", lambda: None)  # Loading plays no part.
    companions = documents(stops=[EOS], config={"model_type": model_type})
    texts = {file: as_json(each).decode() for file, each in companions.items()}
    renamed = {file: text.replace("</s>", eos).replace("<|over|>", end).encode() for file, text in texts.items()}
    assert found(saved(tmp_path, renamed, name)) == [code]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ("passed", "passed")),
        ({"tokenizer.json": None, "tokenizer.model": b"IQ== 0\nIg== 1\n"}, ("skipped", "skipped")),
        ({"chat_template.jinja": looping("{{ m.content }}\n").encode()}, ("passed", "skipped")),
        ({"tokenizer.json": LFS}, ("failed", "skipped")),
    ],
)
def test_only_what_was_examined_passes(tmp_path, changes, expected):
    assert statuses(inspector.check(saved(tmp_path, documents() | changes))) == expected


@pytest.mark.parametrize("file", ["vocab.json", "vocab.txt"])
def test_a_bare_list_takes_its_added_tokens_from_other_files(tmp_path, file):
    ids = tokenizer_json()["model"]["vocab"]
    bare = documents() | {"tokenizer.json": None, file: ids if file == "vocab.json" else "\n".join(ids).encode()}
    assert found(saved(tmp_path, bare)) == []
    assert found(saved(tmp_path, bare | {"added_tokens.json": {"<|tool|>": ROWS}})) == ["tokens-past-rows"]


def test_a_small_budget_skips_both_aspects(publish):
    large = documents() | {"tokenizer.json": as_json(tokenizer_json()) + b" " * 1_000_000}
    assert statuses(inspector.scan(publish(as_files(large)), budget=500_000)) == ("skipped", "skipped")


def test_an_outage_is_no_finding(tmp_path, monkeypatch):
    def fail(files):
        raise NetworkError("The server keeps failing.")

    monkeypatch.setattr(token_lists, "read", fail)
    with pytest.raises(NetworkError):
        inspector.check(saved(tmp_path, documents()))


def test_a_remote_template_is_rendered_once(publish, monkeypatch):
    first, second = (publish(as_files(documents(stops=[EOS]))) for _ in range(2))
    assert found(first) == ["turn-end-ignored"]
    monkeypatch.delattr(template_sandbox.TemplateSandbox, "start")
    assert found(second) == ["turn-end-ignored"]


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in list(keys)[:12] for place in ((value, key), *places(value[key]))]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "<s>", "{{", "\ud800", "7"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["content", "id", "3"]), inner),
    max_leaves=4,
)


def test_any_json_gives_a_verdict(tmp_path):
    whole = documents(adds_bos=True) | {"added_tokens.json": {"<|over|>": OVER}}
    whole |= {"special_tokens_map.json": {"eos_token": {"content": "</s>"}}, "chat_template.json": {"chat_template": 0}}
    whole[SETTINGS] |= {"added_tokens_decoder": {"3": {"content": "<|over|>"}}, "extra_special_tokens": {}}
    whole[GENERATION] |= {"stop_strings": [], "bos_token_id": BOS, "text_config": {}}
    config = whole.pop("config.json")

    @settings(max_examples=25)
    @given(st.data())
    def run(data):
        spoilt = copy.deepcopy(whole)
        for parent, key in data.draw(st.lists(st.sampled_from(places(spoilt)), min_size=3, max_size=8)):
            parent[key] = data.draw(JSON)
        assert len(statuses(inspector.check(saved(tmp_path, spoilt | {"config.json": config})))) == 2

    run()


def tiny_gguf(tmp_path, special=("<|turn|>", "<|over|>"), template=TEMPLATE, spare_rows=0, **ids):
    texts = ["<unk>", "<s>", "</s>", *special, *(f"<0x{byte:02X}>" for byte in range(256))]
    kinds = [gguf.TokenType.CONTROL] * (3 + len(special)) + [gguf.TokenType.BYTE] * 256
    metadata = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": texts, "tokenizer.chat_template": template}
    metadata |= {"tokenizer.ggml.token_type": list(map(int, kinds))}
    metadata |= {f"tokenizer.ggml.{role}_token_id": token for role, token in ids.items()}
    sizes = {"block_count": 1, "context_length": 64, "embedding_length": 32, "feed_forward_length": 32}
    metadata |= {f"llama.{key}": size for key, size in (sizes | {"attention.head_count": 1}).items()}
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {"token_embd": (len(texts) + spare_rows, 32)} | {f"blk.0.{name}": (32, 32) for name in matrices}
    shapes |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (32,))
    tensors = {f"{name}.weight": np.ones(shape, np.float32) for name, shape in shapes.items()}
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_layer_norm_rms_eps(1e-5)
    for key, value in metadata.items():
        {list: writer.add_array, str: writer.add_string, int: writer.add_uint32}[type(value)](key, value)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tmp_path / "model.gguf"


HARMONY = ("<|turn|>", "<|end|>", "<|return|>", "<|call|>")
GGUF_CASES = {
    "runs on": ({}, ["turn-end-ignored"]),
    "as EOS": ({"eos": 4}, []),
    "as EOT": ({"eot": 4}, []),
    "by its text": ({"special": HARMONY[:2], "template": TEMPLATE.replace("over", "end")}, []),
    "not beside gpt-oss's": ({"special": HARMONY, "template": TEMPLATE.replace("over", "end")}, ["turn-end-ignored"]),
    "an id past the tokens": ({"eos": 999, "eot": 4}, ["undefined-special-token"]),
    "too few rows": ({"eos": 4, "spare_rows": -2}, ["tokens-past-rows:error"]),
    "too many rows": ({"eos": 4, "spare_rows": 2}, ["rows-without-tokens:error"]),
    "one BOS": ({"eos": 4, "template": "{{ bos_token }}" + TEMPLATE}, []),
    "a BOS after a blank": ({"eos": 4, "template": " {{ bos_token }}" + TEMPLATE}, ["doubled-bos"]),
    "does not parse": ({"template": "{% if"}, ["template-syntax"]),
}


@pytest.mark.parametrize("case", GGUF_CASES)
def test_ggufs(tmp_path, case):
    options, expected = GGUF_CASES[case]
    assert found(tiny_gguf(tmp_path, **options)) == expected


@needs_llama_cpp
@pytest.mark.parametrize("case", list(GGUF_CASES)[:8])
def test_llama_cpp_loads_and_stops_as_described(tmp_path, case):
    options, expected = GGUF_CASES[case]
    path = tiny_gguf(tmp_path, **options)
    run = subprocess.run(["llama-simple", "-m", path, "-n", "1", "a"], capture_output=True, text=True, errors="replace")
    assert bool(run.returncode) == any(code.endswith(":error") for code in expected)
    checkpoint = inspector.open(path)
    checkpoint.listing()
    assert tokenizer_files.load(checkpoint.files).stops == set(map(int, re.findall(r"EOG token += (\d+)", run.stderr)))
