"""What `check` costs beside `ls`."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.measure import INSPECTOR, SMOLLM, Row, giant_model, process, snapshot, typical
from tests.fakehub import FakeHub


def _beside_ls(work: str, source: object, most: float, **settings: str) -> tuple[Row, int]:
    checked, listed = typical(
        *(partial(process, [*INSPECTOR, verb, source, "--json"], **settings) for verb in ("check", "ls"))
    )
    assert checked.json["loads"], checked.json["verdict"]
    ratio = checked.seconds / listed.seconds
    measured = f"{ratio:.2f} × its `ls` ({checked.seconds:.2f} s, {listed.seconds:.2f} s)"
    return Row(work, measured, f"{most:g} ×", ratio < most), checked.json["bytes_read"]


def run(folder: Path) -> Iterator[Row]:
    smol = snapshot(SMOLLM)
    yield _beside_ls("`check` of SmolLM2 on disk", smol, 2)[0]
    with closing(FakeHub()) as hub:
        hub.add("bench/smol", smol)
        hub.add("bench/giant", giant_model(folder / "giant", whole=True))
        hub.latency = 0.05
        row, nbytes = _beside_ls("`check` of it on the Hub, 50 ms a request", "bench/smol", 2, HF_ENDPOINT=hub.endpoint)
        yield row
        yield Row("What that reads", f"{nbytes / 1e6:.1f} MB", "under 4 MB", nbytes < 4e6)
        yield _beside_ls("`check` of 163 shards, 50 ms a request", "bench/giant", 1.5, HF_ENDPOINT=hub.endpoint)[0]
