"""The files of an output, of any format, before they are written."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from inspector.core.bytefile import ByteFile
from inspector.core.job import Job
from inspector.errors import UsageError
from inspector.operations.convert.plan import Change
from inspector.sources.local import LocalFile
from inspector.sources.tar.source import MemberFile


@dataclass(frozen=True)
class OutputFile:
    """`write` fills an empty file, and may return JSON data about it, which is kept for a resumed run too."""

    name: str
    nbytes: int
    write: Callable[[BinaryIO], Any]
    key: str | None = None
    """Equal keys promise equal bytes. A file without one is written again by a resumed run."""
    reads: int = 0
    """How many bytes of the source it takes, for the progress bar."""
    is_serial: bool = False
    """Its `write` keeps only one core busy, and little memory."""

    @classmethod
    def of(cls, name: str, content: bytes) -> "OutputFile":
        return cls(name, len(content), lambda file: file.write(content))


@dataclass(frozen=True)
class Compared:
    """Of what was written with what was meant. `spoilt` names the files that differ."""

    verdict: str
    spoilt: tuple[str, ...] = ()


@dataclass(frozen=True)
class Draft:
    files: tuple[OutputFile, ...]
    changes: tuple[Change, ...]
    compare: Callable[[Path, Mapping[str, Any]], Compared]
    """Is given the folder that holds the files, and by their names what each `write` returned."""
    is_folder: bool = True
    """Otherwise the output is the one file itself."""
    review: Callable[[Mapping[str, Any]], tuple[Change, ...]] = lambda notes: ()
    """The changes that only the values show. Is given what `write` returned, which a dry run has for few or none."""


class RefusedError(UsageError):
    """What the values show rules the output out, so its finished files are of no use."""


def key_for(recipe: object, origins: Iterable[ByteFile], job: Job) -> str | None:
    """For a file that is made from `origins` by `recipe`. None if a change in one of them would go unseen."""
    versions = [_version(file, job) for file in origins]
    return None if None in versions else hashlib.sha256(ascii((recipe, versions)).encode()).hexdigest()


def _version(file: ByteFile, job: Job) -> object:
    if isinstance(file, MemberFile):
        return (version := _version(file.archive, job)) and (version, file.name)
    if not isinstance(file, LocalFile):
        return file.identity(job)
    size = file.size(job)
    status = os.stat(file.path)
    # A copy can keep the time of the last write, but not that of the last change.
    return str(file.path), size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
