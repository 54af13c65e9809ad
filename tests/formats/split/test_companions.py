"""A split checkpoint with the config that its trainer saved, and what is said of the two."""

import io
import json

import pytest
import torch
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import inspector
from inspector.core.job import Job
from inspector.sources.local import UploadSource
from tests.formats.split.archived import members, unpacked
from tests.helpers import randn, write_all

CONFIG = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}


@pytest.mark.parametrize(
    ("archive", "case", "home", "named"),
    [
        ("split_torch", "verl", "huggingface", ""),
        ("split_torch", "trainer", "", ""),
        ("split_torch", "trainer", "", "pytorch_model_fsdp_0"),
        ("zero", "stage3", "", ""),
        ("zero", "stage3", "", "global_step2"),
    ],
)
def test_the_config_is_found_where_the_trainer_keeps_it(archive, case, home, named, tmp_path):
    folder = unpacked(archive, case, tmp_path)
    write_all(folder / home, {"config.json": json.dumps(CONFIG).encode()})
    assert inspector.open(folder / named).config == CONFIG


def test_a_config_above_any_other_folder_is_not_taken(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    assert inspector.open(unpacked("split_torch", "fsdp_tp", tmp_path)).config == {}


def test_an_upload_never_looks_above_itself(tmp_path):
    write_all(tmp_path / "global_step2", {"a": b""})
    source = UploadSource(tmp_path, "global_step2")
    assert source.has("a", Job()) and source.above("") is None


def test_shards_of_a_sound_model_are_not_called_damaged_for_their_names(tmp_path):
    shapes = {"model.embed_tokens.weight": (32, 8), "model.norm.weight": (8,)}
    for rank in range(2):
        parts = {name: 1 + randn(rows // 2, *rest, seed=rank) / 9 for name, (rows, *rest) in shapes.items()}
        places = {name: {"saved_offsets": [rank * len(part), 0][: part.ndim]} for name, part in parts.items()}
        said = {"DCP_SHARDING_INFO": json.dumps(places), "DCP_VERSION": "1.0", "format": "pt"}
        save_file(parts, tmp_path / f"shard-0000{rank + 1}-model-00001-of-00001.safetensors", said)
    sizes = {"vocab_size": 32, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 0}
    (tmp_path / "config.json").write_text(json.dumps({**CONFIG, **sizes, "tie_word_embeddings": True}))
    check = inspector.check(tmp_path)
    assert {each.severity for each in check.findings} <= {"note"} and not check.loads
    assert inspector.scan(tmp_path).verdict.startswith("Healthy")
    (tmp_path / "shard-00002-model-00001-of-00001.safetensors").unlink()
    assert "config-mismatch" in {each.check for each in inspector.check(tmp_path).findings}


def test_ranks_without_a_config_do_not_lack_the_export_s(tmp_path):
    folder = unpacked("split_torch", "fsdp_tp", tmp_path)
    export = write_all(tmp_path / "export", {"config.json": json.dumps(CONFIG).encode()})
    judge = torch.load(io.BytesIO(members("split_torch")["fsdp_tp.judge.pt"]))
    save_file({name: tensor.contiguous() for name, tensor in judge.items()}, export / "model.safetensors")
    assert not inspector.diff(folder, export).findings


def test_verl_s_state_keeps_the_whole_name_of_its_parameter(tmp_path):
    model = torch.nn.ModuleDict({"model": torch.nn.Linear(5, 3)})
    model["model"](randn(2, 5)).sum().backward()
    (optimiser := torch.optim.Adam(model.parameters())).step()
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        mesh, state = init_device_mesh("cpu", (1,)), optimiser.state_dict()
        for moments in state["state"].values():
            moments["exp_avg"] = DTensor.from_local(moments["exp_avg"], mesh, [Shard(0)])
        weights = {name: DTensor.from_local(each, mesh, [Shard(0)]) for name, each in model.state_dict().items()}
        torch.save(weights, tmp_path / "model_world_size_1_rank_0.pt")
        torch.save(state, tmp_path / "optim_world_size_1_rank_0.pt")
    finally:
        torch.distributed.destroy_process_group()
    assert "optimizer.state.model.weight.exp_avg" in list(inspector.open(tmp_path))
