"""What transformers builds for the commonest families, known without the seconds that importing it takes.

A blueprint answers only for an ordinary config and ordinary names. The rest is left to transformers itself.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from inspector.core.manifest import Shape
from inspector.models.fit import Fit

Config = Mapping[str, Any]
Tensors = Iterator[tuple[str, Shape]]

_HEAD = "lm_head.weight"
_MOST_REPEATS = 2048
_NOT_TEXT = re.compile(r"true|false|none|null|[-+]?\d*\.?\d+(e[-+]?\d+)?", re.IGNORECASE)
_ACTIVATIONS = ("silu", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu")
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
}
# transformers refuses a config in which one of these has another type.
_TYPES: Mapping[str, tuple[type, ...]] = {
    **dict.fromkeys(("tie_word_embeddings", "attention_bias", "mlp_bias", "use_cache", "use_sliding_window"), (bool,)),
    **dict.fromkeys(("rms_norm_eps", "layer_norm_epsilon", "initializer_range"), (float,)),
    **dict.fromkeys(("max_position_embeddings", "num_experts_per_tok", "max_window_layers"), (int,)),
    **dict.fromkeys(("bos_token_id", "pad_token_id", "sliding_window"), (int, type(None))),
    "eos_token_id": (int, list, type(None)),
    "rope_theta": (int, float),
}


@dataclass(frozen=True)
class Blueprint:
    """`tensors` gives those of the base model, embedding first. `classes` are that model and the one with a head.

    The config must give each of the `sizes`, unless it is among the `defaults`.
    """

    classes: tuple[str, str]
    prefix: str
    tensors: Callable[[Config], Tensors]
    sizes: tuple[str, ...]
    defaults: Config

    def fit(self, given: Config, shapes: Mapping[str, Shape]) -> Fit | None:
        config, model = {**self.defaults, **given}, given.get("architectures") or [self.classes[_HEAD in shapes]]
        if model not in ([each] for each in self.classes) or not _is_ordinary(config, self):
            return None
        # Either class loads the base model's names, with or without their prefix.
        prefix = self.prefix if any(name.startswith(self.prefix) for name in shapes) else ""
        wanted = {prefix + name: shape for name, shape in self.tensors(config)}
        embedding, has_head = next(iter(wanted)), model != [self.classes[0]]
        if has_head:
            wanted[_HEAD] = wanted[embedding]
        absent, tied = wanted.keys() - shapes.keys(), has_head and config["tie_word_embeddings"]
        stands_in = {name: other for name, other in ((_HEAD, embedding), (embedding, _HEAD)) if other not in absent}
        stored_as = {name: other for name, other in stands_in.items() if tied and name in absent}
        return Fit(
            model=self.classes[has_head],
            wanted=len(wanted),
            missing={name: wanted[name] for name in absent - stored_as.keys()},
            unexpected=tuple(shapes.keys() - wanted.keys()),
            mismatched={
                name: (shapes[name], shape) for name, shape in wanted.items() if shapes.get(name, shape) != shape
            },
            tied=((_HEAD, embedding),) if tied and not stored_as else (),
            stored_as=stored_as,
        )


def _is_ordinary(config: Config, blueprint: Blueprint) -> bool:
    def is_size(key: str) -> bool:
        may_be_unset = key in blueprint.defaults and blueprint.defaults[key] is None
        return (type(config.get(key)) is int and config[key] > 0) or (may_be_unset and config[key] is None)

    if not all(map(is_size, blueprint.sizes)) or any(
        type(config[key]) not in types for key, types in _TYPES.items() if key in config
    ):
        return False
    layers, heads, hidden = (
        next(config[key] for key in keys if key in blueprint.sizes)
        for keys in (("num_hidden_layers", "n_layer"), ("num_attention_heads", "n_head"), ("hidden_size", "n_embd"))
    )
    kinds = config.get("layer_types") or ["full_attention"] * min(layers, _MOST_REPEATS)
    experts = max((config[key] for key in blueprint.sizes if key.endswith("_experts")), default=0)
    return (
        max(layers, experts) <= _MOST_REPEATS
        and hidden % heads == 0
        and (config.get("head_dim") or 2) % 2 == 0
        and abs(config.get("pad_token_id") or 0) < config["vocab_size"]
        and isinstance(kinds, list)
        and len(kinds) == layers
        and all(kind in ("full_attention", "sliding_attention") for kind in kinds)
        and all(config[key] in _ACTIVATIONS for key in ("hidden_act", "activation_function") if key in config)
        and config.get("hidden_activation") in (None, *_ACTIVATIONS)
        and all(config.get(key) in (None, "float32", "float16", "bfloat16") for key in ("dtype", "torch_dtype"))
        and all(_is_ordinary_rope(config.get(key)) for key in ("rope_scaling", "rope_parameters"))
        and not config.get("add_cross_attention")
        and isinstance(labels := config.get("id2label") or {}, dict)
        and all(key.isdecimal() for key in labels)
        and not any(isinstance(value, str) and _NOT_TEXT.fullmatch(value) for value in config.values())
    )


def _is_ordinary_rope(rope: Any) -> bool:
    if not isinstance(rope, dict):
        return rope is None
    if rope and all(isinstance(each, dict) for each in rope.values()):
        return all(map(_is_ordinary_rope, rope.values()))
    needed = _ROPE_KEYS.get(str(rope.get("rope_type", rope.get("type", "default"))))
    numbers = (*(needed or ()), *rope.keys() & {"rope_theta", "partial_rotary_factor"})
    return needed is not None and all(type(rope.get(key)) in (int, float) for key in numbers)
