"""A scan agrees with `zipfile` on which members of an archive fail their CRC."""

import io
import zipfile
import zlib
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import inspector
from inspector.core.bytefile import ByteFile, Link, MemoryFile
from inspector.operations.scan import crc
from inspector.sources.spool import SpooledFile
from tests.helpers import deflated, randn, torch_bytes, write

FLAT = randn(60, 500, seed=1)
TENSORS = {
    "plain": randn(100, 300),
    "transposed": randn(40, 700, seed=2).T,
    "rows.0": FLAT[:30],
    "rows.1": FLAT[30:],
    "middle": randn(9000, seed=3)[3000:5000],
    "columns": randn(50, 80, seed=4)[:, ::2],
    "fp8.weight": (60 * randn(30, 30, seed=5)).to(torch.float8_e4m3fn),
    "fp8.weight_scale": torch.tensor(0.01),
}


def npz_bytes(save=np.savez, count=3):
    buffer = io.BytesIO()
    save(buffer, *(randn(300, 50, seed=seed).numpy().T for seed in range(count)))
    return buffer.getvalue()


ARCHIVES = {
    "pt": torch_bytes(TENSORS),
    "deflated pt": deflated(torch_bytes(TENSORS)),
    "npz": npz_bytes(),
    "deflated npz": npz_bytes(np.savez_compressed),
}


def spoiled(archive, member, place=-4):
    """With one bit of a member changed, and the checksums as they were."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(buffer, "w") as new:
        for info in old.infolist():
            content = bytearray(old.read(info))
            if info.filename == member:
                content[place] ^= 1
            new.writestr(info.filename, content, info.compress_type)
            new.getinfo(info.filename).CRC = info.CRC
    assert zipfile.ZipFile(buffer).testzip() == member
    return buffer.getvalue()


def failures(result):
    return [finding for finding in result.findings if finding.check == "checksum"]


@pytest.mark.parametrize("kind", ARCHIVES)
def test_each_spoiled_member_is_named(monkeypatch, kind):
    for file in (ByteFile, SpooledFile):
        monkeypatch.setattr(file, "link", Link(workers=2, chunk_bytes=30_001))
    archive = ARCHIVES[kind]
    assert inspector.scan(io.BytesIO(archive)).verdict.startswith("Healthy")
    for member in zipfile.ZipFile(io.BytesIO(archive)).namelist():
        # In the pickle, a letter of a name: it still parses.
        place = zipfile.ZipFile(io.BytesIO(archive)).read(member).index(b"plain") if "pkl" in member else -1
        result = inspector.scan(io.BytesIO(spoiled(archive, member, place)))
        (finding,) = failures(result)
        assert (finding.severity, member in finding.message.split()) == ("error", True)
        assert result.verdict.startswith("Damaged")


def test_the_finding_names_the_tensors_and_a_pattern_checks_only_its_own(tmp_path, run):
    source = write(tmp_path / "m.pt", spoiled(ARCHIVES["pt"], "archive/data/2"))
    outcome = run("scan", source, "--json")
    (finding,) = outcome.json["findings"]
    assert (outcome.status, finding["check"]) == (1, "checksum")
    assert [name for name in TENSORS if name in finding["message"]] == ["rows.0", "rows.1"]
    assert (run("scan", source, "rows").status, run("scan", source, "plain").status) == (1, 0)


def test_an_archive_saved_without_checksums_is_no_alarm():
    torch.serialization.set_crc32_options(False)
    try:
        archive = io.BytesIO(torch_bytes(TENSORS))
    finally:
        torch.serialization.set_crc32_options(True)
    assert zipfile.ZipFile(archive).testzip()
    assert inspector.scan(archive).findings == ()


@pytest.mark.parametrize("kind", ["pt", "npz"])
def test_no_byte_is_fetched_twice_and_a_file_that_failed_is_read_again(publish, hub, kind):
    flat = randn(20, 15_000)
    views = torch_bytes({f"t{number}": row for number, row in enumerate(flat)})
    archive = spoiled(views, "archive/data/0") if kind == "pt" else spoiled(npz_bytes(count=20), "arr_7.npy")
    name = publish({f"m.{kind}": archive})
    for _ in range(2):
        model = inspector.open(name)
        hub.requests.clear()
        result = inspector.scan(model)
        assert len(failures(result)) == 1
        assert len(archive) / 2 < result.bytes_read <= len(archive)
        assert len(hub.seen("cdn")) <= 1


def test_a_budget_holds_and_says_which_checksums_it_left():
    archive = torch_bytes({"start": randn(100_000)[:100]})
    result = inspector.scan(io.BytesIO(archive), budget=100_000)
    assert result.bytes_read <= 100_000
    assert [finding.severity for finding in failures(result)] == ["note"]


@given(st.binary(max_size=300), st.lists(st.integers(0, 300), max_size=12), st.randoms())
def test_any_reads_add_up_to_zlibs_checksum(data, cuts, random):
    bounds = [sorted(min(end, len(data)) for end in pair) for pair in [*pairwise(cuts), *pairwise(sorted(cuts))]]
    known = [crc.Stretch(start, stop, zlib.crc32(data[start:stop])) for start, stop in bounds]
    random.shuffle(known)
    assert crc.of_whole(MemoryFile("m", data), len(data), known, inspector.Job()) == zlib.crc32(data)
