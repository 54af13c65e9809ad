"""A file or folder in a bucket. Each file is pinned to the state in which it was first seen."""

import posixpath
import re
from contextlib import suppress

from inspector.core.bytefile import REMOTE_LINK, ByteFile
from inspector.core.job import Job
from inspector.errors import CredentialsError, MissingFileError, NotFoundError, RevisionError, SourceError
from inspector.sources.base import Listing, Source
from inspector.sources.cloud.address import CloudAddress
from inspector.sources.cloud.bucket import Bucket
from inspector.sources.cloud.stamps import Stamp, files_in_state, state_of
from inspector.sources.holding import HoldingFile

_LEADS_TO_OTHERS = re.compile(r"\.(json|metadata|onnx)$|-of-\d+\.gguf$", re.IGNORECASE)
"""The version of such a file does not pin the weights."""


class CloudFile(HoldingFile):
    link = REMOTE_LINK

    def __init__(self, name: str, bucket: Bucket, key: str, stamp: Stamp, by_version: bool) -> None:
        super().__init__(name)
        self._bucket = bucket
        self._key = key
        self._stamp = stamp
        self._by_version = by_version

    def size(self, job: Job) -> int:
        return self._stamp.size

    def _fetch_into(self, offset: int, buffer: memoryview, job: Job) -> int:
        length = max(min(len(buffer), self._stamp.size - offset), 0)
        if length:
            job.reserve(length)
            self._bucket.read_into(self._key, self._stamp, self._by_version, offset, buffer[:length], job)
        return length

    def identity(self, job: Job) -> str | None:
        stamp = self._stamp
        return stamp.etag and f"{self._bucket.identity}\0{self._key}\0{stamp.etag}\0{stamp.size}\0{stamp.modified}"

    def prove_access(self, job: Job) -> None:
        # To list a bucket is not to read it.
        if not self._bucket.access_proved:
            self.read(0, 1, job)


