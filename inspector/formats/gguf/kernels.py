"""Compiled decoders of the common GGUF types, from rows of blocks to rows of float32.

Each rounds where the `gguf` library does, so that the bits are the same. The offsets are those of ggml's block structs.
"""

from typing import Any

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.native.compiler import kernel, part
from inspector.core.native.lanes import convert, filled, load, looked_up, store, viewed

_IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8)
_FP4_DOUBLED = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)
_LANE = np.arange(16, dtype=np.int32)


@part
def _short(block: Array, place: int) -> Any:
    return np.int64(block[place]) | np.int64(block[place + 1]) << 8


@part
def _half(block: Array, place: int) -> Any:
    """Numba has no float16."""
    bits = _short(block, place)
    size = bits & 0x7FFF
    if size < 0x400:
        word = np.int64(np.float32(np.float32(size) * np.float32(2.0**-24)).view(np.uint32))
    else:
        word = (size << 13) + (0x38000000 if size < 0x7C00 else 0x70000000)
    return np.uint32(word | (bits & 0x8000) << 16).view(np.float32)


@part
def _codes(block: Array, place: int, shift: int, mask: int) -> Any:
    """One field from each of sixteen bytes."""
    return convert(load(block, place, 16), np.int32) >> shift & mask


@part
def _five_bits(block: Array, place: int, half: int) -> Any:
    """A word of fifth bits comes first, and then the nibbles."""
    fifth = filled(np.int32(_short(block, place + 2 * half)), 16) >> load(_LANE, 0, 16) & 1
    return _codes(block, place + 4, 4 * half, 15) | fifth << 4


@part
def _levels(table: Array, block: Array, place: int, half: int) -> Any:
    return convert(looked_up(load(table, 0, 16), load(block, place, 16) >> 4 * half & 15), np.float32)


@kernel
def q8_0(blocks: Array, out: Array) -> None:
    for number in range(len(blocks)):
        block = blocks[number]
        store(out[number], 0, convert(viewed(load(block, 2, 32), np.int8), np.float32) * _half(block, 0))


@kernel
def q4_0(blocks: Array, out: Array) -> None:
    for number in range(len(blocks)):
        block = blocks[number]
        scale = _half(block, 0)
        for half in range(2):
            store(out[number], 16 * half, convert(_codes(block, 2, 4 * half, 15) - 8, np.float32) * scale)


@kernel
def q4_1(blocks: Array, out: Array) -> None:
    for number in range(len(blocks)):
        block = blocks[number]
        scale, offset = _half(block, 0), _half(block, 2)
        for half in range(2):
            store(out[number], 16 * half, convert(_codes(block, 4, 4 * half, 15), np.float32) * scale + offset)


@kernel
def q5_0(blocks: Array, out: Array) -> None:
    for number in range(len(blocks)):
        block = blocks[number]
        scale = _half(block, 0)
        for half in range(2):
            store(out[number], 16 * half, convert(_five_bits(block, 2, half) - 16, np.float32) * scale)


@kernel
def q5_1(blocks: Array, out: Array) -> None:
    for number in range(len(blocks)):
        block = blocks[number]
        scale, offset = _half(block, 0), _half(block, 2)
        for half in range(2):
            store(out[number], 16 * half, convert(_five_bits(block, 4, half), np.float32) * scale + offset)


@kernel
def iq4_nl(blocks: Array, out: Array) -> None:
    for number in range(len(blocks)):
        block = blocks[number]
        scale = _half(block, 0)
        for half in range(2):
            store(out[number], 16 * half, _levels(_IQ4_LEVELS, block, 2, half) * scale)


@kernel
def mxfp4(blocks: Array, out: Array) -> None:
    for number in range(len(blocks)):
        block = blocks[number]
        exponent = np.int64(block[0])
        half_scale = np.uint32(0x200000 << exponent if exponent < 2 else (exponent - 1) << 23).view(np.float32)
        for half in range(2):
            store(out[number], 16 * half, _levels(_FP4_DOUBLED, block, 1, half) * half_scale)


