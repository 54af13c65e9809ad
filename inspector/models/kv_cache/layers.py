"""What one layer keeps for the tokens that it has seen."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from inspector.models.llama_cpp.gguf_keys import MOST_LAYERS

Kind = Literal["full attention", "sliding window", "latent attention", "recurrent", "no cache of its own"]


class Layer(NamedTuple):
    """It keeps `width` values, keys and values together, for each of `tokens`."""

    kind: Kind
    width: int = 0
    tokens: int = 0


class UnknownCacheError(Exception):
    """Says why the headers do not decide the size of the cache."""


def size(settings: Mapping[str, Any], *keys: str, default: int | None = None) -> int:
    """The first of `keys` that is given."""
    value = next((settings[key] for key in keys if settings.get(key) is not None), default)
    if type(value) is not int or not 0 < value < 1 << 40:
        raise UnknownCacheError(f"its settings have no usable {keys[0]}")
    return value


def depth(settings: Mapping[str, Any], *keys: str) -> int:
    if (count := size(settings, *keys)) > MOST_LAYERS:
        raise UnknownCacheError(f"it claims more than {MOST_LAYERS} layers")
    return count
