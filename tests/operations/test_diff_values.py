"""The verdict on a pair's values. The `gguf` package and torch do the rounding."""

import math

import gguf
import numpy as np
import pytest
import torch

import inspector
from tests.helpers import model_files, randn, tiny_llama, write, write_all, write_gguf

UP, GATE = (f"model.layers.1.mlp.{role}_proj.weight" for role in ("up", "gate"))
OUTLIER = (41, 77)
KINDS = ["Q8_0", "Q4_0", "Q4_1"]
IMPORTANCE = {"quantize.imatrix.file": "imatrix.gguf"}


def heavy_tailed(rows=192, columns=256, seed=0):
    weight = 0.2 * randn(rows, columns, seed=seed) * (randn(columns, seed=seed + 1) / 3).exp()
    return edited(weight, OUTLIER, lambda _: 6.0)


def edited(weight, key, change):
    weight = weight.clone()
    weight[key] = change(weight[key])
    return weight


def blocks(weight, kind):
    kind = gguf.GGMLQuantizationType[kind]
    return gguf.quantize(weight.float().numpy(), kind), kind


def faults(result):
    return {pair.a: pair.cause or pair.verdict for pair in result.pairs if pair.differs}


def codes(result):
    return [finding.check for finding in result.findings if finding.aspect == "values"]


@pytest.fixture
def compare(tmp_path):
    def run(a, b, config=None, shards=1):
        folders = [
            write_all(tmp_path / side, model_files({k: v.contiguous().clone() for k, v in each.items()}, own, shards))
            for side, each, own in (("a", a, None), ("b", b, config))
        ]
        return inspector.diff(*folders, weights_only=True)

    return run


@pytest.fixture
def against(tmp_path):
    def run(weight, stored, metadata=(), reverse=False):
        sides = [write(tmp_path / "a", {"w": weight}), write_gguf(tmp_path / "b", {"w": stored}, metadata=metadata)]
        return inspector.diff(*(sides[::-1] if reverse else sides), weights_only=True)

    return run


