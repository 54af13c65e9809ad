"""What a split format writes, and what it is given to read with."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from inspector import formats
from inspector.core.job import Job
from inspector.core.manifest import Manifest
from inspector.errors import InspectorError, MissingFileError, is_damage
from inspector.sources.base import Source
from inspector.sources.cache import Cache
from inspector.sources.documents import read_document
from inspector.sources.header import FIRST_READ_BYTES, HeaderReader

Read = TypeVar("Read")
_PARALLEL_HEADERS = 48


@dataclass(frozen=True)
class Folder:
    """A source's files, for a parser that needs several."""

    source: Source
    cache: Cache
    job: Job

    def has(self, path: str) -> bool:
        return self.source.has(path, self.job)

    def header(self, path: str, first_read: int = FIRST_READ_BYTES) -> HeaderReader:
        return HeaderReader(self.source.file(path), self.cache, self.job, first_read)

    def content(self, path: str) -> bytes:
        return read_document(self.source.file(path), self.cache, self.job)

    def sizes(self, paths: Sequence[str]) -> dict[str, int | None]:
        """None for a file that is missing. Where the listing tells, this takes no request."""

        def size(path: str) -> int | None:
            if not self.has(path):
                return None
            return self.source.known_size(path) or self.source.file(path).size(self.job)

        workers = 1 if self.source.complete else _PARALLEL_HEADERS
        return dict(zip(paths, self.job.map(size, paths, workers), strict=True))

    def parse_each(
        self, paths: Sequence[str], parse: Callable[[HeaderReader], Manifest] = formats.parse
    ) -> dict[str, Manifest | InspectorError]:
        """A file that is missing or damaged has the error for its manifest. Any other failure is raised."""
        return self.read_each(paths, parse)

    def read_each(
        self, paths: Sequence[str], parse: Callable[[HeaderReader], Read]
    ) -> dict[str, Read | InspectorError]:
        """The same, for a reader that gives more than a manifest."""

        def attempt(path: str) -> Read | InspectorError:
            try:
                return parse(self.header(path)) if self.has(path) else MissingFileError(f"{path} is missing.")
            except InspectorError as error:
                if not is_damage(error):
                    raise
                return error

        workers = _PARALLEL_HEADERS if self.source.remote else 1
        return dict(zip(paths, self.job.map(attempt, paths, workers), strict=True))


@dataclass(frozen=True)
class Group:
    """The files of one split checkpoint, with any that their names show to be missing. Its folder opens it.

    `path` exists, and stands for them all. Naming it opens them all only if it `is_index`; else it is a lone piece.
    """

    path: str
    files: tuple[str, ...]
    assemble: Callable[["Group", Folder], Manifest]
    is_index: bool = False
    always_pieces: bool = False
    """Even its only file is no checkpoint by itself."""
    may_be_whole: bool = False
    """Its only file may be a plain checkpoint. Assembling tells, and then gives that file's own manifest."""


@dataclass(frozen=True)
class SplitFormat:
    """`groups` is given the paths in which `names` is found."""

    names: re.Pattern[str]
    groups: Callable[[list[str]], Iterable[Group]]
