"""A real Dask cluster of processes on loopback, started as the manual says."""

import subprocess
import sys
from contextlib import contextmanager

from distributed import Client

from tests.appserver import ROOT, free_port


@contextmanager
def running_cluster(folder, workers):
    """Yields a client, with the worker processes as `processes` and everything that they print in `log`."""
    address, log = f"tcp://127.0.0.1:{free_port()}", folder / "cluster.log"
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    commands = [["scheduler", "--port", address.rpartition(":")[2], *local]]
    commands += [
        ["worker", address, "--nthreads", "1", "--no-nanny", "--local-directory", str(folder), *local]
    ] * workers
    with log.open("ab") as output:
        started = [
            subprocess.Popen([sys.executable, "-m", "dask", *command], cwd=ROOT, stdout=output, stderr=output)
            for command in commands
        ]
    try:
        with Client(address, timeout=90, set_as_default=False) as client:
            client.wait_for_workers(workers, timeout=90)
            client.address, client.processes, client.log = address, started[1:], log
            yield client
    finally:
        for process in started:
            process.kill()
            process.wait()