DAMAGE = {
    "largest lost": (lambda w: edited(w, OUTLIER, lambda _: 0), "zeroed", "41:42, 77:78"),
    "clipped": (lambda w: w.clamp(-1, 1), "damaged", "41:42, 77:78"),
    "columns zero": (lambda w: edited(w, np.s_[:, 100:112], lambda _: 0), "zeroed", ":, 100:112"),
    "column negated": (lambda w: edited(w, np.s_[:, 9], torch.neg), "damaged", ":, 9:10"),
    "rows zero": (lambda w: edited(w, np.s_[7:9], lambda _: 0), "zeroed", "7:9"),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_under_rounding_is_found_with_its_place(against, kind, damage):
    spoil, cause, region = DAMAGE[damage]
    weight = heavy_tailed()
    for metadata, reverse in (((), False), (IMPORTANCE, True)):
        result = against(weight, blocks(spoil(weight), kind), metadata, reverse)
        (pair,) = result.pairs
        assert (pair.verdict, pair.cause, pair.region) == ("broken", cause, region)
        assert [(each.check, each.where) for each in result.findings] == [(cause, region)]


@pytest.mark.parametrize("kind", KINDS)
def test_any_block_of_random_codes_is_found_and_no_sound_matrix(against, kind):
    random = np.random.default_rng(0)
    for seed in range(4):
        weight = heavy_tailed(64, seed=seed) * 10.0 ** -random.integers(3)
        data, stored = blocks(weight, kind)
        sound = against(weight, (data, stored))
        assert (sound.pairs[0].verdict, sound.findings) == ("rounded", ())
        row, block = random.integers(64), random.integers(8)
        data.reshape(64, 8, -1)[row, block, -16:] = random.integers(0, 256, 16)
        rows, columns = against(weight, (data, stored)).pairs[0].region.split(", ")
        start, stop = map(int, columns.split(":"))
        assert (rows, 32 * block <= start < stop <= 32 * block + 32) == (f"{row}:{row + 1}", True)


def test_the_place_is_the_same_in_any_windows_and_a_sample_raises_no_alarm(against, monkeypatch, tmp_path):
    monkeypatch.setattr("inspector.operations.diff.values.streaming._CHUNK_VALUES", 200)
    weight = heavy_tailed(64)
    assert against(weight, blocks(DAMAGE["columns zero"][0](weight), "Q4_0")).pairs[0].region == ":, 100:112"
    assert against(weight, blocks(weight, "Q4_0")).findings == ()
    total = inspector.diff(tmp_path / "a", tmp_path / "b").bytes_read
    sampled = inspector.diff(tmp_path / "a", tmp_path / "b", budget=total - 50_000)
    assert (sampled.differs, 0 < sampled.coverage < 1) == (False, True)


def test_only_a_recorded_importance_matrix_excuses_a_shrunken_block(against):
    weight = heavy_tailed()
    stored = blocks(edited(weight, np.s_[41, 64:96], lambda block: 0.6 * block), "Q4_0")
    assert faults(against(weight, stored)) == {"w": "damaged"}
    excused = against(weight, stored, IMPORTANCE)
    assert (excused.pairs[0].verdict, codes(excused)) == ("rounded", ["calibrated"])


def test_two_quantisations_are_held_against_both_their_steps(tmp_path):
    weight = heavy_tailed()
    fine = write_gguf(tmp_path / "a", {"w": blocks(weight, "Q5_1")})
    for spoil, expected in ((lambda w: w, {}), (DAMAGE["column negated"][0], {"w": "damaged"})):
        coarse = write_gguf(tmp_path / "b", {"w": blocks(spoil(weight), "Q4_0")})
        assert faults(inspector.diff(fine, coarse)) == faults(inspector.diff(coarse, fine)) == expected


@pytest.mark.parametrize("noise", [0.01, 0.05, 0.5])
def test_a_quantised_fine_tune_is_changed_and_has_no_place(against, noise):
    weight = heavy_tailed()
    (pair,) = against(weight, blocks(weight + noise * randn(*weight.shape, seed=9), "Q8_0")).pairs
    assert (pair.verdict, pair.region) == ("changed", None)


def fp8(weight):
    scale = weight.abs().amax(1, keepdim=True).clamp(min=1e-6) / 448
    return {"l.weight": (weight / scale).to(torch.float8_e4m3fn), "l.weight_scale": scale}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_found_in_a_makers_scheme(compare, damage):
    spoil, cause, region = DAMAGE[damage]
    weight = heavy_tailed()
    assert codes(compare({"l.weight": weight}, fp8(weight))) == []
    (pair,) = compare({"l.weight": weight}, fp8(spoil(weight))).pairs
    assert (pair.cause, pair.region) == (cause, region)


def test_gptqs_noise_is_excused_in_a_few_matrices_but_not_in_most(compare):
    weights = {f"layers.{n}.l.weight": heavy_tailed(64, seed=2 * n) for n in range(5)}

    def with_noise_in(count):
        noisy = [
            w + (0.052 * w.std() * randn(*w.shape, seed=99) if n < count else 0) for n, w in enumerate(weights.values())
        ]
        return {f"layers.{n}.{name}": part for n, w in enumerate(noisy) for name, part in fp8(w).items()}

    assert codes(compare(weights, with_noise_in(1))) == ["calibrated"]
    assert set(faults(compare(weights, with_noise_in(5))).values()) == {"changed"}


@pytest.mark.parametrize(
    ("dtype", "size", "verdict"),
    [
        (torch.float16, 1e-9, "broken"),
        (torch.float16, 5e-8, "broken"),
        (torch.float16, 1e-4, "rounded"),
        (torch.float8_e4m3fn, 1e-4, "broken"),
        (torch.float8_e4m3fn, 1e-3, "broken"),
        (torch.float8_e4m3fn, 0.02, "rounded"),
        (torch.float8_e5m2, 0.02, "rounded"),
    ],
)
def test_a_cast_that_underflows_is_broken(compare, dtype, size, verdict):
    weight = edited(size * randn(64, 64), np.s_[:20], lambda rows: rows * 1e-20)
    (pair,) = compare({"w": weight}, {"w": weight.to(dtype)}).pairs
    assert (pair.verdict, pair.cause) == (verdict, "zeroed" if verdict == "broken" else None)


@pytest.mark.parametrize("tuned", [0, 0.1])
@pytest.mark.parametrize(
    ("shape", "key", "region"),
    [
        ((90, 70), np.s_[80:], "80:90"),
        ((90, 70), np.s_[:, 3:5], ":, 3:5"),
        ((90, 70), np.s_[10:20, 30:50], "10:20, 30:50"),
        ((4, 30, 20), np.s_[2], "2:3"),
        ((500,), np.s_[100:164], "100:164"),
    ],
)
def test_a_zeroed_region_of_floats(compare, shape, key, region, tuned):
    weight = randn(*shape)
    (pair,) = compare({"w": weight}, {"w": edited(weight + tuned * randn(*shape, seed=1), key, lambda _: 0)}).pairs
    assert (pair.verdict, pair.cause, pair.region) == ("broken", "zeroed", region)


def test_a_fine_tune_that_passes_through_zero_is_only_changed(compare):
    weight = randn(90, 70)
    tuned = weight + 0.1 * randn(90, 70, seed=1)
    assert faults(compare({"w": weight}, {"w": tuned * (weight.abs() > 0.005)})) == {"w": "changed"}


SWAPS = [
    (UP, GATE),
    (UP, UP.replace(".1.", ".2.")),
    ("model.layers.0.input_layernorm.weight", "model.layers.0.post_attention_layernorm.weight"),
]


@pytest.mark.parametrize("kind", ["BF16", "Q4_0"])
@pytest.mark.parametrize(("one", "other"), SWAPS)
def test_swapped_and_copied_tensors_name_their_partner(tmp_path, one, other, kind):
    tensors, _ = tiny_llama(layers=3)
    original = write_gguf(tmp_path / "a", {name: each.float().numpy() for name, each in tensors.items()})
    for partners in ({one: other, other: one}, {one: other}):
        moved = {name: tensors[partners.get(name, name)] for name in tensors}
        stored = {name: blocks(each, kind if each.ndim == 2 else "F32") for name, each in moved.items()}
        result = inspector.diff(original, write_gguf(tmp_path / "b", stored))
        assert faults(result) == dict.fromkeys(partners, "swapped")
        assert {pair.a: pair.partner for pair in result.pairs if pair.partner} == partners


def test_swapped_experts_within_one_stack(compare):
    stack = randn(6, 16, 32)
    (pair,) = compare(
        {"mlp.experts.down_proj": stack}, {"mlp.experts.down_proj": stack[[0, 4, 2, 3, 1, 5]].half()}
    ).pairs
    assert (pair.cause, pair.region, pair.partner[-10:]) in (
        ("swapped", "1:2", "(expert 4)"),
        ("swapped", "4:5", "(expert 1)"),
    )


def tuned(tensors, chosen):
    return {
        name: each + (0.005 * randn(*each.shape, seed=999).to(each.dtype) if chosen(name) else 0)
        for name, each in tensors.items()
    }


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        (lambda name: name == UP, ["changed"]),
        (lambda name: "q_proj" in name or "v_proj" in name, ["partly-changed"]),
        (lambda name: "layers.2." in name or name == "model.norm.weight", ["partly-changed"]),
        (lambda name: "q_proj" in name or name == UP, ["changed", "partly-changed"]),
        (lambda name: True, []),
    ],
)
def test_a_lone_change_is_a_finding_and_a_partial_fine_tune_a_note(compare, chosen, expected):
    tensors, _ = tiny_llama(layers=3)
    result = compare(tensors, tuned(tensors, chosen))
    assert (codes(result), result.differs) == (expected, True)


