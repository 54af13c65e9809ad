"""A model's quantisation settings, wherever its maker's tool put them."""

from collections.abc import Callable, Mapping
from typing import Any

_SIDE_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
_KEYS = ("quantization_config", "compression_config", "quantization")
PLACES = tuple((*holder, key) for holder in ((), ("text_config",)) for key in _KEYS)
"""Where in config.json the settings may stand."""


def quantisation_config(document: Callable[[str], Mapping[str, Any]]) -> Mapping[str, Any]:
    """`document` reads a JSON file beside the weights, and is empty for one that is absent."""
    config: Mapping[str, Any] = _with_whole_numbers(_find(document))
    return config


def _find(document: Callable[[str], Mapping[str, Any]]) -> Mapping[str, Any]:
    main = document("config.json") or document("params.json")
    for holder in (main, main.get("text_config")):
        for key in _KEYS:
            if isinstance(holder, dict) and isinstance(found := holder.get(key), dict) and found:
                return {"quant_method": "modelopt", **found} if "quant_algo" in found else found
    for name, method in _SIDE_CONFIGS.items():
        if side := document(name):
            inner = side.get("quantization")
            older = {"group_size": side["q_group_size"]} if "q_group_size" in side else {}
            return {"quant_method": method, **older, **(inner if isinstance(inner, dict) else side)}
    return {}


def _with_whole_numbers(value: Any) -> Any:
    """Some tools write a block size as 128.0."""
    if isinstance(value, dict):
        return {key: _with_whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_whole_numbers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
