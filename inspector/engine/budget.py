"""Sharing a number of bytes out among tensors, and picking the windows to spend it on."""

import math
import re
import zlib
from collections.abc import Sequence

from inspector.checkpoint.tensor import Tensor
from inspector.core import windows, words
from inspector.core.manifest import Entry
from inspector.core.windows import Pace, Window
from inspector.errors import UsageError

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_SLACK = 0.97
LEAST_OVERHEAD = 64
_MOST_WINDOWS = 8
_SMALL_TENSOR = 64 << 10
_LEAST_LOCAL, _LEAST_REMOTE, _MOST_REMOTE_TENSORS = 1 << 10, 4 << 10, 4000


def parse(budget: str | float | None) -> int | None:
    """`200MB` is 200,000,000 bytes."""
    text = "" if budget is None else str(budget).strip().lower()
    if not text:
        return None
    match = re.fullmatch(r"((?:\d{1,18}(?:\.\d*)?|\.\d+)(?:e\+?\d\d?)?)\s*([kmgt]i?)?b?", text)
    if not match:
        raise UsageError(f"Cannot read the budget `{budget}`. Write a size such as 200MB or 1.5GB.")
    return round(float(match[1]) * _UNITS[match[2] or ""])


def left_after_headers(budget: int, spent: int) -> int:
    if spent > budget:
        raise UsageError(
            f"A budget of {words.size(budget)} is too small for the headers, which take {spent} bytes. "
            f"The least that works is {math.ceil((spent + 2 * _LEAST_REMOTE) / 1000)}KB, for a first sample."
        )
    return budget - spent


def overhead(tensor: Tensor) -> int:
    """What any window of it costs besides its share: small scales are read whole, and archives have headers."""
    scales = sum(part.nbytes for part in tensor.parts[1:] if part.numel <= 16 << 10)
    return LEAST_OVERHEAD + scales + sum(map(_piece_headers, tensor.entries))


def _piece_headers(entry: Entry) -> int:
    """A small tensor is read whole, and a large one's windows each meet a piece or two."""
    met = entry.pieces if entry.nbytes <= _SMALL_TENSOR else entry.pieces[: 2 * _MOST_WINDOWS]
    return sum(piece.locator.header_bytes if piece.locator else LEAST_OVERHEAD for piece in met)


def shares(costs: Sequence[int], overheads: Sequence[int], available: int, remote: bool) -> list[float]:
    """The share of each tensor to read. Small ones are read whole, and the large all get the same bytes.

    Where that would leave each too little to be worth a request, an evenly spread subset is taken.
    """
    if sum(costs) + LEAST_OVERHEAD * len(costs) <= available:
        return [1.0] * len(costs)
    room, least = available * _SLACK, _LEAST_REMOTE if remote else _LEAST_LOCAL
    # Multiples of the golden ratio spread evenly, and never fall in step with the roles of a layer.
    chosen: list[int] = []
    for number in sorted(range(len(costs)), key=lambda number: number * 0.6180339887 % 1):
        price = min(costs[number], least) + overheads[number]
        if price <= room and (not remote or len(chosen) < max(_MOST_REMOTE_TENSORS, available >> 20)):
            room -= price
            chosen.append(number)
    room += sum(min(costs[number], least) for number in chosen)
    result = [0.0] * len(costs)
    for done, number in enumerate(sorted(chosen, key=costs.__getitem__)):
        granted = min(costs[number], room / (len(chosen) - done))
        result[number] = granted / costs[number] if costs[number] else 1.0
        room -= granted
    return result


def sample(name: str, shape: Sequence[int], pace: Pace, share: float, nbytes: int, among: int) -> list[Window]:
    """Windows spread over the tensor that hold at most `share` of it. The same name gets the same windows.

    Each window is a request, so the more tensors it is `among`, the fewer and longer its windows are.
    """
    whole = windows.whole(shape)
    if share >= 1:
        fits = math.prod(shape) <= pace.chunk_values
        return [whole] if fits else list(windows.split(whole, pace.chunk_values, pace.order))
    wanted = int(share * math.prod(shape))
    if not wanted:
        return []
    pieces = min(max(int(share * nbytes) // _LEAST_REMOTE, 1), _MOST_WINDOWS, max(_MOST_REMOTE_TENSORS // among, 1))
    tile = windows.tile_for(whole, min(max(wanted // pieces, 1), pace.chunk_values), pace.order)
    total, taken = windows.tile_count(whole, tile), wanted // math.prod(tile)
    start = zlib.crc32(name.encode(errors="replace")) / 2**32
    return [windows.tile_at(whole, tile, pace.order, int((number + start) * total / taken)) for number in range(taken)]
