"""The bytes that tensors are written as, in order and in flat memory. Threads read ahead across tensors."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

from inspector.checkpoint.stored import bytes_of
from inspector.core import windows
from inspector.core.dtypes import Array
from inspector.core.job import Job
from inspector.engine import prefetch
from inspector.operations.convert import casting
from inspector.operations.convert.plan import Planned
from inspector.operations.export.stream import row_major, row_major_bytes

_CAST_VALUES = 1 << 20
_MOST_CASTING = 8
"""Threads, each of which holds several copies of its window."""


class Chunk(NamedTuple):
    name: str
    data: memoryview
    loss: casting.Loss


class _Task(NamedTuple):
    name: str
    planned: Planned
    window: windows.Window

    @property
    def nbytes(self) -> int:
        return windows.count_of(self.window) * self.planned.tensor.full.dtype.numpy.itemsize


def chunks(tensors: Mapping[str, Planned], job: Job) -> Iterator[Chunk]:
    """An empty tensor has none."""
    filled = (item for item in tensors.items() if item[1].tensor.count)
    for by_rows, run in groupby(filled, key=lambda item: _reads_by_rows(item[1])):
        alike = dict(run)
        yield from _in_windows(alike, job) if by_rows else _rearranged(alike)


def _reads_by_rows(planned: Planned) -> bool:
    tensor = planned.tensor
    order = [axis for axis in tensor.values.pace().order if tensor.shape[axis] > 1]
    return order == sorted(order) and planned.dtype.bits >= 8


def _is_computed(planned: Planned) -> bool:
    return planned.dtype != planned.tensor.encoding or len(planned.tensor.files) > 1


def _chunk(name: str, planned: Planned, values: Array) -> Chunk:
    result, loss = casting.cast(values.ravel(), planned.tensor.full.dtype, planned.dtype)
    return Chunk(name, bytes_of(result), loss)


def _in_windows(tensors: Mapping[str, Planned], job: Job) -> Iterator[Chunk]:
    def tasks() -> Iterator[_Task]:
        for name, each in tensors.items():
            shape, most = each.tensor.shape, each.tensor.values.pace().chunk_values
            most = min(most, _CAST_VALUES) if _is_computed(each) else most
            for window in windows.split(windows.whole(shape), most, range(len(shape))):
                yield _Task(name, each, window)

    def read(batch: list[_Task]) -> list[Chunk]:
        whole = [task.planned.tensor for task in batch if windows.count_of(task.window) == task.planned.tensor.count]
        with prefetch.held(whole):
            return [_chunk(name, each, each.tensor.values.read(window, job)) for name, each, window in batch]

    workers = max(each.tensor.values.pace().workers for each in tensors.values())
    workers = min(workers, _MOST_CASTING) if any(map(_is_computed, tensors.values())) else workers
    batches = job.map(read, prefetch.batches(tasks(), lambda task: task.nbytes), workers)
    for name, run in groupby((chunk for batch in batches for chunk in batch), key=lambda chunk: chunk.name):
        yield from run
        tensors[name].tensor.forget()


def _rearranged(tensors: Mapping[str, Planned]) -> Iterator[Chunk]:
    """Those that are stored by columns, or written with two values in a byte."""
    for name, each in tensors.items():
        if each.dtype.bits < 8:
            yield from (Chunk(name, data, casting.Loss()) for data in row_major_bytes(each.tensor, each.dtype))
            continue
        for values in row_major(each.tensor):
            yield _chunk(name, each, values)
