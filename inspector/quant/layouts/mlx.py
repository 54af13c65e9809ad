"""MLX: affine groups at 2 to 8 bits, and its MXFP4, MXFP8 and NVFP4 modes."""

import re

from inspector.core.dtypes import DTYPES
from inspector.quant.parts import ContradictionError, Layout, MismatchError, Parts, expect, misfit, whole_number
from inspector.quant.scheme import Scheme
from inspector.quant.views import Unpacked
from inspector.quant.weight import Dequantised, Weight, integer_levels, levels_of

_MODES = {"mxfp4": ("F4", "F8_E8M0", 32), "mxfp8": ("F8_E4M3", "F8_E8M0", 32), "nvfp4": ("F4", "F8_E4M3", 16)}
_READS_HIDDEN_STATE = re.compile(
    r"(language_model\.)?(model\.)?(embed_tokens|lm_head|layers\.\d+\.[\w.]*(self_attn\.[qkv]|\.gate|\.up)_proj)"
)
# Models with these settings feed some of those layers from something else.
_OTHER_WIDTHS = re.compile(r"latent|attention_hidden_size|draft_vocab_size|embedding_size|word_embed_proj_dim")
_WIDTHS = (2, 3, 4, 5, 6, 8)


def _require_hidden_size(parts: Parts, bits: int, inputs: int) -> None:
    """8 bits in groups of 32 have the very shapes of 2 bits in groups of 128. Only the model's width tells."""
    model = inner if isinstance(inner := parts.model.get("text_config"), dict) else parts.model
    hidden = model.get("hidden_size")
    if type(hidden) is not int or hidden == inputs or not _READS_HIDDEN_STATE.fullmatch(parts.module):
        return
    fitting = [other for other in _WIDTHS if other * hidden == bits * inputs]
    if fitting and not any(map(_OTHER_WIDTHS.search, model)):
        raise ContradictionError(
            f"at the config's {bits} bits it is {inputs} wide in a model of {hidden}, which {fitting[0]} bits would fit"
        )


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
    if bits > 8:
        raise misfit(stored, shape)
    counts = (*shape[:-1], shape[-1] // group)
    groups = expect(parts["scale"], (*counts[:-1], *(parts["scale"].shape[-1:] or (1,)))).shape[-1]
    if groups * group * bits != stored.shape[-1] * 32:
        raise ContradictionError(
            f"{stored.shape[-1]} words and {groups} scales a row do not fit {bits} bits in groups of {group}"
        )
    _require_hidden_size(parts, bits, shape[-1])
    scale = parts.grid(parts["scale"], shape, (group,), scale_type)
    offset = parts.grid(expect(parts["offset"], counts), shape, (group,)) if mode == "affine" else None
    core = Dequantised(Unpacked(parts.view(stored), bits, shape[-1]), levels, scale, offset=offset)
    return Weight(Scheme(f"U{bits}" if mode == "affine" else mode.upper(), bits, (group,), "MLX"), core)


MLX = Layout(".weight", {"scale": (".scales",), "codes": (".weight",), "offset": (".biases",)}, _bind, uncertain=True)
