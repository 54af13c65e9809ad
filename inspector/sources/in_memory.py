"""Arrays in memory, laid end to end as if they were one file. Only the bytes that are asked for are copied."""

import json
from bisect import bisect_right
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from inspector.core import windows
from inspector.core.bytefile import ByteFile, MemoryFile
from inspector.core.dtypes import Array, DType
from inspector.core.job import Job
from inspector.core.manifest import Entry, Shape
from inspector.core.torch_types import stored_bytes
from inspector.errors import ChangedError, UsageError
from inspector.sources.local import FileSet


@dataclass(frozen=True)
class LiveArray:
    """Arrays with the same `place` are the very same values, as tied weights are."""

    dtype: DType
    shape: Shape
    place: Hashable
    read: Callable[[tuple[slice, ...]], Array]
    is_unchanged: Callable[[], bool] = lambda: True
    problem: str | None = None


class ArrayFile(ByteFile):
    """It has no identity, so nothing about it is ever cached. `unfilled` says what is wrong with unsaved buffers."""

    def __init__(self, name: str, arrays: Mapping[str, LiveArray], unfilled: Mapping[str, str]) -> None:
        self.name, self._arrays, self._size, self.unfilled = name, arrays, 0, unfilled
        self.entries: list[Entry] = []
        self._stored: list[Entry] = []
        offsets: dict[Hashable, int] = {}
        for key, array in arrays.items():
            entry = Entry(key, array.dtype, array.shape, name, self._size, 0, problem=array.problem)
            entry = entry._replace(nbytes=array.dtype.nbytes(entry.numel))
            if entry.nbytes and array.place not in offsets:
                offsets[array.place] = self._size
                self._stored.append(entry)
                self._size += entry.nbytes
            self.entries.append(entry._replace(offset=offsets.get(array.place, 0)))

    def __getstate__(self) -> NoReturn:
        raise UsageError("A model in memory cannot be sent to other processes. Leave out `client`, or save it first.")

    def size(self, job: Job) -> int:
        return self._size

    def peek(self, offset: int, length: int, job: Job) -> bytes:
        return b""

    def read_into(self, offset: int, buffer: memoryview, job: Job) -> int:
        length, filled = max(min(len(buffer), self._size - offset), 0), 0
        job.reserve(length)
        while filled < length:
            entry = self._stored[bisect_right(self._stored, offset + filled, key=lambda each: each.offset) - 1]
            start = offset + filled - entry.offset
            stop = min(start + length - filled, entry.nbytes)
            self._confirm(entry.name)
            width, array = entry.dtype.block_bytes, self._arrays[entry.name]
            spare, end = start % width, filled + stop - start
            for window in windows.flat_span(entry.shape, start // width, -(-stop // width)):
                values = array.read(tuple(slice(axis.start, axis.stop) for axis in window))
                data = stored_bytes(values, entry.dtype)[spare:][: end - filled]
                buffer[filled : filled + len(data)] = data.data
                spare, filled = 0, filled + len(data)
        job.count(filled)
        return filled

    def places(self) -> dict[str, Hashable]:
        """Of the arrays that have values."""
        return {each.name: self._arrays[each.name].place for each in self._stored if not each.problem}

    def confirm_unchanged(self) -> None:
        for name in self._arrays:
            self._confirm(name)

    def _confirm(self, name: str) -> None:
        if not self._arrays[name].is_unchanged():
            raise ChangedError(f"{name} has changed since the model was opened. Open the model again.")


class MemorySource(FileSet):
    """`documents` are the JSON files that would be saved beside the weights."""

    never_loaded: Collection[str] = ()
    """Regular expressions for the tensors of a checkpoint that the model's class leaves out on purpose."""

    def __init__(self, title: str, weights: ArrayFile, documents: Mapping[str, Mapping[str, Any]], job: Job) -> None:
        files = {
            name: MemoryFile(name, json.dumps(content, default=_as_json).encode())
            for name, content in documents.items()
        }
        super().__init__(title, {weights.name: weights, **files}, job)
        self.target, self._weights = weights.name, weights
        # A model's folder holds more than the module knows of, such as its processor. An adapter's does not.
        self.complete = "config.json" not in documents

    def address(self, path: str) -> str:
        return self.title

    def confirm_unchanged(self) -> None:
        self._weights.confirm_unchanged()

    def shared_with(self, other: "MemorySource") -> list[str]:
        theirs = set(other._weights.places().values())
        return [name for name, place in self._weights.places().items() if place in theirs]


def _as_json(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)
