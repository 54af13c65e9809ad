"""GPTQ and AWQ GEMM, which share their names and differ in how they pack."""

from dataclasses import replace
from functools import partial

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.job import Job
from inspector.core.views import Mapped, Remembered
from inspector.core.windows import Transposed, Values, Window
from inspector.errors import FormatError
from inspector.quant.parts import (
    ContradictionError,
    Layout,
    MismatchError,
    Parts,
    blocks_in,
    expect,
    granularity,
    misfit,
    whole_number,
)
from inspector.quant.scheme import Scheme
from inspector.quant.views import Unpacked
from inspector.quant.weight import BlockValues, Dequantised, Weight, integer_levels

_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
_WORDS = ("I32", "U32")


def _bind(parts: Parts) -> Weight:
    codes, scale = parts["codes"], parts["scale"]
    if len(codes.shape) != 2 or len(scale.shape) != 2 or codes.dtype.name not in _WORDS or not scale.numel:
        raise MismatchError("its parts are not matrices of 32-bit words and scales")
    packing = str(parts.config.get("packing_format") or parts.config.get("backend"))
    method = (
        next((name for name in ("gptq", "awq") if f"auto_{name}" in packing), "") if "round" in parts.method else ""
    )
    if (method or parts.method) == "gptq":
        return _gptq(parts)
    if not method:
        parts.require_method("", "awq")
    if not parts.method and codes.shape[1] == scale.shape[1]:
        raise MismatchError("no config says whether it is GPTQ v1 or v2, whose zero points differ by one")
    return _awq(parts)


def _group_size(parts: Parts, inputs: int, groups: int) -> int:
    overrides = parts.config.get("extra_config")
    own = overrides.get(parts.module) if isinstance(overrides, dict) else None
    stated = (own if isinstance(own, dict) and "group_size" in own else parts.config).get("group_size")
    size = inputs if stated == -1 or (stated is None and groups == 1) else whole_number(stated, "group size")
    if blocks_in(inputs, max(size, 1)) != groups:
        raise ContradictionError(f"its {groups} rows of scales do not fit {inputs} inputs in groups of {size}")
    return max(size, 1)


def _gptq(parts: Parts) -> Weight:
    codes, zero, (groups, outputs) = parts["codes"], parts["zero"], parts["scale"].shape
    form = parts.config.get("checkpoint_format") or parts.config.get("format") or "gptq"
    if form not in ("gptq", "gptq_v2") or parts.config.get("is_marlin_format"):
        raise MismatchError(f"the GPTQ format `{form}` is not supported")
    if parts.method == "gptq" and codes.shape[1] * 8 == outputs and zero.shape == (groups, codes.shape[1]):
        raise ContradictionError("the config says GPTQ, but its parts are packed as AWQ's")
    # Layers may differ in width, and their zero points prove it.
    widths = [bits for bits in (2, 3, 4, 8) if zero.shape == (groups, blocks_in(outputs * bits, 32))]
    bits = parts.config["bits"] if parts.config.get("bits") in widths else widths[0] if len(widths) == 1 else None
    if type(bits) is not int or zero.dtype.name not in _WORDS:
        raise MismatchError(f"{zero.name} fits no width of 2, 3, 4 or 8 bits")
    if bits != parts.config.get("bits", bits) and not (parts.config.get("dynamic") or parts.config.get("extra_config")):
        raise ContradictionError(f"the config says {parts.config['bits']} bits, but its parts hold {bits}")
    inputs = parts["groups"].numel if "groups" in parts else codes.shape[0] * 32 // bits
    expect(codes, (blocks_in(inputs * bits, 32), outputs))
    order = Remembered(parts.view(expect(parts["groups"], (inputs,)))) if "groups" in parts else None
    size = (
        _group_size(parts, inputs, groups)
        if not order or not parts.config.get("dynamic")
        else blocks_in(inputs, groups)
    )
    scale = BlockValues(Remembered(Transposed(parts.view(parts["scale"]))), (1, size), order)
    points = _gptq_zeros(parts, bits, outputs, form == "gptq")
    if parts.config.get("sym") is True:
        points = Mapped(points, partial(_refuse_other_version, 1 << (bits - 1), form))
    zeros = replace(scale, part=Remembered(Transposed(points)))
    core = Dequantised(Unpacked(Transposed(parts.view(codes)), bits, inputs), integer_levels(bits), scale, zeros)
    version, act_order = 1 if form == "gptq" else 2, bool(parts.config.get("desc_act"))
    return Weight(Scheme(f"U{bits}", bits, granularity(scale), "GPTQ", version, act_order), core)


def _refuse_other_version(middle: int, form: str, points: Array, window: Window, job: Job) -> Array:
    """Symmetric zero points are all the middle code. Under the other version's name they are all one off."""
    shifted, other = (middle + 1, "gptq_v2") if form == "gptq" else (middle - 1, "gptq")
    if (points == shifted).all():
        raise FormatError(
            f"The config says symmetric `{form}`, but the zero points are those of `{other}`, so loaders disagree "
            f"about its values. Set checkpoint_format to {other}, or use --raw."
        )
    return points


def _gptq_zeros(parts: Parts, bits: int, outputs: int, stored_less_one: bool) -> Values:
    words = parts.view(parts["zero"], dtype="U32")
    if not stored_less_one:
        return Unpacked(words, bits, outputs)
    if bits == 3:
        return Mapped(Unpacked(words, bits, outputs), lambda values, *_: (values + 1) & 7)
    # One was subtracted from whole words, so a true zero borrowed from its neighbour; only adding to words undoes that.
    ones = np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
    return Unpacked(Mapped(words, lambda values, *_: values + ones), bits, outputs)


def _awq(parts: Parts) -> Weight:
    codes, (groups, outputs) = parts["codes"], parts["scale"].shape
    if (version := str(parts.config.get("version") or "gemm").lower().rpartition(".")[2]) != "gemm":
        raise MismatchError(f"AWQ's `{version}` layout is not supported, only GEMM")
    if parts.method == "awq" and codes.shape[1] == outputs and parts["zero"].shape[:1] == (groups,):
        raise ContradictionError("the config says AWQ, but its parts are packed as GPTQ's")
    if codes.shape[1] * 8 != outputs:
        raise misfit(codes, (codes.shape[0], outputs // 8))
    if parts.config.get("bits", 4) != 4:
        raise ContradictionError(f"the config says {parts.config['bits']} bits, but its parts hold 4")
    inputs = codes.shape[0]
    size = _group_size(parts, inputs, groups)
    zero = parts.view(expect(parts["zero"], (groups, outputs // 8), _WORDS))
    scale = BlockValues(Remembered(parts.view(parts["scale"])), (size, 1))
    zeros = replace(scale, part=Remembered(Unpacked(zero, 4, outputs, _AWQ_ORDER)))
    core = Dequantised(Unpacked(parts.view(codes), 4, outputs, _AWQ_ORDER), integer_levels(4), scale, zeros)
    return Weight(Scheme("U4", 4, granularity(scale), "AWQ"), core, transposed=True)


GPTQ_OR_AWQ = Layout(
    ".weight", {"codes": (".qweight",), "scale": (".scales",), "zero": (".qzeros",), "groups": (".g_idx",)}, _bind
)
