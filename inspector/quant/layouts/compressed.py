"""compressed-tensors' packed weights. Its unpacked int and float forms are in `scaled`."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from inspector.core.dtypes import DTYPES
from inspector.core.manifest import Entry, Shape
from inspector.core.views import Mapped, Remembered
from inspector.core.windows import Transposed, Values
from inspector.quant.layouts import fp4
from inspector.quant.parts import (
    ContradictionError,
    Layout,
    MismatchError,
    Parts,
    blocks_in,
    expect,
    granularity,
    misfit,
)
from inspector.quant.scheme import Scheme
from inspector.quant.views import Unpacked
from inspector.quant.weight import BlockValues, Dequantised, Weight, integer_levels, levels_of

_RUNAWAY = re.compile(r"[)][*+{]|(?:[*+].*){5}")


def _names(target: Any, module: str) -> bool:
    if not isinstance(target, str) or not target.startswith("re:"):
        return bool(target == module)
    # A config comes from a stranger, and a repeated group can make a match take years.
    try:
        return len(target) < 300 and not _RUNAWAY.search(target) and bool(re.match(target[3:], module[:200]))
    except (re.error, OverflowError):
        return False


def schemes(parts: Parts) -> list[Mapping[str, Any]]:
    """The config groups that may govern this layer: those that name it, or else all of them."""
    groups = parts.config.get("config_groups")
    usable = [
        g
        for g in (groups.values() if isinstance(groups, dict) else ())
        if isinstance(g, dict) and isinstance(g.get("weights"), dict)
    ]
    targets: list[Any] = [group["targets"] if isinstance(group.get("targets"), list) else [] for group in usable]
    named = [
        group
        for group, listed in zip(usable, targets, strict=True)
        if any(_names(each, parts.module) for each in listed)
    ]
    by_class = [group for group, listed in zip(usable, targets, strict=True) if "Linear" in listed]
    return [group["weights"] for group in named or by_class or usable]


def regrouped(parts: Parts, grid: BlockValues, shape: Shape) -> BlockValues:
    if "groups" not in parts:
        return grid
    return replace(grid, groups=Remembered(parts.view(expect(parts["groups"], shape[-1:]))))


def _unpacked(words: Values, entry: Entry, bits: int, length: int) -> Values:
    """Early versions put no code across two words. Only the width tells which this is."""
    if entry.dtype.name == "I32" and words.shape[-1] == blocks_in(length * bits, 32):
        return Unpacked(words, bits, length)
    if entry.dtype.name == "I32" and words.shape[-1] == blocks_in(length, 32 // bits):
        return Unpacked(words, bits, length, per_word=32 // bits)
    raise ContradictionError(f"{entry.name} does not hold {length} codes of {bits} bits")


def _integers(parts: Parts, shape: Shape, scheme: Mapping[str, Any]) -> Weight:
    bits, group = scheme.get("num_bits"), scheme.get("group_size")
    if type(bits) is not int or not 1 <= bits <= 8:
        raise MismatchError("the config gives no bit width from 1 to 8")
    block = (group,) if type(group) is int and group > 0 else ()
    codes = _unpacked(parts.view(parts["codes"]), parts["codes"], bits, shape[-1])
    scale, zero, middle = regrouped(parts, parts.grid(parts["scale"], shape, block), shape), None, 1 << (bits - 1)
    if "zero" in parts and parts["zero"].dtype.name == "I32":
        counts, stored = scale.part.base.shape, parts["zero"]
        if len(stored.shape) != len(counts) or (*stored.shape[:-2], stored.shape[-1]) != (*counts[:-2], counts[-1]):
            raise misfit(stored, counts)
        unsigned = Transposed(_unpacked(Transposed(parts.view(stored)), stored, bits, counts[-2]))
        zero = replace(scale, part=Remembered(Mapped(unsigned, lambda values, *_: values.astype("i2") - middle)))
    elif "zero" in parts:
        zero = regrouped(parts, parts.grid(parts["zero"], shape, block), shape)
    elif scheme.get("symmetric") is False:
        raise MismatchError("the config says that it is asymmetric, but its zero point is missing")
    encoding = Scheme(f"I{bits}", bits, granularity(scale), "compressed-tensors")
    return Weight(encoding, Dequantised(codes, integer_levels(bits, middle), scale, zero))


def _floats(parts: Parts, codes: Entry) -> Weight:
    if codes.dtype.name == "U8" and codes.shape and [each.get("num_bits") for each in schemes(parts)] == [6]:
        values = Unpacked(parts.view(codes), 6, codes.shape[-1] * 4 // 3)
        return fp4.microscaled(parts, values, levels_of(DTYPES["F6_E2M3"]), 6)
    if parts["scale"].dtype.name == "F8_E4M3":
        return fp4.nvfp4(parts, fp4.nibbles(parts, codes), divide=True)
    return fp4.microscaled(parts, fp4.nibbles(parts, codes))


def _bind(parts: Parts) -> Weight:
    parts.require_method("", "compressed-tensors")
    codes = parts["codes"]
    if "marlin" in str(parts.config.get("format")):
        raise MismatchError("Marlin's layout is not supported")
    if "codebook" in parts:
        raise MismatchError("its codes point into a codebook, which is not supported")
    if codes.dtype.name != "I32":
        return _floats(parts, codes)
    shape = tuple(parts.peek(expect(parts["shape"], (len(codes.shape),), ("I64", "I32"))).tolist())
    if len(shape) < 2 or shape[:-1] != codes.shape[:-1] or shape[-1] < 1:
        raise misfit(codes, shape)
    fitting, failure = {}, MismatchError("no config gives its bit width and group size")
    for scheme in schemes(parts) or _proved(parts, shape):
        try:
            weight = _integers(parts, shape, scheme)
            fitting[weight.encoding] = weight
        except MismatchError as error:
            failure = error
    if not fitting:
        raise failure
    if len(fitting) > 1:
        raise MismatchError("several of the config's schemes fit it")
    return fitting.popitem()[1]


def _proved(parts: Parts, shape: Shape) -> list[Mapping[str, Any]]:
    return [{"num_bits": bits} for bits in range(1, 9) if blocks_in(shape[-1] * bits, 32) == parts["codes"].shape[-1]]


PACKED = Layout(
    ".weight",
    {
        "codes": (".weight_packed",),
        "scale": (".weight_scale",),
        "zero": (".weight_zero_point",),
        "shape": (".weight_shape",),
        "groups": (".weight_g_idx",),
        "global scale": (".weight_global_scale",),
        "codebook": (".weight_codebook",),
    },
    _bind,
)
