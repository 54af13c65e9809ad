"""A checkpoint of 64 ranks: what a slice reads, and a scan beside that of the same model as safetensors."""

import math
import pickle
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import inspector
from benchmarks.measure import INSPECTOR, Row, process, typical, write_shard

RANKS = 64


def shapes(hidden: int = 2048, inner: int = 8192, layers: int = 16) -> dict[str, tuple[int, ...]]:
    """Those of Llama 3.2 1B: 146 tensors, 2.5 GB in BF16."""
    layer = {
        **{f"self_attn.{role}_proj": (hidden, hidden) for role in "qo"},
        **{f"self_attn.{role}_proj": (hidden // 4, hidden) for role in "kv"},
        **{f"mlp.{role}_proj": (inner, hidden) for role in ("gate", "up")},
        "mlp.down_proj": (hidden, inner),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    stack = {f"layers.{number}.{role}": shape for number in range(layers) for role, shape in layer.items()}
    named = {"embed_tokens": (128256, hidden), **stack, "norm": (hidden,)}
    return {f"model.{name}.weight": shape for name, shape in named.items()}


def write_both(folder: Path, model: dict[str, tuple[int, ...]]) -> tuple[Path, Path]:
    """torch's own writer plays each rank in turn, which spares 64 processes."""
    import torch
    from torch.distributed.checkpoint import FileSystemWriter
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner, create_default_global_save_plan
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

    plain, split = folder / "plain" / "model.safetensors", folder / "split"
    # A prime period, so that no two rows or tensors are alike.
    fill = (torch.randn(4_000_037, generator=torch.Generator().manual_seed(0)) / 50).bfloat16()
    write_shard(
        plain, {name: ("BF16", shape) for name, shape in model.items()}, fill.view(torch.uint8).numpy().tobytes()
    )
    whole = inspector.open(plain)

    def item(name: str, rank: int) -> WriteItem:
        rows, *rest = model[name]
        origin, size = torch.Size([rank * rows // RANKS, *[0] * len(rest)]), torch.Size([rows // RANKS, *rest])
        data = TensorWriteData(
            ChunkStorageMetadata(origin, size), TensorProperties(torch.bfloat16), torch.Size(model[name])
        )
        return WriteItem(MetadataIndex(name, origin), WriteItemType.SHARD, tensor_data=data)

    class Planner(DefaultSavePlanner):
        def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
            assert write_item.tensor_data
            chunk = write_item.tensor_data.chunk
            return whole[write_item.index.fqn][chunk.offsets[0] : chunk.offsets[0] + chunk.sizes[0]].torch()

    writer = FileSystemWriter(split, sync_files=False)
    writer.set_up_storage_writer(True)
    plans = [writer.prepare_local_plan(SavePlan([item(name, rank) for name in model])) for rank in range(RANKS)]
    plans, metadata = create_default_global_save_plan(plans)
    # Results reach the coordinator pickled, which decides what the metadata's own pickle shares.
    results = [
        pickle.loads(pickle.dumps(writer.write_data(plan, Planner()).wait()))
        for plan in writer.prepare_global_plan(plans)
    ]
    writer.finish(metadata, results)
    return plain.parent, split


def write_rank_files(plain: Path, folder: Path) -> Path:
    """As verl saves FSDP2. torch's stand-in process group lets one process be each rank in turn."""
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    folder.mkdir()
    whole = inspector.open(plain)
    for rank in range(RANKS):
        dist.init_process_group("fake", rank=rank, world_size=RANKS, store=FakeStore())
        mesh, state = init_device_mesh("cpu", (RANKS,)), {}
        for name, tensor in whole.items():
            rows = tensor.shape[0] // RANKS
            state[name] = DTensor.from_local(tensor[rank * rows : (rank + 1) * rows].torch(), mesh, [Shard(0)])
        torch.save(state, folder / f"model_world_size_{RANKS}_rank_{rank}.pt")
        dist.destroy_process_group()
    return folder


def write_zero(model: dict[str, tuple[int, ...]], folder: Path) -> tuple[Path, Path]:
    """Stage 3's files with only the FP32 partitions in them, and the same weights as safetensors."""
    import torch

    plain, split = folder / "plain32" / "model.safetensors", folder / "global_step1"
    fill = torch.randn(4_000_037, generator=torch.Generator().manual_seed(0)) / 50
    write_shard(plain, {name: ("F32", shape) for name, shape in model.items()}, fill.numpy().tobytes())
    split.mkdir()
    whole, sizes = inspector.open(plain), {name: torch.Size(shape) for name, shape in model.items()}
    described = {"module": {name: torch.empty(0) for name in model}, "param_shapes": [sizes], "buffer_names": []}
    for rank in range(RANKS):
        parts = (whole[name][rank * rows // RANKS : (rank + 1) * rows // RANKS] for name, (rows, *_) in model.items())
        state = {
            "zero_stage": 3,
            "partition_count": RANKS,
            "fp32_flat_groups": [torch.cat([part.torch().ravel() for part in parts])],
            "optimizer_state_dict": {"state": {}, "param_groups": []},
        }
        torch.save({"optimizer_state_dict": state}, split / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        torch.save(described, split / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
    return plain.parent, split


def _slices(plain: Path, split: Path, kind: str) -> Iterator[Row]:
    checkpoint = inspector.open(split)
    for name, rows in (("model.embed_tokens.weight", slice(5000, 5010)), ("model.layers.3.mlp.up_proj.weight", ...)):
        before = checkpoint.bytes_read
        values = (part := checkpoint[name][rows]).numpy()
        ratio = (checkpoint.bytes_read - before) / part.nbytes
        right = bool((values == inspector.open(plain)[name][rows].numpy()).all())
        work = f"Bytes read beyond the metadata for {len(values):,} rows of a matrix, {kind}"
        yield Row(work, f"{ratio:.3f} × their size", "1.1 ×", right and ratio <= 1.1)


def run(folder: Path) -> Iterator[Row]:
    plain, split = write_both(folder, shapes())
    kinds = {f"{RANKS} `.distcp` files": split, f"{RANKS} files of DTensors": write_rank_files(plain, folder / "ranks")}
    yield from _rows(plain, kinds, 2 * sum(map(math.prod, shapes().values())))
    for each in (plain, *kinds.values()):
        shutil.rmtree(each)
    plain, split = write_zero(model := shapes(layers=6), folder)
    yield from _rows(plain, {f"{RANKS} ranks of ZeRO-3": split}, 4 * sum(map(math.prod, model.values())))


def _rows(plain: Path, kinds: dict[str, Path], nbytes: int) -> Iterator[Row]:
    scans = (partial(process, [*INSPECTOR, "scan", each, "--json"]) for each in (plain, *kinds.values()))
    peer, *others = typical(*scans)
    for (kind, source), ours in zip(kinds.items(), others, strict=True):
        yield from _slices(plain, source, kind)
        ratio, same = ours.seconds / peer.seconds, ours.json["tensors"] == peer.json["tensors"]
        measured = f"{ours.seconds:.2f} s, {ratio:.2f} × safetensors"
        yield Row(f"Scan {nbytes / 1e9:.1f} GB in {kind}", measured, "1.3 ×", same and ratio <= 1.3)
        yield Row("Its peak memory", f"{ours.mebibytes:.0f} MiB", "400 MiB", ours.mebibytes <= 400)
