"""Checkpoints that four real ranks wrote (see make_torch.py), against what torch makes of them."""

import itertools
import os
import pickle
import random
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

import inspector
from inspector.core.job import Job
from inspector.errors import FormatError, InspectorError
from inspector.formats.pytorch.sharded import Cut, Layout
from inspector.formats.split import dcp_metadata
from inspector.formats.split.group import Folder
from inspector.sources.cache import Cache
from inspector.sources.local import LocalSource
from tests.daskcluster import running_cluster
from tests.helpers import assert_same, assert_windows, randn, torch_bytes, write_all

RANK = "model_world_size_4_rank_{}.pt"
SHARD = "shard-0000{}-model-0000{}-of-00002.safetensors"
CASES = ["assorted", "threads", "uncoordinated", "safetensors_inside", "hf", "titan", "lightning.ckpt", "fsdp_tp"]
CASES += ["trainer/optimizer_0", "ranks_assorted", "ranks_fsdp_tp", "ranks_legacy", "megatron"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for maker in ("torch", "megatron"):
        with tarfile.open(Path(__file__).parents[2] / "data" / f"split_{maker}.tar.xz") as archive:
            archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def copy(saved, tmp_path):
    return lambda case: Path(shutil.copytree(saved / case, tmp_path / case))


def judge(saved, case):
    return torch.load(saved / f"{Path(case).name}.judge.pt")


def codes(source):
    return {finding.check for finding in inspector.open(source).findings if finding.severity != "note"}


def only(source, code):
    (finding,) = [each for each in inspector.open(source).findings if each.check == code]
    return finding


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def rewrite(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.parametrize("case", CASES)
def test_every_tensor_is_what_torch_puts_together(saved, case):
    checkpoint, expected = inspector.open(saved / case, raw=True), judge(saved, case)
    assert set(checkpoint) == set(expected)
    assert not codes(saved / case)
    for name, tensor in expected.items():
        assert_same(checkpoint[name].torch(), tensor)
        assert_windows(checkpoint[name], tensor, count=4)


def test_a_trainers_folder_opens_the_model(saved):
    assert set(inspector.open(saved / "trainer", raw=True)) == set(judge(saved, "pytorch_model_fsdp_0"))


def test_verls_optimiser_comes_with_its_model(saved):
    expected = judge(saved, "verl") | {f"optimizer.{name}": each for name, each in judge(saved, "verl_optim").items()}
    checkpoint = inspector.open(saved / "verl", raw=True)
    assert set(checkpoint) == set(expected)
    for name, tensor in expected.items():
        assert_same(checkpoint[name].torch(), tensor)
    named = inspector.open(saved / "verl")["optimizer.state.up.weight.exp_avg"]
    assert_same(named.torch(), judge(saved, "titan")["optimizer.state.up.weight.exp_avg"])


def test_what_is_no_tensor_is_metadata(saved, run):
    titan = run("info", saved / "titan", "--json").json["metadata"]
    assert (titan["train_state.step"], titan["train_state.name"]) == (40, "run")
    assert titan["optimizer.param_groups.0.lr"] == 3e-4
    assert run("info", saved / "lightning.ckpt", "--json").json["metadata"]["global_step"] == "40"
    assert run("info", saved / "megatron", "--json").json["metadata"]["iteration"] == "40"
    verl = run("info", saved / "verl", "--json").json["metadata"]
    assert verl["param_groups.0.lr"] == "0.0003"
    assert all(key.startswith("param_groups") for key in verl)


def test_check_looks_into_the_pickles_of_what_is_no_tensor(copy):
    def point(metadata):
        metadata.storage_data[MetadataIndex("train_state.step")] = _StorageInfo("__9_0.distcp", 0, len(blob))

    blob = torch_bytes(shutil.rmtree)
    rewrite(folder := copy("titan"), point)
    (folder / "__9_0.distcp").write_bytes(blob)
    assert [each.check for each in inspector.check(folder).findings] == ["dangerous-pickle"]


def test_pieces_of_one_shape_with_different_headers(tmp_path):
    whole, places, data = randn(16, 4), {}, b""
    for number, part in enumerate(whole.chunk(4)):
        blob = torch_bytes(part.T.contiguous().T if number == 2 else part if number == 3 else part.clone())
        places[MetadataIndex("w", (4 * number, 0))] = _StorageInfo("__0_0.distcp", len(data), len(blob))
        data += blob
    chunks = [ChunkStorageMetadata(key.offset, torch.Size([4, 4])) for key in places]
    described = {"w": TensorStorageMetadata(TensorProperties(torch.float32), whole.shape, chunks)}
    write_all(tmp_path, {".metadata": pickle.dumps(Metadata(described, None, places)), "__0_0.distcp": data})
    assert_same(inspector.open(tmp_path)["w"].torch(), whole)


@pytest.mark.parametrize("case", ["fsdp_tp", "hf", "ranks_fsdp_tp"])
@pytest.mark.parametrize("remote", [False, True])
def test_every_verb(saved, run, publish, tmp_path, case, remote):
    source = publish(files_of(saved / case)) if remote else saved / case
    name, expected = max(judge(saved, case).items(), key=lambda item: item[1].numel())
    for verb in (["ls"], ["info"], ["check"], ["show", name], ["report", "-o", tmp_path / "report.html"]):
        assert run(verb[0], source, *verb[1:]).status == 0
    assert run("export", source, name, "-o", tmp_path / "out.pt").status == 0
    exported = torch.load(tmp_path / "out.pt")
    assert_same(exported[name] if isinstance(exported, dict) else exported, expected)
    scan = run("scan", source, "--json")
    assert (scan.status, scan.json["coverage"]) == (0, 1)
    assert run("diff", source, saved / f"{case}.judge.pt", "--json").json["verdict"].startswith("Identical")


def test_a_second_scan_resumes_and_a_budget_holds(saved, publish, hub):
    repo = publish(files_of(saved / "titan"))
    size = (saved / "titan" / ".metadata").stat().st_size
    sampled = inspector.scan(repo, budget=size + 20_000)
    assert 0 < sampled.coverage < 1
    assert sampled.bytes_read <= size + 20_000
    first = inspector.scan(repo)
    hub.requests.clear()
    second = inspector.scan(repo)
    assert (hub.seen("cdn"), second.tensors) == ([], first.tensors)


def test_a_slice_reads_only_the_ranks_that_it_touches(saved, publish, hub):
    tensor = inspector.open(publish(files_of(saved / "assorted")))["uneven"]
    assert_same(tensor[3:6].torch(), judge(saved, "assorted")["uneven"][3:6])
    assert [len(hub.seen("cdn", f"__{rank}_0.distcp")) for rank in range(4)] == [0, 1, 0, 0]


@pytest.mark.parametrize(("case", "first"), [("fsdp_tp", ".metadata"), ("ranks_fsdp_tp", RANK.format(0))])
def test_a_plain_url(saved, hub, case, first):
    checkpoint = inspector.open(f"{hub.cdn}/plain/run/{hub.add('run', saved / case)}/{first}")
    for name, tensor in judge(saved, case).items():
        assert_same(checkpoint[name].torch(), tensor)


def test_dask(saved, publish, tmp_path):
    with running_cluster(tmp_path, 1) as client:
        for case in ("fsdp_tp", "ranks_fsdp_tp"):
            for source in (saved / case, publish(files_of(saved / case))):
                assert inspector.scan(source, client=client).tensors == inspector.scan(saved / case).tensors


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 100)])
@pytest.mark.parametrize(
    ("case", "file"),
    [
        ("assorted", "__2_0.distcp"),
        ("ranks_assorted", RANK.format(2)),
        ("ranks_assorted", RANK.format(3)),
        ("hf", SHARD.format(2, 1)),
        ("hf", SHARD.format(4, 1)),
    ],
)
def test_a_lost_rank_names_the_file_and_the_tensors(saved, copy, run, case, file, damage):
    damage((folder := copy(case)) / file)
    finding = only(folder, "lost-rank")
    assert file in finding.message
    assert "uneven" in finding.others
    assert run("scan", folder).status == 1
    tensor = inspector.open(folder)["uneven"]
    assert_same(tensor[:3].torch(), judge(saved, case)["uneven"][:3])
    if file != SHARD.format(4, 1) or tensor.shape == (10, 7):
        with pytest.raises(FormatError, match=file):
            tensor.numpy()


