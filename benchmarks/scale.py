"""Filling a link, the 92,000-tensor model, and a cluster."""

import json
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import httpx2
import ml_dtypes
import numpy as np

import inspector
from benchmarks import bare
from benchmarks.measure import FP8_CONFIG, INSPECTOR, Row, giant_model, process, seconds, write_shard
from inspector.checkpoint.checkpoint import Checkpoint
from inspector.operations.info.headline import headline
from inspector.render.html import render
from inspector.sources.access import Access
from inspector.sources.cache import Cache
from inspector.web.browse import NameIndex
from tests.daskcluster import running_cluster
from tests.fakehub import FakeHub, Request

LINK = 200e6


def publish(hub: FakeHub, folder: Path, name: str, tensors: int, shape: tuple[int, int], seed: int = 0) -> str:
    # An odd length, so that no two tensors come out the same.
    fill = np.random.default_rng(seed).standard_normal(4_000_037, np.float32).astype(ml_dtypes.bfloat16).tobytes()
    path = folder / name / "model.safetensors"
    write_shard(
        path, {f"model.layers.{n // 100}.experts.{n % 100}.weight": ("BF16", shape) for n in range(tensors)}, fill
    )
    hub.add(f"bench/{name}", path.parent)
    return f"bench/{name}"


def _publish_fp8(hub: FakeHub, folder: Path, experts: int) -> str:
    random, folder = np.random.default_rng(0), folder / "fp8"
    codes = (90 * random.standard_normal(4_000_037)).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
    weights = {f"model.layers.{n // 100}.experts.{n % 100}.weight": ("F8_E4M3", (512, 2048)) for n in range(experts)}
    scales = {f"{name}_scale_inv": ("F32", (4, 16)) for name in weights}
    write_shard(folder / "model-00001-of-00002.safetensors", weights, codes.tobytes())
    write_shard(folder / "model-00002-of-00002.safetensors", scales, (1 + random.random(100_003, np.float32)).tobytes())
    (folder / "config.json").write_text(json.dumps(FP8_CONFIG))
    hub.add("bench/fp8", folder)
    return "bench/fp8"


def _share(data: list[Request]) -> float:
    """From the first request for tensor data to the last byte: start-up and the verdict are not the link's."""
    return float(sum(each.sent for each in data) / (max(each.ended for each in data) - data[0].started) / LINK)


def _bare_share(hub: FakeHub, data: list[Request]) -> float:
    """What a download of the same ranges reaches, with nothing done to the bytes."""
    ranges = []
    for request in data:
        owner, name, rest = request.path.removeprefix("/cdn/").split("/", 2)
        ranges.append(bare.Get(f"{hub.cdn}/plain/{owner}%2F{name}/{rest}", request.range))
    hub.requests.clear()
    bare.send(ranges, connections=32)
    return _share(hub.seen("cdn"))


def share_of_link(hub: FakeHub, label: str, verb: str, *sources: str) -> Row:
    hub.requests.clear()
    done = process([*INSPECTOR, verb, *sources], [0, 1], HF_ENDPOINT=hub.endpoint)
    data = [request for request in hub.seen("cdn") if not request.range.startswith(("bytes=0-", "bytes=32768-"))]
    share, whole = _share(data), hub.sent / done.seconds / LINK
    measured = (
        f"{share:.0%} of the link (a bare download: {_bare_share(hub, data):.0%}); "
        f"{whole:.0%} over the whole process; {done.mebibytes:.0f} MiB"
    )
    return Row(f"`{verb}`, {label}", measured, "90 %", share >= 0.9)


def _link(hub: FakeHub, folder: Path) -> Iterator[Row]:
    hub.connection_rate, hub.link_rate = 25e6, LINK
    for label, tensors, shape in (
        ("16 tensors of 134 MB", 16, (8192, 8192)),
        ("20,000 tensors of 131 KB", 20_000, (256, 256)),
    ):
        a, b = (publish(hub, folder, name, tensors, shape, seed) for seed, name in enumerate("ab"))
        yield share_of_link(hub, label, "scan", a)
        yield share_of_link(hub, label, "diff", a, b)
    yield share_of_link(hub, "2,000 block-scaled FP8 weights of 1 MB", "scan", _publish_fp8(hub, folder, 2000))
    hub.connection_rate = hub.link_rate = None


def _giant(hub: FakeHub, folder: Path) -> Iterator[Row]:
    hub.add("bench/giant", giant_model(folder / "giant"))
    hub.add("bench/tenth", giant_model(folder / "tenth", layers=6, shards=16))

    def names_on_screen() -> None:
        model = Checkpoint.open("bench/giant", Access(endpoint=hub.endpoint, cache=Cache(limit=0)), inspector.Job())
        render("app", "names", NameIndex(model.names).page("", 0), model.known_info, model.has_quantised_weights, None)
        headline(model)
        model.known_findings()

    index = f"{hub.endpoint}/bench/giant/resolve/main/model.safetensors.index.json"
    for rate, label in ((25e6, ""), (None, ", with no cap on the link")):
        hub.connection_rate = rate
        ours, peer = seconds(names_on_screen, lambda: json.loads(httpx2.get(index).content))
        measured = f"{ours / peer:.1f} × fetching and parsing the index ({ours:.2f} s, {peer:.2f} s)"
        yield Row(f"The app's names of 92,160 tensors{label}", measured, "3 ×", ours <= 3 * peer)
    tenth = process([*INSPECTOR, "scan", "bench/tenth", "--budget", "100MB"], [0, 1], HF_ENDPOINT=hub.endpoint)
    hub.requests.clear()
    whole = process([*INSPECTOR, "scan", "bench/giant", "--budget", "1GB"], [0, 1], HF_ENDPOINT=hub.endpoint)
    resolves, calls = len(hub.seen("resolve")), len(hub.seen("api"))
    measured = f"{hub.sent / 1e6:.0f} MB, {whole.mebibytes:.0f} MiB, {resolves} resolves, {calls} API call"
    yield Row(
        "`scan --budget 1GB` of it",
        measured,
        "1 GB, 600 MiB, 3,000, 500",
        hub.sent <= 1e9 and whole.mebibytes <= 600 and resolves <= 3000,
    )
    growth = whole.seconds / tenth.seconds, whole.mebibytes / tenth.mebibytes
    measured = f"{growth[0]:.1f} × the time ({whole.seconds:.0f} s), {growth[1]:.1f} × the memory"
    yield Row("The same against a tenth of the model and budget", measured, "10 ×", max(growth) <= 10)


def _cluster(hub: FakeHub, folder: Path) -> Iterator[Row]:
    # A worker has 16 connections, so this caps each worker at 16 MB/s.
    hub.connection_rate, times = 1e6, []
    for workers in (1, 4):
        source = publish(hub, folder, f"for{workers}", 256, (1024, 1024))
        with running_cluster(folder, workers) as client:
            client.run(__import__, "inspector.operations.scan.scanner")
            model = Checkpoint.open(source, Access(endpoint=hub.endpoint, cache=Cache(limit=0)), inspector.Job())
            started = time.perf_counter()
            inspector.scan(model, client=client)
            times.append(time.perf_counter() - started)
    measured = f"{times[0] / times[1]:.1f} × as fast as one ({times[1]:.1f} s, {times[0]:.1f} s)"
    yield Row("Four Dask workers, each capped at 16 MB/s", measured, "3 ×", times[0] >= 3 * times[1])


def run(folder: Path) -> Iterator[Row]:
    with closing(FakeHub()) as hub:
        hub.latency = 0.05
        for part in (_giant, _cluster, _link):
            yield from part(hub, folder)
