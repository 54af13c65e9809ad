"""The visitors' files on disk: their quota and their expiry."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from inspector.core import words
from inspector.core.atomic import PARTIAL_SUFFIX
from inspector.errors import QuotaError
from inspector.sources.disk_usage import Exports
from inspector.web.settings import Settings

_GRADIO_HASH_LENGTH = 64


class Files:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.exports = Exports.default()
        self.root = self.exports.folder.parent
        self.uploads = Exports(self.root / "weight-inspector-uploads")

    def is_fresh_upload(self, path: Any) -> bool:
        """Gradio keeps each in a folder of its own, beside ours."""
        return (
            isinstance(path, str)
            and "\0" not in path
            and Path(path).is_absolute()
            and Path(path).resolve().parent.parent == self.root
        )

    def make_room(self, nbytes: int, kind: str) -> None:
        """Raise unless an `export` or `upload` of this size is allowed, and fits."""
        limits = self._settings.limits
        if (most := limits.export_bytes if kind == "export" else limits.upload_bytes) is not None and nbytes > most:
            raise QuotaError(f"That {kind} is {words.size(nbytes)}, and this server's limit is {words.size(most)}.")
        if (
            limits.disk_bytes is not None
            and nbytes + sum(size for folder in self._folders() for _, size in folder.files()) > limits.disk_bytes
        ):
            raise QuotaError("This server's disk quota is full, so clear your files in the Storage tab or try later.")

    def start_clean(self) -> None:
        """No page outlives the process, so on a public server nothing left on disk has an owner."""
        for arriving in self.root.glob("tmp*") if self._settings.public else ():
            with suppress(OSError):
                arriving.unlink()
        for folder in self._folders():
            if self._settings.public:
                folder.clear()
            for path, _ in folder.files():
                if path.suffix == PARTIAL_SUFFIX:
                    path.unlink(missing_ok=True)

    def expire(self) -> None:
        if (minutes := self._settings.limits.file_minutes) is not None:
            for folder in self._folders():
                _remove_older(folder.folder, time.time() - 60 * minutes)

    def _folders(self) -> list[Exports]:
        """Ours, and on a public server also those in which Gradio keeps uploads that no page has claimed."""
        arrived = self.root.glob("?" * _GRADIO_HASH_LENGTH) if self._settings.public else ()
        return [self.exports, self.uploads, *map(Exports, arrived)]


def _remove_older(folder: Path, deadline: float) -> None:
    for parent, _, files in os.walk(folder, topdown=False):
        for path in (Path(parent, name) for name in files):
            with suppress(OSError):
                if path.stat().st_mtime < deadline:
                    path.unlink()
        with suppress(OSError):
            if os.stat(parent).st_mtime < deadline:
                os.rmdir(parent)
