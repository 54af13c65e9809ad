"""The real app in a process of its own."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parent.parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def running_app(home, **settings):
    """Yields the process, with its address as `url` and the path of its output as `log`."""
    port, log = free_port(), home / "server.log"
    inherited = {name: value for name, value in os.environ.items() if name not in ("HF_TOKEN", "HF_ENDPOINT")}
    own = {"HF_HOME": home, "GRADIO_TEMP_DIR": home / "gradio", "GRADIO_SERVER_PORT": port, **settings}
    environment = {**inherited, **{name: str(value) for name, value in own.items()}}
    with log.open("ab") as output:
        process = subprocess.Popen([sys.executable, "app.py"], cwd=ROOT, env=environment, stdout=output, stderr=output)
    try:
        for _ in range(1200):
            assert process.poll() is None, log.read_text()
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        process.url, process.log = f"http://127.0.0.1:{port}/", log
        yield process
    finally:
        process.kill()
        process.wait()
