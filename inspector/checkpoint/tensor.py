"""A lazy tensor: nothing is read until values are asked for, and then only their bytes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from inspector.checkpoint import survey
from inspector.checkpoint.stored import nameless
from inspector.checkpoint.survey import Survey
from inspector.core import dtypes, windows, words
from inspector.core.bytefile import ByteFile
from inspector.core.displayed import Displayed
from inspector.core.dtypes import Array
from inspector.core.findings import Finding
from inspector.core.job import Job
from inspector.core.manifest import Entry, Shape
from inspector.core.slicing import Selection, SlicedValues
from inspector.core.windows import Values
from inspector.errors import LimitError
from inspector.quant.scheme import Scheme
from inspector.quant.weight import Observer, Weight, observed
from inspector.sources.cache import Cache
from inspector.stats.result import Stats

if TYPE_CHECKING:
    import torch

RESULTS_VERSION = 5
"""Raise this when a fix changes any value or statistic, so that cached results are dropped."""


class TensorInfo(NamedTuple):
    """What the headers say. `nbytes` is the stored size; `problem` says why the values cannot be read."""

    name: str
    shape: Shape
    dtype: str
    nbytes: int
    file: str
    problem: str | None = None
    scheme: str | None = None
    parts: tuple[str, ...] = ()

    @property
    def kind(self) -> str:
        """How it is stored: its quantisation scheme if it has one, else its dtype."""
        return self.scheme or self.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False, repr=False)
class Tensor(Displayed):
    """Index it as a NumPy array to get a lazy slice."""

    info: TensorInfo
    full: Values
    entries: tuple[Entry, ...]
    files: tuple[ByteFile, ...]
    cache: Cache
    job: Job
    selection: Selection | None = None
    weight: Weight | None = None
    parts: tuple[TensorInfo, ...] = ()
    caveat: Finding | None = None
    """Why this is not quite what was asked for: stored values for real ones, or a tensor under another name."""

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def dtype(self) -> str:
        return self.info.dtype

    @property
    def encoding(self) -> Scheme | dtypes.DType:
        """How it is stored, for decisions. `info.kind` is the same in words."""
        return self.weight.encoding if self.weight else self.entries[0].dtype

    @property
    def file(self) -> str:
        return self.info.file

    @property
    def shape(self) -> Shape:
        return self.selection.shape if self.selection else self.info.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The stored bytes, or a slice's share of them."""
        return -(-self.info.nbytes * self.count // self.info.numel) if self.info.numel else self.info.nbytes

    @property
    def values(self) -> Values:
        return SlicedValues(self.full, self.selection) if self.selection else self.full

    @property
    def indices(self) -> Selection:
        return self.selection or Selection.everything(self.info.shape)

    @property
    def recipe(self) -> tuple[object, ...]:
        """Equal recipes over equal bytes in `files` give the same values, under any names. Its repr is a cache key."""
        if not self.weight:
            return RESULTS_VERSION, *map(nameless, self.entries), str(self.selection)
        files = [file.name for file in self.files]
        parts = [(files.index(entry.ranges[0].file), nameless(entry)) for entry in self.entries]
        return RESULTS_VERSION, parts, str(self.selection), repr((self.weight.encoding, self.full))

    def __getitem__(self, key: Any) -> "Tensor":
        selection = self.indices.select(key)
        return replace(self, selection=None if selection == Selection.everything(self.info.shape) else selection)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        part = f"[{self.selection}]" if self.selection else ""
        text = f"{self.name}{part} {words.shape(self.shape)} {self.dtype}, {words.size(self.nbytes)}"
        return f"<Tensor {words.printable(text)}>"

    def using(self, job: Job) -> "Tensor":
        return replace(self, job=job)

    def observed(self, observer: Observer | None) -> Values:
        """Its values. If it is quantised, `observer` is shown the codes and scales of whatever is read."""
        return observed(self.values, observer) if self.weight and observer else self.values

    def forget(self) -> None:
        """Free the scales that were kept from one window to the next. Over a whole model they come to gigabytes."""
        if self.weight:
            self.weight.forget()

    def stats(self) -> Stats:
        return self.survey(picture=False, usage=False).stats

    def survey(self, *, picture: bool = True, usage: bool = True) -> Survey:
        return survey.of(self, picture, usage)

    def cached_survey(self, *, picture: bool = True, usage: bool = True) -> Survey | None:
        return survey.cached(self, survey.slot_of(self), picture, usage)

    def first(self, count: int = 100) -> Array:
        """The first values in row-major order."""
        return self._flat(0, min(count, self.count))

    def last(self, count: int = 10) -> Array:
        return self._flat(max(self.count - count, 0), self.count)

    def _flat(self, start: int, stop: int) -> Array:
        values = self.values
        parts = [values.read(window, self.job).reshape(-1) for window in windows.flat_span(self.shape, start, stop)]
        return dtypes.widen(np.concatenate(parts) if parts else np.empty(0, values.dtype.numpy))

    def chunks(self) -> Iterator[tuple[windows.Window, Array]]:
        """Every value once, in storage order, as windows of bounded size."""
        values = self.values
        todo = windows.chunks(values) if self.count else [windows.whole(self.shape)]
        yield from self.job.map(lambda window: (window, values.read(window, self.job)), todo, values.pace().workers)
        self.forget()

    def numpy(self, *, widen: bool = True) -> Array:
        """BF16, FP8 and FP4 come as float32, which holds them exactly; `widen=False` gives their ml_dtypes type."""
        numpy = self.full.dtype.numpy
        try:
            array = np.empty(self.shape, dtypes.widened(numpy) if widen else numpy)
        except MemoryError:
            raise LimitError(f"{self.name} does not fit in memory. Take a slice, or use stats() or chunks().") from None
        with self.job.phase(f"Reading {words.size(self.nbytes)} of {self.name}", self.nbytes):
            for window, chunk in self.chunks():
                with np.errstate(invalid="ignore"):
                    array[windows.position(window, windows.whole(self.shape))] = chunk
        return array

    def torch(self) -> "torch.Tensor":
        """Bit-exact and in the tensor's own dtype, wherever torch has it."""
        from inspector.core.torch_types import to_torch

        return to_torch(self.numpy(widen=False))

    def keep_offline(self) -> None:
        """Download the shards that hold this tensor into the Hub's cache."""
        for file in self.files:
            file.keep_offline(self.job)
