"""Our own cache: small results on disk under a size cap. Any trouble with it is a miss."""

import hashlib
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from inspector.core.atomic import PARTIAL_SUFFIX, atomic_write
from inspector.core.bytefile import ByteFile
from inspector.core.job import Job
from inspector.errors import OutputError, UsageError

_VERSION = "1"
_DIGEST_BYTES = 32
_DEFAULT_MEGABYTES = 512
_ABANDONED_SECONDS = 3600


def default_folder() -> Path | None:
    from huggingface_hub import cached_assets_path

    try:
        return cached_assets_path("weight-inspector", "cache", "entries")
    except (OSError, ValueError):
        return None


def _default_limit() -> int:
    text = os.environ.get("INSPECTOR_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise UsageError(f"INSPECTOR_CACHE_MB must be a whole number of megabytes, not {text!r}.")
    return int(text) * 1_000_000


class Cache:
    def __init__(self, folder: Path | None = None, limit: int | None = None) -> None:
        self._folder = folder
        self._limit = _default_limit() if limit is None else limit
        self._used: int | None = None
        self._lock = threading.Lock()

    @property
    def folder(self) -> Path | None:
        # Found late, because local files never need it and the import takes a while.
        self._folder = self._folder or default_folder()
        return self._folder

    def slot(self, topic: str, files: Sequence[ByteFile], job: Job) -> "Slot":
        """The place for one result that depends on nothing but `topic` and the bytes of `files`."""
        identities = [file.identity(job) for file in files]
        pinned = bool(identities) and all(identities)
        return Slot(self, repr((topic, identities)) if pinned else None, files, job)

    def get(self, key: str) -> bytes | None:
        if not self._limit or not (path := self._path(key)):
            return None
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        with suppress(OSError):
            os.utime(path)
        digest, data = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        return data if digest == _digest(path, data) else None

    def put(self, key: str, data: bytes) -> None:
        if len(data) > self._limit // 4 or not (path := self._path(key)):
            return
        with suppress(OutputError):
            with atomic_write(path, force=True) as file:
                file.write(_digest(path, data) + data)
            self._make_room(len(data) + _DIGEST_BYTES)

    def usage(self) -> tuple[int, int]:
        """The number of entries, and their bytes."""
        entries = self._entries()
        return len(entries), sum(size for _, size, _ in entries)

    def clear(self) -> None:
        with self._lock:
            for _, _, path in self._entries():
                with suppress(OSError):
                    path.unlink()
            self._used = None

    def _path(self, key: str) -> Path | None:
        folder = self.folder
        text = f"{_VERSION}\0{key}".encode(errors="backslashreplace")
        return folder / hashlib.sha256(text).hexdigest() if folder else None

    def _entries(self) -> list[tuple[float, int, Path]]:
        entries = []
        with suppress(OSError):
            for path in self.folder.iterdir() if self.folder else ():
                with suppress(OSError):
                    status = path.stat()
                    if path.suffix != PARTIAL_SUFFIX or time.time() - status.st_mtime > _ABANDONED_SECONDS:
                        entries.append((status.st_mtime, status.st_size, path))
        return entries

    def _make_room(self, added: int) -> None:
        with self._lock:
            self._used = self.usage()[1] if self._used is None else self._used + added
            if self._used <= self._limit:
                return
            entries = sorted(self._entries(), reverse=True)
            self._used = sum(size for _, size, _ in entries)
            # Going well below the cap spares the next writes another listing.
            while entries and self._used > 0.8 * self._limit:
                _, size, path = entries.pop()
                with suppress(OSError):
                    path.unlink()
                self._used -= size


class ScopedCache(Cache):
    """One visitor's part of a shared cache. A hit on another's entry would tell what they had opened."""

    def __init__(self, shared: Cache, scope: str) -> None:
        super().__init__(limit=0)
        self._shared = shared
        self._scope = scope

    def get(self, key: str) -> bytes | None:
        return self._shared.get(f"{self._scope}\0{key}")

    def put(self, key: str, data: bytes) -> None:
        self._shared.put(f"{self._scope}\0{key}", data)


@dataclass(frozen=True)
class Slot:
    cache: Cache
    key: str | None
    files: Sequence[ByteFile]
    job: Job

    def get(self) -> bytes | None:
        data = self.cache.get(self.key) if self.key else None
        if data is not None:
            for file in self.files:
                file.prove_access(self.job)
        return data

    def put(self, data: bytes) -> None:
        if self.key:
            self.cache.put(self.key, data)


def _digest(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()