@kernel
def iq4_xs(blocks: Array, out: Array) -> None:
    for number in range(len(blocks)):
        block = blocks[number]
        shared, high = _half(block, 0), _short(block, 2)
        for run in range(8):
            low = np.int64(block[4 + run // 2]) >> 4 * (run % 2) & 15
            scale = shared * np.float32((low | (high >> 2 * run & 3) << 4) - 32)
            for half in range(2):
                store(out[number], 32 * run + 16 * half, _levels(_IQ4_LEVELS, block, 8 + 16 * run, half) * scale)


@part
def _two_bits(block: Array, place: int, run: int) -> Any:
    """Of a run of sixteen. Each byte serves four runs, which lie 32 values apart."""
    return _codes(block, place + 32 * (run // 8) + 16 * (run % 2), run & 6, 3)


@kernel
def q2_k(blocks: Array, out: Array) -> None:
    for number in range(len(blocks)):
        block = blocks[number]
        shared, shared_minimum = _half(block, 80), _half(block, 82)
        for run in range(16):
            both = np.int64(block[run])
            scale, minimum = shared * np.float32(both & 15), shared_minimum * np.float32(both >> 4)
            store(out[number], 16 * run, convert(_two_bits(block, 16, run), np.float32) * scale - minimum)


@kernel
def q3_k(blocks: Array, out: Array) -> None:
    for number in range(len(blocks)):
        block = blocks[number]
        shared = _half(block, 108)
        for run in range(16):
            low = np.int64(block[96 + run % 8]) >> 4 * (run // 8) & 15
            high = np.int64(block[104 + run % 4]) >> 2 * (run // 4) & 3
            codes = _two_bits(block, 32, run) | _codes(block, 16 * (run % 2), run // 2, 1) << 2
            store(out[number], 16 * run, convert(codes - 4, np.float32) * (shared * np.float32((low | high << 4) - 32)))


@part
def _six_bits(block: Array, run: int, which: int) -> Any:
    """The scale (0) or the minimum (1) of a run of 32, from the twelve bytes that Q4_K and Q5_K pack them in."""
    first = np.int64(block[4 + 4 * which + run % 4])
    return np.float32(first & 63 if run < 4 else np.int64(block[8 + run]) >> 4 * which & 15 | first >> 6 << 4)


@kernel
def q4_k(blocks: Array, out: Array) -> None:
    for number in range(len(blocks)):
        block = blocks[number]
        shared, shared_minimum = _half(block, 0), _half(block, 2)
        for run in range(8):
            scale, minimum = shared * _six_bits(block, run, 0), shared_minimum * _six_bits(block, run, 1)
            for half in range(2):
                codes = _codes(block, 16 + 32 * (run // 2) + 16 * half, 4 * (run % 2), 15)
                store(out[number], 32 * run + 16 * half, convert(codes, np.float32) * scale - minimum)


@kernel
def q5_k(blocks: Array, out: Array) -> None:
    for number in range(len(blocks)):
        block = blocks[number]
        shared, shared_minimum = _half(block, 0), _half(block, 2)
        for run in range(8):
            scale, minimum = shared * _six_bits(block, run, 0), shared_minimum * _six_bits(block, run, 1)
            for half in range(2):
                low = _codes(block, 48 + 32 * (run // 2) + 16 * half, 4 * (run % 2), 15)
                codes = low | _codes(block, 16 + 16 * half, run, 1) << 4
                store(out[number], 32 * run + 16 * half, convert(codes, np.float32) * scale - minimum)


@kernel
def q6_k(blocks: Array, out: Array) -> None:
    for number in range(len(blocks)):
        block = blocks[number]
        shared = _half(block, 208)
        for run in range(16):
            low = _codes(block, 64 * (run // 8) + 16 * (run % 4), run & 4, 15)
            codes = (low | _two_bits(block, 128, run) << 4) - 32
            store(out[number], 16 * run, convert(codes, np.float32) * (shared * np.float32(np.int8(block[192 + run]))))
