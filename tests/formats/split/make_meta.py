"""Writes data/meta.tar.xz. Needs llama-models, fairscale, accelerate, and transformers 4.46 for its converter.

Meta's `reshard_mp` cuts each case into ranks. `CASE.safetensors` is what it makes of them again, and `CASE-hf/` is
what transformers' converter makes of them.
"""

import json
import tarfile
import tempfile
from pathlib import Path

import torch
from llama_models.checkpoint import convert_moe_weights, reshard_mp
from safetensors.torch import save_file
from transformers.models.llama.convert_llama_weights_to_hf import write_model

ARCHIVE = Path(__file__).parents[2] / "data/meta.tar.xz"
WIDTH, HIDDEN, VOCABULARY, EXPERTS = 16, 48, 24, 2
PARAMS = {"dim": WIDTH, "n_layers": 2, "n_heads": 4, "multiple_of": 16, "norm_eps": 1e-5, "vocab_size": VOCABULARY}
ENDS = {"tok_embeddings.weight": (VOCABULARY, WIDTH), "norm.weight": (WIDTH,), "output.weight": (VOCABULARY, WIDTH)}
LLAMA_4 = {
    "attention.wqkv.weight": (2 * WIDTH, WIDTH),
    "attention.wqkv.layer_norm_weight": (WIDTH,),
    "attention.wo.weight": (WIDTH, WIDTH),
    "feed_forward.mlp.fc1_weight": (2 * HIDDEN, WIDTH),
    "feed_forward.mlp.fc2_weight": (WIDTH, HIDDEN),
    "feed_forward.mlp.layer_norm_weight": (WIDTH,),
    "feed_forward.norm.weight": (WIDTH,),
    "feed_forward.router_DE": (WIDTH, EXPERTS),
    "feed_forward.experts.moe_w_in_eD_F": (EXPERTS, WIDTH, 8),
    "feed_forward.experts.moe_w_swiglu_eD_F": (EXPERTS, WIDTH, 8),
    "feed_forward.experts.moe_w_out_eF_D": (EXPERTS, 8, WIDTH),
    "feed_forward.w_in_shared_FD.weight": (8, WIDTH),
    "feed_forward.w_swiglu_FD.weight": (8, WIDTH),
    "feed_forward.w_out_shared_DF.weight": (WIDTH, 8),
}
VISION = {"vision_projection.weight": (WIDTH, 8)} | {
    f"vision_embeddings.vision_encoder.{name}": shape
    for name, shape in {
        "conv1._linear.weight": (8, 12),
        "class_embedding": (8,),
        "positional_embedding_vlm": (5, 8),
        "ln_pre.bias": (8,),
        "transformer.resblocks.0.attn.wq.weight": (8, 8),
        "transformer.resblocks.0.attn.wk.bias": (8,),
        "transformer.resblocks.0.attn.wo.weight": (8, 8),
        "transformer.resblocks.0.attn.wo.bias": (8,),
        "transformer.resblocks.0.mlp.c_fc.weight": (12, 8),
        "transformer.resblocks.0.mlp.c_fc.bias": (12,),
        "transformer.resblocks.0.mlp.c_proj.weight": (8, 12),
        "transformer.resblocks.0.mlp.c_proj.bias": (8,),
    }.items()
}


def model(layer, others=()):
    shapes = {f"layers.{number}.{name}": shape for number in range(2) for name, shape in layer.items()}
    shapes |= ENDS | dict(others)
    return {name: (0.05 * torch.randn(shape) + ("norm" in name)).bfloat16() for name, shape in shapes.items()}


def llama(key_heads):
    keys = key_heads * WIDTH // 4
    rows = {"attention.wq": WIDTH, "attention.wk": keys, "attention.wv": keys, "attention.wo": WIDTH}
    rows |= {"feed_forward.w1": HIDDEN, "feed_forward.w3": HIDDEN}
    layer = {f"{name}.weight": (count, WIDTH) for name, count in rows.items()}
    layer |= {"attention_norm.weight": (WIDTH,), "ffn_norm.weight": (WIDTH,)}
    return model(layer | {"feed_forward.w2.weight": (WIDTH, HIDDEN)})


def cut(whole, ranks, **options):
    return [reshard_mp([whole], ranks, rank, **options) for rank in range(ranks)]


def flat_experts(state):
    """As they are stored: the experts one under another."""
    return {name: each.flatten(0, 1) if ".experts." in name else each for name, each in state.items()}


def save(folder, case, ranks, params, merged, version=None):
    (folder / case).mkdir()
    (folder / case / "params.json").write_text(json.dumps(PARAMS | params))
    for rank, state in enumerate(ranks):
        torch.save(state, folder / case / f"consolidated.{rank:02}.pth")
    save_file({name: each.contiguous() for name, each in merged.items()}, folder / f"{case}.safetensors")
    if version:
        options = {"llama_version": version, "vocab_size": VOCABULARY, "num_shards": len(ranks)}
        write_model(str(folder / f"{case}-hf"), str(folder / case), **options)


def write(folder):
    torch.manual_seed(0)
    ranks = cut(whole := llama(4), 2)
    # Llama 1 and 2 cut the embedding as fairscale's ParallelEmbedding does, and their norms are views.
    for state, part in zip(ranks, whole["tok_embeddings.weight"].chunk(2, 1), strict=True):
        state["tok_embeddings.weight"] = part.clone()
        norms = [name for name in state if "norm" in name]
        state.update(zip(norms, torch.stack([state[name] for name in norms]), strict=True))
    save(folder, "llama2", ranks, {}, whole, "2")
    ranks, params = cut(llama(2), 2), {"n_kv_heads": 2, "rope_theta": 500_000.0}
    save(folder, "llama3", ranks, params, merged := reshard_mp(ranks, 1, 0), "3")
    save(folder, "copied-heads", [each for state in ranks for each in cut(state, 2, repeat_qk_qv=2)], params, merged)
    ranks = list(map(flat_experts, cut(model(LLAMA_4, VISION), 2)))
    merged = reshard_mp([convert_moe_weights(dict(state), EXPERTS) for state in ranks], 1, 0)
    save(folder, "llama4", ranks, params | {"moe_args": {"num_experts": EXPERTS}}, flat_experts(merged))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
        write(Path(scratch))
        for path in sorted(path for path in Path(scratch).rglob("*") if path.is_file()):
            member = tarfile.TarInfo(path.relative_to(scratch).as_posix())
            member.size = path.stat().st_size
            with path.open("rb") as content:
                archive.addfile(member, content)
