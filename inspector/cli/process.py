"""What a shell can do to a command: close or fill its streams, leave its pipe early, and end it by a signal."""

import io
import os
import signal
import sys
from typing import Any, NoReturn, TextIO

from inspector.errors import OutputError

SIGNALLED = 128
"""A shell reports this plus the signal's number."""
_ENDING = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name))


class _Outlet:
    """A standard stream that may be closed or fail. That is an error only if it is `needed`.

    A reader that has had enough, as `head` has, is no failure: the command ends with its own status.
    """

    def __init__(self, stream: TextIO | None, needed: bool) -> None:
        self._closed = stream is None
        self._stream = stream or open(os.devnull, "w")  # noqa: SIM115 - lives as long as the process
        self._needed = needed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        # typer probes a stream with empty writes, and hides their errors.
        if text == "":
            return 0
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            # Otherwise Python tries again at exit, and ends with a status of its own.
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if self._needed and not isinstance(error, BrokenPipeError):
                raise _unprinted(error.strerror) from error
        if self._needed and self._closed:
            raise _unprinted("it is closed")
        return len(text)


def _unprinted(cause: str | None) -> OutputError:
    return OutputError(f"Cannot write to standard output: {cause}. Send it somewhere else.")


def guard_streams(prints_result: bool) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    sys.stdout = _Outlet(sys.stdout, needed=prints_result)
    sys.stderr = _Outlet(sys.stderr, needed=False)


def unwind_on_signals() -> None:
    """Leave by an exception, as for Ctrl-C, so that partial files are removed."""

    def leave(number: int, frame: object) -> None:
        # A closing terminal may send a second signal, which must not cut the tidying short.
        for each in _ENDING:
            signal.signal(each, signal.SIG_IGN)
        raise SystemExit(SIGNALLED + number)

    for number in _ENDING:
        # Under nohup a hang-up is ignored, and stays so.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, leave)


def end_at_once(status: int) -> NoReturn:
    """A normal exit would wait for threads that are blocked on a silent server."""
    if (number := status - SIGNALLED) in _ENDING:
        # A service manager counts death by its own signal as a clean stop, and any status as a failure.
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    os._exit(status)
