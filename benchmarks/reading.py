"""Bytes, requests, time and memory of remote reads."""

import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from benchmarks import bare
from benchmarks.measure import (
    INSPECTOR,
    SMOLLM,
    Process,
    Row,
    giant_model,
    process,
    seconds,
    snapshot,
    typical,
    write_shard,
)
from tests.fakehub import FakeHub


def listing(hub: FakeHub, folder: Path) -> Row:
    hub.add("bench/giant", giant_model(folder / "giant"))
    hub.latency = 0.05
    peer = "import huggingface_hub as hub; hub.get_safetensors_metadata('bench/giant')"

    def ls() -> Process:
        hub.requests.clear()
        return process([*INSPECTOR, "ls", "bench/giant", "--raw"], HF_ENDPOINT=hub.endpoint)

    theirs, ours = typical(lambda: process([sys.executable, "-c", peer], HF_ENDPOINT=hub.endpoint), ls)
    files = f"{hub.endpoint}/bench/giant/resolve/main"
    first = (f"{hub.endpoint}/api/models/bench/giant", f"{files}/model.safetensors.index.json")
    headers = [bare.Get(f"{files}/{Path(each.path).name}", each.range) for each in hub.seen("cdn")]
    (limit,) = seconds(lambda: bare.send(*([bare.Get(url)] for url in first), headers, connections=48))
    ratio = ours.seconds / theirs.seconds
    measured = (
        f"{ratio:.2f} of `get_safetensors_metadata` ({ours.seconds:.2f} s, {theirs.seconds:.2f} s; "
        f"the bare requests: {limit:.2f} s)"
    )
    return Row("`ls --raw`, 163 shards, 92,160 tensors, 50 ms a request", measured, "0.5", ratio <= 0.5)


def run(folder: Path) -> Iterator[Row]:
    read = process([*INSPECTOR, "ls", SMOLLM, "--json"]).json["bytes_read"]
    yield Row("List SmolLM2-135M", f"{read / 1e3:.0f} KB read", "under 300 KB", read < 300_000)

    with closing(FakeHub()) as hub:
        hub.add("bench/smol", snapshot(SMOLLM))
        shown = process(
            [*INSPECTOR, "show", "bench/smol", "model.embed_tokens.weight", "--json"], HF_ENDPOINT=hub.endpoint
        )
        extra, resolves = hub.sent - shown.json["nbytes"], len(hub.seen("resolve", "model.safetensors"))
        measured = f"its bytes + {extra / 1e3:.0f} KB with the header; {resolves} resolve"
        yield Row("One 57 MB tensor", measured, "1.02 × + 300 KB; 1 resolve", extra < 300_000 and resolves == 1)

        write_shard(folder / "big/model.safetensors", {"w": ("F32", (32768, 32768))}, fill=bytes(range(64)) * 65536)
        hub.add("bench/big", folder / "big")
        peak = process([*INSPECTOR, "show", "bench/big", "w"], HF_ENDPOINT=hub.endpoint).mebibytes
        yield Row("`show` of a remote 4 GiB F32 tensor", f"{peak:.0f} MiB peak RSS", "400 MiB", peak <= 400)

        yield listing(hub, folder)