def test_identical_tensors_that_are_exactly_a_shard(compare):
    tensors, _ = tiny_llama(layers=2)
    first = list(tensors)[:10]
    assert codes(compare(tensors, tuned(tensors, lambda name: name not in first), shards=2)) == ["identical-shards"]
    assert codes(compare(tensors, tuned(tensors, lambda name: name not in first[1:]), shards=2)) == []


@pytest.mark.parametrize("mask", [torch.full((8, 8), -3.4e38).triu(1), torch.full((8, 8), -1e4), torch.arange(512)])
def test_constants_do_not_drown_the_overall_error(compare, mask):
    a, b, name = randn(30, 30), randn(30, 30, seed=1), "c" if mask.ndim == 2 else "position_ids"
    expected = float((a.double() - b.double()).norm() / a.double().norm())
    assert compare({"w": a, name: mask}, {"w": b, name: mask}).rel_error == pytest.approx(expected)


def test_a_value_that_became_nan_makes_the_overall_error_infinite(compare):
    a = {"w": randn(9, 9), "v": randn(9)}
    lost = compare(a, a | {"v": edited(a["v"], 3, lambda _: math.nan)}).rel_error
    assert lost == pytest.approx(math.sqrt(math.prod(a["v"].shape) / sum(math.prod(each.shape) for each in a.values())))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("length", [77, 512, 4096])
