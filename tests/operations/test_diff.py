import json
import re

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save

import inspector
from inspector.render.compare import tone
from tests.helpers import DATA, as_json, model_files, randn, tiny_llama, torch_bytes, write, write_all, write_gguf

LLAMA, FAMILIES = DATA / "conversion/llama", DATA / "families"
UP, Q = "model.layers.1.mlp.up_proj.weight", "model.layers.1.self_attn.q_proj.weight"


@pytest.fixture
def compare(tmp_path):
    def run(a, b, config=None, config_b=None, **options):
        sides = (("a", a, config), ("b", b, config_b or config))
        folders = [
            write_all(tmp_path / side, model_files({k: v.contiguous().clone() for k, v in each.items()}, cfg))
            for side, each, cfg in sides
        ]
        return inspector.diff(*folders, **options)

    return run


def unequal(result):
    return {pair.a: (pair.verdict, pair.cause) for pair in result.pairs if pair.verdict not in ("identical", "rounded")}


def permuted(weight, heads):
    """As llama.cpp's converter does it."""
    return weight.reshape(heads, 2, -1, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("folder", [LLAMA, *sorted(FAMILIES.glob("*/"))], ids=lambda path: path.name)
def test_llama_cpps_conversions_are_identical_with_everything_paired(folder, swapped, run):
    sides = [folder, DATA / "conversion/llama-bf16.gguf" if folder == LLAMA else f"{folder}.gguf"]
    outcome = run("diff", *(sides[::-1] if swapped else sides), "--json")
    result = outcome.json
    assert (outcome.status, result["coverage"], result["only_a"], result["only_b"], result["findings"]) == (
        0,
        1,
        [],
        [],
        [],
    )
    assert {pair["verdict"] for pair in result["pairs"]} == {"identical"}
    assert {pair["b" if swapped else "a"] for pair in result["pairs"]} == set(inspector.open(folder))


def test_a_real_quantisation_is_rounded():
    result = inspector.diff(LLAMA, DATA / "conversion/llama-q4_k_m.gguf")
    assert (result.differs, {pair.verdict for pair in result.pairs}) == (False, {"identical", "rounded"})
    assert next(pair.transform for pair in result.pairs if pair.a == Q) == "Q/K permutation"


@pytest.mark.parametrize("compiled", [False, True])
def test_metrics_equal_float64(compare, monkeypatch, compiled):
    monkeypatch.setattr("inspector.operations.diff.values.streaming._WORTH_COMPILING", 0 if compiled else 1 << 60)
    a = {"w": randn(1500, 1000).bfloat16(), "v": randn(9) * 1e-20}
    b = {name: value + 0.01 * value.std() * randn(*value.shape, seed=1) * (value > 0) for name, value in a.items()}
    result = compare(a, b)
    for pair in result.pairs:
        x, y = a[pair.a].double().numpy(), b[pair.a].double().numpy()
        norm, step = np.linalg.norm, np.abs(y - x)
        expected = (
            norm(y - x) / norm(x),
            np.vdot(x, y) / norm(x) / norm(y),
            step.max(),
            np.sqrt((step**2).mean()),
            (x != y).mean(),
        )
        assert (pair.rel_error, pair.cosine, pair.max_abs, pair.rmse, pair.changed) == pytest.approx(
            expected, rel=1e-11, abs=0
        )
        assert (pair.verdict, pair.max_abs_at) == ("changed", np.unravel_index(step.argmax(), x.shape))
    assert result.rel_error == pytest.approx(result.pairs[1].rel_error, rel=1e-9)


def test_rounded_needs_another_type_and_no_more_than_its_cost(compare):
    w = randn(200, 200)
    nudged = w.bfloat16().clone()
    nudged[3, 3] *= 1.05
    cases = [
        (w.bfloat16(), "rounded"),
        (w.half(), "rounded"),
        (w.double(), "identical"),
        (w.bfloat16().float(), "changed"),
        (nudged, "changed"),
    ]
    assert [compare({"w": w}, {"w": b}).pairs[0].verdict for b, _ in cases] == [verdict for _, verdict in cases]
    assert compare({"n": torch.tensor([2**62])}, {"n": torch.tensor([2**62 + 1])}).differs
    assert not compare(
        {"m": torch.tensor([torch.nan, -torch.inf, 1])}, {"m": torch.tensor([torch.nan, -torch.inf, 1])}
    ).differs


def with_cell(weight, key, value):
    weight = weight.clone()
    weight[key] = value
    return weight


# The code of each finding, and what its message must tell beyond that code.
FAULTS = {
    "transposed": (UP, lambda w: w.T, "transposed", r"\[64, 160\]"),
    "square transposed": (Q, lambda w: w.T, "transposed", ""),
    "rows": (UP, lambda w: w.roll(5, 0), "permuted", r"row \d+ "),
    "columns": (UP, lambda w: w.flip(1), "permuted", r"column \d+ "),
    "scaled": (UP, lambda w: w * 3, "scaled", r" (3|2\.9)"),
    "offset": (UP, lambda w: w + 0.25, "offset", r" 0\.2[45]"),
    "NaN": (UP, lambda w: with_cell(w, (5, 6), torch.nan), "non-finite", r"first \[5, "),
    "shape": (UP, lambda w: w[:-32], "shape", r"\[128, 64\]"),
    "zeroed": (UP, lambda w: w * 0, "scaled", "all zeros"),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", ["BF16", "Q8_0", "Q4_0"])
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_named_also_under_quantisation(tmp_path, fault, kind):
    name, spoil, cause, detail = FAULTS[fault]
    tensors, _ = tiny_llama(layers=2)
    spoilt = {**tensors, name: spoil(tensors[name]).contiguous()}
    kind = gguf.GGMLQuantizationType[kind]
    arrays = {key: (gguf.quantize(value.float().numpy(), kind), kind) for key, value in spoilt.items() if "proj" in key}
    original = write_gguf(tmp_path / "a.gguf", {key: tensors[key].float().numpy() for key in arrays})
    result = inspector.diff(original, write_gguf(tmp_path / "b.gguf", arrays))
    assert unequal(result) == {name: ("broken", cause)}
    assert [(finding.check, finding.tensor) for finding in result.findings] == [(cause, name)]
    assert re.search(detail, result.findings[0].message)


def test_one_lost_row_is_not_lost_in_the_rounding(tmp_path):
    weight, kind = randn(2000, 64), gguf.GGMLQuantizationType.Q4_0
    blocks = gguf.quantize(with_cell(weight, 700, 0).numpy(), kind)
    assert inspector.diff(
        write(tmp_path / "a", {"w": weight}), write_gguf(tmp_path / "b", {"w": (blocks, kind)})
    ).differs


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize(
    ("times", "message"), [(0, "skipped the Q/K permutation"), (2, "applied the Q/K permutation twice")]
)
def test_a_converter_that_skips_or_doubles_the_permutation(tmp_path, times, message, swapped):
    weight = load_file(LLAMA / "model.safetensors")[Q].float()
    for _ in range(times):
        weight = permuted(weight, 4)
    sides = [LLAMA, write_gguf(tmp_path / "m", {"blk.1.attn_q.weight": weight.numpy(), "x": np.ones(3, np.float32)})]
    result = inspector.diff(*(sides[::-1] if swapped else sides), Q)
    assert [pair.cause for pair in result.pairs] == ["permuted"]
    assert (result.findings[0].check, message in result.findings[0].message) == ("permuted", True)


def test_a_permuted_bias_that_is_quantised(tmp_path):
    bias, kind = randn(64), gguf.GGMLQuantizationType.Q8_0
    stored = permuted(bias[:, None], 4).numpy().ravel()
    blocks = gguf.quantize(stored, kind)
    tensors, config = tiny_llama(layers=1)
    original = write_all(tmp_path / "a", model_files(tensors | {"model.layers.0.self_attn.q_proj.bias": bias}, config))
    quantised = write_gguf(tmp_path / "b", {"blk.0.attn_q.bias": (blocks, kind), "x": np.ones(3, np.float32)})
    result = inspector.diff(original, quantised, "*q_proj.bias", weights_only=True)
    error = gguf.dequantize(blocks, kind).astype(np.float64) - stored
    assert result.passes and [pair.max_abs for pair in result.pairs] == [abs(error).max()]


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "state_dict.module.", "bert."])
def test_wrapper_prefixes_and_gamma(compare, prefix):
    tensors, _ = tiny_llama(layers=2)
    wrapped = {prefix + name.replace("norm.weight", "norm.gamma"): value for name, value in tensors.items()}
    result = compare(tensors, wrapped)
    assert (result.differs, len(result.pairs), result.findings) == (False, len(tensors), ())


