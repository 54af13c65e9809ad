"""A scan holds each rank's archive to its checksums, and reads no value twice for that."""

import zipfile

import pytest
import torch

import inspector
from tests.formats.split.archived import expected, unpacked
from tests.helpers import bits, randn


@pytest.mark.parametrize(
    ("archive", "case", "name", "values"),
    [
        ("meta", "llama3", "output.weight", (-1,)),
        ("meta", "llama4", "layers.1.attention.wqkv.weight", (-1,)),
        ("zero", "stage2", "optimizer.state.conv.weight.exp_avg", (0, 0)),
        ("zero", "stage3", "frozen.weight", (0,)),
    ],
)
def test_one_changed_bit_is_found(archive, case, name, values, tmp_path):
    folder, sought = unpacked(archive, case, tmp_path), bits(expected(archive, case)[name][values])
    assert "checksum" not in [each.check for each in inspector.scan(folder).findings]
    path = max(path for path in folder.rglob("*.pt*") if sought in path.read_bytes())
    path.write_bytes(path.read_bytes().replace(sought, bytes([sought[0] ^ 1]) + sought[1:]))
    (finding,) = [each for each in inspector.scan(folder).findings if each.check == "checksum"]
    assert path.name in finding.message


def test_values_are_read_once(tmp_path):
    for rank in range(2):
        parts = {
            "layers.0.attention.wo.weight": randn(512, 256, seed=rank),
            "output.weight": randn(900, 512, seed=rank),
        }
        torch.save(parts, tmp_path / f"consolidated.0{rank}.pth")
    assert inspector.scan(tmp_path).bytes_read < 1.05 * sum(path.stat().st_size for path in tmp_path.iterdir())


def test_a_replica_is_verified_too_unless_other_tensors_are_asked_for(tmp_path):
    norm = randn(64, seed=9)
    for rank in range(2):
        parts = {"layers.0.attention.wo.weight": randn(64, 32, seed=rank), "norm.weight": norm}
        torch.save(parts, path := tmp_path / f"consolidated.0{rank}.pth")
    path.write_bytes(path.read_bytes().replace(bits(norm), bits(-norm)))
    (finding,) = [each for each in inspector.scan(tmp_path).findings if each.check == "checksum"]
    assert (finding.tensor, path.name in finding.message) == ("norm.weight", True)
    assert finding in inspector.scan(tmp_path, pattern="norm.*").findings
    assert "checksum" not in [each.check for each in inspector.scan(tmp_path, pattern="layers.*").findings]


def test_replicas_that_a_budget_does_not_reach_are_no_all_clear(tmp_path, run):
    for rank in range(2):
        parts = {"layers.0.attention.wo.weight": randn(64, 32, seed=rank), "norm.weight": randn(500_000)}
        torch.save(parts, tmp_path / f"consolidated.0{rank}.pth")
    result = run("scan", tmp_path, "--budget", "3MB", "--json").json
    assert result["coverage"] == 1
    assert {each["aspect"]: each["status"] for each in result["checked"]}["files"] == "skipped"
    assert not result["verdict"].startswith("Healthy")


def test_every_storage_of_every_rank_is_verified(tmp_path):
    folder = unpacked("split_torch", "ranks_assorted", tmp_path)
    path = max(folder.rglob("model*.pt"))
    sound, unnoticed = path.read_bytes(), []
    with zipfile.ZipFile(path) as archive:
        # A mesh is a tensor too, of integers that say nothing of the weights.
        members = [each for each in archive.infolist() if "/data/" in each.filename and each.file_size > 32]
        starts = [sound.index(archive.read(each), each.header_offset + len(each.filename)) for each in members]
    for member, start in zip(members, starts, strict=True):
        path.write_bytes(sound[:start] + bytes([sound[start] ^ 1]) + sound[start + 1 :])
        if "checksum" not in [each.check for each in inspector.scan(folder).findings]:
            unnoticed.append(member.filename)
    assert members and not unnoticed
