"""A tensor that is fetched once, however often it is gone through."""

import io
import itertools
import math
import tempfile
import threading
import weakref
from dataclasses import dataclass, fields
from functools import cached_property
from typing import BinaryIO

import numpy as np

from inspector.checkpoint.stored import bytes_of
from inspector.checkpoint.tensor import Tensor
from inspector.core import windows, words
from inspector.core.dtypes import Array, DType
from inspector.core.job import Job
from inspector.core.manifest import Shape
from inspector.core.windows import Pace, Values, Window
from inspector.errors import OutputError
from inspector.quant.weight import Observer, observed

_MOST_IN_MEMORY = 64 << 20


class Copy:
    """Each chunk comes from `base` the first time, and after that from memory or a nameless temporary file."""

    def __init__(self, base: Values) -> None:
        self._base, self._pace = base, base.pace()
        self._tile = windows.tile_for(windows.whole(base.shape), self._pace.chunk_values, self._pace.order)
        self.nbytes = math.prod(base.shape) * base.dtype.numpy.itemsize
        self._held: dict[Window, Array] = {}
        self._offsets: dict[Window, int] = {}
        self._fetching: dict[Window, threading.Lock] = {}
        self._file_lock = threading.Lock()

    @property
    def shape(self) -> Shape:
        return self._base.shape

    @property
    def dtype(self) -> DType:
        return self._base.dtype

    @property
    def is_complete(self) -> bool:
        return len(self._held) + len(self._offsets) == windows.tile_count(windows.whole(self.shape), self._tile)

    def pace(self) -> Pace:
        return self._pace

    def read(self, window: Window, job: Job) -> Array:
        if not window or not windows.count_of(window) or any(axis.step != 1 for axis in window):
            return self._base.read(window, job)
        job.check()
        touched = [
            [range(start, min(start + step, length)) for start in range(axis[0] // step * step, axis.stop, step)]
            for axis, step, length in zip(window, self._tile, self.shape, strict=True)
        ]
        values = np.empty(windows.shape_of(window), self.dtype.numpy)
        for chunk in itertools.product(*touched):
            shared = tuple(
                range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(chunk, window, strict=True)
            )
            values[windows.position(shared, window)] = self._chunk(chunk, job)[windows.position(shared, chunk)]
        return values

    def _chunk(self, chunk: Window, job: Job) -> Array:
        with self._fetching.setdefault(chunk, threading.Lock()):
            if chunk in self._held:
                return self._held[chunk]
            if chunk in self._offsets:
                return self._load(chunk)
            values = self._base.read(chunk, job)
            if self.nbytes <= _MOST_IN_MEMORY:
                self._held[chunk] = values
            else:
                self._store(chunk, values)
            return values

    @cached_property
    def _file(self) -> BinaryIO:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - lives as long as this object
        weakref.finalize(self, file.close)
        return file

    def _store(self, chunk: Window, values: Array) -> None:
        data = bytes_of(np.ascontiguousarray(values))
        try:
            with self._file_lock:
                offset = self._file.seek(0, io.SEEK_END)
                while data:
                    data = data[self._file.write(data) :]
        except OSError as error:
            raise OutputError(
                f"Cannot keep a temporary copy of {words.size(self.nbytes)}: {error.strerror}. "
                "Free some space, set TMPDIR, or take a slice."
            ) from error
        self._offsets[chunk] = offset

    def _load(self, chunk: Window) -> Array:
        values = np.empty(windows.shape_of(chunk), self.dtype.numpy)
        with self._file_lock:
            self._file.seek(self._offsets[chunk])
            self._file.readinto(bytes_of(values))  # type: ignore[attr-defined]
        return values


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _KeptTensor(Tensor):
    copy: Copy
    copied: str
    """The slice that the copy holds. A narrower one reads from the source."""

    @property
    def values(self) -> Values:
        return self.copy if str(self.selection) == self.copied else super().values

    def observed(self, observer: Observer | None) -> Values:
        # The copy holds no codes or scales.
        return observed(super().values, observer) if self.weight and observer else self.values


def kept(tensor: Tensor) -> Tensor:
    """The same tensor, which keeps what it reads. A large local one is left as it is: its file is as near as a copy."""
    if isinstance(tensor.values, Copy):
        return tensor
    copy = Copy(tensor.values)
    if copy.nbytes > _MOST_IN_MEMORY and tensor.files and not is_remote(tensor):
        return tensor
    given = {field.name: getattr(tensor, field.name) for field in fields(Tensor)}
    return _KeptTensor(**given, copy=copy, copied=str(tensor.selection))


def fill(tensor: Tensor) -> None:
    """Complete its copy, if it has one, on as many threads as the source allows."""
    if isinstance(copy := tensor.values, Copy) and not copy.is_complete:
        with tensor.job.phase(f"Reading {words.size(tensor.nbytes)} of {tensor.name}", tensor.nbytes):
            for _ in tensor.chunks():
                pass


def is_remote(tensor: Tensor) -> bool:
    return any(file.link.waits for file in tensor.files)


def bytes_on_disk(tensor: Tensor) -> int:
    """What its copy takes of the temporary folder, once it has all been read."""
    values = tensor.values
    return values.nbytes if isinstance(values, Copy) and values.nbytes > _MOST_IN_MEMORY else 0


def bytes_to_fetch(tensor: Tensor) -> int:
    values = tensor.values
    return tensor.nbytes if is_remote(tensor) and not (isinstance(values, Copy) and values.is_complete) else 0
