"""Where each attention head lies in a projection."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from inspector.checkpoint.tensor import TensorInfo
from inspector.core import words
from inspector.errors import UsageError
from inspector.models.head_geometry import Geometry, geometry

_ROLES = {
    **dict.fromkeys(("q_proj", "query", "query_proj", "q", "wq", "q_lin", "q_attn", "q_b_proj", "q_b", "wq_b"), "Q"),
    **dict.fromkeys(("k_proj", "key", "key_proj", "k", "wk", "k_lin", "k_b"), "K"),
    **dict.fromkeys(("v_proj", "value", "value_proj", "v", "wv", "v_lin", "v_b"), "V"),
    **dict.fromkeys(("o_proj", "out_proj", "o", "wo", "Wo", "out_lin", "c_proj", "proj", "dense", "output"), "O"),
    **dict.fromkeys(("projection", "projection_layer"), "O"),
    **dict.fromkeys(("qkv_proj", "qkv", "c_attn", "in_proj", "Wqkv", "W_pack", "query_key_value", "wqkv"), "QKV"),
    **dict.fromkeys(("kv_b_proj", "kv_b", "wkv_b"), "KV"),
}
_PROJECTION = re.compile(
    r"(?P<block>.*?(attn|[aA]ttention|mixer(?=\.[qkvo]_proj)))[._]((self|attention|output|attn)\.)?"
    rf"(?P<module>{'|'.join(_ROLES)})[._](?P<kind>weight|bias)"
)
_LATENT = re.compile(r"(attn|attention)[._]w?(q|kv)_a(_|\.)")
# The module's name does not settle the order of fused rows: Phi-3, MiniMax and CodeGen each have a `qkv_proj`.
_FUSED = {
    **dict.fromkeys(("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "qwen", "mpt", "dbrx"), "apart"),
    **dict.fromkeys(("phi3", "phi3_v", "phi4mm", "phi4_multimodal", "modernbert", "nomic_bert", "chatglm"), "apart"),
    **dict.fromkeys(("bloom", "gpt_neox", "gpt_neox_japanese", "persimmon", "falcon", "gpt_bigcode"), "grouped"),
    **dict.fromkeys(("internlm2", "deberta", "minimax"), "grouped"),
    "codegen": "quarters",
}
_ALWAYS_APART = re.compile(r"(\.qkv\.|attn_qkv\.|\.W_pack\.|\.in_proj_)(weight|bias)$")
_GATED = ("qwen3_next", "qwen3_5", "qwen3next", "qwen35")
_CONV1D = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")

Sibling = Callable[[str], TensorInfo | None]


class Head(NamedTuple):
    """`is_shared` marks a K or V head that serves several query heads, and is numbered among its own kind."""

    role: str
    number: int
    is_shared: bool
    size: int

    @property
    def label(self) -> str:
        return f"{self.role} head {self.number}"


@dataclass(frozen=True)
class Projection:
    """Along `axis` lie the `heads`, one after the other. `block` names the attention that it is part of.

    Unless it `is_certain`, the order of Q, K and V is only the usual one for a module of that name.
    """

    block: str
    axis: int
    heads: tuple[Head, ...]
    is_certain: bool = True

    @property
    def spans(self) -> list[range]:
        ends = accumulate(head.size for head in self.heads)
        return [range(end - head.size, end) for head, end in zip(self.heads, ends, strict=True)]


def projection(info: TensorInfo, config: Mapping[str, Any], sibling: Sibling) -> Projection | None:
    """None unless the name, the shape and the config all agree."""
    try:
        return _projection(info, config, sibling)
    except UsageError:
        return None


def require(info: TensorInfo, config: Mapping[str, Any], sibling: Sibling) -> Projection:
    """Says why, where the heads cannot be told for certain."""
    try:
        found = _projection(info, config, sibling)
        if not found.is_certain:
            model_type = config.get("model_type", "a model without a type")
            raise UsageError(f"the order of Q, K and V in it is not known for {model_type}")
    except UsageError as reason:
        raise UsageError(f"Cannot tell the heads of {info.name}: {reason}. Ask for its rows or columns.") from None
    return found


def _projection(info: TensorInfo, config: Mapping[str, Any], sibling: Sibling) -> Projection:
    if _LATENT.search(info.name):
        raise UsageError("it makes the latent vector, which all heads share")
    if not (match := _PROJECTION.fullmatch(info.name)):
        raise UsageError("its name is not that of a Q, K, V or output projection of attention")
    module, role = match["module"], _ROLES[match["module"]]
    model_type = str(config.get("model_type"))
    if "linear_attn" in info.name or (role == "QKV" and model_type.startswith(_GATED) and "visual" not in info.name):
        raise UsageError("it belongs to linear attention, whose heads are laid out otherwise")
    if (role, match["kind"]) == ("O", "bias"):
        raise UsageError("this bias is added after the heads are summed")
    sizes = geometry(info.name, config)
    if module in ("k_b", "v_b") and len(info.shape) == 3 and info.shape[0] == sizes.heads:
        return Projection(match["block"], 0, tuple(Head(role, n, False, 1) for n in range(sizes.heads)))
    if len(info.shape) != (2 if match["kind"] == "weight" else 1):
        raise UsageError(f"a {match['kind']} of shape {words.shape(info.shape)} has no known layout")

    def beside(other: str) -> TensorInfo | None:
        return sibling(f"{info.name[: match.start('module')]}{other}.weight")

    order = "apart" if _ALWAYS_APART.search(info.name) else _FUSED.get(model_type)
    usual = "grouped" if module in ("query_key_value", "wqkv") else "apart"
    is_gated = model_type.startswith(_GATED) and config.get("attn_output_gate", True)
    heads = tuple(_fused(sizes, order or usual) if role == "QKV" else _single(role, sizes, is_gated))
    is_conv1d = module in ("c_attn", "c_proj", "q_attn") and _is_conv1d(info, beside("c_attn"), model_type)
    axis = int((role == "O") != is_conv1d) if len(info.shape) == 2 else 0
    if (length := sum(head.size for head in heads)) != info.shape[axis]:
        lines = "columns" if axis else "rows"
        raise UsageError(f"the config's heads take {length:,} {lines}, and it has {info.shape[axis]:,}")
    # In some models a layer has heads of its own size, and fewer but longer ones may add up to the same.
    queries = beside(module.replace(role.lower(), "q", 1)) if module in ("k_proj", "v_proj", "k", "v") else None
    if queries and queries.shape[:1] != (sizes.heads * sizes.key * (2 if is_gated else 1),):
        raise UsageError(f"{queries.name} does not have the config's heads, so this layer has others")
    return Projection(match["block"], axis, heads, role != "QKV" or order is not None)


def _is_conv1d(info: TensorInfo, fused: TensorInfo | None, model_type: str) -> bool:
    """GPT-2 stores [in, out], but its ports and quantisers do not. A square matrix goes by the fused one beside it."""
    if fused and len(fused.shape) == 2 and fused.shape[0] != fused.shape[1] and bool(fused.scheme) == bool(info.scheme):
        return fused.shape[0] < fused.shape[1]
    return model_type in _CONV1D and not info.scheme


def _of(role: str, sizes: Geometry) -> list[Head]:
    count = sizes.kv_heads if role in "KV" else sizes.heads
    size = sizes.value if role in "VO" else sizes.key
    return [Head(role, number, count < sizes.heads, size) for number in range(count)]


def _single(role: str, sizes: Geometry, is_gated: bool) -> Iterator[Head]:
    if role == "KV":
        # The rotated part of a key is shared by all heads, and is not made here.
        for number in range(sizes.heads):
            yield from (Head("K", number, False, sizes.key - sizes.rotated), Head("V", number, False, sizes.value))
        return
    for head in _of(role, sizes):
        yield head
        if is_gated and role == "Q":
            yield head._replace(role="gate")


def _fused(sizes: Geometry, order: str) -> list[Head]:
    heads = [head for role in "QKV" for head in _of(role, sizes)]
    if order == "grouped":
        # Each KV head follows its queries.
        heads.sort(key=lambda head: head.number * sizes.kv_heads // sizes.heads if head.role == "Q" else head.number)
    elif order == "quarters":
        heads.sort(key=lambda head: (head.number * 4 // sizes.heads, "QVK".index(head.role)))
    return heads


def is_fused(name: str) -> bool:
    """Whether it holds, or adapts, several of attention's projections in one matrix."""
    return any(len(_ROLES.get(part, "")) > 1 for part in name.removesuffix("_weight").split("."))
