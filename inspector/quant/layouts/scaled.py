"""A weight under its own name with a scale beside it: FP8, int8, ModelOpt, ComfyUI, and GGUF's sibling scales."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from inspector.core.manifest import Entry
from inspector.quant.layouts import fp4
from inspector.quant.layouts.compressed import regrouped, schemes
from inspector.quant.parts import Layout, MismatchError, Parts, granularity
from inspector.quant.scheme import Scheme
from inspector.quant.weight import Dequantised, Weight, levels_of

_METHODS = ("", "fp8", "fbgemm_fp8", "mxfp8", "mxfp4", "compressed-tensors", "modelopt", "w8a8_int8", "blockwise_int8")
_COMFY_FP8 = {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}


@lru_cache(maxsize=2)
def _comfy_layers(text: str) -> Mapping[str, Any]:
    try:
        return dict(json.loads(text)["layers"])
    except (ValueError, KeyError, TypeError, RecursionError):
        return {}


def _comfy(parts: Parts) -> Mapping[str, Any]:
    if "description" in parts:
        return parts.json("description")
    layers = _comfy_layers(str(parts.metadata.get("_quantization_metadata", "")))
    found = layers.get(parts.module) or layers.get(parts.module.removeprefix("model.diffusion_model."))
    return found if isinstance(found, dict) else {"format": found} if found else {}


def _blocks(parts: Parts, scale: Entry) -> list[tuple[int, ...]]:
    """The block sizes that the config allows for this layer."""
    stated = [parts.config.get("weight_block_size")]
    for scheme in schemes(parts):
        stated += [scheme.get("block_structure"), [scheme.get("group_size")]]
    if parts.config.get("quant_algo") in ("FP8_PB_WO", "fp8_pb_wo"):
        stated.append([128, 128])
    if scale.dtype.name in fp4.EXPONENTS:
        stated.append([32])
    valid = (each for each in stated if isinstance(each, list) and all(type(n) is int and n > 0 for n in each))
    return [tuple(each) for each in valid] or [()]


def _bind(parts: Parts) -> Weight | None:
    codes, scale = parts["codes"], parts["scale"]
    if codes.dtype.name == "NVFP4":
        scheme = Scheme("NVFP4", 4, (16,), "GGUF")
        return Weight(scheme, Dequantised(parts.view(codes), None, parts.grid(scale, codes.shape)))
    if (
        (codes.dtype.kind != "int" and codes.dtype.bits > 8)
        or codes.dtype.is_block_quantised
        or codes.dtype.kind == "bool"
    ):
        return None
    parts.require_method(*_METHODS)
    comfy = _comfy(parts)
    if comfy and (comfy.get("convrot") or comfy.get("format") not in (*_COMFY_FP8, "nvfp4", "int8_tensorwise")):
        raise MismatchError(f"ComfyUI's `{comfy.get('format')}` layout is rotated or unknown")
    if "global scale" in parts and codes.dtype.name in ("U8", "F4"):
        if not comfy and "FP4" not in str(parts.config).upper():
            raise MismatchError(
                "no config says whether it is ModelOpt's or ComfyUI's NVFP4, which order their codes differently"
            )
        return fp4.nvfp4(parts, fp4.nibbles(parts, codes, high_first=bool(comfy)), tiled=bool(comfy))
    kind = _COMFY_FP8.get(comfy.get("format", ""), codes.dtype.name) if codes.dtype.name == "U8" else codes.dtype.name
    if kind in ("I8", "U8", "F4") and scale.dtype.name in fp4.EXPONENTS:
        return fp4.microscaled(parts, fp4.nibbles(parts, codes))
    if (kind != "I8" and not kind.startswith("F8_")) or "global scale" in parts:
        raise MismatchError(f"{kind} codes with these scales are not a known layout")
    if scale.dtype.kind != "float" and scale.dtype.name != "U8":
        raise MismatchError(f"{scale.name} is {scale.dtype}, which is no type for a scale")
    return _one_byte_codes(parts, kind)


def _one_byte_codes(parts: Parts, kind: str) -> Weight:
    codes, scale = parts.view(parts["codes"], dtype=kind), parts["scale"]
    if "zero" not in parts and (known := schemes(parts)) and all(each.get("symmetric") is False for each in known):
        raise MismatchError("the config says that it is asymmetric, but its zero point is missing")
    grids, failure = {}, None
    for block in _blocks(parts, scale):
        try:
            grid = parts.grid(scale, codes.shape, block, "F8_E8M0" if scale.dtype.name == "U8" else None)
            grids[grid.blocks] = (grid, block)
        except MismatchError as error:
            failure = failure or error
    if failure and not grids:
        # For exponents the block size may be our guess, and their makers also pad and tile them.
        raise MismatchError(str(failure)) if scale.dtype.name in fp4.EXPONENTS else failure
    if len(grids) != 1:
        raise MismatchError("the config allows several block sizes that fit")
    ((grid, block),) = grids.values()
    zero = parts.grid(parts["zero"], codes.shape, block) if "zero" in parts else None
    if "groups" in parts:
        grid, zero = regrouped(parts, grid, codes.shape), zero and regrouped(parts, zero, codes.shape)
    return Weight(Scheme(kind, 8, granularity(grid)), Dequantised(codes, levels_of(codes.dtype), grid, zero))


BESIDE_WEIGHT = Layout(
    ".weight",
    {
        "scale": (".weight_scale_inv", ".weight_scale", ".qscale_weight", ".scale_weight"),
        "codes": (".weight",),
        "global scale": (".weight_scale_2",),
        "zero": (".weight_zero_point",),
        "groups": (".weight_g_idx",),
        "description": (".comfy_quant",),
    },
    _bind,
)
PLAIN_SCALE = Layout(".weight", {"scale": (".scale",), "codes": (".weight",)}, _bind, uncertain=True)
STACKED = Layout(
    "",
    {
        "scale": ("_scale_inv", "_scale", "_weight_scale"),
        "codes": ("",),
        "global scale": ("_scale_2", "_weight_scale_2"),
    },
    _bind,
    uncertain=True,
)