def test_metas_names_and_order(compare):
    tensors, config = tiny_llama(layers=2)
    spelling = {
        "model.": "",
        "embed_tokens": "tok_embeddings",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
    }
    spelling |= {f"self_attn.{role}_proj": f"attention.w{role}" for role in "qkvo"}
    spelling |= {f"mlp.{role}_proj": f"feed_forward.w{number}" for number, role in enumerate(("gate", "down", "up"), 1)}
    native = {"output.weight": tensors["model.embed_tokens.weight"], "rope.freqs": randn(8)}
    for name, value in tensors.items():
        value = permuted(value, 4 if "q_proj" in name else 2) if re.search("[qk]_proj", name) else value
        native[re.sub("|".join(spelling), lambda match: spelling[match[0]], name)] = value
    result = compare(tensors, native, config, {"n_heads": 4, "n_kv_heads": 2})
    assert ({pair.verdict for pair in result.pairs}, result.differs, result.expected) == (
        {"identical"},
        False,
        ("rope.freqs",),
    )


def test_fused_stacked_and_padded(compare):
    parts = {role: randn(rows, 16, seed=rows) for role, rows in (("q", 16), ("k", 8), ("v", 9))}
    experts, embedding = randn(3, 20, 16), randn(100, 16)
    apart = {f"layers.0.attn.{role}_proj.weight": value for role, value in parts.items()} | {
        "embed_tokens.weight": embedding
    }
    for number, expert in enumerate(experts):
        apart |= {
            f"layers.0.block_sparse_moe.experts.{number}.{role}.weight": half
            for role, half in zip(("w1", "w3"), expert.chunk(2), strict=True)
        }
    joined = {
        "layers.0.attn.qkv_proj.weight": torch.cat(list(parts.values())),
        "layers.0.mlp.experts.gate_up_proj": experts,
    }
    joined["embed_tokens.weight"] = torch.cat([embedding, torch.zeros(28, 16)])
    assert not compare(apart, joined).differs
    del apart["layers.0.block_sparse_moe.experts.2.w3.weight"]
    assert compare(apart, joined).only_b == ("layers.0.mlp.experts.gate_up_proj (expert 2, up)",)


