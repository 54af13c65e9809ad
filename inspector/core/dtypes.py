"""Element types, named as safetensors names them, whatever the file format."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Kind = Literal["float", "int", "bool", "complex", "unknown"]


@dataclass(frozen=True, repr=False)
class DType:
    """`block_values` values take `block_bytes` bytes; `unpack` turns whole blocks into `numpy` values."""

    name: str
    kind: Kind
    numpy: np.dtype[Any]
    block_values: int
    block_bytes: int
    torch: str | None = None
    unpack: Callable[[Array], Array] | None = field(default=None, compare=False)

    @property
    def bits(self) -> float:
        return 8 * self.block_bytes / self.block_values

    @property
    def is_block_quantised(self) -> bool:
        return self.block_values >= 16

    def nbytes(self, count: int) -> int:
        return -(-count * self.block_bytes // self.block_values)

    def __repr__(self) -> str:
        return self.name


def unpack_bits(data: Array, bits: int) -> Array:
    """Split the last axis of bytes into `bits`-wide codes, least significant bit first."""
    if bits == 8:
        return data
    if bits == 4:
        # Spreading each byte over a 16-bit word is several times faster than writing every other byte.
        wide = data.astype("<u2", order="C")
        wide |= wide << 4
        wide &= 0x0F0F
        return wide.view(np.uint8)
    group_bytes = bits // np.gcd(bits, 8)
    group_values = 8 * group_bytes // bits
    if spare := -data.shape[-1] % group_bytes:
        data = np.pad(data, [(0, 0)] * (data.ndim - 1) + [(0, spare)])
    groups = data.reshape(*data.shape[:-1], data.shape[-1] // group_bytes, group_bytes)
    codes = np.empty((*groups.shape[:-1], group_values), np.uint8)
    for position in range(group_values):
        byte, shift = divmod(position * bits, 8)
        code = groups[..., byte] >> shift
        if shift + bits > 8:
            code |= groups[..., byte + 1] << (8 - shift)
        np.bitwise_and(code, (1 << bits) - 1, out=codes[..., position])
    return codes.reshape(*data.shape[:-1], groups.shape[-2] * group_values)


def _unpack_as(bits: int, numpy: np.dtype[Any], data: Array) -> Array:
    return unpack_bits(data, bits).view(numpy)


def _plain(name: str, kind: Kind, scalar: DTypeLike) -> DType:
    numpy = np.dtype(scalar)
    return DType(name, kind, numpy, 1, numpy.itemsize, torch=numpy.name)


def _packed(name: str, kind: Kind, scalar: DTypeLike, bits: int) -> DType:
    numpy = np.dtype(scalar)
    block_bytes = bits // int(np.gcd(bits, 8))
    return DType(name, kind, numpy, 8 * block_bytes // bits, block_bytes, unpack=partial(_unpack_as, bits, numpy))


DTYPES = MappingProxyType(
    {
        dtype.name: dtype
        for dtype in (
            _plain("BOOL", "bool", np.bool_),
            _plain("U8", "int", np.uint8),
            _plain("I8", "int", np.int8),
            _plain("U16", "int", np.uint16),
            _plain("I16", "int", np.int16),
            _plain("U32", "int", np.uint32),
            _plain("I32", "int", np.int32),
            _plain("U64", "int", np.uint64),
            _plain("I64", "int", np.int64),
            _plain("F16", "float", np.float16),
            _plain("BF16", "float", ml_dtypes.bfloat16),
            _plain("F32", "float", np.float32),
            _plain("F64", "float", np.float64),
            _plain("C64", "complex", np.complex64),
            _plain("C128", "complex", np.complex128),
            _plain("F8_E4M3", "float", ml_dtypes.float8_e4m3fn),
            _plain("F8_E5M2", "float", ml_dtypes.float8_e5m2),
            _plain("F8_E4M3FNUZ", "float", ml_dtypes.float8_e4m3fnuz),
            _plain("F8_E5M2FNUZ", "float", ml_dtypes.float8_e5m2fnuz),
            _plain("F8_E8M0", "float", ml_dtypes.float8_e8m0fnu),
            _packed("F4", "float", ml_dtypes.float4_e2m1fn, 4),
            _packed("F6_E2M3", "float", ml_dtypes.float6_e2m3fn, 6),
            _packed("F6_E3M2", "float", ml_dtypes.float6_e3m2fn, 6),
            _packed("U4", "int", ml_dtypes.uint4, 4),
            _packed("I4", "int", ml_dtypes.int4, 4),
            _packed("U2", "int", ml_dtypes.uint2, 2),
            _packed("I2", "int", ml_dtypes.int2, 2),
        )
    }
)
F32 = DTYPES["F32"]
_BY_NUMPY = MappingProxyType({dtype.numpy: dtype for dtype in DTYPES.values()})


def unknown(name: str) -> DType:
    """Stands in for a type we cannot decode, so that its tensor can still be listed."""
    return DType(name, "unknown", np.dtype(np.uint8), 1, 1)


def from_numpy(numpy: np.dtype[Any]) -> DType | None:
    return _BY_NUMPY.get(numpy) or _BY_NUMPY.get(numpy.newbyteorder("<"))


def widened(numpy: np.dtype[Any]) -> np.dtype[Any]:
    """The type itself if NumPy has it built in, else the smallest built-in type that holds every value."""
    if numpy.isbuiltin != 2:
        return numpy
    if _BY_NUMPY[numpy].kind == "int":
        return np.dtype(np.uint8 if numpy.name.startswith("u") else np.int8)
    return np.dtype(np.float32)


def widen(values: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return values.astype(widened(values.dtype), copy=False)


def to_real(values: Array) -> Array:
    """Values that NumPy can order and add: complex by magnitude, bool as 0 and 1, small floats as float32."""
    with np.errstate(invalid="ignore", over="ignore"):
        if values.dtype.kind == "c":
            return np.asarray(np.abs(values.astype(np.complex128)))
        if values.dtype.kind == "b":
            return np.asarray(values.view(np.uint8) != 0).view(np.uint8)
        return values.astype(np.float32) if values.dtype == np.float16 else widen(values)


def builtin(dtype: DType) -> DType:
    return _BY_NUMPY[widened(dtype.numpy)]
