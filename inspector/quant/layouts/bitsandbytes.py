"""bitsandbytes: NF4 and FP4 with or without double quantisation, and int8."""

import math

import numpy as np

from inspector.core.dtypes import DTYPES, Array
from inspector.core.job import Job
from inspector.core.limits import RANK
from inspector.core.views import Mapped, Remembered, as_float32
from inspector.core.windows import Values
from inspector.quant.parts import Layout, MismatchError, Parts, blocks_in, expect, read_whole, whole_number
from inspector.quant.scheme import Scheme
from inspector.quant.views import FromFlat, Unpacked
from inspector.quant.weight import BlockValues, Dequantised, Levels, Weight, levels_of


def _stored_levels(parts: Parts, role: str, count: int) -> Levels:
    table = Remembered(parts.view(expect(parts[role], (count,))))
    return lambda job: read_whole(table, job)


def _four_bit(parts: Parts) -> Weight:
    state, stored = parts.json("state"), parts["codes"]
    listed = state.get("shape")
    if not isinstance(listed, list) or not 0 < len(listed) <= RANK:
        raise MismatchError("its quant_state gives no shape")
    shape = tuple(whole_number(length, "shape") for length in listed)
    count, block = math.prod(shape), whole_number(state.get("blocksize"), "block size")
    # The bytes may be labelled as any type; the first code is in the high half of each.
    flat = Unpacked(parts.view(stored, (blocks_in(count, 2),), "U8"), 4, count, (1, 0))
    scales: Values = parts.view(expect(parts["scale"], (blocks_in(count, block),)))
    if nested := parts["scale"].dtype.name == "U8":
        scales = _nested_scales(parts, scales, state.get("nested_blocksize"), state.get("nested_offset"))
    grid = BlockValues(Remembered(FromFlat(scales, shape, block)), (1,) * len(shape))
    kind = "FP4" if parts["state"].name.endswith("fp4") else "NF4"
    scheme = Scheme(kind, 4, (block,), "bitsandbytes", nested_scales=nested)
    return Weight(scheme, Dequantised(FromFlat(flat, shape), _stored_levels(parts, "map", 16), grid))


def _nested_scales(parts: Parts, codes: Values, block: object, offset: object) -> Values:
    if not isinstance(offset, int | float):
        raise MismatchError("its quant_state gives no offset for its nested scales")
    size = whole_number(block, "nested block size")
    outer = parts.view(expect(parts["nested scale"], (blocks_in(codes.shape[0], size),)))
    decoded = Dequantised(codes, _stored_levels(parts, "nested map", 256), BlockValues(Remembered(outer), (size,)))
    return Mapped(decoded, lambda values, *_: values + np.float32(offset))


def _eight_bit(parts: Parts) -> Weight:
    codes = parts["codes"]
    if codes.dtype.name != "I8" or len(codes.shape) != 2:
        raise MismatchError(f"{codes.name} is not an int8 matrix")
    if "format" in parts and parts["format"].numel == 1 and parts.peek(parts["format"]).any():
        raise MismatchError("it is stored in a GPU's tiled order")

    def over_127(values: Array, window: object, job: Job) -> Array:
        return as_float32(values) / np.float32(127)

    rows = parts.view(expect(parts["scale"], codes.shape[:1]), (codes.shape[0], 1))
    grid = BlockValues(Remembered(Mapped(rows, over_127)), (1, max(codes.shape[1], 1)))
    return Weight(
        Scheme("I8", 8, "channel", "bitsandbytes"), Dequantised(parts.view(codes), levels_of(DTYPES["I8"]), grid)
    )


FOUR_BIT = Layout(
    "",
    {
        "scale": (".absmax",),
        "codes": ("",),
        "state": (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4"),
        "map": (".quant_map",),
        "nested scale": (".nested_absmax",),
        "nested map": (".nested_quant_map",),
    },
    _four_bit,
)
EIGHT_BIT = Layout(".weight", {"scale": (".SCB",), "codes": (".weight",), "format": (".weight_format",)}, _eight_bit)
