"""Meta's own code cut these ranks, and it and transformers' converter put them together."""

import shutil

import pytest
import torch

import inspector
from inspector.errors import FormatError
from tests.formats.split.archived import expected, only_finding, unpacked
from tests.helpers import assert_same, assert_windows


def rewrite(path, change):
    state = torch.load(path)
    change(state)
    torch.save(state, path)


@pytest.mark.parametrize("case", ["llama2", "llama3", "copied-heads", "llama4"])
@pytest.mark.parametrize("with_params", [True, False])
def test_values_are_metas_own(case, with_params, tmp_path):
    folder, truth = unpacked("meta", case, tmp_path), expected("meta", case)
    if not with_params:
        (folder / "params.json").unlink()
    checkpoint = inspector.open(folder)
    # Only params.json has the numbers of experts and of key heads.
    needs_params = {"llama4": ("moe_w_out_eF_D",), "copied-heads": ("wk.weight", "wv.weight")}
    unknown = {name for name in truth if name.endswith(() if with_params else needs_params.get(case, ()))}
    assert [each.check for each in checkpoint.findings] == ["unjoined-pieces"] * bool(unknown)
    assert {name for name in checkpoint if not name.startswith("consolidated.")} == truth.keys() - unknown
    for name in truth.keys() - unknown:
        assert_same(checkpoint[name].torch(), truth[name])


def test_windows(tmp_path):
    checkpoint, truth = inspector.open(unpacked("meta", "llama4", tmp_path)), expected("meta", "llama4")
    for name in ("attention.wqkv.weight", "attention.wo.weight", "feed_forward.experts.moe_w_out_eF_D"):
        assert_windows(checkpoint[f"layers.1.{name}"], truth[f"layers.1.{name}"])


@pytest.mark.parametrize(("case", "converted"), [("llama2",) * 2, ("llama3",) * 2, ("copied-heads", "llama3")])
def test_it_pairs_with_transformers_conversion(case, converted, tmp_path, run):
    outcome = run("diff", unpacked("meta", case, tmp_path), unpacked("meta", f"{converted}-hf", tmp_path), "--json")
    assert [pair["verdict"] for pair in outcome.json["pairs"]] == ["identical"] * 21
    assert outcome.status == 0


@pytest.mark.parametrize(("case", "rank"), [("llama2", 0), ("llama2", 1), ("copied-heads", 1), ("copied-heads", 3)])
def test_a_lost_rank(case, rank, tmp_path):
    (path := (folder := unpacked("meta", case, tmp_path)) / f"consolidated.0{rank}.pth").unlink()
    checkpoint, finding, truth = inspector.open(folder), only_finding(folder), expected("meta", case)
    assert (finding.check, finding.severity) == ("lost-rank", "error")
    assert f"{path.name} is missing" in finding.message
    copied = ("norm.weight", *(("wk.weight", "wv.weight") if case == "copied-heads" else ()))
    assert set(finding.others) == {name for name in truth if not name.endswith(copied)}
    for name in truth.keys() - set(finding.others):
        assert_same(checkpoint[name].torch(), truth[name])
    with pytest.raises(FormatError, match=path.name):
        checkpoint["output.weight"].numpy()


def test_a_lone_piece_and_a_whole_file(tmp_path):
    folder = unpacked("meta", "llama3", tmp_path)
    assert only_finding(folder / "consolidated.01.pth").check == "lone-piece"
    (folder / "consolidated.01.pth").unlink()
    assert "one of 2 pieces" in only_finding(folder / "consolidated.00.pth").message
    torch.save(expected("meta", "llama3"), folder / "consolidated.00.pth")
    for source in (folder, folder / "consolidated.00.pth"):
        assert inspector.open(source).findings == ()


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("llama2", "norm.weight"),
        ("llama3", "layers.0.ffn_norm.weight"),
        ("copied-heads", "layers.1.attention.wv.weight"),
    ],
)
def test_copies_that_differ(case, name, tmp_path):
    rewrite((folder := unpacked("meta", case, tmp_path)) / "consolidated.01.pth", lambda state: state[name][3].mul_(2))
    finding = only_finding(folder)
    assert finding.check == "mixed-saves"
    assert f"consolidated.01.pth and consolidated.00.pth hold different copies of {name}" in finding.message


def test_ranks_that_are_renamed_left_over_or_of_another_model(tmp_path):
    folder = unpacked("meta", "llama3", tmp_path)
    shutil.copy(folder / "consolidated.00.pth", spare := folder / "consolidated.02.pth")
    assert "consolidated.02.pth is left over" in only_finding(folder).message
    spare.replace(folder / "consolidated.01.pth")
    assert "was written as consolidated.00.pth" in only_finding(folder).message
    shutil.copy(unpacked("meta", "llama2", tmp_path) / "consolidated.01.pth", folder)
    assert "differs from consolidated.00.pth in the names, shapes or types" in only_finding(folder).message


def test_a_tensor_of_unknown_cut_is_not_guessed(tmp_path):
    for path in (folder := unpacked("meta", "llama3", tmp_path)).glob("*.pth"):
        rewrite(path, lambda state: state.update({"adapter.weight": torch.ones(2, 2)}))
    assert "how adapter.weight were split" in only_finding(folder).message
    assert [name for name in inspector.open(folder) if "adapter" in name] == [
        f"consolidated.0{rank}.adapter.weight" for rank in (0, 1)
    ]
