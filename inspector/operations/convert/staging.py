"""An output that appears whole or not at all. It is made in a hidden folder beside its place, and then renamed."""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from inspector.core.atomic import PARTIAL_SUFFIX
from inspector.errors import OutputError
from inspector.operations.convert import copying
from inspector.operations.convert.draft import OutputFile

_LONGEST_NAME = 200


class Stage:
    """`folder` holds the files. Each that is finished has a record, by which a later run knows it."""

    def __init__(self, destination: Path) -> None:
        self.destination = destination
        name = os.fsencode(destination.name)
        short = destination.name if len(name) <= _LONGEST_NAME else hashlib.sha256(name).hexdigest()
        self.root = destination.with_name(f".{short}{PARTIAL_SUFFIX}")
        self.folder = self.root / "files"
        self._records = self.root / "finished"
        self._replaced = self.root / "replaced"

    def finished(self, files: Iterable[OutputFile]) -> dict[str, Any]:
        """Those that an earlier run left whole, with what their `write` returned."""
        found = {}
        for file in files:
            with suppress(OSError, ValueError, KeyError, TypeError):
                record = json.loads(self._record_of(file).read_bytes())
                if file.key and record["stamp"] == self._stamp(file):
                    found[file.name] = record["note"]
        return found

    def held_bytes(self) -> int:
        """A file that a kill cut short still holds the blocks that were reserved for it."""
        statuses = (path.stat() for path in self.folder.rglob("*") if path.is_file())
        return sum(max(each.st_size, 512 * getattr(each, "st_blocks", 0)) for each in statuses)

    def keep_only(self, files: Sequence[OutputFile]) -> None:
        kept = {path for file in files for path in (self.folder / file.name, self._record_of(file))}
        for path in sorted([*self.folder.rglob("*"), *self._records.glob("*")], reverse=True):
            if path.is_dir() and not path.is_symlink():
                with suppress(OSError):
                    path.rmdir()
            elif path not in kept:
                path.unlink()

    def write(self, file: OutputFile) -> Any:
        path = self.folder / file.name
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("xb") as opened:
                copying.reserve(opened, file.nbytes)
                note = file.write(opened)
            if (size := path.stat().st_size) != file.nbytes:
                raise OutputError(f"{file.name} came to {size:,} bytes, not {file.nbytes:,}. Please report this.")
            if file.key:
                self._records.mkdir(exist_ok=True)
                self._record_of(file).write_text(json.dumps({"stamp": self._stamp(file), "note": note}))
        except BaseException:
            self.discard(file)
            raise
        return note

    def discard(self, file: OutputFile) -> None:
        self._record_of(file).unlink(missing_ok=True)
        (self.folder / file.name).unlink(missing_ok=True)

    def publish(self, only_file: str | None) -> None:
        if self.destination.is_file() or (self.destination.is_dir() and any(self.destination.iterdir())):
            self._force_to_disk()
        if only_file:
            (self.folder / only_file).replace(self.destination)
        else:
            self.folder.mkdir(exist_ok=True)
            # A rename takes the place of an empty folder only, and on Windows not even that.
            if self.destination.exists() and (sys.platform == "win32" or any(self.destination.iterdir())):
                self.destination.rename(self._replaced)
            self.folder.rename(self.destination)
        shutil.rmtree(self._records, ignore_errors=True)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Only one run at a time may be inside. On leaving, all goes but the finished files of a failed run."""
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            with (self.root / "lock").open("ab") as lock:
                self._take(lock)
                self._settle_replaced()
                try:
                    yield
                finally:
                    self._settle_replaced()
                    if not any(self._records.glob("*")):
                        shutil.rmtree(self.root, ignore_errors=True)
        except OSError as error:
            kept = " The finished shards are kept for the same command." if any(self._records.glob("*")) else ""
            raise OutputError(
                f"Cannot write {self.destination}: {error.strerror or error}. "
                f"Free some space or choose another folder.{kept}"
            ) from error

    def _force_to_disk(self) -> None:
        """Slow, so only where a power cut would otherwise take the new output after the old one is gone."""
        for path in filter(Path.is_file, self.folder.rglob("*")):
            with path.open("r+b") as file:
                os.fsync(file.fileno())

    def _take(self, lock: BinaryIO) -> None:
        """The system lets go of the lock when the process ends, however it ends."""
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(lock.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise OutputError(f"Another run is writing {self.destination}. Wait, or choose another name.") from None
        except OSError:
            pass  # Some cluster file systems have no locks.

    def _settle_replaced(self) -> None:
        """An older output is put back, unless the new one has taken its place."""
        if self._replaced.exists() and not self.destination.exists():
            self._replaced.rename(self.destination)
        shutil.rmtree(self._replaced, ignore_errors=True)

    def _record_of(self, file: OutputFile) -> Path:
        return self._records / hashlib.sha256(os.fsencode(file.name)).hexdigest()

    def _stamp(self, file: OutputFile) -> list[object]:
        status = (self.folder / file.name).stat()
        return [file.key, status.st_size, status.st_mtime_ns]
