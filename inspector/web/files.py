"""The visitors' files on disk: their quota, their expiry, and the links that deliver them."""

import os
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from inspector import words
from inspector.atomic import PARTIAL_SUFFIX
from inspector.errors import QuotaError
from inspector.storage import Exports
from inspector.web.settings import Settings

DOWNLOADS = "/download/"
_GRADIO_HASH_LENGTH = 64


@dataclass(frozen=True)
class Download:
    path: Path
    browser: str | None
    """The cookie of the only browser that may fetch it, where there is one."""


class Files:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.exports = Exports.default()
        self.root = self.exports.folder.parent
        self.uploads = Exports(self.root / "weight-inspector-uploads")
        self._downloads: dict[str, Download] = {}

    def link(self, path: Path, browser: str | None) -> str:
        """An address that shows nothing of the server's paths, and cannot be guessed."""
        key = secrets.token_urlsafe(18)
        self._downloads[key] = Download(path, browser if self._settings.public else None)
        return f"{DOWNLOADS[1:]}{key}/{quote(path.name)}"

    def find(self, key: str, browser: str | None) -> Path | None:
        found = self._downloads.get(key)
        return found.path if found and found.browser in (None, browser) and found.path.is_file() else None

    def make_room(self, nbytes: int, kind: str) -> None:
        """Raise unless an `export` or `upload` of this size is allowed, and fits."""
        limits = self._settings.limits
        if (most := limits.export_bytes if kind == "export" else limits.upload_bytes) is not None and nbytes > most:
            raise QuotaError(f"That {kind} is {words.size(nbytes)}, and this server's limit is {words.size(most)}.")
        if (
            limits.disk_bytes is not None
            and nbytes + sum(size for folder in self._folders() for _, size in folder.files()) > limits.disk_bytes
        ):
            raise QuotaError(
                "This server's disk quota is full. Clear your files in the Storage tab, or try again later."
            )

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
        for key, download in list(self._downloads.items()):
            if not download.path.exists():
                del self._downloads[key]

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
