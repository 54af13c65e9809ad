"""A source as it would be with some of its small files replaced."""

import posixpath
from collections.abc import Mapping

from inspector.core.bytefile import ByteFile, MemoryFile
from inspector.core.job import Job
from inspector.sources.base import Listing, Source


class Overlay(Source):
    """It borrows `under`, which stays its owner's to close."""

    def __init__(self, under: Source, files: Mapping[str, bytes]) -> None:
        super().__init__()
        self._under, self._own = under, files
        self.target, self.title, self.commit, self.quant = under.target, under.title, under.commit, under.quant
        self.synthetic, self.remote, self.complete = under.synthetic, under.remote, under.complete
        self.outage = under.outage

    def address(self, path: str) -> str:
        return self._under.address(path)

    def listing(self, folder: str, *, deep: bool = False) -> Listing:
        def is_inside(path: str) -> bool:
            return posixpath.dirname(path) == folder or (deep and path.startswith(posixpath.join(folder, "")))

        own = {path: len(data) for path, data in self._own.items() if is_inside(path)}
        return {**self._under.listing(folder, deep=deep), **own}

    def has(self, path: str, job: Job) -> bool:
        return path in self._own or self._under.has(path, job)

    def _open(self, path: str) -> ByteFile:
        return MemoryFile(path, self._own[path]) if path in self._own else self._under.file(path)

    def known_size(self, path: str) -> int | None:
        return len(self._own[path]) if path in self._own else self._under.known_size(path)

    def digest(self, path: str) -> str | None:
        return None if path in self._own else self._under.digest(path)

    def confined(self, path: str, beside: str) -> bool:
        return path in self._own or self._under.confined(path, beside)

    def confirm_unchanged(self) -> None:
        self._under.confirm_unchanged()
