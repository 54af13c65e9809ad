"""Claims of the config that the files, or its other claims, contradict."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from inspector.core import dtypes
from inspector.core.findings import Finding, Rule
from inspector.errors import FormatError
from inspector.models import anatomy
from inspector.operations.check import generation
from inspector.operations.check.result import Checked, absent, examined
from inspector.operations.check.subject import Subject

TIED_BUT_DIFFERENT = Rule(
    "tied-but-different",
    "warning",
    "settings",
    "The config ties the output head to the embedding, and a few sampled rows of the two differ.",
    "transformers then keeps both, but other runtimes and converters drop the head, and answer differently.",
    "If the head was trained apart, set tie_word_embeddings to false.",
)
ID_OUTSIDE_VOCABULARY = Rule(
    "id-outside-vocabulary",
    "warning",
    "settings",
    "A BOS, EOS or padding id in a config is past the embedding's last row.",
    "The model can never produce that token, and fails when it is given it.",
    "Set it to the tokenizer's id, or resize the embedding.",
)
IMPOSSIBLE_COUNT = Rule(
    "impossible-count",
    "error",
    "settings",
    "The heads cannot be shared out among the KV heads, or each token is to use more experts than there are.",
    "The model loads, and fails at its first token.",
    "Correct the config.",
)

_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_SAMPLED_ROWS, _SAMPLED_COLUMNS = 3, 1024
_ROUNDING = 0.3


def examine(subject: Subject) -> Iterator[Finding | Checked]:
    if not (subject.has_companions or subject.files.settings) or not subject.settings or subject.is_adapter:
        yield absent("settings", "it has no model config")
        return
    inner = subject.settings.get("text_config")
    config = {**subject.settings, **(inner if isinstance(inner, dict) else {})}
    yield from _counts(config)
    yield from _ids(subject, config)
    for cause in generation.failures(subject.document("generation_config.json")):
        yield generation.CANNOT_GENERATE.found(f"In generation_config.json, {cause}.")
    # transformers marks T5's head as tied whatever its config says, and unties it when the values differ.
    if config.get("tie_word_embeddings") is not False:
        yield from _ties(subject)
    yield examined("settings", "counts, token ids, tying and quantisation agree with the tensors")


def _counts(config: Mapping[str, Any]) -> Iterator[Finding]:
    heads, shared = (anatomy.number(config, key) for key in ("num_attention_heads", "num_key_value_heads"))
    # Latent attention has no KV heads, whatever its config says.
    if heads and shared and heads % shared and "kv_lora_rank" not in config:
        yield IMPOSSIBLE_COUNT.found(f"{heads} attention heads cannot share {shared} KV heads evenly.")
    experts = max(anatomy.number(config, key) or 0 for key in _EXPERT_COUNTS)
    has_experts = experts > 1
    if has_experts and (chosen := anatomy.number(config, "num_experts_per_tok") or 0) > experts:
        yield IMPOSSIBLE_COUNT.found(f"Each token is to use {chosen} experts, of {experts}.")


def _ids(subject: Subject, config: Mapping[str, Any]) -> Iterator[Finding]:
    if not (size := anatomy.number(config, "vocab_size")):
        return
    tables = (info.shape[0] for name, info in subject.tensors.items() if "emb" in name and anatomy.is_token_table(info))
    if not (rows := max(tables, default=0)):
        return
    rows = max(rows, size)
    for file, document in (
        ("The config", config),
        ("generation_config.json", subject.document("generation_config.json")),
    ):
        for key in _IDS:
            given = document.get(key)
            outside = [
                each for each in (given if isinstance(given, list) else [given]) if type(each) is int and each >= rows
            ]
            if outside:
                yield ID_OUTSIDE_VOCABULARY.found(
                    f"{file} gives {key} {outside[0]}, but the embedding has {rows:,} rows."
                )


def _ties(subject: Subject) -> Iterator[Finding]:
    for head, embedding in subject.tied:
        first, second = subject.tensors.get(head), subject.tensors.get(embedding)
        if not first or not second or first is second or first.shape != second.shape or len(first.shape) != 2:
            continue
        if (
            anatomy.is_head(head)
            and first.numel
            and _apart(subject, head, embedding) > (_ROUNDING if first.kind != second.kind else 0)
        ):
            yield TIED_BUT_DIFFERENT.found(f"{head} differs from {embedding}, to which the config ties it.", head)


def _apart(subject: Subject, *pair: str) -> float:
    """The relative difference in a few rows: the first, the middle and the last, where tokens are added."""
    last = subject.tensors[pair[0]].shape[0] - 1
    rows = dict.fromkeys(last * step // (_SAMPLED_ROWS - 1) for step in range(_SAMPLED_ROWS))
    try:
        a, b = (
            np.concatenate([dtypes.to_real(subject.checkpoint[name][row, :_SAMPLED_COLUMNS].numpy()) for row in rows])
            for name in pair
        )
    except FormatError:
        return 0.0  # Unreadable values have findings of their own.
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(a.astype(np.float64) - b) / np.linalg.norm(b.astype(np.float64)))
