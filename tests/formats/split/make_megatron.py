"""Has Megatron Core save from two ranks (gloo on loopback). It needs `megatron-core` and `psutil`.

python -m tests.formats.split.make_megatron
"""

import os
import tarfile
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

LAYERS, EMBEDDING = "decoder.layers.mlp.linear_fc1.weight", "embedding.word_embeddings.weight"


def write(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.chdir(folder)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    # Megatron takes a GPU for granted.
    torch.cuda.synchronize, torch.cuda.current_device = lambda *_: None, lambda: "cpu"
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor

    torch.manual_seed(0)
    whole = {LAYERS: torch.randn(3, 8, 4), EMBEDDING: torch.randn(10, 4)}
    state = {
        f"layer{number}": ShardedTensor.from_rank_offsets(
            LAYERS, layer.chunk(2)[rank].clone(), (0, number, 3), (1, rank, 2), prepend_axis_num=1
        )
        for number, layer in enumerate(whole[LAYERS])
    }
    state["embedding"] = ShardedTensor.from_rank_offsets(EMBEDDING, whole[EMBEDDING].chunk(2)[rank], (0, rank, 2))
    state |= {"extra": ShardedObject("decoder._extra_state", None, (2,), (rank,)), "iteration": 40}
    dist_checkpointing.save(state, "megatron/iter_0000040")
    if rank == 0:
        torch.save(whole, "megatron.judge.pt")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as made:
        Path(made, "megatron", "iter_0000040").mkdir(parents=True)
        torch.multiprocessing.start_processes(write, (made,), 2, start_method="fork")
        with tarfile.open(Path(__file__).parents[2] / "data" / "split_megatron.tar.xz", "w:xz") as archive:
            for name in ("megatron", "megatron.judge.pt"):
                archive.add(Path(made, name), name)
