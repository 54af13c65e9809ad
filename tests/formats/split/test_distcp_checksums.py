"""A scan holds each piece of a `.distcp` file to its CRC. Python's zipfile is the judge."""

import io
import random
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp

import inspector
from tests.formats.split.archived import unpacked
from tests.helpers import randn

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def failures(source):
    return [each for each in inspector.scan(source).findings if each.check == "checksum"]


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def pieces(folder):
    """Each tensor's name with the file and range of one piece's values."""
    for index, place in dcp.FileSystemReader(folder).read_metadata().storage_data.items():
        blob = (folder / place.relative_path).read_bytes()[place.offset : place.offset + place.length]
        with zipfile.ZipFile(io.BytesIO(blob)) as archive:
            if index.offset is not None and (values := archive.read("archive/data/0")):
                start = place.offset + blob.index(values, blob.index(b"archive/data/0") + 18)
                yield index.fqn, folder / place.relative_path, start, len(values)


@pytest.mark.parametrize("case", ["assorted", "fsdp_tp"])
def test_one_changed_bit_in_any_piece_is_found(case, tmp_path):
    folder, chance = unpacked("split_torch", case, tmp_path), random.Random(0)
    assert not failures(folder)
    for name, path, start, length in chance.sample([each for each in pieces(folder) if each[3] > 8], 12):
        flip(path, position := start + chance.randrange(length))
        (finding,) = failures(folder)
        assert (finding.tensor, finding.severity, path.name in finding.message) == (name, "error", True)
        flip(path, position)


def test_a_piece_longer_than_one_read_is_read_once_and_checked(tmp_path):
    dcp.save({"w": randn(1500, 1024)}, checkpoint_id=tmp_path)
    ((_, path, start, length),) = pieces(tmp_path)
    scan = inspector.scan(tmp_path)
    assert not scan.findings and scan.bytes_read < 1.01 * length
    flip(path, start + length - 4)
    assert failures(tmp_path)


def test_a_transposed_piece_is_judged_as_stored(tmp_path):
    dcp.save({"w": randn(8, 6).T}, checkpoint_id=tmp_path)
    assert not failures(tmp_path)
    ((_, path, start, _),) = pieces(tmp_path)
    flip(path, start)
    assert failures(tmp_path)


def test_an_end_that_was_never_written_is_found(tmp_path):
    dcp.save({"w": randn(64, 64)}, checkpoint_id=tmp_path)
    ((_, path, start, length),) = pieces(tmp_path)
    data = path.read_bytes()
    path.write_bytes(data[: start + length - 8].ljust(len(data), b"\0"))
    assert failures(tmp_path)


def test_pieces_without_checksums_raise_no_finding(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        dcp.save({"w": randn(8, 6), "t": randn(8, 6, seed=1).T}, checkpoint_id=tmp_path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert not failures(tmp_path)
