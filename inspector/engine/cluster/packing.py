"""Lazy tensors as bytes for another process, which gives them its own job, locks, files and connections."""

import io
import pickle
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from inspector.core.job import Job
from inspector.errors import SourceError, UsageError
from inspector.sources.cache import Cache
from inspector.sources.local import LocalFile, OpenedFile
from inspector.sources.spool import SpooledFile, Spools

_LOCK = type(threading.Lock())
_ONLY_HERE = {OpenedFile: "an open file", Spools: "compressed data", SpooledFile: "a file whose server ignores Range"}


class OnlyHereError(Exception):
    """Says what it is that no other process can read."""


def pack(content: Any) -> bytes:
    from cloudpickle import Pickler

    from inspector.sources.http.client import Client

    class Packer(Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> Any:
            if isinstance(value, LocalFile):
                return ("file", value.name, str(value.path), value.size(Job()))
            if type(value) in _ONLY_HERE:
                raise OnlyHereError(_ONLY_HERE[type(value)])
            if isinstance(value, Client):
                return ("client", *value.credentials)
            for name, kind in (("job", Job), ("cache", Cache), ("lock", _LOCK)):
                if isinstance(value, kind):
                    return (name,)
            return None

    buffer = io.BytesIO()
    try:
        Packer(buffer).dump(content)
    except (TypeError, pickle.PicklingError) as error:
        raise UsageError(f"This job cannot be sent to Dask workers ({error}). Leave out --scheduler.") from error
    return buffer.getvalue()


def unpack(content: bytes, job: Job, stack: ExitStack) -> Any:
    """Its tensors report to `job`, and `stack` closes their connections."""
    return _Unpacker(content, job, stack).load()


class _Unpacker(pickle.Unpickler):
    """Reads what the user's own client packed, never anything from a checkpoint."""

    def __init__(self, content: bytes, job: Job, stack: ExitStack) -> None:
        super().__init__(io.BytesIO(content))
        self._stack = stack
        self._made: dict[Any, Any] = {("job",): job, ("cache",): Cache(limit=0)}

    def persistent_load(self, key: Any) -> Any:
        if key == ("lock",):
            return threading.Lock()
        if key not in self._made:
            self._made[key] = self._file(*key[1:]) if key[0] == "file" else self._client(*key[1:])
        return self._made[key]

    def _client(self, token: str | None, url: str | None) -> Any:
        from inspector.sources.http.client import Client

        client = Client(token, url)
        self._stack.callback(client.close)
        return client

    def _file(self, name: str, path: str, size: int) -> LocalFile:
        if not Path(path).is_file() or Path(path).stat().st_size != size:
            raise SourceError(
                f"A Dask worker does not have {path}. Use a Hub repo or a shared file system, or leave out --scheduler."
            )
        return LocalFile(name, Path(path))
