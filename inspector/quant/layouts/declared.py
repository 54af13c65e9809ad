"""Weights whose file says how they are scaled: ONNX graphs and PyTorch's quantised tensors."""

from inspector.core.manifest import Entry, Scaled
from inspector.core.views import Remembered
from inspector.quant.parts import MismatchError, Parts, blocks_in, granularity
from inspector.quant.scheme import Scheme
from inspector.quant.views import Unpacked
from inspector.quant.weight import BlockValues, Dequantised, Weight, integer_levels, levels_of


def bind(declared: Scaled, parts: Parts) -> Weight:
    if not declared.scale:
        raise MismatchError("the graph computes or rearranges its scale or zero point at run time")
    if declared.packing:
        return _n_bits(declared, parts, *declared.packing)
    codes, shape = parts.view(declared.codes), declared.codes.shape or (1,)

    def grid(entry: Entry) -> BlockValues:
        if entry.numel == 1:
            return parts.grid(entry, shape)
        if not -len(shape) <= declared.axis < len(shape):
            raise MismatchError(f"it has no axis {declared.axis}")
        axis, block = declared.axis % len(shape), max(declared.block, 0)
        blocks = tuple(
            (block or 1) if number == axis else 1 if block else max(length, 1) for number, length in enumerate(shape)
        )
        return BlockValues(Remembered(parts.view(entry, tuple(map(blocks_in, shape, blocks)))), blocks)

    scale, levels = grid(declared.scale), levels_of(codes.dtype) if codes.dtype.bits <= 8 else None
    core = Dequantised(codes, levels, scale, grid(declared.zero) if declared.zero else None)
    return Weight(Scheme(codes.dtype.name, int(codes.dtype.bits), granularity(scale)), core)


def _n_bits(declared: Scaled, parts: Parts, inputs: int, outputs: int, bits: int) -> Weight:
    size = declared.block
    if bits not in (2, 4, 8) or min(size, inputs, outputs) < 1 or size * bits % 8:
        raise MismatchError("its MatMulNBits attributes make no sense")
    groups = blocks_in(inputs, size)
    codes = Unpacked(parts.view(declared.codes, (outputs, groups * size * bits // 8), "U8"), bits, inputs)
    scale, zero = BlockValues(Remembered(parts.view(parts["scale"], (outputs, groups))), (1, size)), None
    if declared.zero and declared.zero.dtype.name == "U8":
        packed = parts.view(declared.zero, (outputs, blocks_in(groups * bits, 8)))
        zero = BlockValues(Remembered(Unpacked(packed, bits, groups)), (1, size))
    elif declared.zero:
        zero = BlockValues(Remembered(parts.view(declared.zero, (outputs, groups))), (1, size))
    levels = integer_levels(bits, 0 if zero else 1 << (bits - 1))
    scheme = Scheme(f"U{bits}", bits, (size,), "MatMulNBits")
    # A MatMul's own weight is [K, N].
    return Weight(scheme, Dequantised(codes, levels, scale, zero), transposed=True)