def test_integers_cast_to_floats_must_stay_the_same_numbers(compare, dtype, length):
    a = {"position_ids": torch.arange(length), "bn.num_batches_tracked": torch.tensor(3001)}
    b = {name: each.to(dtype) for name, each in a.items()}
    survives = torch.equal(b["position_ids"].long(), a["position_ids"])
    assert faults(compare(a, b)) == ({} if survives else {"position_ids": "changed"})


@pytest.mark.parametrize(
    ("narrow", "stored"),
    [(torch.bfloat16, torch.float32), (torch.bfloat16, torch.float16), (torch.float16, torch.float32)],
)
def test_a_detour_through_16_bits_is_rounding_only_if_it_is_exact(compare, narrow, stored):
    a = {"norm.weight": 1 + randn(64) / 9, "up.weight": randn(64, 64) / 50}
    b = {name: each.to(narrow).to(stored) for name, each in a.items()}
    a["down.weight"] = randn(64, 64, seed=1)
    b["down.weight"] = a["down.weight"].to(narrow)
    result = compare(a, b)
    assert result.passes and {pair.verdict for pair in result.pairs} == {"rounded"}
    assert {pair.a for pair in result.pairs if "on the way" in str(pair.transform)} == {"norm.weight", "up.weight"}
    b["up.weight"] = edited(b["up.weight"], (60, 60), lambda value: value * 1.01)
    assert faults(compare(a, b)) == {"up.weight": "changed"}


def awq(weight):
    groups = weight.T.reshape(-1, 32, len(weight))
    scales = (groups.amax(1) - groups.amin(1)) / 15
    zeros = (-groups.amin(1) / scales).round()
    levels = (groups / scales[:, None] + zeros[:, None]).round().clamp(0, 15).reshape(-1, len(weight))

    def pack(values):
        return (values.long().reshape(len(values), -1, 8) << 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])).sum(-1).int()

    return {"qweight": pack(levels), "qzeros": pack(zeros), "scales": scales}


def output_of(layer):
    """Of a layer's attention values and its MLP, with two heads that share each head of V."""
    x = randn(5, 64, seed=77)
    inner = x * layer["input_layernorm.weight"]
    q, k, v = (inner @ layer[f"self_attn.{role}_proj.weight"].T for role in "qkv")
    v = (v + layer["self_attn.v_proj.bias"]).view(5, 2, 16).repeat_interleave(2, 1).flatten(1)
    inner = x * layer["post_attention_layernorm.weight"]
    hidden = torch.nn.functional.silu(inner @ layer["mlp.gate_proj.weight"].T) * (inner @ layer["mlp.up_proj.weight"].T)
    return torch.cat([q, k, v @ layer["self_attn.o_proj.weight"].T, hidden @ layer["mlp.down_proj.weight"].T], 1)


def folds():
    first, values, second, hidden = ((randn(size, seed=n) / 2).exp() for n, size in enumerate((64, 32, 64, 160)))
    return [
        ("input_layernorm.weight", 1 / first),
        *((f"self_attn.{role}_proj.weight", first) for role in "qkv"),
        ("self_attn.v_proj.weight", 1 / values[:, None]),
        ("self_attn.v_proj.bias", 1 / values),
        ("self_attn.o_proj.weight", values.view(2, 16).repeat_interleave(2, 0).flatten()),
        ("post_attention_layernorm.weight", 1 / second),
        *((f"mlp.{role}_proj.weight", second) for role in ("gate", "up")),
        ("mlp.up_proj.weight", 1 / hidden[:, None]),
        ("mlp.down_proj.weight", hidden),
    ]


