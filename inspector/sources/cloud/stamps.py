"""The state of an object, and of a folder.

No cloud gives a folder a version. Its state is a checksum of its files, which finds them again in the bucket's history.
"""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

Event = tuple[str, "Stamp | None"]
"""A path, and what was written to it. None is a deletion."""


@dataclass(frozen=True)
class Stamp:
    size: int
    etag: str | None
    modified: int
    version: str | None

    @classmethod
    def of(cls, meta: Mapping[str, Any]) -> "Stamp":
        # Listings and headers differ in their quotes.
        etag = (meta["e_tag"] or "").removeprefix("W/").strip('"') or None
        return cls(meta["size"], etag, int(meta["last_modified"].timestamp()), meta["version"])

    @property
    def lasting_version(self) -> str | None:
        """S3 calls the version "null" that the next write may replace."""
        return None if self.version == "null" else self.version


def state_of(files: Mapping[str, Stamp]) -> str:
    return _spelt(sum(_share(path, stamp) for path, stamp in files.items()))


def files_in_state(state: str, history: Iterable[Event]) -> dict[str, Stamp] | None:
    """The files as they were when the folder was last in that state. `history` has the oldest event first."""
    events, total, end = list(history), 0, None
    files: dict[str, Stamp | None] = {}
    for count, (path, stamp) in enumerate(events, 1):
        total += _share(path, stamp) - _share(path, files.get(path))
        files[path] = stamp
        if _spelt(total) == state:
            end = count
    return None if end is None else {path: stamp for path, stamp in dict(events[:end]).items() if stamp}


def _share(path: str, stamp: Stamp | None) -> int:
    """Shares are summed, so that each event of a history costs one step. Empty objects are mostly folder markers."""
    if not (stamp and stamp.size):
        return 0
    return int.from_bytes(hashlib.sha256(repr((path, stamp.etag, stamp.size)).encode()).digest())


def _spelt(total: int) -> str:
    return f"{total % 2**64:016x}"