def test_safetensors_shards_without_their_last_rank_are_doubted(copy):
    for path in (folder := copy("hf")).glob("shard-00004*"):
        path.unlink()
    assert codes(folder) == {"unknown-ranks", "bad-pieces"}


def test_a_hole_and_an_overlap(copy):
    def spoil(metadata):
        del metadata.state_dict_metadata["uneven"].chunks[1]
        metadata.state_dict_metadata["columns"].chunks[0].sizes = torch.Size([5, 4])

    rewrite(folder := copy("assorted"), spoil)
    found = {each.tensor: each.message for each in inspector.open(folder).findings if each.check == "bad-pieces"}
    assert "no piece holds [3:6, 0:7]" in found["uneven"]
    assert "__0_0.distcp" in found["columns"]
    assert "overlap at [0:5, 3:4]" in found["columns"]


def test_a_file_from_another_save_gives_no_numbers(saved, copy):
    shutil.copy(saved / "titan" / "__1_0.distcp", folder := copy("assorted"))
    with pytest.raises(FormatError, match=r"__1_0\.distcp does not hold"):
        inspector.open(folder)["uneven"].numpy()


def test_one_rank_copied_over_another_leaves_a_hole(copy):
    folder = copy("ranks_assorted")
    shutil.copy(folder / RANK.format(1), folder / RANK.format(2))
    assert codes(folder) == {"bad-pieces"}


def test_replicas_that_differ(copy):
    path = (folder := copy("ranks_assorted")) / RANK.format(3)
    member = inspector.open(path)["replicated.1._local_tensor"].entries[0].container.name
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data[::-1] if name == member else data)
    assert only(folder, "replicas-differ").tensor == "replicated"


