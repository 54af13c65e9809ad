"""What the names in a layer say about whose factors can cancel whose. Unknown names rule nothing out."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from inspector.core import names
from inspector.models import anatomy

_READERS = {
    "attention": re.compile(
        r"\.([qkv]_proj|qkv_proj|attn_(q|k|v|qkv)|w[qkv]|query|key|value|query_key_value)\.weight$"
    ),
    "mlp": re.compile(
        r"\.((gate|up|gate_up)_proj|ffn_(gate|up|gate_inp)|w[13]|fc1|dense_h_to_4h|gate|router)\.weight$"
    ),
}
_NORMS = {
    "attention": re.compile(r"\.(input_layernorm|attn_norm|attention_norm|ln_1|self_attn_layer_norm)\.weight$"),
    "mlp": re.compile(r"\.((post_attention|pre_feedforward)_layernorm|ffn_norm|ln_2|final_layer_norm)\.weight$"),
}
_HEADS = ("num_attention_heads", "num_heads", "n_heads", "n_head")
_BEFORE_A_CURVE = re.compile(r"\.([qk]_proj|attn_[qk]|w[qk]|query|key|gate_proj|ffn_gate|w1)\.weight$")
_OUTPUTS = re.compile(r"\.((o|out|down)_proj|attn_output|ffn_down|wo|w2|fc2|dense_4h_to_h)\.weight$")


def _role(patterns: dict[str, re.Pattern[str]], name: str) -> str | None:
    return next((role for role, pattern in patterns.items() if pattern.search(name)), None)


def layer_of(name: str) -> tuple[str, tuple[int, ...]]:
    counters = names.counters(name)[:1]
    return names.series_of(name).partition("*")[0] if counters else "", counters


def head_counts(config: Mapping[str, Any]) -> set[int]:
    """Of the model and of its parts, such as a vision tower. They decide which inputs share a row of V."""
    parts = [part for key, part in config.items() if key.endswith("_config") and isinstance(part, dict)]
    return {count for part in (config, *parts) for key in _HEADS if (count := anatomy.number(part, key))}


def norm_may_feed(norm: str, matrix: str, layer: Iterable[str]) -> bool:
    """Where attention and the MLP run side by side, one norm feeds both."""
    own, wanted = _role(_NORMS, norm), _role(_READERS, matrix)
    if own and _OUTPUTS.search(matrix):
        return False
    return not own or not wanted or own == wanted or not any(_role(_NORMS, name) == wanted for name in layer)


def rows_may_feed(source: str, matrix: str) -> bool:
    """A factor passes through V and the up projection unchanged, but not through a softmax or an activation."""
    if _BEFORE_A_CURVE.search(source) or _OUTPUTS.search(source) or _role(_READERS, matrix):
        return False
    return source != matrix and names.counters(source) == names.counters(matrix)


def read_the_same(one: str, other: str) -> bool:
    role = _role(_READERS, one)
    is_cross_attention = any("cross" in name or "encoder_attn" in name for name in (one, other))
    return role is not None and role == _role(_READERS, other) and not is_cross_attention
