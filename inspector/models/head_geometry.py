"""How many attention heads a config gives a layer, and how long they are."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core import names
from inspector.errors import UsageError
from inspector.models import anatomy, config_settings

_HEADS = ("num_attention_heads", "num_heads", "n_heads", "n_head", "attention_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "multi_query_group_num", "kv_n_heads")
_WIDTHS = ("hidden_size", "hidden_sizes", "d_model", "n_embd", "n_embed", "dim")
_MULTI_QUERY = ("falcon", "gpt_bigcode")
_MOST_HEADS, _MOST_STAGES = 4096, 8
_TOWER = re.compile("vision|visual|image_embed|audio|qformer|perceiver|resampler|connector|projector")
_GGUF_KEYS = {
    "v_head_dim": ("attention.value_length_mla", "attention.value_length"),
    "head_dim": ("attention.key_length_mla",),
    "kv_lora_rank": ("attention.kv_lora_rank",),
    "qk_rope_head_dim": ("rope.dimension_count",),
}


class Geometry(NamedTuple):
    """`key` is the length of a Q or K head. In latent attention, `rotated` of that is shared by all K heads."""

    heads: int
    kv_heads: int
    key: int
    value: int
    rotated: int = 0


def settings(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """The config, with what only a GGUF's metadata says of its heads."""
    config = dict(anatomy.settings(checkpoint))
    metadata = checkpoint.files.manifests[0].metadata if checkpoint.files.settings else {}
    for usual, keys in _GGUF_KEYS.items():
        if own := [key for each in keys if (key := f"{config.get('model_type')}.{each}") in metadata]:
            config[usual] = metadata[own[0]]
    return config


def geometry(name: str, whole: Mapping[str, Any]) -> Geometry:
    config = _tower_of(name, whole)
    if isinstance(attention := config.get("attn_config"), dict):
        config = {**attention, **config}

    def first(*keys: str) -> int:
        return next(filter(None, (_in_layer(config.get(key), name) for key in keys)), 0)

    side = "decoder" if "decoder" in name else "encoder"
    count = first(f"{side}_attention_heads", f"{side}_num_attention_heads", *_HEADS)
    if not 0 < count <= _MOST_HEADS:
        raise UsageError("no config says how many heads there are")
    width = first(*(["embed_dim"] if "visual" in name else []), *_WIDTHS)
    if "window_size" in config and "depths" in config and (stages := names.counters(name)) and stages[0] < _MOST_STAGES:
        width = first("embed_dim") << stages[0]  # Swin doubles it at each stage.
    size = first("head_dim", "d_kv", "kv_channels", "attention_head_size") or width // count
    shared, rotated = _kv_heads(config, count, first(f"{side}_num_key_value_heads", *_KV_HEADS)), 0
    if first("kv_lora_rank"):
        shared, rotated = count, first("qk_rope_head_dim")
        size = plain + rotated if (plain := first("qk_nope_head_dim")) else size
    if size <= rotated or count % shared:
        raise UsageError("the config's numbers of heads and their size do not fit together")
    return Geometry(count, shared, size, first("v_head_dim") or size, rotated)


def _kv_heads(config: Mapping[str, Any], count: int, stated: int) -> int:
    model_type = config.get("model_type")
    if config.get("new_decoder_architecture"):
        return stated or count
    # These have one unless their config says otherwise. The same families' GGUFs state the number instead.
    by_default = model_type in _MULTI_QUERY and "num_key_value_heads" not in config
    if config.get("multi_query", by_default) is True:
        return 1
    return count if model_type in _MULTI_QUERY and "multi_query" in config else stated or count


def _in_layer(value: object, name: str) -> int:
    if isinstance(value, list | tuple) and (numbers := names.counters(name)) and numbers[0] < len(value):
        value = value[numbers[0]]
    return value if type(value) is int and value > 0 else 0


def _tower_of(name: str, config: Mapping[str, Any]) -> Mapping[str, Any]:
    side = name.removeprefix("model.").partition(".")[0]
    if side in ("encoder", "decoder") and isinstance(own := config.get(side), dict):
        return own
    if not (towers := _TOWER.findall(name)):
        return config_settings.text_part(config)
    tower = towers[-1].replace("visual", "vision").replace("image_embed", "vision")
    if isinstance(own := config.get(f"{tower}_config"), dict):
        return own
    if tower in str(config.get("model_type")):
        return config
    raise UsageError(f"the config has no `{tower}_config` to say how many heads that part has")
