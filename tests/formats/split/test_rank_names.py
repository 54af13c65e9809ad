"""A rank's own tensors stay within reach under its file's stem, and a whole file keeps its own format."""

import pytest
import torch

import inspector
from inspector.errors import TensorNotFoundError
from tests.formats.split.archived import expected, unpacked
from tests.helpers import assert_same


def test_a_zero_ranks_own_tensors(tmp_path):
    checkpoint = inspector.open(unpacked("zero", "stage1", tmp_path) / "global_step2")
    assert_same(checkpoint["mp_rank_00_model_states.module.gain"].torch(), expected("zero", "stage1")["gain"])


def test_a_meta_ranks_own_tensors(tmp_path):
    checkpoint = inspector.open(folder := unpacked("meta", "llama2", tmp_path))
    own = torch.load(folder / "consolidated.01.pth")
    assert_same(checkpoint["consolidated.01.tok_embeddings.weight"].torch(), own["tok_embeddings.weight"])
    assert (
        len(checkpoint.select("consolidated.01.*")) == len(checkpoint.listing("consolidated.01.*").tensors) == len(own)
    )
    assert len(checkpoint.select("consolidated.*.output.weight")) == 2
    with pytest.raises(TensorNotFoundError):
        checkpoint["consolidated.02.norm.weight"]


def test_a_whole_consolidated_file_is_a_plain_one(tmp_path):
    torch.save(expected("meta", "llama3"), tmp_path / "consolidated.00.pth")
    assert inspector.open(tmp_path).files.format.name == "PyTorch or NumPy zip"


def test_what_is_not_put_together_is_not_a_whole_model(tmp_path):
    assert not inspector.open(unpacked("zero", "pipeline", tmp_path)).has_all_files