class CloudSource(Source):
    """As on disk, paths start at the folder that was named, or at the folder of the file that was."""

    remote = True

    def __init__(self, where: CloudAddress, job: Job) -> None:
        super().__init__()
        self._where = where
        self._bucket = Bucket(where)
        self._root = where.key
        self._stamps: dict[str, Stamp] = {}
        self._absent: set[str] = set()
        self._listed: dict[str, bool] = {}
        """The folders that have been listed, and whether with their subfolders."""
        self.title = posixpath.basename(where.key) or where.bucket
        self._by_version: set[str] = set()
        self._pin = ""
        """What makes the address of the target open the same bytes again."""
        if where.state:
            self._open_in_state(where.state, job)
            return
        self._open_as_it_is(job)
        if where.version:
            self._by_version.add(self.target)
        elif where.cloud == "s3" and self.complete and self._needs_state and self._is_versioned(job):
            self._pin = f"?state={state_of(self._visible())}"

    def _open_as_it_is(self, job: Job) -> None:
        where = self._where
        stamp, refusal = self._describe_target(job)
        # Some tools mark a folder with an empty object of its name.
        if stamp is None or not (stamp.size or where.version):
            self._list("", True, job)
            if self._stamps or not where.key:
                return
        if stamp is None:
            raise refusal or NotFoundError(f"There is no file or folder at {where.of(where.key)}. Check the path.")
        self._root, self.target = posixpath.split(where.key)
        self._stamps, self._listed = {self.target: stamp}, {}
        try:
            self._list("", False, job)
        except (CredentialsError, NotFoundError):
            self.complete = False  # The files may be read, but not listed.

    def _open_in_state(self, state: str, job: Job) -> None:
        key, self._pin = self._where.key, f"?state={state}"
        with suppress(NotFoundError):
            self._open_as_it_is(job)
            if state_of(self._visible()) == state:
                return
        # What has been deleted may have been a folder or a file.
        for root, target in dict.fromkeys([(key, ""), posixpath.split(key)]):
            history = self._bucket.history(root, not target, job)
            events = ((name.removeprefix(f"{root}/"), stamp) for name, stamp in history)
            files = files_in_state(state, (event for event in events if not _is_hidden(event[0])))
            if files and (not target or target in files):
                self._root, self.target, self.complete = root, target, True
                self._stamps, self._listed, self._by_version = files, {"": not target}, set(files)
                return
        raise RevisionError(
            f"{self._where.of(key)} has changed, and the bucket no longer has all its files as they were. "
            "Leave out `?state=` to open it as it is now."
        )

    @property
    def _needs_state(self) -> bool:
        return not self.target or bool(_LEADS_TO_OTHERS.search(self.target))

    def _visible(self) -> dict[str, Stamp]:
        return {path: stamp for path, stamp in self._stamps.items() if not _is_hidden(path)}

    def _is_versioned(self, job: Job) -> bool:
        """A listing does not say, but the headers of its newest file do."""
        if self.target:
            return bool(self._stamps[self.target].lasting_version)
        files = self._visible()
        if newest := max((path for path in files if files[path].size), key=lambda p: files[p].modified, default=None):
            with suppress(NotFoundError, CredentialsError):
                return bool(self._bucket.describe(self._key(newest), None, job).lasting_version)
        return False

    def _describe_target(self, job: Job) -> tuple[Stamp | None, SourceError | None]:
        """A refusal has no reason here, as the reply has no body. The listing that follows gives one."""
        where = self._where
        if not where.key:
            return None, None
        try:
            return self._bucket.describe(where.key, where.version, job), None
        except SourceError as error:
            # A malformed version or an expired token is a bare 400.
            if not isinstance(error, NotFoundError | CredentialsError) and type(error) is not SourceError:
                raise
            if where.version and not isinstance(error, CredentialsError):
                raise RevisionError(
                    f"There is no {where.of(where.key, where.version)}. Check the path, or leave out the version."
                ) from None
            return None, error

    def address(self, path: str) -> str:
        if path != self.target:
            return self._where.of(self._key(path)) + (self._pin_of(path) if self._where.state else "")
        if self._pin:
            return self._where.of(self._key(path)) + self._pin
        version = self._where.version if self._needs_state else self._stamps[path].lasting_version
        return self._where.of(self._key(path), version)

    def _pin_of(self, path: str) -> str:
        """What lies in a folder of the past is of the past too."""
        is_file = path in self._stamps
        folder = posixpath.dirname(path) if is_file else path
        inside = self.listing(folder, deep=not is_file)
        return f"?state={state_of({each.removeprefix(f'{folder}/'): self._stamps[each] for each in inside})}"

    def listing(self, folder: str, *, deep: bool = False) -> Listing:
        if self.complete:
            self._list(folder, deep, Job())
        prefix = folder + "/" if folder else ""
        inside = {path: path[len(prefix) :] for path in list(self._stamps) if path.startswith(prefix)}
        return {
            path: self._stamps[path].size
            for path, rest in inside.items()
            if (deep or "/" not in rest) and (path == self.target or not _is_hidden(rest))
        }

    def has(self, path: str, job: Job) -> bool:
        if path in self._stamps or path in self._absent:
            return path in self._stamps
        if self.complete:
            self._list(posixpath.dirname(path), False, job)
            return path in self._stamps
        with suppress(NotFoundError, CredentialsError):
            self._stamps.setdefault(path, self._bucket.describe(self._key(path), None, job))
            return True
        # Whoever may not list is denied an absent file too. It is absent only if the one we know is still served.
        self.file(self.target).peek(0, 1, job)
        self._absent.add(path)
        return False

    def known_size(self, path: str) -> int | None:
        return stamp.size if (stamp := self._stamps.get(path)) else None

    def file(self, path: str) -> ByteFile:
        if not self.has(path, Job()):
            return _AbsentFile(path, self.address(path), self.complete)
        return super().file(path)

    def _open(self, path: str) -> ByteFile:
        return CloudFile(path, self._bucket, self._key(path), self._stamps[path], path in self._by_version)

    def _key(self, path: str) -> str:
        return posixpath.join(self._root, path).rstrip("/")

    def _list(self, folder: str, deep: bool, job: Job) -> None:
        above = (name for name, is_deep in list(self._listed.items()) if is_deep)
        if any(not name or f"{folder}/".startswith(f"{name}/") for name in above) or (
            folder in self._listed and not deep
        ):
            return
        key = self._key(folder)
        found = self._bucket.files_under(key, job) if deep else self._bucket.files_in(key, job)
        folders = {posixpath.dirname(name) for name in found} | {key}
        for name, stamp in found.items():
            if stamp.size or name not in folders:
                self._stamps.setdefault(name.removeprefix(f"{self._root}/"), stamp)
        self._listed[folder] = deep


def _is_hidden(path: str) -> bool:
    """As on disk: `._model.safetensors` and `.cache/` come along when a folder is copied. `.metadata` is an index."""
    return any(part.startswith(".") and part != ".metadata" for part in path.split("/"))


class _AbsentFile(ByteFile):
    def __init__(self, name: str, address: str, is_certain: bool) -> None:
        self.name = name
        self._address = address
        self._is_certain = is_certain

    def size(self, job: Job) -> int:
        if self._is_certain:
            raise MissingFileError(f"{self.name} is missing. Keep it beside the other files.")
        raise NotFoundError(f"{self._address} is missing, or you may not read it. Check both.")

    def read_into(self, offset: int, buffer: memoryview, job: Job) -> int:
        return self.size(job)
