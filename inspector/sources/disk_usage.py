"""What takes disk space on our account: exports, our cache and the Hub's cache. Nothing else is ever deleted."""

import os
import secrets
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from inspector.errors import NotFoundError, OutputError
from inspector.sources.cache import Cache


@dataclass(frozen=True)
class HubRepo:
    """`repo` carries the prefix `datasets/` or `spaces/` where it is no model."""

    repo: str
    nbytes: int
    revisions: tuple[str, ...]
    last_used: float


@dataclass(frozen=True)
class FolderUse:
    folder: str | None
    files: int
    nbytes: int


@dataclass(frozen=True)
class StorageReport:
    exports: FolderUse
    cache: FolderUse | None
    hub: FolderUse | None
    repos: tuple[HubRepo, ...]
    uploads: FolderUse | None = None


@dataclass(frozen=True)
class Exports:
    """A folder of the app's downloads or uploads."""

    folder: Path

    @classmethod
    def default(cls) -> "Exports":
        served = os.environ.get("GRADIO_TEMP_DIR") or Path(tempfile.gettempdir()) / "gradio"
        return cls(Path(served).resolve() / "weight-inspector-exports")

    def new_path(self, name: str) -> Path:
        return self.folder / secrets.token_urlsafe(16) / name

    def files(self) -> list[tuple[Path, int]]:
        found = []
        for path in self.folder.rglob("*"):
            with suppress(OSError):
                if path.is_file():
                    found.append((path, path.stat().st_size))
        return found

    def usage(self) -> FolderUse:
        files = self.files()
        return FolderUse(str(self.folder), len(files), sum(size for _, size in files))

    def clear(self) -> int:
        freed = self.usage().nbytes
        shutil.rmtree(self.folder, ignore_errors=True)
        return freed


def _scan_hub() -> Any:
    from huggingface_hub import scan_cache_dir
    from huggingface_hub.errors import CacheNotFound

    try:
        return scan_cache_dir()
    except CacheNotFound:
        return None


def _repo_name(repo: Any) -> str:
    return str(repo.repo_id if repo.repo_type == "model" else f"{repo.repo_type}s/{repo.repo_id}")


def report(exports: Exports, cache: Cache) -> StorageReport:
    from huggingface_hub import constants

    scanned = _scan_hub()
    found = sorted(scanned.repos if scanned else (), key=lambda repo: -repo.size_on_disk)
    repos = tuple(
        HubRepo(
            _repo_name(repo),
            repo.size_on_disk,
            tuple(sorted(revision.commit_hash for revision in repo.revisions)),
            repo.last_accessed,
        )
        for repo in found
    )
    hub = FolderUse(
        str(constants.HF_HUB_CACHE), sum(repo.nb_files for repo in found), scanned.size_on_disk if scanned else 0
    )
    return StorageReport(exports.usage(), FolderUse(str(cache.folder or ""), *cache.usage()), hub, repos)


def clear_cache(cache: Cache) -> int:
    freed = cache.usage()[1]
    cache.clear()
    return freed


def clear_hub_repo(name: str) -> int:
    """Through the library, because repos may share blobs. Returns the bytes freed."""
    scanned = _scan_hub()
    repo = next((repo for repo in (scanned.repos if scanned else ()) if _repo_name(repo) == name), None)
    if repo is None:
        raise NotFoundError(f"{name} is not in the Hub's cache. See what is with `cache info`.")
    # A fork has the same commit hashes as its origin, so the deletion is shown this one repo only.
    plan = replace(scanned, repos=frozenset({repo})).delete_revisions(*(each.commit_hash for each in repo.revisions))
    try:
        plan.execute()
    except OSError as error:
        raise OutputError(
            f"Cannot delete {name} from the Hub's cache: {error.strerror}. Check its permissions."
        ) from error
    return int(plan.expected_freed_size)
