"""The finished results of a remote job, cached so that it can resume.

A file for each result would cost more than examining a small tensor does, so neighbours share a page.
"""

import hashlib
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Self

from inspector.checkpoint.tensor import Tensor
from inspector.core.bytefile import ByteFile
from inspector.core.job import Job
from inspector.engine import prefetch
from inspector.sources.cache import Cache, Slot

_PAGE_BYTES = 64 << 20
_SAVE_SECONDS = 2

_Page = tuple[tuple[ByteFile, ...], int]


class ResumeLog:
    """`topic`, a result's `key` and the bytes of its tensors' files must be all that it depends on.

    A result is one line. What was put is saved every few seconds, and on leaving the `with` block.
    """

    def __init__(self, topic: str, cache: Cache, job: Job) -> None:
        self._topic, self._cache, self._job = topic, cache, job
        self._loaded: dict[_Page, dict[bytes, bytes]] = {}
        self._unsaved: dict[_Page, dict[bytes, bytes]] = defaultdict(dict)
        self._saved_at = time.monotonic()

    def take(self, tensors: Sequence[Tensor], key: object) -> bytes | None:
        page = _page_of(tensors)
        if page not in self._loaded:
            self._loaded[page] = self._read(page)
        return self._loaded[page].pop(_digest(key), None) if self._loaded[page] else None

    def put(self, tensors: Sequence[Tensor], key: object, result: bytes) -> None:
        self._unsaved[_page_of(tensors)][_digest(key)] = result
        if time.monotonic() > self._saved_at + _SAVE_SECONDS:
            self._save()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._save()

    def _save(self) -> None:
        while self._unsaved:
            page, results = self._unsaved.popitem()
            self._slot(page).put(b"\n".join(map(b" ".join, (self._read(page) | results).items())))
        self._saved_at = time.monotonic()

    def _slot(self, page: _Page) -> Slot:
        return self._cache.slot(repr((self._topic, page[1])), page[0], self._job)

    def _read(self, page: _Page) -> dict[bytes, bytes]:
        lines = (self._slot(page).get() or b"").splitlines()
        return dict(line.partition(b" ")[::2] for line in lines)


def _page_of(tensors: Sequence[Tensor]) -> _Page:
    return tuple(file for tensor in tensors for file in tensor.files), prefetch.place(tensors[0])[1] // _PAGE_BYTES


def _digest(key: object) -> bytes:
    return hashlib.sha256(repr(key).encode(errors="backslashreplace")).hexdigest()[:32].encode()