@pytest.mark.parametrize("left_out", [None, "gate for up", "norms exchanged", "heads in turn", *range(len(folds()))])
def test_awq_is_rounded_just_where_the_layer_computes_the_same(compare, left_out):
    prefix = "model.layers.0."
    layer = {
        name.removeprefix(prefix): each.float() for name, each in tiny_llama(layers=1)[0].items() if prefix in name
    }
    layer["self_attn.v_proj.bias"] = randn(32) / 4
    steps, rescaled = folds(), dict(layer)
    if left_out == "gate for up":
        steps[10] = ("mlp.gate_proj.weight", steps[10][1])
    elif left_out == "norms exchanged":
        steps[0], steps[7] = (steps[0][0], steps[7][1]), (steps[7][0], steps[0][1])
    elif left_out == "heads in turn":
        steps[6] = (steps[6][0], 1 / steps[5][1].repeat(2))
    for number, (name, factors) in enumerate(steps):
        rescaled[name] = rescaled[name] * (1 if number == left_out else factors)
    stored = {prefix + name: each for name, each in rescaled.items() if each.ndim == 1}
    for name in (name for name, each in rescaled.items() if each.ndim == 2):
        stored |= {prefix + name.replace("weight", key): part for key, part in awq(rescaled[name]).items()}
    config = {"num_attention_heads": 4, "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 32}}
    result = compare({prefix + name: each for name, each in layer.items()}, stored, config)
    moved = not torch.allclose(output_of(rescaled), output_of(layer), atol=1e-4)
    assert (result.differs, "uncompensated" in codes(result)) == (moved, moved)
    assert moved == (left_out is not None)


@pytest.mark.parametrize("saved", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_awq_factors_milder_than_its_rounding_need_their_inverse_too(compare, seed, saved):
    weight, norm = randn(256, 128, seed=seed), 1 + randn(128, seed=9) / 10
    factors = (randn(128, seed=seed + 20) * 0.05).exp()
    limit = 0.8 * (weight * factors).abs().amax(1, keepdim=True)
    parts = awq((weight * factors).clamp(-limit, limit))
    a = {"layers.0.ffn_norm.weight": norm, "layers.0.ffn_up.weight": weight}
    b = {f"layers.0.ffn_up.{key}": part for key, part in parts.items()}
    b["layers.0.ffn_norm.weight"] = norm / factors if saved else norm
    result = compare(a, b, {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 32}})
    assert (result.differs, "uncompensated" in codes(result)) == (not saved, not saved)


@pytest.mark.parametrize(("kind", "factor"), [("Q4_0", 0.92), ("Q4_1", 1.08), ("Q8_0", 0.97)])
def test_a_factor_that_hides_within_each_step_is_found(against, kind, factor):
    weight = 0.05 * randn(192, 256)
    assert not against(weight, blocks(weight, kind)).differs
    (pair,) = against(weight, blocks(factor * weight, kind)).pairs
    assert (pair.cause, pair.constant) == ("scaled", pytest.approx(factor, abs=0.005))


def test_a_cast_may_not_grow_unless_its_values_are_all_of_one_size(compare):
    weight, signs = randn(192, 256), 1.07 * randn(192, 256).sign()
    assert faults(compare({"w": weight}, {"w": (1.05 * weight).to(torch.float8_e4m3fn)})) == {"w": "scaled"}
    assert not faults(compare({"w": signs}, {"w": signs.to(torch.float8_e4m3fn)}))


def test_a_quantised_fine_tune_is_not_blamed_for_its_own_changes_but_is_for_damage(tmp_path):
    base = {f"w{number}": 0.2 * randn(64, 256, seed=number) for number in range(10)}
    tuned = {name: each + 0.03 * randn(64, 256, seed=50 + seed) for seed, (name, each) in enumerate(base.items())}
    tuned["w0"] = edited(base["w0"], (3, 5), lambda value: value + 0.06)
    tuned["w1"] = edited(base["w1"], (3, 5), lambda value: value + 2)
    tuned["w2"] = edited(base["w2"], np.s_[7:8], lambda _: 0)
    quantised = write_gguf(tmp_path / "b", {name: blocks(each, "Q8_0") for name, each in tuned.items()})
    result = inspector.diff(write(tmp_path / "a", base), quantised, weights_only=True)
    assert faults(result) == dict.fromkeys(base, "changed") | {"w1": "damaged", "w2": "zeroed"}
    assert "other-origin" in codes(result)
    assert faults(inspector.diff(tmp_path / "a", quantised, "w0")) == {"w0": "damaged"}