def test_unpaired_tensors_fail_unless_renamed_or_recognised_by_value(compare):
    a = {"x.weight": randn(20, 30), "y.weight": randn(20, 30, seed=1), "kept": randn(5)}
    moved = {"p": a["x.weight"].T, "q": a["y.weight"], "kept": a["kept"]}
    assert [(pair.a, pair.b) for pair in compare(a, moved).pairs] == [
        ("kept", "kept"),
        ("x.weight", "p"),
        ("y.weight", "q"),
    ]
    twins = {"p": a["x.weight"], "q": a["x.weight"], "kept": a["kept"]}
    result = compare(a, twins)
    assert (result.differs, result.only_b, result.coverage < 0.1) == (True, ("p", "q"), True)
    assert unequal(compare(a, twins, rename=["x.weight=p", "q=y.weight"])) == {"y.weight": ("broken", "swapped")}


def test_a_debug_file_against_one_hub_tensor(tmp_path, publish, hub, run):
    tensors, config = tiny_llama()
    debug = write(tmp_path / "debug.pt", torch_bytes(tensors[UP].float()[None]))
    assert run("diff", publish(model_files(tensors, config, shards=4)), debug, UP).status == 0
    assert len({request.path for request in hub.seen("cdn")}) == 1


def test_an_unknown_architecture_says_so(tmp_path):
    converted = write_gguf(tmp_path / "m", {"token_embd.weight": randn(4, 4).numpy(), "x": randn(3).numpy()}, "rwkv7")
    assert "unknown-architecture" in {finding.check for finding in inspector.diff(LLAMA, converted).findings}


def awq(weight):
    groups = weight.T.reshape(-1, 32, len(weight))
    low, high = groups.amin(1), groups.amax(1)
    scales = (high - low) / 15
    zeros = (-low / scales).round()
    codes = (groups / scales[:, None] + zeros[:, None]).round().clamp(0, 15).reshape(-1, len(weight))

    def pack(values):
        return (values.long().reshape(len(values), -1, 8) << 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])).sum(-1).int()

    return {"qweight": pack(codes), "qzeros": pack(zeros), "scales": scales}


def test_awqs_folded_scales_are_explained_but_hide_no_damage(compare):
    norm, gate, factors = 1 + randn(128) / 10, randn(320, 128), (randn(128, seed=2) / 2).exp()
    config = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 32}}

    def folded(norm_factors, weight):
        return {"l.0.norm.weight": norm / norm_factors} | {
            f"l.0.gate.{key}": part for key, part in awq(weight * factors).items()
        }

    original = {"l.0.norm.weight": norm, "l.0.gate.weight": gate}
    result = compare(original, folded(factors, gate), None, config)
    assert {(pair.verdict, pair.transform) for pair in result.pairs} == {("rounded", "AWQ's folded scales")}
    uncompensated = compare(original, folded(factors.flip(0), gate), None, config)
    assert list(unequal(uncompensated)) == ["l.0.gate.weight", "l.0.norm.weight"]
    assert "l.0.gate.weight" in unequal(
        compare(original, folded(factors, with_cell(gate, slice(300, 310), randn(10, 128, seed=5))), None, config)
    )


