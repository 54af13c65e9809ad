"""Ranks whose pickles differ only in what is their own are read through the first one's."""

import pickle
import random

import pytest
import torch

import inspector
from inspector.core.job import Job
from inspector.formats.pytorch import unpickle
from inspector.formats.split.stencil import Stencil
from tests.formats.split.archived import unpacked


def saved(rank, rows=4, **more):
    """As a process on a GPU would pickle it: with its own device and hashes, and numbers of any width."""
    mesh = {"_dim_group_names": ["0", f"{rank}1"], "_rank": rank, "_coordinate_on_dim": (rank // 2, rank % 2)}
    spec = {"mesh": mesh, "_hash": random.Random(rank).getrandbits(40 + rank % 24) - 2**39, "rows": rows}
    return pickle.dumps({"device": torch.device("cuda", rank % 8), "spec": spec, **more}, 2)


@pytest.mark.parametrize("rank", [1, 7, 255, 256, 513, 140_001])
def test_another_rank_fits_and_gives_its_place(rank):
    stencil = Stencil(saved(0), "", Job())
    values, gaps = stencil.fit(saved(rank)), stencil.gaps_of(stencil.pickle.root["spec"]["mesh"]["_coordinate_on_dim"])
    assert tuple(values[gap] for gap in gaps) == divmod(rank, 2)


def test_nothing_else_may_differ():
    stencil = Stencil(saved(0), "", Job())
    assert stencil.fit(saved(1, rows=3)) is None
    assert stencil.fit(saved(1, step=1)) is None
    assert all(stencil.fit(saved(1)[:length]) is None for length in range(len(saved(1))))
    assert Stencil(pickle.dumps({"_rank": 0, 5: 1}, 2), "", Job()).fit(pickle.dumps({"_rank": 0, 6: 1}, 2)) is None


def test_a_gap_that_is_used_elsewhere_fits_nothing():
    one, other = (pickle.dumps({"_dim_group_names": [name], "_key": name}, 2) for name in ("12", "13"))
    assert Stencil(one, "", Job()).fit(other) is None


def test_a_coordinate_that_is_also_a_shape_fits_nothing():
    one, other = (pickle.dumps({"_coordinate_on_dim": place, "shape": place}, 2) for place in ((1, 2), (1, 3)))
    assert Stencil(one, "", Job()).fit(other) is None


@pytest.mark.parametrize("case", ["ranks_fsdp_tp", "verl"])
def test_real_ranks_read_as_when_each_is_followed(case, tmp_path, monkeypatch):
    def entries(folder):
        return inspector.open(unpacked("split_torch", case, tmp_path / folder)).files.manifests[0].entries

    quick = entries("quick")
    monkeypatch.setattr(Stencil, "fit", lambda *_: None)
    assert quick and quick == entries("followed")


def test_real_ranks_are_not_all_followed(tmp_path, monkeypatch):
    followed, load = [], unpickle.load
    monkeypatch.setattr(unpickle, "load", lambda *given, **named: followed.append(given[1]) or load(*given, **named))
    assert not inspector.open(unpacked("split_torch", "ranks_fsdp_tp", tmp_path)).findings
    assert 0 < len(followed) < 4
