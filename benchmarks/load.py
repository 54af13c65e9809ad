"""Fifty visitors on one public server for five minutes, with two scans running. Linux only."""

import random
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
from gradio_client import Client
from safetensors.numpy import save

from benchmarks.measure import SMOLLM, Row, snapshot
from tests.appserver import running_app
from tests.fakehub import FakeHub

VISITORS, PAUSE, SECONDS, TENSORS = 50, 10, 300, 64


def _state(pid: int) -> tuple[float, int, int]:
    """RSS in MiB, threads and open files."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status["VmRSS"].split()[0]) / 1024, int(status["Threads"]), len(list(Path(f"/proc/{pid}/fd").iterdir()))


class _Visitor:
    """Has a private repo whose values are its own number, so another's data would show."""

    def __init__(self, number: int, hub: FakeHub, url: str) -> None:
        self.number, self.times, self.failures = number, [], 0
        hub.users[f"hf_{number}"] = f"user{number}"
        tensors = {f"t{each}": np.full((64, 64), number, np.float32) for each in range(TENSORS)}
        hub.add(f"user{number}/model", {"model.safetensors": save(tensors)}, private=True, readers=(f"user{number}",))
        self.client = Client(url, verbose=False, analytics_enabled=False, headers={"X-HF-Token": f"hf_{number}"})

    def ask(self) -> None:
        started = time.monotonic()
        try:
            reply = self.client.predict(
                f"user{self.number}/model", f"t{len(self.times) % TENSORS}", api_name="/tensor_stats"
            )
            self.failures += reply["stats"]["mean"] != self.number
        except Exception:
            self.failures += 1
        self.times.append(time.monotonic() - started)

    def browse(self, deadline: float) -> None:
        pauses = random.Random(self.number)
        time.sleep(pauses.uniform(0, PAUSE))
        while time.monotonic() < deadline:
            self.ask()
            time.sleep(pauses.uniform(0.5, 1.5) * PAUSE)


def run(folder: Path) -> Iterator[Row]:
    with closing(FakeHub()) as hub, running_app(folder, HF_ENDPOINT=hub.endpoint, INSPECTOR_PUBLIC=1) as server:
        hub.add("bench/smol", snapshot(SMOLLM))
        hub.latency, hub.connection_rate, hub.link_rate = 0.05, 25e6, 200e6
        alone = _Visitor(VISITORS, hub, server.url)
        for _ in range(25):
            alone.ask()
        alone.client.close()
        idle_time, idle = statistics.median(alone.times[5:]), _state(server.pid)
        visitors = [_Visitor(number, hub, server.url) for number in range(VISITORS)]
        deadline, scans, memory = time.monotonic() + SECONDS, [], []

        def keep_scanning() -> None:
            while time.monotonic() < deadline:
                # A new client each time, so that no scan is answered from the cache.
                with closing(Client(server.url, verbose=False, analytics_enabled=False)) as client, suppress(Exception):
                    scans.append(False)
                    scans[scans.index(False)] = client.predict("bench/smol", limit=1, api_name="/scan")["coverage"] == 1

        with ThreadPoolExecutor(VISITORS + 2) as pool:
            running = [pool.submit(keep_scanning) for _ in range(2)] + [
                pool.submit(each.browse, deadline) for each in visitors
            ]
            while time.monotonic() < deadline:
                memory.append(_state(server.pid)[0])
                time.sleep(1)
            for each in running:
                each.result()
        for each in visitors:
            each.client.close()
        time.sleep(20)
        # The server's thread pool ends its idle threads only when it is next used.
        last = _Visitor(VISITORS + 1, hub, server.url)
        last.ask()
        last.client.close()
        time.sleep(2)
        after = _state(server.pid)
    times = [seconds for each in visitors for seconds in each.times]
    failures, slow = sum(each.failures for each in visitors) + scans.count(False), float(np.percentile(times, 95))
    yield Row(
        "50 visitors and two scans, 5 min",
        f"{failures} errors or wrong answers in {len(times):,} requests and {len(scans)} scans",
        "none",
        not failures,
    )
    yield Row(
        "Their 95th-percentile time",
        f"{slow / idle_time:.1f} × idle ({slow:.2f} s, {idle_time:.2f} s)",
        "3 ×",
        slow <= 3 * idle_time,
    )
    thirds = [max(part) for part in np.array_split(memory, 3)]
    yield Row(
        "The server's peak RSS in each third",
        ", ".join(f"{peak:.0f}" for peak in thirds) + " MiB",
        "under 1.5 GiB, level",
        thirds[2] < min(1536, 1.1 * thirds[1]),
    )
    measured = f"{after[1]} threads and {after[2]} files; {idle[1]} and {idle[2]} before"
    yield Row("Afterwards", measured, "as when idle", after[1] <= idle[1] and after[2] <= idle[2])
