"""What every source offers: a pinned set of named files."""

import posixpath
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping

from inspector.core.bytefile import ByteFile
from inspector.core.job import Job
from inspector.errors import SourceError

Listing = Mapping[str, int | None]
"""File paths, with `/` between folders, and their sizes where known."""

_ELSEWHERE = re.compile(r"/|[A-Za-z]:|\w+://")
"""An absolute path, a Windows drive or a URL."""


def sibling(file: str, relative: str) -> str | None:
    """The path that `file` means by `relative`, or None if it would leave the folder of `file`."""
    inner = posixpath.normpath(relative.replace("\\", "/"))
    if _ELSEWHERE.match(relative) or _ELSEWHERE.match(inner) or inner.split("/")[0] in (".", "..") or "\0" in inner:
        return None
    return posixpath.join(posixpath.dirname(file), inner)


class Source(ABC):
    """`target` is the file or folder that the user named; empty for the top folder."""

    target: str = ""
    title: str
    commit: str | None = None
    synthetic: bool = False
    remote: bool = False
    complete: bool = True
    """False where the listing may leave out files that exist."""
    outage: SourceError | None = None
    """Why the listing holds only what is cached."""
    quant: str | None = None
    """The GGUF that the user asked for by its tag, such as Q4_K_M."""

    def __init__(self) -> None:
        self._files: dict[str, ByteFile] = {}
        self._lock = threading.Lock()

    @abstractmethod
    def address(self, path: str) -> str:
        """The pinned source string that opens `path`."""

    @abstractmethod
    def listing(self, folder: str, *, deep: bool = False) -> Listing:
        """The files in `folder`; with `deep`, those in its subfolders too."""

    @abstractmethod
    def has(self, path: str, job: Job) -> bool: ...

    @abstractmethod
    def _open(self, path: str) -> ByteFile: ...

    def subfolders(self, folder: str) -> list[str]:
        """Their names, where a folder can exist without a file in it and so be absent from the listing."""
        return []

    def known_size(self, path: str) -> int | None:
        """The size, if it takes no request to tell."""
        return None

    def digest(self, path: str) -> str | None:
        """A hash of the content that the server vouches for."""
        return None

    def confined(self, path: str, beside: str) -> bool:
        """Whether `path` really lies in the folder of the file `beside`, once links are followed."""
        return True

    def above(self, folder: str) -> tuple[str, str] | None:
        """The name of `folder` and the path of its parent, if that is within reach."""
        return (posixpath.basename(folder), posixpath.dirname(folder)) if folder else None

    def confirm_unchanged(self) -> None:  # noqa: B027 - a remote file is checked with each reply
        """Raise if a file that was looked at is no longer the same. A verdict comes only after this."""

    def file(self, path: str) -> ByteFile:
        """Always the same object for a path, so that each file is resolved once."""
        with self._lock:
            if path not in self._files:
                self._files[path] = self._open(path)
            return self._files[path]

    def close(self) -> None:
        """Let go of connections and temporary files."""
        with self._lock:
            self._files.clear()


class ListedSource(Source):
    """A source whose files are all known from the start."""

    def __init__(self, sizes: Listing) -> None:
        super().__init__()
        self._sizes = sizes

    def listing(self, folder: str, *, deep: bool = False) -> Listing:
        prefix = folder + "/" if folder else ""
        return {
            path: size
            for path, size in self._sizes.items()
            if path.startswith(prefix) and (deep or "/" not in path[len(prefix) :])
        }

    def has(self, path: str, job: Job) -> bool:
        return path in self._sizes

    def known_size(self, path: str) -> int | None:
        return self._sizes.get(path)
