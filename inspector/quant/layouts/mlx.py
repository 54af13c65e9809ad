"""MLX: affine groups at 2 to 8 bits, and its MXFP4, MXFP8 and NVFP4 modes."""

from inspector.core.dtypes import DTYPES
from inspector.quant.parts import Layout, MismatchError, Parts, expect, misfit, whole_number
from inspector.quant.scheme import Scheme
from inspector.quant.views import Unpacked
from inspector.quant.weight import Dequantised, Weight, integer_levels, levels_of

_MODES = {"mxfp4": ("F4", "F8_E8M0", 32), "mxfp8": ("F8_E4M3", "F8_E8M0", 32), "nvfp4": ("F4", "F8_E4M3", 16)}


def _bind(parts: Parts) -> Weight | None:
    stored = parts["codes"]
    if stored.dtype.kind != "int":
        return None
    if stored.dtype.name != "U32" or not stored.shape:
        raise MismatchError(f"{stored.dtype} codes with `scales` are not a known layout")
    parts.require_method("", "mlx")
    own = parts.config.get(parts.module)
    settings = {**parts.config, **own} if isinstance(own, dict) else parts.config
    mode = "affine" if "offset" in parts else str(settings.get("mode", "affine"))
    if mode == "affine":
        bits, group = (
            whole_number(settings.get("bits"), "bit width"),
            whole_number(settings.get("group_size"), "group size"),
        )
        levels, scale_type = integer_levels(min(bits, 8)), None
    elif mode in _MODES:
        kind, scale_type, group = _MODES[mode]
        bits, levels = int(DTYPES[kind].bits), levels_of(DTYPES[kind])
    else:
        raise MismatchError(f"MLX's mode `{mode}` is not supported")
    shape = (*stored.shape[:-1], stored.shape[-1] * 32 // bits)
    if bits > 8 or shape[-1] % group or stored.shape[-1] * 32 % bits:
        raise misfit(stored, shape)
    counts = (*shape[:-1], shape[-1] // group)
    scale = parts.grid(expect(parts["scale"], counts), shape, (group,), scale_type)
    offset = parts.grid(expect(parts["offset"], counts), shape, (group,)) if mode == "affine" else None
    core = Dequantised(Unpacked(parts.view(stored), bits, shape[-1]), levels, scale, offset=offset)
    return Weight(Scheme(f"U{bits}" if mode == "affine" else mode.upper(), bits, (group,), "MLX"), core)


MLX = Layout(".weight", {"scale": (".scales",), "codes": (".weight",), "offset": (".biases",)}, _bind, uncertain=True)
