"""What a quantisation config promises of the stored weights, for the methods whose layouts are known."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from inspector.quant.config import quantisation_config
from inspector.quant.layouts import bitsandbytes, compressed, fp4, gptq, mlx, scaled
from inspector.quant.parts import Layout


@dataclass(frozen=True)
class Claim:
    """`codes` matches the ending and dtype of the tensors that hold this method's codes."""

    label: str
    layouts: tuple[Layout, ...]
    codes: str

    def covers(self, layout: object) -> bool:
        """A checkpoint narrows its copy of a layout to the names that it has, so the binding is what identifies it."""
        return isinstance(layout, Layout) and any(layout.bind is each.bind for each in self.layouts)

    def has_codes(self, name: str, dtype: str) -> bool:
        return bool(re.search(rf"({self.codes})$", f"{name} {dtype}"))


_SCALED = (scaled.BESIDE_WEIGHT, scaled.PLAIN_SCALE, scaled.STACKED)
_FP8_CODES = r"(weight|_proj) F8_\w+"
_MLX = Claim("MLX", (mlx.MLX,), "weight U32")
_FOUR_BIT = Claim("bitsandbytes 4-bit", (bitsandbytes.FOUR_BIT,), "weight U8")
_EIGHT_BIT = Claim("bitsandbytes 8-bit", (bitsandbytes.EIGHT_BIT,), "weight I8")
_BY_METHOD = {
    "gptq": Claim("GPTQ", (gptq.GPTQ_OR_AWQ,), "qweight I32"),
    "awq": Claim("AWQ", (gptq.GPTQ_OR_AWQ,), "qweight I32"),
    "bitsandbytes": Claim("bitsandbytes", (bitsandbytes.FOUR_BIT, bitsandbytes.EIGHT_BIT), "weight [UI]8"),
    "fp8": Claim("FP8", _SCALED, _FP8_CODES),
    "fbgemm_fp8": Claim("FP8", _SCALED, _FP8_CODES),
    "mxfp4": Claim("MXFP4", (fp4.GPT_OSS, compressed.PACKED, *_SCALED), "blocks U8"),
    "modelopt": Claim("ModelOpt", _SCALED, f"{_FP8_CODES}|weight U8"),
    "compressed-tensors": Claim(
        "compressed-tensors", (compressed.PACKED, *_SCALED), rf"{_FP8_CODES}|weight I8|weight_packed \w+"
    ),
    "mlx": _MLX,
}
_OTHER_LAYOUTS = re.compile("marlin|bitblas|gemv|sparse|gptq_p|llm-awq")
_BEFORE_COMPRESSION = ("initialized", "calibration", "frozen")


def of(config: Mapping[str, Any]) -> Claim | None:
    """None if the method or its layout is unknown, or if it leaves the weights as floats."""
    method = str(config.get("quant_method") or "").lower()
    form = " ".join(str(config.get(key)) for key in ("format", "checkpoint_format", "version", "backend")).lower()
    if _OTHER_LAYOUTS.search(form) or config.get("is_marlin_format") or _leaves_floats(method, config):
        return None
    if method in ("", "bitsandbytes") and (config.get("load_in_4bit") or config.get("load_in_8bit")):
        return _FOUR_BIT if config.get("load_in_4bit") else _EIGHT_BIT
    claim = _MLX if not method and config.keys() >= {"bits", "group_size"} else _BY_METHOD.get(method)
    if claim is _MLX and not method:
        # Early GPTQ configs name no method either.
        claim = replace(_MLX, label="quantisation", layouts=(mlx.MLX, gptq.GPTQ_OR_AWQ))
    if claim and type(bits := config.get("bits")) is int:
        return replace(claim, label=f"{bits}-bit {claim.label}")
    return claim


def is_in(model_config: Mapping[str, Any]) -> bool:
    """The claim stands in config.json itself, not in a file beside it that only its maker's tool reads."""
    return bool(quantisation_config(lambda name: model_config if name == "config.json" else {}))


def varies_by_pattern(config: Mapping[str, Any]) -> bool:
    """Layers get their settings by patterns, which the maker's library may match otherwise than we do."""
    return len(_weight_groups(config)) > 1 or any(map(config.get, ("dynamic", "extra_config", "quantized_layers")))


def _weight_groups(config: Mapping[str, Any]) -> list[Any]:
    groups = config.get("config_groups")
    listed = groups.values() if isinstance(groups, dict) else ()
    return [group for group in listed if isinstance(group, dict) and group.get("weights")]


def _leaves_floats(method: str, config: Mapping[str, Any]) -> bool:
    if config.get("format") in ("dense", "fakequant", "fake") or config.get("dequantize"):
        return True
    if method == "compressed-tensors":
        return not _weight_groups(config) or config.get("quantization_status") in _BEFORE_COMPRESSION
    if method == "modelopt":
        return not (config.get("quant_algo") or _weight_groups(config))
    of_weights = config.keys() & {"activation_scheme", "weight_block_size"}
    return method == "fp8" and not of_weights and any("kv_cache" in key for key in config)
