"""Neighbouring small tensors, fetched with one request."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

from inspector.checkpoint.stored import MERGED_GAP_BYTES
from inspector.checkpoint.tensor import Tensor
from inspector.core.bytefile import ByteFile
from inspector.core.manifest import Entry
from inspector.errors import BudgetError, MissingFileError
from inspector.formats.checks import extent

Item = TypeVar("Item")
BATCH_BYTES = 4 << 20
_ROOM_FOR_SCALES = 64 << 10
"""Four weights of 1 MiB, with their scales, should still make one batch."""
_MOST_IN_A_BATCH = 512


def span(entry: Entry) -> tuple[int, int] | None:
    """The first byte of the file that reading all of `entry` touches, and the one after the last."""
    return entry.container.span() if entry.container else (entry.offset, entry.offset + extent(entry))


def place(tensor: Tensor) -> tuple[str, int]:
    """Sorts tensors into the order of their bytes."""
    first = tensor.entries[0].pieces[0].entry if tensor.entries[0].pieces else tensor.entries[0]
    return first.file, (span(first) or (0, 0))[0]


def batches(items: Iterable[Item], size: Callable[[Item], int]) -> Iterator[list[Item]]:
    batch: list[Item] = []
    total = 0
    for item in items:
        if batch and (total + size(item) > BATCH_BYTES + _ROOM_FOR_SCALES or len(batch) == _MOST_IN_A_BATCH):
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size(item)
    if batch:
        yield batch


@contextmanager
def held(tensors: Sequence[Tensor]) -> Iterator[bool]:
    """While inside, reads of these tensors are served from memory, where they lie side by side.

    Yields whether that covers all of them.
    """
    has_pieces = any(entry.pieces for tensor in tensors for entry in tensor.entries)
    if has_pieces and not any(file.link.waits for tensor in tensors for file in tensor.files):
        # A disk holds nothing, and there may be thousands of pieces to look through.
        yield False
        return
    spans, ranges = defaultdict(list), 0
    for tensor in tensors:
        files = {file.name: file for file in tensor.files}
        for entry in (each for whole in tensor.entries for each in whole.ranges):
            ranges += 1
            if not entry.problem and (found := span(entry)) and found[1] - found[0] <= BATCH_BYTES:
                spans[files[entry.file]].append(found)
    if not spans:
        yield not ranges
        return
    job = tensors[0].job
    gap = 128 if job.is_limited else MERGED_GAP_BYTES
    wanted = [(file, merged) for file, found in spans.items() for merged in _merged(found, gap) if merged[2] > 1]
    with ExitStack() as stack:

        def hold(request: tuple[ByteFile, list[int]]) -> int:
            file, (start, stop, count) = request
            # If this fails, each tensor meets the failure itself, and only those that it concerns.
            with suppress(MissingFileError, BudgetError):
                stack.enter_context(file.holding(start, stop - start, job))
                return count
            return 0

        # Scales seldom lie beside their codes, and waiting for one after the other leaves the link idle.
        at_once = 2 if any(file.link.waits for file in spans) and not job.is_limited else 1
        yield sum(job.map(hold, wanted, at_once)) == ranges


def _merged(spans: list[tuple[int, int]], gap: int) -> list[list[int]]:
    merged: list[list[int]] = []
    for start, stop in sorted(spans):
        if merged and start <= merged[-1][1] + gap and stop - merged[-1][0] <= 2 * BATCH_BYTES:
            merged[-1][1:] = max(merged[-1][1], stop), merged[-1][2] + 1
        else:
            merged.append([start, stop, 1])
    return merged
