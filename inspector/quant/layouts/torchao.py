"""torchao's tensor subclasses: flattened into safetensors, or as attributes in a pickle."""

import re

from inspector.core import words
from inspector.core.manifest import Shape
from inspector.core.views import Remembered
from inspector.core.windows import Values
from inspector.quant import described
from inspector.quant.described import Described
from inspector.quant.layouts import fp4
from inspector.quant.parts import Layout, MismatchError, Parts, blocks_in, expect, granularity, misfit
from inspector.quant.scheme import Scheme
from inspector.quant.views import Untiled
from inspector.quant.weight import BlockValues, Dequantised, Weight, levels_of

_ATTRIBUTES = {
    "scale": ("scale", "scale_and_zero"),
    "codes": ("qdata",),
    "zero": ("zero_point",),
    "global scale": ("per_tensor_scale",),
    "input scale": ("act_quant_scale", "act_per_tensor_scale"),
    "input zero": ("act_quant_zero_point",),
}
_WRAPPED = ".original_weight_tensor"
_PLAIN_IMPLEMENTATIONS = ("PlainAQTTensorImpl", "QDQTensorImpl", "Float8AQTTensorImpl")
_INTEGER_ZEROS, _NO_ZEROS = 1, 3
"""Members of `ZeroPointDomain`."""


def _described(parts: Parts, name: str) -> Described:
    if not (found := described.find(parts.metadata, name)):
        raise MismatchError("the file's metadata, where torchao says how it is quantised, does not describe it")
    return found


def _unknown(subclass: Described) -> MismatchError:
    return MismatchError(f"torchao's {subclass.kind} is not a layout that can be decoded")


def _bind(parts: Parts) -> Weight:
    subclass = _described(parts, parts.name)
    if subclass.kind in ("Int8Tensor", "Float8Tensor"):
        return _affine(parts, subclass, 8)
    if subclass.kind == "IntxUnpackedToInt8Tensor" and re.fullmatch(r"int[1-8]", subclass.dtype("target_dtype")):
        return _affine(parts, subclass, int(subclass.dtype("target_dtype")[-1]))
    if subclass.kind in ("MXTensor", "NVFP4Tensor"):
        return _microscaled(parts, subclass)
    raise _unknown(subclass)


def _bind_older(parts: Parts) -> Weight:
    """`AffineQuantizedTensor` keeps its parts in an implementation, and is itself wrapped if inputs are quantised."""
    name = parts.name
    if (outer := _described(parts, name)).kind == "LinearActivationQuantizedTensor":
        name += _WRAPPED
        outer = _described(parts, name)
    if outer.kind != "AffineQuantizedTensor":
        raise _unknown(outer)
    inner, domain = _described(parts, f"{name}.tensor_impl"), outer.attributes.get("zero_point_domain")
    is_plain = inner.kind in _PLAIN_IMPLEMENTATIONS and not inner.attributes.get("transposed")
    if not is_plain or domain not in (_INTEGER_ZEROS, _NO_ZEROS) or (domain == _NO_ZEROS and "zero" in parts):
        raise _unknown(inner)
    low, high = (outer.attributes.get(key) for key in ("quant_min", "quant_max"))
    if isinstance(low, int) and isinstance(high, int) and -128 <= low < 0 <= high < 128:
        return _affine(parts, outer, (high - low).bit_length())
    return _affine(parts, outer, 8)


def _require_listed_parts(parts: Parts, subclass: Described) -> None:
    """A lost zero point or overall scale would otherwise pass for one that was never there."""
    for role in ("zero", "global scale"):
        if role not in parts and _ATTRIBUTES[role][0] in subclass.parts:
            raise MismatchError(f"its {_ATTRIBUTES[role][0]} is missing")


