"""The requests that are made of a bucket: describe, list and read. Each is retried, and can be stopped."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any, TypeVar
from urllib.parse import urlsplit

from obstore.exceptions import BaseError

from inspector.core.job import Job
from inspector.errors import CredentialsError, NetworkError, NotFoundError, SourceError
from inspector.sources.cloud import aws, azure, google, s3_versions
from inspector.sources.cloud.address import CloudAddress
from inspector.sources.cloud.connection import Connection, Place
from inspector.sources.cloud.failures import Explainer, Failure, changed
from inspector.sources.cloud.stamps import Event, Stamp
from inspector.sources.http.client import RetryError, retrying

Result = TypeVar("Result")

MOST_FILES = 100_000
_CLOUDS = {"s3": (aws, "Amazon S3"), "gs": (google, "Google Cloud Storage"), "az": (azure, "Azure Blob Storage")}
_PIECE_BYTES = 256 << 10
_FAILURES = (BaseError, OSError, ValueError)


class Bucket:
    def __init__(self, address: CloudAddress, place: Place | None = None) -> None:
        self.address = address
        self.access_proved = False
        self._place = place
        self._connection: Connection | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Credentials stay here. Another process finds its own."""
        return Bucket, (self.address, self._place)

    @property
    def identity(self) -> str:
        place = self._place or Place()
        return f"{self.address.cloud}\0{place.endpoint}\0{place.account}\0{self.address.bucket}"

    def describe(self, key: str, version: str | None, job: Job) -> Stamp:
        options = {"head": True} | ({"version": version} if version else {})
        address = self.address.of(key, version)
        return retrying(
            lambda: Stamp.of(self._ask(lambda store: store.get(key, options=options).meta, address, job)), job
        )

    def files_in(self, folder: str, job: Job) -> dict[str, Stamp]:
        def request(store: Any) -> Any:
            return store.list_with_delimiter(folder or None)["objects"]

        found = retrying(lambda: self._ask(request, self.address.of(folder), job), job)
        return {meta["path"]: Stamp.of(meta) for meta in found}

    def files_under(self, folder: str, job: Job) -> dict[str, Stamp]:
        address = self.address.of(folder)

        def request(store: Any) -> dict[str, Stamp]:
            found: dict[str, Stamp] = {}
            for page in store.list(folder or None, chunk_size=1000):
                job.check()
                found |= {meta["path"]: Stamp.of(meta) for meta in page}
                if len(found) > MOST_FILES:
                    raise SourceError(f"{address} holds more than {MOST_FILES:,} files. Name a folder inside it.")
            return found

        return retrying(lambda: self._ask(request, address, job), job)

    def history(self, folder: str, deep: bool, job: Job) -> list[Event]:
        def request(store: Any) -> list[Event]:
            return s3_versions.history(self.address.bucket, self._connect().place, folder, deep, MOST_FILES, job)

        return retrying(lambda: self._ask(request, f"the earlier versions of {self.address.of(folder)}", job), job)

    def read_into(self, key: str, stamp: Stamp, by_version: bool, offset: int, buffer: memoryview, job: Job) -> None:
        """Fill all of `buffer` from the object in that state. A dropped connection resumes where it stopped."""
        filled = 0

        def attempt() -> None:
            nonlocal filled
            for piece in self._pieces(key, stamp, by_version, offset + filled, offset + len(buffer), job):
                if len(piece) > len(buffer) - filled:
                    break
                buffer[filled : filled + len(piece)] = piece
                filled += len(piece)
                job.count(len(piece))
            else:
                if filled == len(buffer):
                    return
            raise NetworkError(f"The server sent other bytes of {key} than the range asked for. Check for a proxy.")

        try:
            retrying(attempt, job, lambda: filled)
        except NotFoundError:
            raise changed(self.address.of(key)) from None
        self.access_proved = True

    def _pieces(self, key: str, stamp: Stamp, by_version: bool, start: int, stop: int, job: Job) -> Iterator[Any]:
        address = self.address.of(key)
        options: dict[str, Any] = {"range": (start, stop)}
        # Reading by version takes a permission of its own, so it is done only when the user names one.
        if by_version:
            options["version"] = stamp.version
        elif stamp.etag:
            options["if_match"] = f'"{stamp.etag}"'
        reply = self._ask(lambda store: store.get(key, options=options), address, job)
        # Not every server heeds If-Match.
        now = Stamp.of(reply.meta)
        if now.size != stamp.size or (now.etag != stamp.etag if stamp.etag else now.modified != stamp.modified):
            raise changed(address)
        try:
            yield from reply.stream(_PIECE_BYTES)
            return
        except _FAILURES as error:
            failure = Failure.of(error)
        raise self._explainer().error(failure, address)

    def _ask(self, request: Callable[[Any], Result], address: str, job: Job, may_move: bool = True) -> Result:
        connection = self._connection or _stoppable(self._connect, job)
        try:
            return _stoppable(lambda: request(connection.store), job)
        except _FAILURES as error:
            failure = Failure.of(error)
        # Outside the handler, so that no traceback carries obstore's message.
        if may_move and failure.may_be_region and self.address.cloud == "s3" and self._move_home(connection, job):
            return self._ask(request, address, job, may_move=False)
        raise self._explainer().error(failure, address)

    def _connect(self) -> Connection:
        cloud, name = _CLOUDS[self.address.cloud]
        with self._lock:
            try:
                self._connection = self._connection or cloud.connect(self.address, self._place)
                self._place = self._connection.place
                return self._connection
            except _FAILURES:
                pass
        raise CredentialsError(f"The credentials or settings for {name} cannot be read. {cloud.HOW_TO_SIGN_IN}")

    def _move_home(self, connection: Connection, job: Job) -> bool:
        place = connection.place
        try:
            region = _stoppable(lambda: aws.home_region(self.address.bucket, place), job)
        except RetryError:
            return False
        if not region or region == place.region:
            return False
        job.log(f"{self.address.bucket} is in {region}")
        with self._lock:
            self._place, self._connection = replace(place, region=region), None
        return True

    def _explainer(self) -> Explainer:
        cloud, name = _CLOUDS[self.address.cloud]
        connection = self._connect()
        server = urlsplit(connection.place.endpoint or "").netloc or name
        return Explainer(self.address.bucket, server, connection.login, cloud.HOW_TO_SIGN_IN, cloud.ANONYMOUS)


def _stoppable(call: Callable[[], Result], job: Job) -> Result:
    """obstore cannot be interrupted while it waits for a server, so another thread waits in our place."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="inspector-bucket", daemon=True).start()
    while not wait([outcome], timeout=0.1).done:
        job.check()
    return outcome.result()
