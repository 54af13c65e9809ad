"""Repeats on the original's tensors what MLX's converters do, where the shapes show that they have."""

import re
from dataclasses import replace

import numpy as np

from inspector.core.views import Mapped
from inspector.operations.diff.matching.kernel_axes import Reordered
from inspector.operations.diff.matching.side import Side
from inspector.operations.diff.operand import Operand
from inspector.operations.diff.values.rearranged import Grouped

_CHANNELS_LAST, _SPLIT = "MLX's order of a kernel's axes", "kv_b split into K and V"
_KERNEL = re.compile(r"(conv\w*(\.\d+)?|patch_embed\w*(\.proj\w*)?)\.weight$")
_ADDS_ONE = ("qwen3_next", "qwen3_5")
_NORM_LESS_ONE = re.compile(r"(\.input_layernorm|\.post_attention_layernorm|model\.norm|\.[qk]_norm)\.weight$")
_MTP = re.compile(r"(^|\.)mtp\.")
_WRAPPERS = re.compile(r"^(model\.|language_model\.)+")


def repeat(original: Side, port: Side) -> None:
    if not _is_mlx(port) or _is_mlx(original):
        return
    theirs = {_WRAPPERS.sub("", key): each for key, each in port.left.items()}
    moved = False
    for key, operand in list(original.left.items()):
        bare = _WRAPPERS.sub("", key)
        if bare.endswith("kv_b_proj.weight") and bare not in theirs:
            halves = [theirs.get(bare.replace("kv_b_proj", name)) for name in ("embed_q", "unembed_out")]
            _split(original, key, *halves)
        elif _KERNEL.search(key) and bare in theirs and (kernel := _channels_last(operand, theirs[bare])):
            original.left[key], moved = kernel, True
    # The one is added in the same step that moves the kernels, and only to weights that have not had it.
    if moved and str(original.config.get("model_type")).startswith(_ADDS_ONE):
        for key in filter(_NORM_LESS_ONE.search, list(original.left)):
            original.left[key] = _plus_one(original.left[key])
    if port.checkpoint.has_all_files and not any(map(_MTP.search, port.left)):
        original.set_aside(filter(_MTP.search, original.left))


def _is_mlx(side: Side) -> bool:
    return any(each.metadata.get("format") == "mlx" for each in side.checkpoint.files.manifests[:1])


def _plus_one(norm: Operand) -> Operand:
    """MLX adds in the weight's own type, and so rounds the sum."""
    summed = Mapped(norm.values, lambda values, *_: (values.astype(np.float64) + 1).astype(values.dtype))
    return norm.through(summed, "norm + 1")


def _channels_last(kernel: Operand, partner: Operand) -> Operand | None:
    if len(kernel.shape) < 3:
        return None
    moved = Reordered(kernel.values, (0, *range(2, len(kernel.shape)), 1))
    return kernel.through(moved, _CHANNELS_LAST) if moved.shape == partner.shape else None


def _split(original: Side, key: str, keys: Operand | None, values: Operand | None) -> None:
    """Latent attention: each head's rows are its keys' and then its values'."""
    whole = original.left[key]
    if not keys or not values or len(keys.shape) != 3 or len(values.shape) != 3 or not whole.count:
        return
    heads, rank, width = keys.shape
    if whole.shape != (heads * (width + values.shape[1]), rank):
        return
    by_head = whole.through(Grouped(whole.values, heads), _SPLIT)
    pieces = {
        "embed_q": by_head.sliced((slice(None), slice(width))).transposed(None),
        "unembed_out": by_head.sliced((slice(None), slice(width, None))),
    }
    del original.left[key]
    for name, piece in pieces.items():
        original.left[key.replace("kv_b_proj", name)] = replace(piece, part=f"as {name}")
