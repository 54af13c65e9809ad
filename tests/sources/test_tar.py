"""Checkpoints inside a tar that the standard library wrote."""

import gzip
import io
import tarfile

import pytest
import torch
from safetensors.torch import save

import inspector
from inspector.errors import AmbiguousSourceError, FormatError, LimitError, NotFoundError
from inspector.sources.tar import members
from tests.formats.split import archived
from tests.helpers import assert_same, model_files, randn, torch_bytes, write

WEIGHTS = {f"layers.{number}.weight": randn(40, 50, seed=number) for number in range(4)}
NEMO = {"./model_config.yaml": b"target: x\n", "./model_weights.ckpt": torch_bytes(WEIGHTS)}


def packed(files, mode="w", **options):
    """A tuple is the type and the target of a link."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode, **options) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                (member.type, member.linkname), content = content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def assert_holds(source, tensors):
    checkpoint = inspector.open(source)
    assert (checkpoint.keys(), checkpoint.findings) == (tensors.keys(), ())
    for name, values in tensors.items():
        assert_same(checkpoint[name].torch(), values)
    return checkpoint


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2", "w:xz"])
def test_a_nemo_by_name_as_an_open_file_and_alone_in_a_folder(mode, tmp_path):
    path = write(tmp_path / "model.nemo", packed(NEMO, mode))
    assert assert_holds(path, WEIGHTS).source == assert_holds(tmp_path, WEIGHTS).source == str(path)
    with path.open("rb") as file:
        assert_holds(file, WEIGHTS)


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_folder_with_shards_a_config_and_a_long_name(form, tmp_path):
    top, files = "modèle" * 30, model_files(WEIGHTS, {"model_type": "x"}, shards=2) | {"._model.safetensors": b"x"}
    path = write(tmp_path / "a.tar", packed({f"{top}/{name}": data for name, data in files.items()}, format=form))
    assert assert_holds(path, WEIGHTS).config == {"model_type": "x"}


def test_split_checkpoints_and_their_addresses(tmp_path):
    files = {name: data for name, data in archived.members("meta").items() if name.startswith("llama")}
    with pytest.raises(AmbiguousSourceError) as raised:
        inspector.open(path := write(tmp_path / "all.tar", packed(files)))
    assert f"{path}::llama4" in dict(raised.value.choices)
    assert assert_holds(f"{path}::llama4", archived.expected("meta", "llama4")).source == f"{path}::llama4"
    assert archived.only_finding(f"{path}::llama4/consolidated.01.pth").check == "lone-piece"
    with pytest.raises(NotFoundError, match="has no llama5"):
        inspector.open(f"{path}::llama5")
    path = write(tmp_path / "run.tgz", packed(archived.files("zero", "sub-groups"), "w:gz"))
    assert_holds(path, archived.expected("zero", "sub-groups"))


def test_a_distributed_checkpoint_in_a_nemo(tmp_path):
    files = {f"./model_weights/{name}": data for name, data in archived.files("split_torch", "fsdp_tp").items()}
    files |= {"./model_weights/common.pt": torch_bytes({}), "./model_config.yaml": b"target: x\n"}
    checkpoint = inspector.open(write(tmp_path / "model.nemo", packed(files)))
    judge = inspector.open(io.BytesIO(archived.members("split_torch")["fsdp_tp.judge.pt"]))
    assert (checkpoint.keys(), checkpoint.findings) == (judge.keys(), ())
    for name in judge:
        assert_same(checkpoint[name].torch(), judge[name].torch())


def test_a_rank_of_an_older_nemo_says_that_it_is_one(tmp_path):
    files = {f"./mp_rank_0{rank}/model_weights.ckpt": torch_bytes(WEIGHTS) for rank in range(2)}
    with pytest.raises(AmbiguousSourceError) as raised:
        inspector.open(write(tmp_path / "model.nemo", packed(files)))
    assert [archived.only_finding(source).check for source, _ in raised.value.choices] == ["lone-piece"] * 2


def test_a_remote_tar_is_read_by_range(publish, hub):
    large = {"weight": randn(1000, 1000)}
    repo = publish({"model.nemo": packed({"notes": bytes(1 << 20), "model.safetensors": save(large)})})
    checkpoint = inspector.open(repo)
    assert_same(checkpoint["weight"][500:510].torch(), large["weight"][500:510])
    assert hub.sent < 200_000
    before = hub.sent
    assert list(inspector.open(checkpoint.source)) == ["weight"]
    assert hub.sent - before < 2000


def test_names_and_links_never_reach_the_disk(tmp_path):
    outside = write(tmp_path / "outside.safetensors", {"secret": torch.ones(1)})
    files = {
        "../escaped.safetensors": save(WEIGHTS),
        "blobs/1": save(WEIGHTS),
        "blobs/2": (tarfile.LNKTYPE, "blobs/1"),
        "/model.safetensors": (tarfile.SYMTYPE, "blobs/2"),
        "other.safetensors": (tarfile.SYMTYPE, str(outside)),
        "loop.safetensors": (tarfile.SYMTYPE, "loop.safetensors"),
    }
    path = write(tmp_path / "in/a.tar.gz", packed(files, "w:gz"))
    assert assert_holds(path, WEIGHTS).alternatives == ()
    assert {each for each in tmp_path.rglob("*") if each.is_file()} == {outside, path}


def test_an_archive_that_is_cut_or_damaged_is_refused(tmp_path):
    whole = packed({"model.safetensors": save(WEIGHTS), "config.json": b"{}"})
    second, zipped = whole.index(b"config.json"), gzip.compress(whole)
    for data, cause in (
        (whole[:second], "is truncated, in or after model.safetensors"),
        (whole[:20_000], "is truncated, in or after model.safetensors"),
        (whole[:second] + b"?" + whole[second + 1 :], "is damaged, in or after model.safetensors"),
        (zipped[:-4], "is truncated"),
        (zipped[:20_000], "is truncated"),
        (zipped[:-8] + bytes(8), "has damaged compressed data"),
    ):
        with pytest.raises(FormatError, match=f"a.tar {cause}"):
            inspector.open(write(tmp_path / "a.tar", data))


def test_limits(tmp_path, monkeypatch):
    claim = tarfile.TarInfo("model.safetensors")
    claim.size = 1 << 40
    with pytest.raises(LimitError, match="unpacks to more than the limit"):
        inspector.open(write(tmp_path / "a.tgz", gzip.compress(claim.tobuf() + bytes(1 << 20))))
    monkeypatch.setattr(members, "MOST_MEMBERS", 1)
    with pytest.raises(LimitError, match="limit of 1 members"):
        inspector.open(write(tmp_path / "a.nemo", packed(NEMO)))


def test_a_torch_file_that_is_named_tar(tmp_path):
    assert_holds(write(tmp_path / "checkpoint.pth.tar", torch_bytes(WEIGHTS)), WEIGHTS)


def test_an_export_never_replaces_the_archive(tmp_path, run):
    path = write(tmp_path / "model.nemo", data := packed(NEMO))
    (link := tmp_path / "out.npy").hardlink_to(path)
    assert "source's own" in run("export", path, "layers.0.weight", "-o", link, "--force").err
    assert path.read_bytes() == data
