"""Writes data/zero.tar.xz with DeepSpeed itself, on three CPU ranks: `python tests/formats/split/make_zero.py`.

Each case is a run folder with two saves. Beside it, `CASE.safetensors` holds what `zero_to_fp32` makes of the later
one, and the moments that `safe_get_full_optimizer_state` gave while the ranks were alive.
"""

import os
import socket
import tarfile
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

ARCHIVE = Path(__file__).parents[2] / "data/zero.tar.xz"
RANKS = 3
BF16 = {"bf16": {"enabled": True}}
CASES = {
    "stage1": {"zero_optimization": {"stage": 1}},
    "stage2": {"zero_optimization": {"stage": 2}, **BF16},
    "round-robin": {"zero_optimization": {"stage": 2, "round_robin_gradients": True}},
    "aligned": {"zero_optimization": {"stage": 2, "parameter_alignment": True}, **BF16},
    "elastic": {"zero_optimization": {"stage": 2, "elastic_checkpoint": True}},
    "stage3": {"zero_optimization": {"stage": 3}, **BF16},
    "sub-groups": {"zero_optimization": {"stage": 3, "sub_group_size": 20}},
    "bf16-optimizer": {"zero_optimization": {"stage": 1}, "data_types": {"grad_accum_dtype": "fp32"}, **BF16},
    "stage0": {},
    "pipeline": {"zero_optimization": {"stage": 1}},
}


class Model(torch.nn.Module):
    """Sizes that three ranks do not divide, a parameter with fewer values than ranks, and every other kind of state."""

    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(13, 7)
        self.conv = torch.nn.Conv1d(7, 5, 2)
        self.frozen = torch.nn.Linear(5, 11).requires_grad_(False)
        self.norm = torch.nn.LayerNorm(11)
        self.out = torch.nn.Linear(11, 7)
        self.gain = torch.nn.Parameter(torch.ones(1))
        self.head = torch.nn.Linear(7, 13, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.randn(7))
        self.register_buffer("count", torch.arange(4))

    def forward(self, tokens):
        hidden = self.conv(self.embed(tokens).transpose(1, 2)).transpose(1, 2)
        hidden = self.out(self.norm(self.frozen(hidden))) * self.gain
        return self.head(hidden + self.shift.to(hidden.dtype)).float().square().mean()


def train(case, folder, rank):
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    torch.manual_seed(0)
    if case == "pipeline":
        model = deepspeed.PipelineModule([torch.nn.Linear(4, 4) for _ in range(RANKS)], num_stages=RANKS)
    else:
        model = Model()
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    groups = [
        {"params": [each for each in trained.values() if (each.ndim > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    config = {"train_micro_batch_size_per_gpu": 2, "zero_allow_untested_optimizer": True, **CASES[case]}
    if case == "stage3" or case == "sub-groups":
        config["zero_optimization"] |= {"reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 0}
    elif case != "stage0":
        config["zero_optimization"] |= {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups, lr=0.01), config=config)
    if case == "pipeline":
        engine.save_checkpoint(folder / case)
        return
    torch.manual_seed(rank)
    for _ in range(2):
        engine.backward(engine(torch.randint(13, (2, 6))))
        engine.step()
        engine.save_checkpoint(folder / case)
    if case == "stage0":
        live = dict(model.state_dict())
    else:
        if hasattr(engine.optimizer, "_relink_hp_params_optimizer_state"):
            # Before stage 3, stepping leaves all but the first group's moments out of reach.
            engine.optimizer._relink_hp_params_optimizer_state()
        live = {name: safe_get_full_fp32_param(each) for name, each in trained.items()}
        for moment in ("exp_avg", "exp_avg_sq"):
            for name, each in trained.items():
                live[f"optimizer.state.{name}.{moment}"] = safe_get_full_optimizer_state(each, moment)
    if rank == 0:
        save_file({name: each.detach().clone() for name, each in live.items()}, folder / f"{case}.safetensors")


def work(rank, folder, port):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), DS_ACCELERATOR="cpu")
    import deepspeed

    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    for case in CASES:
        train(case, folder, rank)


def main():
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        torch.multiprocessing.spawn(work, (folder, port), RANKS)
        for case in CASES.keys() - {"pipeline", "stage0", "bf16-optimizer"}:  # Those that `zero_to_fp32` takes.
            merged, path = get_fp32_state_dict_from_zero_checkpoint(folder / case), folder / f"{case}.safetensors"
            save_file({name: each.detach().clone() for name, each in (load_file(path) | merged).items()}, path)
        with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
            for path in sorted(folder.rglob("*")):
                if path.is_file() and path.suffix != ".py":
                    member = tarfile.TarInfo(path.relative_to(folder).as_posix())
                    member.size = path.stat().st_size
                    with path.open("rb") as content:
                        archive.addfile(member, content)


if __name__ == "__main__":
    main()
