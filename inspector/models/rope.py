"""Rotary position settings under one set of keys, whichever of transformers' spellings they came in."""

import math
from collections.abc import Mapping
from typing import Any, TypeGuard

CONFIG_KEYS = ("rope_theta", "rope_scaling", "rope_parameters", "rope_local_base_freq", "partial_rotary_factor")
ORIGINAL_LENGTH = "original_max_position_embeddings"
SLIDING = "sliding_attention."
_MOST_DIMENSIONS = 8192
_OLD_TYPES = {"su": "longrope", "mrope": "default"}
_READ_BY_TYPE = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor", "alpha"),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", ORIGINAL_LENGTH),
    "longrope": ("long_factor", "short_factor", "long_mscale", "short_mscale", "attention_factor", ORIGINAL_LENGTH),
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", "truncate", "mscale_all_dim", ORIGINAL_LENGTH),
}
_SCALING_KEYS = {"mscale", "finetuned", *(key for keys in _READ_BY_TYPE.values() for key in keys)}


def is_positive(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < 1e300


def settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """`rope_theta`, `rope_type`, `rope_scaling.factor` and so on. Those of other kinds of layer have a prefix."""
    scaling, parameters = (_mapping(config.get(key)) for key in ("rope_scaling", "rope_parameters"))
    if not (scaling or parameters or config.get("rope_theta")):
        return {}
    by_layer = {kind: each for kind, each in (parameters or scaling).items() if isinstance(each, dict)}
    if not by_layer:
        by_layer["full_attention"] = scaling or parameters
    elif parameters and scaling:
        by_layer["full_attention"] = by_layer.get("full_attention", {}) | scaling
    if local_base := config.get("rope_local_base_freq"):
        by_layer["sliding_attention"] = {"rope_theta": local_base} | by_layer.get("sliding_attention", {})
    return {
        key if kind == "full_attention" else f"{kind}.{key}": value
        for kind, given in by_layer.items()
        for key, value in _of_one_kind(given, config).items()
    }


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _of_one_kind(given: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    own = {key: value for key, value in given.items() if value is not None}
    old_spelling = own.pop("type", "default")
    kind = str(own.pop("rope_type", old_spelling))
    kind = "longrope" if kind == "yarn" and "long_factor" in own else _OLD_TYPES.get(kind, kind)
    if kind == "linear" and own.get("factor") == 1:
        kind = "default"
    found = {
        "rope_theta": own.pop("rope_theta", config.get("rope_theta")),
        "partial_rotary_factor": own.pop("partial_rotary_factor", config.get("partial_rotary_factor") or 1.0),
        "rope_type": kind,
    }
    if kind in _READ_BY_TYPE:
        own = _with_defaults(kind, own, config)
        own = {key: value for key, value in own.items() if key in _READ_BY_TYPE[kind] or key not in _SCALING_KEYS}
    return found | {f"rope_scaling.{key}": value for key, value in own.items()}


def _with_defaults(kind: str, own: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    length = config.get("max_position_embeddings")
    original = config.get(ORIGINAL_LENGTH) or own.get(ORIGINAL_LENGTH, length)
    defaults: dict[str, Any] = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "mscale_all_dim": 0}
    if is_positive(length) and is_positive(original):
        defaults["factor"] = length / original
    factor = own.get("factor", defaults.get("factor"))
    if kind == "yarn" and is_positive(factor):
        defaults["attention_factor"] = yarn_attention(factor, own.get("mscale"), own.get("mscale_all_dim"))
    if kind == "longrope" and is_positive(factor) and is_positive(original) and original > 1:
        defaults["attention_factor"] = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
    return {**defaults, **own, ORIGINAL_LENGTH: original}


def yarn_attention(factor: float, mscale: object = None, mscale_all_dim: object = None) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if is_positive(mscale) and is_positive(mscale_all_dim):
        return (1 + mscale * growth) / (1 + mscale_all_dim * growth)
    return 1 + growth


def llama3_divisors(found: Mapping[str, Any], dimensions: object) -> list[float] | None:
    """By how much Llama 3 slows each frequency, which is what a GGUF stores. None if the numbers make no sense."""
    numbers = [found.get("rope_theta"), dimensions, *(found.get(f"rope_scaling.{k}") for k in _READ_BY_TYPE["llama3"])]
    if not all(map(is_positive, numbers)):
        return None
    base, width, factor, low, high, original = filter(is_positive, numbers)
    if width > _MOST_DIMENSIONS:
        return None

    def divisor(dimension: int) -> float:
        turns = original * base ** (-dimension / width) / (2 * math.pi)
        if turns >= high:
            return 1.0
        kept = (turns - low) / (high - low) if turns > low else 0.0
        return 1 / (kept + (1 - kept) / factor)

    return [divisor(dimension) for dimension in range(0, int(width), 2)]
