"""The seam itself, on a format of the test's own: a .npy for each piece, named after its origin."""

import itertools
import re

import numpy as np
import pytest
import torch

import inspector
from inspector.core.manifest import Manifest, Piece
from inspector.errors import FormatError
from inspector.formats import split
from inspector.formats.split import joining
from inspector.formats.split.group import Group, SplitFormat
from tests.helpers import assert_windows

WHOLE = np.random.default_rng(0).normal(size=(7, 10, 6)).astype(np.float32)


def assemble(group, folder):
    pieces = []
    for path, manifest in folder.parse_each(group.files).items():
        (entry,), origin = manifest.entries, tuple(map(int, re.findall(r"\d+", path)))
        pieces += joining.flat_pieces(WHOLE.shape, *origin, entry) if len(origin) == 1 else [Piece(origin, entry)]
    entries = (joining.joined("w", entry.dtype, WHOLE.shape, pieces, group.path),)
    return Manifest("pieces", group.path, 0, entries, findings=tuple(joining.findings(entries)))


@pytest.fixture(autouse=True)
def own_format(monkeypatch):
    own = SplitFormat(re.compile(r"^at-"), lambda paths: [Group(paths[0], tuple(paths), assemble)])
    monkeypatch.setattr(split, "SPLIT_FORMATS", (own,))


def save_grid(folder, seed):
    random = np.random.default_rng(seed)
    edges = [sorted({0, size, *random.integers(1, size, 2).tolist()}) for size in WHOLE.shape]
    for box in itertools.product(*map(itertools.pairwise, edges)):
        part = WHOLE[tuple(slice(*axis) for axis in box)]
        np.save(folder / f"at-{'-'.join(str(axis[0]) for axis in box)}", part.copy(random.choice(["C", "F"])))


@pytest.mark.parametrize("seed", range(4))
def test_any_window_of_a_grid_is_that_slice_of_the_whole(tmp_path, seed):
    save_grid(tmp_path, seed)
    assert_windows(inspector.open(tmp_path)["w"], torch.from_numpy(WHOLE))
    assert inspector.scan(tmp_path).tensors[0].stats.mean == pytest.approx(WHOLE.mean(dtype=np.float64))


@pytest.mark.parametrize("seed", range(4))
def test_flat_runs_may_end_anywhere(tmp_path, seed):
    edges = sorted({0, WHOLE.size, *np.random.default_rng(seed).integers(1, WHOLE.size, 5).tolist()})
    for start, stop in itertools.pairwise(edges):
        np.save(tmp_path / f"at-{start}", WHOLE.ravel()[start:stop])
    assert_windows(inspector.open(tmp_path)["w"], torch.from_numpy(WHOLE))


@pytest.mark.parametrize(("second", "said"), [(4, "no piece holds [3:4, 0:10, 0:6]"), (2, "overlap at [2:3")])
def test_a_hole_or_an_overlap_spoils_only_the_slices_that_touch_it(tmp_path, second, said):
    np.save(tmp_path / "at-0-0-0", WHOLE[:3])
    np.save(tmp_path / f"at-{second}-0-0", WHOLE[second:])
    checkpoint = inspector.open(tmp_path)
    (finding,) = checkpoint.findings
    assert (finding.check, finding.tensor) == ("bad-pieces", "w")
    assert said in finding.message and "at-0-0-0.npy" in finding.message
    np.testing.assert_array_equal(checkpoint["w"][::5].numpy(), WHOLE[::5])
    with pytest.raises(FormatError, match=re.escape(said)):
        checkpoint["w"].numpy()


def test_a_lone_piece_says_that_it_is_one(tmp_path):
    save_grid(tmp_path, 0)
    assert "lone-piece" in {each.check for each in inspector.scan(tmp_path / "at-0-0-0.npy").findings}
