"""botocore logs signed requests and the replies that grant keys. Ours stay out of the host program's log."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_LOGGERS = ("auth", "awsrequest", "credentials", "endpoint", "httpsession", "parsers", "response", "tokens", "utils")
_IS_OURS = ContextVar("is_ours", default=False)


def _is_anothers(record: logging.LogRecord) -> bool:
    return not _IS_OURS.get()


@contextmanager
def unlogged() -> Iterator[None]:
    """Holds for this thread alone, so the program's own use of botocore is logged as before."""
    for name in _LOGGERS:
        logging.getLogger(f"botocore.{name}").addFilter(_is_anothers)
    before = _IS_OURS.set(True)
    try:
        yield
    finally:
        _IS_OURS.reset(before)
