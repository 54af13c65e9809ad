"""Where each attention head lies in a projection."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from inspector.checkpoint.tensor import TensorInfo
from inspector.models import anatomy, families

_ROLES = {
    **dict.fromkeys(("q_proj", "query", "q", "wq", "q_lin"), "Q"),
    **dict.fromkeys(("k_proj", "key", "k", "wk", "k_lin"), "K"),
    **dict.fromkeys(("v_proj", "value", "v", "wv", "v_lin"), "V"),
    **dict.fromkeys(("o_proj", "out_proj", "o", "wo", "out_lin", "c_proj", "proj", "dense", "output"), "O"),
    **dict.fromkeys(("qkv_proj", "qkv", "c_attn", "in_proj", "Wqkv", "W_pack", "query_key_value", "wqkv"), "QKV"),
}
_PROJECTION = re.compile(
    rf"(?P<block>.*?(attn|[aA]ttention))[._]((self|attention|output)\.)?(?P<module>{'|'.join(_ROLES)})[._]weight"
)
_HEAD_COUNTS = ("num_attention_heads", "num_heads", "n_heads", "n_head")
_MOST_HEADS = 4096


class Head(NamedTuple):
    """`is_shared` marks a K or V head that serves several query heads, and is numbered among its own kind."""

    role: str
    number: int
    is_shared: bool


@dataclass(frozen=True)
class Projection:
    """Along `axis` lie the `heads`, each `size` long. `block` names the attention that it is part of."""

    block: str
    axis: int
    size: int
    heads: tuple[Head, ...]


def projection(info: TensorInfo, config: Mapping[str, Any]) -> Projection | None:
    """None unless the name, the shape and the config all agree."""
    if len(info.shape) != 2 or not (match := _PROJECTION.fullmatch(info.name)):
        return None
    module, model_type = match["module"], config.get("model_type")
    role = _ROLES[module]
    count, shared, size = _geometry(info.name, config)
    # CodeGen shuffles its fused rows for model parallelism.
    if not size or not shared <= count <= _MOST_HEADS or (role, model_type) == ("QKV", "codegen"):
        return None

    def heads_of(part: str) -> list[Head]:
        return [Head(part, n, part in "KV" and shared < count) for n in range(shared if part in "KV" else count)]

    heads = [head for part in role for head in heads_of(part)]
    if module in ("query_key_value", "wqkv") and model_type != "chatglm":
        # These keep each KV head together with its queries.
        heads.sort(key=lambda head: head.number * shared // count if head.role == "Q" else head.number)
    is_conv1d = module.startswith("c_") and any(each.transposed for each in families.of(model_type).roles)
    axis = int((role == "O") != (is_conv1d and not info.scheme))
    return Projection(match["block"], axis, size, tuple(heads)) if info.shape[axis] == size * len(heads) else None


def _geometry(name: str, config: Mapping[str, Any]) -> tuple[int, int, int]:
    """Heads, KV heads and the size of one, in the tower that holds `name`. Zero where unknown."""
    tower = "vision" if re.search("vision|visual", name) else "audio" if "audio" in name else "text"
    if isinstance(inner := config.get(f"{tower}_config"), dict):
        config = inner

    def first(*keys: str) -> int:
        return next(filter(None, (anatomy.number(config, key) for key in keys)), 0)

    count = first(f"{'decoder' if 'decoder' in name else 'encoder'}_attention_heads", *_HEAD_COUNTS)
    has_one_kv = config.get("multi_query") is True and not config.get("new_decoder_architecture")
    shared = 1 if has_one_kv else first("num_key_value_heads", "num_kv_heads", "multi_query_group_num") or count
    return count, shared, count and (first("head_dim", "d_kv") or first("hidden_size", "d_model") // count)
