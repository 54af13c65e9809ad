"""A checkpoint of 64 ranks: what a slice reads, and a scan beside that of the same model as safetensors."""

import pickle
from collections.abc import Iterator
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
    """torch's own writer plays each rank in turn, since 64 processes would take 15 GB."""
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


def run(folder: Path) -> Iterator[Row]:
    plain, split = write_both(folder, shapes())
    metadata = (split / ".metadata").stat().st_size
    for name, rows in (("model.embed_tokens.weight", slice(5000, 5010)), ("model.layers.3.mlp.up_proj.weight", ...)):
        checkpoint = inspector.open(split)
        values = (part := checkpoint[name][rows]).numpy()
        ratio = (checkpoint.bytes_read - metadata) / part.nbytes
        right = bool((values == inspector.open(plain)[name][rows].numpy()).all())
        work = f"Bytes read beyond the metadata for {len(values):,} rows of a matrix on {RANKS} ranks"
        yield Row(work, f"{ratio:.3f} × their size", "1.1 ×", right and ratio <= 1.1)
    ours, peer = typical(
        *(lambda each=each: process([*INSPECTOR, "scan", each, "--json"], (0, 1)) for each in (split, plain))
    )  # type: ignore[misc]
    ratio, same = ours.seconds / peer.seconds, ours.json["tensors"] == peer.json["tensors"]
    measured = f"{ours.seconds:.2f} s, {ratio:.2f} × safetensors"
    yield Row(f"Scan 2.5 GB on {RANKS} ranks", measured, "1.3 ×", same and ratio <= 1.3)
    yield Row("Its peak memory", f"{ours.mebibytes:.0f} MiB", "400 MiB", ours.mebibytes <= 400)
