"""E2M1 codes, two to a byte: NVFP4 and MXFP4, as each maker stores them."""

from dataclasses import replace

import numpy as np

from inspector.core.dtypes import DTYPES, Array
from inspector.core.job import Job
from inspector.core.manifest import Entry, Shape
from inspector.core.views import Mapped, Remembered, as_float32
from inspector.core.windows import Values, Window, shape_of
from inspector.quant.parts import Layout, MismatchError, Parts, blocks_in, expect, granularity
from inspector.quant.scheme import Scheme
from inspector.quant.views import Unpacked, Untiled
from inspector.quant.weight import BlockValues, Dequantised, Levels, Weight, levels_of

E2M1 = levels_of(DTYPES["F4"])
EXPONENTS = ("U8", "F8_E8M0")


def nibbles(parts: Parts, codes: Entry, high_first: bool = False) -> Values:
    if codes.dtype.name == "F4":
        return parts.view(codes)
    if codes.dtype.bits != 8 or not codes.shape:
        raise MismatchError(f"{codes.name} is {codes.dtype}, not bytes that hold two codes each")
    return Unpacked(parts.view(codes, dtype="U8"), 4, 2 * codes.shape[-1], (1, 0) if high_first else ())


def scale_shape(shape: Shape, group: int) -> Shape:
    return (*shape[:-1], blocks_in(shape[-1], group))


def microscaled(parts: Parts, codes: Values, levels: Levels = E2M1, bits: int = 4) -> Weight:
    scale = expect(parts["scale"], scale_shape(codes.shape, 32), EXPONENTS)
    grid = parts.grid(scale, codes.shape, (32,), "F8_E8M0")
    return Weight(Scheme(f"MXFP{bits}", bits, granularity(grid)), Dequantised(codes, levels, grid))


def nvfp4(parts: Parts, codes: Values, *, divide: bool = False, tiled: bool = False) -> Weight:
    """Scales for each 16 values, times one for the tensor. compressed-tensors stores that one's reciprocal."""
    counts = scale_shape(codes.shape, 16)
    stored = (128 * blocks_in(counts[0], 128), 4 * blocks_in(counts[-1], 4)) if tiled else counts
    scales = parts.view(expect(parts["scale"], stored, ("F8_E4M3", "U8")), dtype="F8_E4M3")
    combined = times_overall(parts, Untiled(scales, counts) if tiled else scales, divide)
    grid = BlockValues(Remembered(combined), (1,) * (len(counts) - 1) + (16,))
    return Weight(Scheme("NVFP4", 4, (16,)), Dequantised(codes, E2M1, grid))


def times_overall(parts: Parts, scales: Values, divide: bool = False) -> Values:
    overall = parts.grid(parts["global scale"], scales.shape)

    def combined(values: Array, window: Window, job: Job) -> Array:
        factors, columns = overall.read(window, job)
        with np.errstate(all="ignore"):
            return (np.divide if divide else np.multiply)(
                as_float32(values), factors[:, columns].reshape(shape_of(window))
            )

    return Mapped(scales, combined)


def _gpt_oss(parts: Parts) -> Weight | None:
    blocks = parts["codes"]
    if blocks.dtype.kind == "float" and blocks.dtype.bits > 8:
        return None
    if blocks.dtype.name != "U8" or len(blocks.shape) < 3 or blocks.shape[-1] != 16:
        raise MismatchError(f"{blocks.name} does not end in blocks of 16 bytes")
    rows = parts.view(blocks, (*blocks.shape[:-2], 16 * blocks.shape[-2]))
    # transformers keeps these experts as [expert, in, out]; the original checkpoint, as they are packed.
    return replace(
        microscaled(parts, Unpacked(rows, 4, 2 * rows.shape[-1])), transposed=blocks.name.endswith("_blocks")
    )


GPT_OSS = Layout("", {"scale": ("_scales", ".scales"), "codes": ("_blocks", ".blocks")}, _gpt_oss)
