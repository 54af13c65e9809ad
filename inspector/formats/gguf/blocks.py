"""GGML's tensor types. Compiled loops decode the common ones, the `gguf` package most others, and NumPy the rest."""

from collections.abc import Callable
from functools import cache, partial
from types import MappingProxyType

import numpy as np

from inspector.core import dtypes
from inspector.core.dtypes import Array, DType
from inspector.core.native.loop import Loop, are_loaded

_PLAIN = {0: "F32", 1: "F16", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 30: "BF16", 43: "F8_E4M3"}
_HALVES_AT = {"Q4_0": (0,), "Q8_0": (0,), "Q4_K": (0, 2), "Q6_K": (208,), "MXFP4": (), "NVFP4": ()}
"""The only blocks with a defined big-endian form, and where their float16 fields lie."""
_BLOCKS_AT_A_TIME = 1 << 18


def _scale(blocks: Array, scalar: str = "<f2") -> Array:
    return blocks[:, : np.dtype(scalar).itemsize].copy().view(scalar).astype(np.float32)


def _q8_1(blocks: Array) -> Array:
    return np.asarray(_scale(blocks) * blocks[:, 4:].view(np.int8))


def _q8_k(blocks: Array) -> Array:
    return np.asarray(_scale(blocks, "<f4") * blocks[:, 4:260].view(np.int8))


def _q1_0(blocks: Array) -> Array:
    return np.asarray(_scale(blocks) * (2 * dtypes.unpack_bits(blocks[:, 2:], 1).view(np.int8) - 1))


def _q2_0(blocks: Array) -> Array:
    return np.asarray(_scale(blocks) * (dtypes.unpack_bits(blocks[:, 2:], 2).view(np.int8) - 1))


_OURS: dict[int, tuple[str, int, int, Callable[[Array], Array]]] = {
    9: ("Q8_1", 32, 36, _q8_1),
    15: ("Q8_K", 256, 292, _q8_k),
    41: ("Q1_0", 128, 18, _q1_0),
    42: ("Q2_0", 64, 18, _q2_0),
}

# Listed here because importing `gguf` takes a tenth of a second.
COMPILED = MappingProxyType(
    {
        2: ("Q4_0", 32, 18),
        3: ("Q4_1", 32, 20),
        6: ("Q5_0", 32, 22),
        7: ("Q5_1", 32, 24),
        8: ("Q8_0", 32, 34),
        10: ("Q2_K", 256, 84),
        11: ("Q3_K", 256, 110),
        12: ("Q4_K", 256, 144),
        13: ("Q5_K", 256, 176),
        14: ("Q6_K", 256, 210),
        20: ("IQ4_NL", 32, 18),
        23: ("IQ4_XS", 256, 136),
        39: ("MXFP4", 32, 17),
    }
)
_WORTH_COMPILING = 1 << 16


def _with_gguf(type_id: int, blocks: Array) -> Array:
    import gguf

    # Given as one long row, because the library works through sixteen rows at a time.
    return np.asarray(gguf.quants.dequantize(blocks.reshape(1, -1), gguf.GGMLQuantizationType(type_id)))


def _unpack(decode: Callable[[Array], Array], size: int, swapped: tuple[int, ...], data: Array) -> Array:
    blocks = data.reshape(-1, size)
    for offset in swapped:
        blocks[:, [offset, offset + 1]] = blocks[:, [offset + 1, offset]]
    return decode(blocks).reshape(-1)


def _in_batches(decode: Callable[[Array], Array], values: int, blocks: Array) -> Array:
    decoded = np.empty((len(blocks), values), np.float32)
    step = _BLOCKS_AT_A_TIME // values
    with np.errstate(all="ignore"):
        for start in range(0, len(blocks), step):
            decoded[start : start + step] = decode(blocks[start : start + step]).reshape(-1, values)
    return decoded


def _compiled(type_id: int, blocks: Array) -> Array:
    """Both ways give the same bits, so a few values need not wait for a loop's first compiling."""
    name, values, _ = COMPILED[type_id]
    if len(blocks) * values < _WORTH_COMPILING and not are_loaded():
        return _in_batches(partial(_with_gguf, type_id), values, blocks)
    decoded = np.empty((len(blocks), values), np.float32)
    Loop("inspector.formats.gguf.kernels", name.lower())(np.ascontiguousarray(blocks), decoded)
    return decoded


@cache
def dtype_of(type_id: int, big_endian: bool) -> DType:
    if type_id in _PLAIN:
        return dtypes.DTYPES[_PLAIN[type_id]]
    if type_id in COMPILED:
        (name, values, size), decode = COMPILED[type_id], partial(_compiled, type_id)
    elif type_id in _OURS:
        name, values, size, ours = _OURS[type_id]
        decode = partial(_in_batches, ours, values)
    else:
        import gguf

        kind = next((kind for kind in gguf.GGML_QUANT_SIZES if kind == type_id), None)
        if kind is None or not hasattr(gguf.quants, kind.name):
            return dtypes.unknown(kind.name if kind else f"GGML type {type_id}")
        name, (values, size) = kind.name, gguf.GGML_QUANT_SIZES[kind]
        decode = partial(_in_batches, partial(_with_gguf, type_id), values)
    if big_endian and name not in _HALVES_AT:
        return dtypes.unknown(f"big-endian {name}")
    unpack = partial(_unpack, decode, size, _HALVES_AT[name] if big_endian else ())
    return DType(name, "float", np.dtype(np.float32), values, size, unpack=unpack)
