"""httpx's requests over urllib3's connections, which receive for a fraction of the processor time."""

import ssl
import time
from collections.abc import Callable, Iterator

import httpx2
import urllib3
from urllib3 import exceptions

_PIECE_BYTES, _PIECE_SECONDS = 512 << 10, 0.02


class DirectTransport(httpx2.BaseTransport):
    """For GET without a proxy. Redirects, retries and decoding stay with the caller."""

    def __init__(self, trusted: Callable[[], ssl.SSLContext], kept_connections: int) -> None:
        self._trusted = trusted
        self._pools = urllib3.PoolManager(maxsize=kept_connections)

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        url, limits = request.url, request.extensions["timeout"]
        if url.scheme not in ("http", "https") or not url.raw_host:
            raise httpx2.UnsupportedProtocol(url.scheme)
        try:
            secure = {"ssl_context": self._trusted()} if url.scheme == "https" else None
            reply = self._pools.connection_from_host(url.raw_host.decode(), url.port, url.scheme, secure).urlopen(
                request.method,
                url.raw_path.decode(),
                headers=dict(request.headers),
                retries=False,
                redirect=False,
                timeout=urllib3.Timeout(connect=limits["connect"], read=limits["read"]),
                preload_content=False,
                decode_content=False,
            )
        except exceptions.HTTPError as error:
            raise _translated(error) from None
        headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in reply.headers.items()]
        return httpx2.Response(reply.status, headers=headers, stream=_Body(reply), request=request)

    def close(self) -> None:
        for pool in filter(None, map(self._pools.pools.get, self._pools.pools.keys())):
            pool.close()


class _Body(httpx2.SyncByteStream):
    def __init__(self, reply: urllib3.BaseHTTPResponse) -> None:
        self._reply = reply

    def __iter__(self) -> Iterator[bytes]:
        """TLS delivers 16 KB at a time, so what arrives close together is passed on together."""
        parts: list[bytes] = []
        size, due, failure = 0, 0.0, None
        try:
            while part := self._reply.read1(_PIECE_BYTES):
                parts.append(part)
                if (size := size + len(part)) >= _PIECE_BYTES // 2 or time.monotonic() > due:
                    yield b"".join(parts)
                    parts, size, due = [], 0, time.monotonic() + _PIECE_SECONDS
        except exceptions.HTTPError as error:
            failure = _translated(error)
        if parts:
            yield b"".join(parts)
        if failure:
            raise failure

    def close(self) -> None:
        # A body that was read to its end has given its connection back already, and that one stays open.
        self._reply.close()
        self._reply.release_conn()


def _translated(error: exceptions.HTTPError) -> httpx2.TransportError:
    handshake = isinstance(error, exceptions.SSLError) and "CERTIFICATE" in str(error).upper()
    if handshake or isinstance(error, exceptions.NewConnectionError | exceptions.LocationValueError):
        return httpx2.ConnectError(str(error))
    return (httpx2.ReadTimeout if isinstance(error, exceptions.TimeoutError) else httpx2.ReadError)(str(error))
