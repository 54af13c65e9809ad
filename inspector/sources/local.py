"""Files and folders on this machine, and files that the caller has already opened."""

import io
import os
import stat
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from inspector.core.bytefile import ByteFile
from inspector.core.job import Job
from inspector.errors import ChangedError, MissingFileError, SourceError
from inspector.sources.base import ListedSource, Listing, Source

_DEEPEST = 3
_MOST_FOLDERS = 2000


class LocalFile(ByteFile):
    """Opened anew for each read: that takes microseconds, and a thousand shards hold no descriptors."""

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.path = path
        self._version = _version_at(path)

    def size(self, job: Job) -> int:
        self.confirm_unchanged()
        if not self._version:
            raise MissingFileError(f"{self.name} is missing. Keep it beside the other files.")
        return self._version[0]

    def read_into(self, offset: int, buffer: memoryview, job: Job) -> int:
        job.reserve(len(buffer))
        if hasattr(os, "preadv"):
            filled = count = self._read_at_once(offset, [buffer], job)
            while count and filled < len(buffer):
                filled += (count := self._read_at_once(offset + filled, [buffer[filled:]], job))
            return filled
        try:
            with io.FileIO(self.path) as file:
                filled = _fill(file, offset, buffer)
        except OSError as error:
            raise self._unreadable(error, job) from error
        # Afterwards, because a writer may have begun during the read.
        self.confirm_unchanged()
        job.count(filled)
        return filled

    def read_behind(
        self, offset: int, front: bytes, buffer: memoryview, job: Job, rest: bytearray | None = None
    ) -> bool:
        if not hasattr(os, "preadv") or job.is_limited:
            return super().read_behind(offset, front, buffer, job, rest)
        found, rest = bytearray(len(front)), rest or bytearray()
        filled = self._read_at_once(offset, [found, buffer, rest], job)
        return filled == len(front) + len(buffer) + len(rest) and found == front

    def stream(self, offset: int, length: int, buffer: memoryview, job: Job) -> Iterator[int]:
        job.reserve(length)
        try:
            with io.FileIO(self.path) as file:
                file.seek(offset)
                for start in range(0, length, len(buffer)):
                    if (filled := _go_on(file, wanted := buffer[: length - start])) < len(wanted):
                        self.confirm_unchanged()
                    yield filled
        except OSError as error:
            raise self._unreadable(error, job) from error
        self.confirm_unchanged()
        job.count(length)

    def _read_at_once(self, offset: int, buffers: list[memoryview | bytearray], job: Job) -> int:
        """In few system calls, since a split checkpoint has tens of thousands of short pieces. It may stop short."""
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                filled = os.preadv(descriptor, buffers, offset)
                status = os.fstat(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise self._unreadable(error, job) from error
        if (status.st_size, status.st_mtime_ns) != self._version:
            self.confirm_unchanged()
        job.count(filled)
        return filled

    def _unreadable(self, error: OSError, job: Job) -> SourceError:
        self.size(job)  # Says so if the file is gone.
        return SourceError(f"Cannot read {self.name}: {error.strerror}. Check that you may read it.")

    @property
    def was_there(self) -> bool:
        return self._version is not None

    def confirm_unchanged(self) -> None:
        if (now := _version_at(self.path)) != self._version:
            what = "changed" if now else "been moved or deleted"
            raise ChangedError(f"{self.name} has {what} since it was opened. Open it again.")


def _version_at(path: Path) -> tuple[int, int] | None:
    """The size and the time of the last write, or None where there is no regular file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None


def _fill(file: BinaryIO | io.FileIO, offset: int, buffer: memoryview) -> int:
    file.seek(offset)
    return _go_on(file, buffer)


def _go_on(file: BinaryIO | io.FileIO, buffer: memoryview) -> int:
    filled = 0
    while filled < len(buffer):
        if hasattr(file, "readinto"):
            count = file.readinto(buffer[filled:])
        else:
            data = file.read(len(buffer) - filled)
            count = len(data)
            buffer[filled : filled + count] = data
        if not count:
            break
        filled += count
    return filled


class LocalSource(Source):
    def __init__(self, path: Path) -> None:
        super().__init__()
        # Not resolved: in a Hub-cache snapshot the link has the name and the siblings, the blob has neither.
        path = Path(os.path.abspath(path))
        if not path.is_dir() and not path.is_file():
            raise SourceError(f"{path} is neither a regular file nor a folder. Save the checkpoint to a file first.")
        self._root, self.target = (path, "") if path.is_dir() else (path.parent, path.name)
        self.title = path.name
        self._seen: dict[str, LocalFile] = {}

    def address(self, path: str) -> str:
        return str(self._root / path)

    def listing(self, folder: str, *, deep: bool = False) -> Listing:
        return list_folder(self._root, folder, deep=deep)

    def subfolders(self, folder: str) -> list[str]:
        return next(os.walk(self._root / folder), ("", list[str]()))[1]

    def has(self, path: str, job: Job) -> bool:
        """As it was when first asked, so that a file that vanishes later is a change and not a missing shard."""
        return self._open(path).was_there

    def confirm_unchanged(self) -> None:
        for file in list(self._seen.values()):
            file.confirm_unchanged()

    def known_size(self, path: str) -> int | None:
        return os.path.getsize(self._root / path) if os.path.isfile(self._root / path) else None

    def above(self, folder: str) -> tuple[str, str] | None:
        return super().above(folder) or (self._root.resolve().name, "..")

    def confined(self, path: str, beside: str) -> bool:
        model = self._root / beside
        folders = [model.parent.resolve()]
        # In the Hub's cache every file of a snapshot is a link into a store of blobs.
        for folder in folders[0].parents:
            if folder.name == "snapshots" and "--" in folder.parent.name:
                folders += [folder.parent / "blobs", folder.parent.parent / "blobs"]
        return any((self._root / path).resolve().is_relative_to(folder) for folder in folders)

    def _open(self, path: str) -> LocalFile:
        return self._seen.get(path) or self._seen.setdefault(path, LocalFile(path, self._root / path))


class UploadSource(LocalSource):
    """A visitor's upload, whose place on the server no address shows."""

    def __init__(self, uploads: Path, path: str) -> None:
        super().__init__(uploads / path)
        self._prefix = f"upload:{self._root.relative_to(uploads).as_posix()}"
        self.title = self.target or "upload"

    def address(self, path: str) -> str:
        return f"{self._prefix}/{path}" if path else self._prefix

    def above(self, folder: str) -> tuple[str, str] | None:
        """What lies outside an upload is not the visitor's."""
        return Source.above(self, folder)


def list_folder(root: Path, folder: str, *, deep: bool) -> Listing:
    sizes: dict[str, int | None] = {}
    pending = [(folder, 0)]
    for current, depth in pending:
        try:
            children = list(os.scandir(root / current))
        except OSError:
            continue
        for child in children:
            path = f"{current}/{child.name}" if current else child.name
            # Hidden files include macOS's `._model.safetensors`, which is no checkpoint. `.metadata` is an index.
            if child.name.startswith(".") and child.name != ".metadata":
                continue
            if os.path.isfile(child):
                sizes[path] = child.stat().st_size
            elif deep and depth < _DEEPEST and len(pending) < _MOST_FOLDERS and os.path.isdir(child):
                pending.append((path, depth + 1))
    return sizes


class FileSet(ListedSource):
    """Files that belong together but share no folder."""

    def __init__(self, title: str, files: Mapping[str, ByteFile], job: Job) -> None:
        super().__init__({name: file.size(job) for name, file in files.items()})
        self.title = title
        self.target = next(iter(files)) if len(files) == 1 else ""
        self._members = files

    def address(self, path: str) -> str:
        return path or self.title

    def _open(self, path: str) -> ByteFile:
        if path not in self._members:
            raise MissingFileError(f"{path} is missing. Open the model by its path, with its other files beside it.")
        return self._members[path]


class OpenedFile(ByteFile):
    """A seekable binary file that stays the caller's to close."""

    def __init__(self, file: BinaryIO) -> None:
        if isinstance(file, io.TextIOBase) or not hasattr(file, "seek") or not hasattr(file, "read"):
            raise SourceError(
                "A source must be a string, a Path, a seekable file opened with mode 'rb', a torch module, or a "
                "mapping such as {'name': tensor}."
            )
        name = getattr(file, "name", None)
        self.name = os.path.basename(name) if isinstance(name, str) and name else "file"
        self._file = file
        self._lock = threading.Lock()

    def size(self, job: Job) -> int:
        try:
            with self._lock:
                self._file.seek(0, os.SEEK_END)
                return self._file.tell()
        except (OSError, ValueError) as error:
            raise self._unreadable(error) from error

    def read_into(self, offset: int, buffer: memoryview, job: Job) -> int:
        job.reserve(len(buffer))
        try:
            with self._lock:
                filled = _fill(self._file, offset, buffer)
        except (OSError, ValueError) as error:
            raise self._unreadable(error) from error
        job.count(filled)
        return filled

    def status(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def _unreadable(self, error: Exception) -> SourceError:
        return SourceError(f"Cannot read {self.name}: {error}. It must be seekable, and stay open while in use.")