def _affine(parts: Parts, subclass: Described, bits: int) -> Weight:
    codes, block = parts["codes"], subclass.attributes.get("block_size")
    if codes.dtype.name != "I8" and not codes.dtype.name.startswith(("F8_E4", "F8_E5")):
        raise MismatchError(f"{codes.dtype} codes in torchao's {subclass.kind} are not a known layout")
    _require_listed_parts(parts, subclass)
    expect(codes, _whole_numbers(subclass.attributes.get("shape")) or codes.shape)
    if not codes.shape or len(blocks := _whole_numbers(block)) != len(codes.shape):
        raise MismatchError(f"its block size does not fit a weight of {words.shape(codes.shape)}")

    def grid(role: str) -> BlockValues:
        counts = tuple(map(blocks_in, codes.shape, blocks))
        # Older versions drop the axes of length one.
        if [n for n in parts[role].shape if n != 1] != [n for n in counts if n != 1]:
            raise misfit(parts[role], counts)
        return BlockValues(Remembered(parts.view(parts[role], counts)), blocks)

    scale, zero = grid("scale"), grid("zero") if "zero" in parts else None
    scheme = Scheme(f"I{bits}" if codes.dtype.name == "I8" else codes.dtype.name, bits, granularity(scale))
    return Weight(scheme, Dequantised(parts.view(codes), levels_of(codes.dtype), scale, zero))


def _whole_numbers(value: object) -> Shape:
    return tuple(value) if isinstance(value, list) and all(type(n) is int and 0 < n < 2**31 for n in value) else ()


def _microscaled(parts: Parts, subclass: Described) -> Weight:
    """Its scales may lie in the tiles that NVIDIA's kernels read."""
    stored, is_nvfp4 = parts["codes"], subclass.kind == "NVFP4Tensor"
    is_packed = is_nvfp4 or subclass.dtype("elem_dtype") == "float4_e2m1fn_x2"
    group, scale_type = (16, "F8_E4M3") if is_nvfp4 else (32, "F8_E8M0")
    is_known = is_packed or stored.dtype.name in ("F8_E4M3", "F8_E5M2")
    is_transposed = stored.strides is not None and stored.strides[-1:] != (1,)
    if not is_known or len(stored.shape) != 2 or is_transposed or subclass.attributes.get("block_size") != group:
        raise _unknown(subclass)
    _require_listed_parts(parts, subclass)
    codes = fp4.nibbles(parts, stored) if is_packed else parts.view(stored)
    counts = fp4.scale_shape(codes.shape, group)
    if parts["scale"].dtype.name not in (scale_type, "U8"):
        raise MismatchError(f"{parts['scale'].name} is {parts['scale'].dtype}, not {scale_type}")
    if subclass.attributes.get("is_swizzled_scales"):
        padded = (128 * blocks_in(counts[0], 128), 4 * blocks_in(counts[1], 4))
        scales: Values = Untiled(parts.view(parts["scale"], padded, scale_type), counts)
    else:
        scales = parts.view(parts["scale"], counts, scale_type)
    if "global scale" in parts:
        scales = fp4.times_overall(parts, scales)
    grid = BlockValues(Remembered(scales), (1, group))
    if not is_packed:
        kind = "MXFP8" if stored.dtype.name == "F8_E4M3" else stored.dtype.name
        return Weight(Scheme(kind, 8, (group,)), Dequantised(codes, levels_of(stored.dtype), grid))
    return Weight(Scheme("NVFP4" if is_nvfp4 else "MXFP4", 4, (group,)), Dequantised(codes, fp4.E2M1, grid))


def _layout(ending: str, prefix: str) -> Layout:
    roles = {role: tuple(prefix + name for name in attributes) for role, attributes in _ATTRIBUTES.items()}
    return Layout(ending, roles, _bind)


def _older(*attributes: str) -> tuple[str, ...]:
    return tuple(f"{wrapper}.tensor_impl.{name}" for wrapper in ("", _WRAPPED) for name in attributes)


FLATTENED = tuple(_layout(f".{name}", f"._{name}_") for name in ("weight", "gate_up_proj", "down_proj"))
PICKLED = _layout("", ".")
PICKLED_OLDER = Layout(
    "",
    {"scale": _older("scale"), "codes": _older("int_data", "float8_data"), "zero": _older("zero_point")},
    _bind_older,
)