def test_a_lora_compares_as_its_update(tmp_path, run):
    tensors, config = tiny_llama(layers=2)
    down, up, stem = randn(4, 64) / 10, randn(160, 4) / 10, f"base_model.model.{UP.removesuffix('.weight')}"
    settings = {"peft_type": "LORA", "lora_alpha": 8, "base_model_name_or_path": "owner/base"}
    files = {"adapter_model.safetensors": save({f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": up})}
    adapter = write_all(tmp_path / "adapter", files | {"adapter_config.json": as_json(settings)})
    result = inspector.diff(write_all(tmp_path / "base", model_files(tensors, config)), adapter, singular_values=5)
    (pair,) = (pair for pair in result.pairs if pair.verdict != "identical")
    update = 2 * up.double() @ down.double()
    assert (pair.a, pair.rel_error) == (UP, pytest.approx(float(update.norm() / tensors[UP].double().norm()), rel=1e-9))
    assert pair.singular_values == pytest.approx(torch.linalg.svdvals(update)[:5].tolist(), abs=1e-5)
    assert "base is owner/base" in run("diff", adapter).err


def test_equal_hashes_are_not_read_and_configs_are_compared(publish, run):
    tensors, config = tiny_llama(hidden=256)
    a, b = publish(model_files(tensors, config)), publish(model_files(tensors, config | {"rope_theta": 5}))
    result = run("diff", a, b, "--json").json
    assert (result["differs"], result["rel_error"], result["coverage"]) == (True, 0, 1)
    assert [finding["check"] for finding in result["findings"]] == ["setting-differs", "equal-hashes"]
    assert run("diff", a, b, "--weights-only").status == 0
    assert result["bytes_read"] < 100_000
    assert result["config"] == [{"key": "rope_theta", "a": None, "b": 5}]


def test_a_budget_samples_both_sides_alike_and_says_so(publish, hub, run, tmp_path):
    a, b = publish(LLAMA), publish({"m.gguf": DATA / "conversion/llama-q4_k_m.gguf"})
    outcome = run("diff", a, b, "--budget", "500KB", "--json", "-o", tmp_path / "r.json")
    assert (outcome.status, outcome.json) == (0, json.loads((tmp_path / "r.json").read_text()))
    assert outcome.json["bytes_read"] == hub.sent <= 500_000
    assert "the rest is unchecked" in outcome.json["verdict"]
    assert outcome.json["rel_error"] == pytest.approx(inspector.diff(a, b).rel_error, rel=0.1)


def test_a_diff_that_compared_no_value_is_unchecked(tmp_path, run):
    a, b = (write(tmp_path / str(seed), {"w": randn(99, 99, seed=seed), "empty": randn(0)}) for seed in (0, 1))
    budget = run("diff", a, b, "--json").json["bytes_read"] - 2 * 4 * 99 * 99 + 300
    outcome = run("diff", a, b, "--budget", budget, "--json")
    assert (outcome.status, outcome.json["differs"], outcome.json["verdict"].split(":")[0]) == (2, False, "Unchecked")
    assert tone(inspector.diff(a, b, budget=budget)) == "warning"


@pytest.mark.parametrize("case", sorted((DATA / "quantised").glob("*.npz")), ids=lambda path: path.name)
def test_quantised_weights_are_compared_on_their_real_values(case):
    assert not inspector.diff(case, case.with_name(case.name.split(".")[0])).differs


@pytest.mark.hub
def test_onnxs_anonymous_weights_pair_with_their_originals():
    result = inspector.diff(
        "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx"
    )
    assert (unequal(result), result.only_a, result.only_b) == ({}, (), ())
    assert {"pooler.dense.bias", "pooler.dense.weight"} <= set(result.expected)


def test_unrelated_experts_of_one_type_cost_no_search_for_swaps(publish, hub):
    a, b = (
        publish(model_files({f"experts.{n}.weight": randn(64, 64, seed=n + first).bfloat16() for n in range(200)}))
        for first in (0, 200)
    )
    assert {pair.verdict for pair in inspector.diff(a, b).pairs} == {"changed"}
    assert len(hub.seen("cdn")) < 20