def test_partial_sums_are_never_shown_as_values(saved):
    checkpoint = inspector.open(saved / "ranks_partial")
    assert checkpoint["partial"].shape == (2, 3)
    with pytest.raises(FormatError, match="Partial"):
        checkpoint["partial"][0, 0].numpy()
    assert_same(checkpoint["uneven"].torch(), judge(saved, "ranks_partial")["uneven"])


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize(
    "file",
    ["titan/__1_0.distcp", f"hf/{SHARD.format(2, 1)}", f"verl/{RANK.format(0)}", f"ranks_legacy/{RANK.format(1)}"],
)
def test_a_lone_piece_says_so_and_is_never_green(saved, run, tmp_path, file, moved):
    path = shutil.copy(saved / file, tmp_path / "renamed.bin") if moved else saved / file
    assert only(path, "lone-piece")
    scan = run("scan", path, "--json").json
    assert "healthy" not in scan["verdict"].lower()
    assert [each["status"] for each in scan["checked"] if each["aspect"] == "files"] == ["failed"]
    assert "lone-piece" in run("diff", path, path, "--json").out


def test_a_lone_distcp_lists_all_that_it_holds(saved):
    metadata = pickle.loads((saved / "titan" / ".metadata").read_bytes())
    own = [key for key, at in metadata.storage_data.items() if at.relative_path == "__1_0.distcp"]
    assert len(inspector.open(saved / "titan" / "__1_0.distcp")) == sum(key.offset is not None for key in own)


def test_a_folder_without_metadata(copy):
    ((folder := copy("titan")) / ".metadata").unlink()
    with pytest.raises(InspectorError, match=r"\.metadata is missing.*may not have finished"):
        inspector.open(folder)


def test_metadata_may_not_name_a_file_outside_its_folder(copy):
    def escape(metadata):
        next(iter(metadata.storage_data.values())).relative_path = "../other.distcp"

    rewrite(folder := copy("titan"), escape)
    with pytest.raises(FormatError, match="outside its folder"):
        inspector.open(folder)


def test_a_stray_metadata_file_and_plain_rank_files_change_nothing(tmp_path):
    (tmp_path / ".metadata").write_text("another program's")
    for rank in range(2):
        torch.save({"w": torch.full((2,), rank)}, tmp_path / f"model_rank{rank}.pt")
    assert list(inspector.open(tmp_path)) == ["model_rank0.w", "model_rank1.w"]


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_the_shortcuts_through_metadata_agree_with_pickle(tmp_path, protocol):
    rng, tensors, places = random.Random(protocol), {}, {}
    for number in range(150):
        name, rank = rng.choice(["w", "\u2014", "long" * 70]) + str(number), rng.randrange(6)
        sizes = [torch.Size(rng.choice([1, 2, 300]) for _ in range(rank)) for _ in range(3)]
        origins = {torch.Size(rng.choice([0, 7, 148, 70_000][: 6 - rank]) for _ in range(rank)) for _ in range(6)}
        chunks = [ChunkStorageMetadata(each, rng.choice([each, *sizes])) for each in origins]
        tensors[name] = TensorStorageMetadata(TensorProperties(torch.float16), sizes[0], chunks)
        for index, origin in enumerate(origins):
            spot = _StorageInfo(
                rng.choice(["a.distcp", "b.distcp"]), *(rng.getrandbits(rng.randrange(50)) for _ in "ab")
            )
            places[MetadataIndex(rng.choice([name, (name + " ")[:-1]]), origin, rng.choice([index, None]))] = spot
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Metadata(tensors, None, places), protocol))
    read = dcp_metadata.read(Folder(LocalSource(tmp_path), Cache(), Job()).header(".metadata"))
    assert read.places == {
        (key.fqn, key.offset): (at.relative_path, at.offset, at.length) for key, at in places.items()
    }
    assert {name: each.chunks for name, each in read.tensors.items()} == {
        name: [(chunk.offsets, chunk.sizes) for chunk in each.chunks] for name, each in tensors.items()
    }


def test_strided_cuts_are_torchs():
    from torch.distributed.tensor.placement_types import _StridedShard

    for length, factor, count in itertools.product(range(1, 20, 3), (2, 3), (2, 4)):
        parts, _ = _StridedShard(0, split_factor=factor)._split_tensor(torch.arange(length), count, with_padding=False)
        for rank, part in enumerate(parts):
            (runs,) = Layout((length,), (count,), (Cut(0, 0, factor),)).runs((rank,))
            assert [index for run in runs for index in run] == part.tolist()


@pytest.mark.parametrize("file", ["fsdp_tp/.metadata", "fsdp_tp/__1_0.distcp", f"ranks_fsdp_tp/{RANK.format(1)}"])
def test_any_damage_is_an_error_of_ours(copy, file):
    case, name = file.split("/")
    path, rng, met = copy(case) / name, random.Random(0), 0
    sound = path.read_bytes()
    for _ in range(40):
        data = bytearray(sound)
        data[rng.randrange(min(len(data), 4000))] = rng.randrange(256)
        path.write_bytes(data)
        try:
            for tensor in inspector.open(path.parent).values():
                tensor.numpy()
        except InspectorError:
            met += 1
    assert met
