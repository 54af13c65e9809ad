"""The machine's own limit for remote work: the same requests again, with nothing done to the replies.

Run as a script, it sends the requests on its standard input. It imports only the standard library.
"""

import http.client
import json
import subprocess
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from urllib.parse import urljoin, urlsplit

_PIECE_BYTES = 256 << 10


class Get(NamedTuple):
    url: str
    range: str | None = None


def send(*stages: Iterable[Get], connections: int) -> None:
    """From a process of its own, as our commands are. Each stage waits for the one before."""
    plan = json.dumps([connections, [list(stage) for stage in stages]])
    subprocess.run([sys.executable, "-I", __file__], input=plan, text=True, check=True)


class _Sender(threading.local):
    def __init__(self) -> None:
        self._connections: dict[str, http.client.HTTPConnection] = {}
        self._buffer = bytearray(_PIECE_BYTES)

    def get(self, url: str, byte_range: str | None) -> None:
        """As on the Hub, a link is resolved without the range, and then read with it."""
        parts = urlsplit(url)
        connection = self._connections.setdefault(parts.netloc, http.client.HTTPConnection(parts.netloc))
        headers = {"Range": byte_range} if byte_range and "/resolve/" not in parts.path else {}
        connection.request("GET", f"{parts.path}?{parts.query}", headers=headers)
        reply = connection.getresponse()
        while reply.readinto(self._buffer):
            pass
        if reply.status == 302:
            self.get(urljoin(url, reply.headers["Location"]), byte_range)
        elif reply.status >= 300:
            raise RuntimeError(f"HTTP {reply.status} for {url}")


if __name__ == "__main__":
    workers, planned = json.load(sys.stdin)
    sender = _Sender()
    with ThreadPoolExecutor(workers) as pool:
        for requests in planned:
            list(pool.map(lambda request: sender.get(*request), requests))
