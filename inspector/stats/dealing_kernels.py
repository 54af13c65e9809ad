"""The compiled loops of `dealt`. A key is a float32's bits, changed so that keys sort as the values do."""

from typing import Any

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.native.compiler import kernel, part


@kernel
def lay_out(buckets: Array, starts: Array) -> None:
    """`starts` takes where the pile of each top half of a key begins, and so do `buckets` in place of their counts."""
    taken = 0
    for pile in range(1 << 16):
        top = pile ^ (0x8000 if pile & 0x8000 else 0xFFFF)
        starts[pile], buckets[top], taken = taken, taken, taken + int(buckets[top])
    starts[1 << 16] = taken


@kernel
def deal(words: Array, cursors: Array, lows: Array) -> None:
    for place in range(words.size):
        word = words[place]
        top = np.uint32(word) >> np.uint32(16)
        cursor = cursors[top]
        lows[cursor], cursors[top] = word ^ word >> 31, cursor + 1


@kernel
def count_distinct(lows: Array, starts: Array, marks: Array) -> int:
    """Each pile marks its low halves in the zeroed `marks`, with a number of its own."""
    distinct, mark = 0, 0
    for pile in range(1 << 16):
        if starts[pile] == starts[pile + 1]:
            continue
        if mark == 255:
            marks[:], mark = 0, 0
        mark, halves = mark + 1, lows[starts[pile] : starts[pile + 1]]
        for place in range(halves.size):
            distinct += marks[halves[place]] != mark
            marks[halves[place]] = mark
    return distinct


@part
def _byte_at(tally: Array, rank: int) -> tuple[int, int]:
    """The byte that has this rank, and the rank among its equals."""
    byte = 0
    while rank >= tally[byte]:
        byte, rank = byte + 1, rank - tally[byte]
    return byte, rank


@part
def _half_at(halves: Array, rank: int, tally: Array) -> Any:
    tally[:] = 0
    for place in range(halves.size):
        tally[halves[place] >> 8] += 1
    high, rank = _byte_at(tally, rank)
    tally[:] = 0
    for place in range(halves.size):
        if halves[place] >> 8 == high:
            tally[halves[place] & 255] += 1
    return high << 8 | _byte_at(tally, rank)[0]


@kernel
def keys_at(lows: Array, starts: Array, piles: Array, ranks: Array, tally: Array, out: Array) -> None:
    """`piles` are those that hold the `ranks`. `tally` is room for 256 counts."""
    for number in range(ranks.size):
        start, stop = starts[piles[number]], starts[piles[number] + 1]
        out[number] = piles[number] << 16 | _half_at(lows[start:stop], ranks[number] - start, tally)


@kernel
def count_below(lows: Array, starts: Array, keys: Array, out: Array) -> None:
    for number in range(keys.size):
        pile, low, below = keys[number] >> 16, np.uint16(keys[number]), np.int32(0)
        halves = lows[starts[pile] : starts[pile + 1]]
        for place in range(halves.size):
            below = np.int32(below + (halves[place] < low))
        out[number] = starts[pile] + below
