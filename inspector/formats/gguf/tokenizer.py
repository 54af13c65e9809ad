"""The tokenizer in a GGUF's metadata, as llama.cpp reads it."""

from collections.abc import Collection, Mapping
from typing import Any

from inspector.formats.gguf.fields import Fields
from inspector.sources.header import HeaderReader

_TOKENS, _KINDS, _TEMPLATE = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type", "tokenizer.chat_template"
_MARKER_KINDS, _UNUSED_KIND = (2, 3, 4), 5
_ROLES = ("bos_token", "eos_token", "eot_token", "eom_token")
_FILL_IN_ROLES = ("fim_pad_token", "fim_rep_token", "fim_sep_token")
_DEFAULT_IDS = {
    "llama": {"bos_token": 1, "eos_token": 2},
    "gpt2": {"bos_token": 11, "eos_token": 11},
    "bert": {"bos_token": 101},
    "t5": {"eos_token": 1},
}
_BERT_SEPARATOR = 102
_ADD_BOS_BY_DEFAULT = (
    *("llama", "llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "lfm2", "tekken", "pixtral", "midm-2.0"),
    *("jina-v5-nano", "chameleon"),
)
ENDING_TEXTS = frozenset(
    (
        *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<\uff5cend▁of▁sentence\uff5c>"),
        *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<EOT>", "_<EOT>", "[EOT]", "<|im_end|>", "<|ifm|im_end|>", "[e~["),
        *("<|end|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>"),
        *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
    )
)
"""llama.cpp stops at these whatever the metadata says."""


def describe(reader: HeaderReader) -> dict[str, Any] | None:
    """The fields of a `Tokenizer`."""
    return described(unfolded(reader, (_TOKENS, _KINDS)))


def unfolded(reader: HeaderReader, arrays: Collection[str]) -> dict[str, Any]:
    """The metadata, with these arrays in full."""
    fields = Fields(reader)
    fields.length()
    metadata = dict(fields.pairs(arrays))
    reader.save()
    return metadata


def described(metadata: Mapping[str, Any]) -> dict[str, Any] | None:
    texts, kinds = dict(enumerate(map(str, _array(metadata, _TOKENS)))), _array(metadata, _KINDS)
    if not texts:
        return None
    model = str(metadata.get("tokenizer.ggml.model"))
    given = {role: metadata.get(f"tokenizer.ggml.{role}_id") for role in (*_ROLES, *_FILL_IN_ROLES)}
    claimed = {role: token for role, token in given.items() if type(token) is int}
    # An id past the last token gives way to the default.
    candidates = (*_DEFAULT_IDS.get(model, {}).items(), *claimed.items())
    ids = {role: token for role, token in candidates if token in texts}
    by_default = model in _ADD_BOS_BY_DEFAULT or metadata.get("tokenizer.ggml.pre") in _ADD_BOS_BY_DEFAULT
    adds_bos = "bos_token" in ids and metadata.get("tokenizer.ggml.add_bos_token", by_default)
    # BERT's tokenizer always puts its two tokens around a text.
    adds_bos = adds_bos or (model == "bert" and "bos_token" in ids)
    adds_eos = "eos_token" in ids and metadata.get("tokenizer.ggml.add_eos_token", model == "t5")
    suffix = (ids["eos_token"],) if adds_eos else ()
    if model == "bert":
        separator = metadata.get("tokenizer.ggml.seperator_token_id")
        suffix = (separator if type(separator) is int else _BERT_SEPARATOR,)
    templates = {key: text for key, text in metadata.items() if key.startswith(_TEMPLATE) and isinstance(text, str)}
    usual = templates.pop(_TEMPLATE, "")
    return {
        "origin": _TOKENS,
        "consumer": "llama.cpp",
        "texts": texts,
        "unused": frozenset(token for token, kind in enumerate(kinds) if kind == _UNUSED_KIND),
        "markers": frozenset(token for token, kind in enumerate(kinds) if kind in _MARKER_KINDS) or _bracketed(texts),
        "roles": {role: texts[ids[role]] if role in ids else "" for role in ("bos_token", "eos_token")},
        "prefix": (ids["bos_token"],) if adds_bos else (),
        "suffix": suffix,
        "prefixes_chats": True,
        "sets_rows": True,
        "stops": _ending_by_text(texts).union(token for role, token in ids.items() if role != "bos_token"),
        "stops_origin": "tokenizer.ggml.eos_token_id or eot_token_id",
        # A bare word names one of llama.cpp's built-in templates.
        "templates": {_TEMPLATE: usual} if "{" in usual else {},
        "named_templates": templates,
        "claimed_ids": {"The metadata": {role: (claimed[role],) for role in _ROLES if role in claimed}},
    }


def _array(metadata: Mapping[str, Any], key: str) -> list[Any]:
    return value if isinstance(value := metadata.get(key), list) else []


def _bracketed(texts: Mapping[int, str]) -> frozenset[int]:
    """Stands in for the kinds, where a converter has left them out."""
    return frozenset(token for token, text in texts.items() if text.startswith("<") and text.endswith(">"))


def _ending_by_text(texts: Mapping[int, str]) -> frozenset[int]:
    found = {text: token for token, text in texts.items() if text in ENDING_TEXTS}
    # In gpt-oss and its kin, this one only parts the channels of one answer.
    if found.keys() & {"<|call|>", "<|calls|>"} and found.keys() & {"<|return|>", "<|flush|>"}:
        found.pop("<|end|>", None)
    if "<|tool_response>" in found:
        found.pop("</s>", None)
    return frozenset(found.values())
