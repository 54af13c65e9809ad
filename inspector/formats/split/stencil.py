"""A rank's pickle with gaps for what is that rank's own, so that the other ranks' need not be followed again."""

import io
import pickle
import re
from typing import Any

from inspector.core.job import Job
from inspector.formats.pytorch import unpickle
from inspector.formats.pytorch.unpickle import Global, Machine

_COORDINATE, _GROUPS = "_coordinate_on_dim", "_dim_group_names"
_NUMBERS = ("_rank", "_hash", "_thread_id")
_FIELDS = frozenset((_COORDINATE, _GROUPS, *_NUMBERS))
_INTEGERS = ("BININT1", "BININT2", "BININT", "LONG1")
_WIDTHS = {pickle.BININT1: 1, pickle.BININT2: 2, pickle.BININT: 4}
_DEVICE = re.compile(r"\w+:\d+")


class Stencil:
    """The gaps are a rank's number, place in each mesh, process groups and device, and the hashes of its process.

    No tensor's name, shape or storage depends on those. All else must agree byte for byte.
    """

    def __init__(self, data: bytes, file: str, job: Job) -> None:
        self._stream = io.BytesIO(data)
        self._gaps: list[tuple[int, int]] = []
        self._coordinates: dict[int, tuple[Any, range]] = {}
        self._field: str | None = None
        self._first_gap = 0
        self._private: dict[int, Any] = {}
        self._made: Any = None
        self._leaks = False
        self.pickle = unpickle.load(self._stream, file, job, watch=self._watch)
        starts, stops = [0, *(stop for _, stop in self._gaps)], [*(start for start, _ in self._gaps), len(data)]
        self._between = [data[start:stop] for start, stop in zip(starts, stops, strict=True)]
        self._is_text = [data.startswith(pickle.BINUNICODE, start) for start, _ in self._gaps]

    def gaps_of(self, coordinate: Any) -> range | None:
        """Which of the values that `fit` gives stand for this coordinate of the pickle."""
        return self._coordinates[id(coordinate)][1] if id(coordinate) in self._coordinates else None

    def fit(self, data: bytes) -> list[int] | None:
        """The numbers that another pickle has in the gaps, with zero for a text. None if it differs elsewhere."""
        position, values = 0, []
        for same, is_text in zip(self._between, self._is_text, strict=False):
            if not data.startswith(same, position):
                return None
            position += len(same) + 1
            code = data[position - 1 : position]
            if is_text and code == pickle.BINUNICODE:
                position += 4 + int.from_bytes(data[position : position + 4], "little")
                values.append(0)
                continue
            if code == pickle.LONG1:
                width, position = int.from_bytes(data[position : position + 1], "little"), position + 1
            else:
                width = _WIDTHS.get(code, 0)
            if is_text or not width:
                return None
            is_signed = code in (pickle.BININT, pickle.LONG1)
            values.append(int.from_bytes(data[position : position + width], "little", signed=is_signed))
            position += width
        return values if data[position:] == self._between[-1] and not self._leaks else None

    def _watch(self, machine: Machine, name: str, start: int) -> None:
        stack = machine.stack
        if name.endswith("PUT") or name == "MEMOIZE":
            if self._made is not None:
                self._private[id(self._made)] = self._made
            return
        top, field, self._made = stack[-1] if stack else None, self._field, None
        if name.endswith("GET") and id(top) in self._private and field not in (_COORDINATE, _GROUPS):
            self._leaks |= not _is_device(stack)
        if type(top) is str and top in _FIELDS:
            self._field, self._first_gap = top, len(self._gaps)
        elif name in _INTEGERS and (field in _NUMBERS or field == _COORDINATE or _is_device(stack)):
            self._gaps.append((start, self._stream.tell()))
            self._field = field if field == _COORDINATE else None
        elif name == "BINUNICODE" and (_is_device(stack) or (field == _GROUPS and str(top).isalnum())):
            self._gaps.append((start, self._stream.tell()))
            self._made = top
        elif field and not (field in (_COORDINATE, _GROUPS) and name in ("EMPTY_LIST", "MARK")):
            if field == _COORDINATE and name.startswith(("TUPLE", "APPEND")):
                self._coordinates[id(top)] = top, range(self._first_gap, len(self._gaps))
                self._private[id(top)] = top
            if field != _GROUPS or not (name.endswith("GET") and id(top) in self._private):
                self._field = None


def _is_device(stack: list[Any]) -> bool:
    """Whether the top is a storage's `cuda:3`, or the 3 of `torch.device("cuda", 3)`."""
    match stack:
        case ["storage", Global(), str(), str(place)]:
            return bool(_DEVICE.fullmatch(place))
        case [*_, Global("torch.device"), str(), int()]:
            return True
    return False
