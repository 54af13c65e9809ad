"""optimum-quanto: int8 and float8 as they are, and int4 and int2 in groups, with rows stacked in each byte."""

import math
import re

import numpy as np

from inspector.core import words
from inspector.core.manifest import Shape
from inspector.core.views import Mapped, Remembered, as_float32
from inspector.core.windows import Values
from inspector.quant.parts import Layout, MismatchError, Parts, blocks_in, expect, granularity
from inspector.quant.scheme import Scheme
from inspector.quant.views import FromFlat, StackedRows
from inspector.quant.weight import BlockValues, Dequantised, Weight, integer_levels, levels_of

_GROUPS = (128, 96, 64, 32)
_READS_HIDDEN_STATE = re.compile(
    r"(^|\.)(lm_head|embed_out|([qkv]|qkv|gate|up|gate_up|q_a)_proj|kv_a_proj_with_mqa|query_key_value|gate|w[13]|fc1"
    r"|dense_h_to_4h|\w+Attention\.[qkv]|wi(_[01])?)$"
)
_WRITES_HIDDEN_STATE = re.compile(r"\.((o|out|down)_proj|w2|fc2|dense_4h_to_h|self_attention\.dense|Attention\.o|wo)$")
_OTHER_TOWER = re.compile(r"vision|visual|audio|image|projector")
# Models with these settings feed some of those layers from something else.
_OTHER_WIDTHS = re.compile(r"latent|attention_hidden_size|draft_vocab_size|embedding_size|word_embed_proj_dim")


def _bind(parts: Parts) -> Weight | None:
    codes = parts["codes"]
    if codes.name.endswith("._data._data"):
        return _packed(parts)
    if codes.dtype.kind == "float" and codes.dtype.bits > 8:
        return None
    if (codes.dtype.name != "I8" and not codes.dtype.name.startswith(("F8_E4", "F8_E5"))) or "shift" in parts:
        raise MismatchError(f"{codes.dtype} codes are not a known layout of quanto")
    scale = parts.grid(parts["scale"], codes.shape)
    core = Dequantised(parts.view(codes), levels_of(codes.dtype), scale)
    return Weight(Scheme(codes.dtype.name, 8, granularity(scale)), core)


def _packed(parts: Parts) -> Weight:
    """The weight is cut into groups, one to a row, and each row has a scale and a shift."""
    stored, scale = parts["codes"], parts["scale"]
    if stored.dtype.name != "U8" or len(stored.shape) < 2 or not stored.numel or not scale.shape:
        raise MismatchError(f"{stored.dtype} {words.shape(stored.shape)} is not how quanto packs its codes")
    groups, size = scale.shape[0], math.prod(stored.shape[1:])
    for entry in (scale, parts["shift"]):
        expect(entry, (groups, *[1] * (len(stored.shape) - 1)))
    fitting = [bits for bits in (2, 4) if blocks_in(groups * bits, 8) == stored.shape[0]]
    if len(fitting) != 1:
        raise MismatchError(f"its {stored.shape[0]:,} rows of codes and {groups:,} scales do not show its bit width")
    (bits,) = fitting
    is_grouped = len(stored.shape) == 2 and size in _GROUPS
    shape = _ungrouped(parts, groups, size) if is_grouped else (groups, *stored.shape[1:])
    blocks = (1, size) if is_grouped else (1, *shape[1:])
    counts, row = tuple(map(blocks_in, shape, blocks)), math.prod(shape[1:])
    if stored.numel % row:
        codes: Values = FromFlat(StackedRows(parts.view(stored, (stored.numel,)), bits, groups * size), shape)
    else:
        codes = StackedRows(parts.view(stored, (stored.numel // row, *shape[1:])), bits, shape[0])
    scales, shifts = BlockValues(Remembered(parts.view(scale, counts)), blocks), parts.view(parts["shift"], counts)
    if shifts.dtype.kind == "float":
        negated = Mapped(shifts, lambda values, *_: np.negative(as_float32(values)))
        core = Dequantised(codes, integer_levels(bits), scales, offset=BlockValues(Remembered(negated), blocks))
    else:
        core = Dequantised(codes, integer_levels(bits), scales, BlockValues(Remembered(shifts), blocks))
    return Weight(Scheme(f"U{bits}", bits, granularity(scales)), core)


def _ungrouped(parts: Parts, groups: int, size: int) -> Shape:
    """quanto saves no shape, and takes it from the model when it loads. So must we."""
    outputs = _outputs(parts, groups * size)
    if not outputs or re.search("conv|patch_embed", parts.module, re.IGNORECASE):
        raise MismatchError("quanto does not save its shape, and neither a bias nor the config gives it")
    inputs = groups * size // outputs
    # Layers of up to 128 inputs, and those that no group divides, have one group to a row.
    expected = next((group for group in _GROUPS if inputs % group == 0 and inputs > _GROUPS[0]), inputs)
    if groups % outputs or size != expected:
        raise MismatchError(f"its {groups:,} groups of {size} do not fit the {outputs:,} rows that the model implies")
    return outputs, inputs


def _outputs(parts: Parts, count: int) -> int | None:
    if bias := parts.beside("bias"):
        return bias.numel
    model = inner if isinstance(inner := parts.model.get("text_config"), dict) else parts.model
    hidden = model.get("hidden_size", model.get("d_model"))
    if type(hidden) is not int or hidden < 1 or _OTHER_TOWER.search(parts.module):
        return None
    if any(map(_OTHER_WIDTHS.search, model)):
        return None
    if _WRITES_HIDDEN_STATE.search(parts.module):
        return hidden
    return count // hidden if _READS_HIDDEN_STATE.search(parts.module) and count % hidden == 0 else None


QUANTO = Layout(
    ".weight",
    {"scale": (".weight._scale",), "codes": (".weight._data", ".weight._data._data"), "shift": (".weight._shift",)},
    _bind,
)
