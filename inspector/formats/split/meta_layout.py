"""How each tensor of a Llama is cut over its ranks."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from inspector.core.manifest import Entry, Piece, Shape
from inspector.formats.split import joining

_MOST_RANKS = 100
_LAYER = r"layers\.\d+\."
_ROWS = re.compile(
    rf"output\.(weight|bias)|{_LAYER}(attention\.wq|feed_forward\.(w1|w3|w_in_shared_FD|w_swiglu_FD))\.(weight|bias)"
    r"|vision_projection\.weight|vision_embeddings\..*\.((attn\.w[qkv]|mlp\.c_fc)\.(weight|bias)|conv1\._linear\.weight)"
)
_COLUMNS = re.compile(
    rf"{_LAYER}(attention\.wo\.weight|feed_forward\.((w2|w_out_shared_DF)\.weight|mlp\.fc2_weight))"
    rf"|{_LAYER}feed_forward\.experts\.moe_w_(in|swiglu)_eD_F|vision_embeddings\..*\.(attn\.wo|mlp\.c_proj)\.weight"
)
_COPIED = re.compile(
    rf"norm\.weight|rope\.freqs|{_LAYER}((attention|ffn)_norm\.weight|attention\.inner_attention\.rope\.freqs"
    r"|(attention\.wqkv|feed_forward\.mlp)\.layer_norm_weight|feed_forward\.(norm\.weight|router_DE))"
    r"|vision_embeddings\..*\.(ln_\w+\.(weight|bias)|(attn\.wo|mlp\.c_proj)\.bias|class_embedding|positional_embedding_vlm)"
)
_KEYS_AND_VALUES = re.compile(rf"{_LAYER}attention\.w[kv]\.(weight|bias)")
_FUSED_ATTENTION = re.compile(rf"{_LAYER}attention\.wqkv\.weight")
_FUSED_GATE = re.compile(rf"{_LAYER}feed_forward\.mlp\.fc1_weight")
_EXPERTS_OUT = re.compile(rf"{_LAYER}feed_forward\.experts\.moe_w_out_eF_D")


class Cut(NamedTuple):
    """`copies` neighbouring ranks hold the same part.

    A part with `blocks` is several stacked matrices with that many rows each, and each of them is cut by itself.
    """

    axis: int = 0
    copies: int = 1
    blocks: tuple[int, ...] = ()


@dataclass(frozen=True)
class Model:
    """What one rank's shapes and `params.json` show. `ranks` is 0 where the shapes are not a Llama's."""

    ranks: int = 0
    width: int = 0
    heads: int = 0
    key_heads: int = 0
    experts: int = 0

    @classmethod
    def of(cls, shapes: Mapping[str, Shape], params: Mapping[str, Any]) -> "Model":
        """The attention's output is square in every Llama, so a rank's share of it gives the number of ranks."""
        match shapes.get("layers.0.attention.wo.weight"):
            case (width, share) if share and not width % share and 0 < width // share <= _MOST_RANKS:
                heads, head_size = _count(params, "n_heads"), _count(params, "head_dim")
                # Other makers use these names for models whose heads do not add up to their width.
                inner = heads * head_size or width
                if not inner % share and inner // share <= _MOST_RANKS:
                    experts = _count(params.get("moe_args"), "num_experts")
                    return cls(inner // share, width, heads, _count(params, "n_kv_heads") or heads, experts)
        return cls()

    def cut(self, name: str, shape: Shape) -> Cut | None:
        """None where it is not known."""
        if _COPIED.fullmatch(name) or self.ranks == 1:
            return Cut(copies=self.ranks)
        if shape and _ROWS.fullmatch(name):
            return Cut(0)
        if shape and is_key_or_value(name):
            return self._keys(shape[0])
        if len(shape) != 2:
            return None
        rows, columns = shape
        if _COLUMNS.fullmatch(name):
            return Cut(1)
        if name == "tok_embeddings.weight":
            # Llama 1 and 2 cut each vector, and later ones the vocabulary.
            return Cut(0) if columns == self.width else Cut(1) if columns * self.ranks == self.width else None
        if _FUSED_ATTENTION.fullmatch(name):
            queries = self.width // self.ranks
            keys, odd = divmod(rows - queries, 2)
            return Cut(blocks=(queries, keys, keys)) if keys > 0 and not odd and self._keys(keys) == Cut(0) else None
        count = 2 if _FUSED_GATE.fullmatch(name) else self.experts if _EXPERTS_OUT.fullmatch(name) else 0
        return Cut(blocks=(rows // count,) * count) if 0 < count <= min(rows, 4096) and not rows % count else None

    def _keys(self, rows: int) -> Cut | None:
        """With more ranks than key heads, neighbouring ranks have the same head."""
        if not self.heads or self.key_heads >= self.ranks:
            return Cut(0)
        copies, rest = divmod(self.ranks, self.key_heads)
        if rows * self.ranks * self.heads == self.width * self.key_heads:
            return Cut(0)
        return Cut(0, copies) if not rest and rows * self.heads == self.width else None


def is_key_or_value(name: str) -> bool:
    return bool(_KEYS_AND_VALUES.fullmatch(name))


def _count(settings: Any, key: str) -> int:
    value = settings.get(key) if isinstance(settings, Mapping) else None
    return value if type(value) is int and value > 0 else 0


def joined(parts: Sequence[Entry], cut: Cut, file: str) -> Entry:
    """The parts are alike in name, type and shape."""
    first = parts[0]
    if len(parts) == 1:
        return first
    shape = tuple(length * (len(parts) if axis == cut.axis else 1) for axis, length in enumerate(first.shape))
    pieces, start = [], 0
    for length in cut.blocks or (first.shape[cut.axis],):
        for rank, part in enumerate(parts):
            origin = tuple(start * len(parts) + rank * length if axis == cut.axis else 0 for axis in range(len(shape)))
            pieces.append(Piece(origin, _rows(part, start, length) if cut.blocks else part))
        start += length
    return joining.joined(first.name, first.dtype, shape, pieces, file)


def _rows(matrix: Entry, start: int, count: int) -> Entry:
    columns, nbytes = matrix.shape[1], matrix.dtype.nbytes
    stride = matrix.strides[0] if matrix.strides else columns
    return matrix._replace(
        shape=(count, columns), offset=matrix.offset + nbytes(start * stride), nbytes=nbytes(count * columns)
    )
