"""What the server prepares once it is listening, so that neither the first page nor the first click waits for it."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from inspector.operations import warmup
from inspector.render import html

_LOW_PRIORITY = 10


def warm_up() -> None:
    html.compile_templates("tensor", "closer")
    _compile_in_a_child()
    # This only loads what the child has left in the cache. Until then, small jobs use NumPy.
    warmup.compile_kernels()


def _compile_in_a_child() -> None:
    """On a thread, a machine's first compiling would hold the interpreter, and a click would queue for the compiler."""
    command, nowhere = [sys.executable, "-m", warmup.__name__], subprocess.DEVNULL
    with (
        suppress(OSError),
        subprocess.Popen(
            command, cwd=Path(__file__).parents[2], stdin=nowhere, stdout=nowhere, stderr=nowhere
        ) as child,
    ):
        if sys.platform != "win32":
            os.setpriority(os.PRIO_PROCESS, child.pid, _LOW_PRIORITY)
