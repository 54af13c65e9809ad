"""A child process that is started when it is first needed, and ended with its owner."""

import subprocess
from contextlib import suppress
from typing import Any, Self


class ChildOwner:
    def __init__(self) -> None:
        self._child: subprocess.Popen[Any] | None = None

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.kill()
            # Leaving the child's context closes its pipes, and waits for it.
            with suppress(OSError), child:
                pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
