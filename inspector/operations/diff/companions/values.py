"""Whether two settings are the same, and how to say that they are not."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from inspector.core import words
from inspector.core.findings import Finding, Rule
from inspector.models import rope
from inspector.models.text.tokenizer import quoted
from inspector.operations.check.result import Checked, skipped
from inspector.operations.diff.result import ConfigChange

SETTING_DIFFERS = Rule(
    "setting-differs",
    "error",
    "settings",
    "A setting that the model runs with differs, defaults included. A warning where B only allows a longer context.",
    "The same tensors then compute something else.",
    "Correct it or convert again; if that is intended, compare with --weights-only.",
)
SETTING_UNKNOWN = Rule(
    "setting-unknown",
    "warning",
    "settings",
    "One side gives a setting, and what the other uses instead is not known.",
    "The default is in code that is not run here, and may be another value.",
    "See whether the model's code has that value as its default.",
)

Outcome = Finding | Checked | ConfigChange
CONTEXT = "max_position_embeddings"
_F32_ROUNDING = 1e-5
_MOST_FINDINGS = 30
_TITLES = {
    "rope_theta": "The RoPE base",
    "rope_type": "The RoPE scaling",
    "rope_freqs": "The RoPE scaling of each frequency",
    "sliding_window": "The sliding window",
    "num_experts_per_tok": "The number of experts in use",
    "eos_token_id": "The end of generation",
    CONTEXT: "The context length",
    **dict.fromkeys(("norm_eps", "rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon"), "The norm epsilon"),
}


@dataclass(frozen=True)
class Settings:
    """Of one side. `consumer` supplies the `values` that are `defaulted`; `origins` are their keys in the file."""

    label: str
    consumer: str
    values: Mapping[str, Any]
    defaulted: Collection[str] = ()
    origins: Mapping[str, str] = field(default_factory=dict)

    def written(self, key: str) -> Any:
        return None if key in self.defaulted else self.values.get(key)

    def said(self, key: str, value: str) -> str:
        origin = self.origins.get(key)
        if key in self.defaulted:
            cause = f", as {origin} is absent" if origin else ""
            return f"{value} in {self.label} (the default of {self.consumer}{cause})"
        return f"{value} in {self.label}" + (f" ({origin})" if origin and origin != key else "")


def same(a: Any, b: Any) -> bool:
    """A GGUF stores its numbers in 32 bits."""
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, int | float) and isinstance(b, int | float) and float in (type(a), type(b)):
        return repr(a) == repr(b) or (max(abs(a), abs(b)) < 1e300 and math.isclose(a, b, rel_tol=_F32_ROUNDING))
    return bool(a == b)


def shown(value: Any) -> str:
    if value is None:
        return "none"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return f"{int(value):,}" if abs(value) < 1e15 and value == int(value) else words.number(value)
    if isinstance(value, list):
        return f"[{words.some([shown(each) for each in value], 6)}]"
    return quoted(str(value), 80)


def fact(key: str, a: Settings, b: Settings) -> str:
    first, second, name = a.values.get(key), b.values.get(key), key[:100]
    subject = f"{_TITLES[key]} ({name})" if key in _TITLES else name
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second) > 6:
        place = next((n for n, pair in enumerate(zip(first, second, strict=True)) if not same(*pair)), 0)
        subject, first, second = f"{subject}, at index {place},", first[place], second[place]
    return f"{subject} is {a.said(key, shown(first))}, and {b.said(key, shown(second))}."


def differing(a: Settings, b: Settings, keys: Collection[str]) -> list[str]:
    """Without those that only follow from another, as all the numbers of another kind of RoPE scaling do."""
    found = [key for key in sorted(keys) if not same(a.values.get(key), b.values.get(key))]
    rescaled = tuple(key.removesuffix("rope_type") + "rope_scaling." for key in found if key.endswith("rope_type"))
    implied = ("head_dim",) if {"hidden_size", "num_attention_heads"}.intersection(found) else ()
    return [key for key in found if not key.startswith((*rescaled, *implied))]


def change(key: str, a: Settings, b: Settings) -> ConfigChange:
    return ConfigChange(key, _unrounded(a.written(key)), _unrounded(b.written(key)))


def _unrounded(value: Any) -> Any:
    """0.00001, and not the nearest float of 32 bits."""
    return float(f"{value:.7g}") if isinstance(value, float) else value


def report(keys: list[str], a: Settings, b: Settings, unknown: Collection[str] = ()) -> Iterator[Outcome]:
    """For the `unknown` keys, the side that lacks one may have the same value as its default."""
    yield from (change(key, a, b) for key in keys)
    for key in sorted(keys, key=unknown.__contains__)[:_MOST_FINDINGS]:
        first, second = a.values.get(key), b.values.get(key)
        if key in unknown:
            giver = a if key in a.values else b
            yield SETTING_UNKNOWN.found(f"Only {giver.label} gives {key[:100]}, as {shown(giver.values[key])}.")
        elif key == CONTEXT and _only_allows_more(first, second, b):
            yield SETTING_DIFFERS.found(fact(key, a, b), severity="warning", remedy="Texts that fit both run alike.")
        else:
            yield SETTING_DIFFERS.found(fact(key, a, b))
    if lacking := [key[:100] for key in keys if key in unknown]:
        yield skipped("settings", f"the default of {words.some(lacking)} is not known")


def _only_allows_more(first: Any, second: Any, b: Settings) -> bool:
    is_longer = rope.is_positive(first) and rope.is_positive(second) and second > first
    return is_longer and b.values.get("rope_type") != "dynamic"
