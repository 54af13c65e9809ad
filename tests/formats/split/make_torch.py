"""Has real ranks (gloo on loopback) write distributed checkpoints, and torch put each together again as the judge.

    python -m tests.formats.split.make_torch [FOLDER]

With no folder it rewrites tests/data/split_torch.tar.xz. Each case is a folder, with `CASE.judge.pt` beside it.
"""

import os
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

RANKS = 4
PACKED = Path(__file__).parents[2] / "data" / "split_torch.tar.xz"


def trained(mesh, tensor_parallel=None):
    torch.manual_seed(0)
    model = nn.Module()
    model.embed, model.up, model.down = nn.Embedding(13, 6), nn.Linear(6, 20), nn.Linear(20, 6)
    model.register_buffer("frequencies", torch.rand(5))
    if tensor_parallel:
        parallelize_module(model, tensor_parallel, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    fully_shard(model, mesh=mesh)
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-4, foreach=False)
    for parameter in model.parameters():
        parameter.grad = parameter.detach() / 2
    optimiser.step()
    return model, optimiser


def assorted(line, grid):
    torch.manual_seed(1)
    return {
        "uneven": distribute_tensor(torch.randn(10, 7).bfloat16(), line, [Shard(0)]),
        "columns": distribute_tensor(torch.randn(5, 9).half(), line, [Shard(1)]),
        "fewer_than_ranks": distribute_tensor(torch.randn(2, 3), line, [Shard(0)]),
        "grid": distribute_tensor(torch.randn(7, 9), grid, [Shard(0), Shard(1)]),
        "twice": distribute_tensor(torch.randn(11, 3), grid, [Shard(0), Shard(0)]),
        "hybrid": distribute_tensor(torch.randn(7, 4), grid, [Replicate(), Shard(0)]),
        "experts": distribute_tensor(torch.randn(3, 5, 4), grid, [Shard(2), Shard(0)]),
        "replicated": distribute_tensor(torch.randn(3, 4), line, [Replicate()]),
        "counts": distribute_tensor(torch.arange(9), line, [Shard(0)]),
        "fp8": torch.randn(4, 4).to(torch.float8_e4m3fn),
        "scalar": torch.tensor(2.5),
    }


def whole(state):
    flat = flatten_state_dict(state)[0]
    tensors = {name: value for name, value in flat.items() if isinstance(value, torch.Tensor)}
    return {name: value.full_tensor() if isinstance(value, DTensor) else value for name, value in tensors.items()}


def save_by_rank(folder, name, state, expected=None):
    (folder / name).mkdir(exist_ok=True)
    torch.save(state, folder / name / f"model_world_size_{RANKS}_rank_{dist.get_rank()}.pt")
    judge(folder, name, expected or whole(state))


def judge(folder, name, tensors):
    if dist.get_rank() == 0:
        torch.save(tensors, folder / f"{name}.judge.pt")


def write(rank, folder, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    line, grid = init_device_mesh("cpu", (RANKS,)), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    os.chdir(folder)
    mixed = assorted(line, grid)
    odd = {"transposed": torch.randn(3, 5).T, "empty": torch.zeros(0, 3), "mask": torch.rand(6) > 0.5}
    dcp.save(mixed | odd, checkpoint_id="assorted")
    dcp.save(mixed, storage_writer=dcp.FileSystemWriter("threads", thread_count=2))
    dcp.save(mixed, checkpoint_id="uncoordinated", use_collectives=False)
    judge(folder, "uncoordinated", whole(mixed))
    inside = dcp.FileSystemWriter("safetensors_inside", serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save(mixed, storage_writer=inside)
    judge(folder, "safetensors_inside", whole(mixed))
    plain = {name: value for name, value in mixed.items() if name not in ("fp8", "scalar", "counts")}
    mapping = {name: 1 + number % 2 for number, name in enumerate(plain)}
    dcp.save(plain, storage_writer=dcp.HuggingFaceStorageWriter("hf", mapping, save_distributed=True))

    model, optimiser = trained(line)
    weights, moments = get_state_dict(model, optimiser)
    dcp.save({**weights, "optimizer": moments, "train_state": {"step": 40, "name": "run"}}, checkpoint_id="titan")
    dcp.save({"model": weights}, checkpoint_id="trainer/pytorch_model_fsdp_0")
    dcp.save({"optimizer": moments}, checkpoint_id="trainer/optimizer_0")
    dcp.save({"state_dict": weights, "optimizer_0": moments}, checkpoint_id="lightning.ckpt")
    save_by_rank(folder, "verl", model.state_dict())
    torch.save(optimiser.state_dict(), f"verl/optim_world_size_{RANKS}_rank_{rank}.pt")
    torch.save({"rng": torch.get_rng_state()[:16].clone()}, f"verl/extra_state_world_size_{RANKS}_rank_{rank}.pt")
    judge(
        folder,
        "verl_optim",
        whole({"state": {str(key): each for key, each in optimiser.state_dict()["state"].items()}}),
    )

    strided = trained(grid["dp"], grid["tp"])[0].state_dict()
    dcp.save(strided, checkpoint_id="fsdp_tp")
    save_by_rank(folder, "ranks_fsdp_tp", strided)
    save_by_rank(folder, "ranks_assorted", mixed)
    partial = DTensor.from_local(torch.full((2, 3), 1.0 + rank), line, [Partial()])
    save_by_rank(folder, "ranks_partial", {"partial": partial, "uneven": mixed["uneven"]})

    full = torch.randn(10, 3)
    legacy = sharded_tensor.empty(ChunkShardingSpec(0, [f"rank:{each}/cpu" for each in range(RANKS)]), 10, 3)
    legacy.local_tensor().copy_(full.chunk(RANKS)[rank])
    save_by_rank(folder, "ranks_legacy", {"weight": legacy}, {"weight": full})
    dist.barrier()
    dist.destroy_process_group()


def make(folder):
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(write, (folder, f"{scratch}/store"), RANKS, start_method="fork")
        for metadata in folder.rglob(".metadata"):
            if metadata.parent.name != "safetensors_inside":
                dcp_to_torch_save(metadata.parent, f"{scratch}/whole.pt")
                torch.save(whole(torch.load(f"{scratch}/whole.pt")), folder / f"{metadata.parent.name}.judge.pt")
        names = {name for path in (folder / "hf").iterdir() for name in load_file(path)}
        consolidate_safetensors_files(str(folder / "hf"), scratch, dict.fromkeys(names, 1))
        torch.save(load_file(f"{scratch}/model-00001-of-00001.safetensors"), folder / "hf.judge.pt")
    torch.save({"epoch": 1, "global_step": 40}, folder / "lightning.ckpt" / "meta.pt")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        make(Path(sys.argv[1]).resolve())
    else:
        with tempfile.TemporaryDirectory() as made, tarfile.open(PACKED, "w:xz") as archive:
            make(Path(made))
            for path in sorted(Path(made).iterdir()):
                archive.add(path, path.name)
