"""What a tensor is for, as far as its name and shape tell, and what the config says the model looks like."""

import re
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.checkpoint.tensor import TensorInfo
from inspector.core import names
from inspector.models import families
from inspector.models.family import Family
from inspector.models.training import training_state

_BUFFER = re.compile(
    r"mask|causal|(attn|attention)\.bias$|inv_freq|rope_f|freqs|_cached?$|(^|[._])(cos|sin)($|[._])|position_ids|_index$"
    r"|running_(mean|var)|num_batches|exp_avg|momentum_buffer|optimizer|(^|\.)(min|max)_val$|basis|filters|/Constant|^CONSTANTS\."
)
_WEIGHT = re.compile(
    r"weight(_[a-z0-9_]+|\.\d)?(_quantized)?$|kernel(\.value)?$|\.vars\.0$|_proj$|::(MatMul|Conv|LSTM|GRU)_\d+$|lora_[AB]$|^tensor$"
)
_EXPERTS = re.compile(r"expert|_exps|switch_mlp|moe\.(input|output)_linear")
_META_SETTINGS = {"n_layers": "num_hidden_layers", "dim": "hidden_size"}
_META_SETTINGS |= {"n_heads": "num_attention_heads", "n_kv_heads": "num_key_value_heads"}


def is_buffer(name: str) -> bool:
    """A mask, table or counter that code computes, or an optimiser's state: nothing that training should shape."""
    if training_state.is_state(name):
        return True
    return (not name.endswith(".weight") or "optimizer" in name) and bool(_BUFFER.search(name))


def is_float(info: TensorInfo) -> bool:
    return not re.fullmatch(r"[UI]\d+|BOOL", info.dtype)


def is_matrix(info: TensorInfo) -> bool:
    """A learned weight of two or more real axes."""
    long_axes = sum(length > 1 for length in info.shape)
    if long_axes < 2 or not is_float(info) or is_buffer(info.name) or names.is_auxiliary(info.name):
        return False
    # Keras and Flax give the bias of attention a row for each head.
    if info.name.endswith(("bias", "bias.value", "_dense.vars.1")):
        return False
    return bool(_WEIGHT.search(info.name)) or (
        len(info.shape) == 2 and min(info.shape) >= 32 and "pos" not in info.name
    )


@cache
def _weights(known: tuple[Family, ...], gguf_name: str) -> frozenset[str]:
    return frozenset(f"{role.name}.weight" for family in known for role in family.roles if role.gguf == gguf_name)


def is_embedding(name: str) -> bool:
    return bool(names.EMBEDDING.search(name)) or name in _weights(families.FAMILIES, "token_embd")


def is_head(name: str) -> bool:
    return bool(names.HEAD.search(name)) or name in _weights(families.FAMILIES, "output")


def embedding_and_head(stored: Collection[str]) -> tuple[str | None, str | None]:
    return next(filter(is_embedding, stored), None), next(filter(is_head, stored), None)


def is_token_table(info: TensorInfo) -> bool:
    return len(info.shape) == 2 and (is_embedding(info.name) or is_head(info.name))


def is_expert(name: str) -> bool:
    return bool(_EXPERTS.search(name))


def has_stacked_experts(info: TensorInfo) -> bool:
    return len(info.shape) == 3 and is_expert(info.name)


def settings(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """The config under transformers' keys. Where a file has its own, a config beside it may be another model's."""
    if (own := checkpoint.files.settings) is not None:
        return own
    config = checkpoint.config
    spellings = [pair for family in families.FAMILIES for pair in family.settings.items()] + [*_META_SETTINGS.items()]
    return {**{usual: config[key] for key, usual in spellings if key in config}, **config}


def number(config: Mapping[str, Any], key: str) -> int | None:
    value = config.get(key)
    return value if type(value) is int and value > 0 else None
