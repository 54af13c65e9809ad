"""A scan holds each rank's archive to its checksums, and reads no value twice for that."""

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
