"""Survival against its definition in float64, and under the gguf package's own quantisers."""

import gguf
import numpy as np
import pytest
import torch

import inspector
from inspector.operations.diff.survival.estimate import Term, estimate
from inspector.operations.diff.survival.projection import project
from inspector.render import compare, reports
from tests.helpers import model_files, randn, write_all, write_gguf

Q4_0 = gguf.GGMLQuantizationType.Q4_0
CONFIG = {"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 4}
ROLES = {"self_attn.q_proj": "attn_q", "mlp.up_proj": "ffn_up"}
NAMES = {
    f"model.layers.{layer}.{role}.weight": f"blk.{layer}.{theirs}.weight"
    for layer in range(3)
    for role, theirs in ROLES.items()
}
BASE = {name: (0.05 * randn(128, 128, seed=seed)).bfloat16().float() for seed, name in enumerate(NAMES)}
UP = "model.layers.1.mlp.up_proj.weight"


def tuned(size=0.02, times=lambda name: 1):
    """`size` is relative: Q4_0's own error is 0.087."""
    return {
        name: weight + times(name) * size * 0.05 * randn(128, 128, seed=100 + seed)
        for seed, (name, weight) in enumerate(BASE.items())
    }


def through_q4_0(values):
    return gguf.dequantize(gguf.quantize(values, Q4_0), Q4_0)


@pytest.fixture
def save(tmp_path):
    def saved(tensors, kind=torch.float32):
        path = tmp_path / str(len(list(tmp_path.iterdir())))
        if isinstance(kind, torch.dtype):
            return write_all(path, model_files({name: each.to(kind) for name, each in tensors.items()}, CONFIG))
        stored = {}
        for name, each in tensors.items():
            each = each.reshape(4, 2, 16, 128).swapaxes(1, 2).reshape(128, 128) if "q_proj" in name else each
            stored[NAMES[name]] = gguf.quantize(each.numpy(), kind), kind
        heads = {"llama.attention.head_count": 4, "llama.attention.head_count_kv": 4}
        return write_gguf(path.with_suffix(".gguf"), stored, metadata=heads)

    return saved


def diff(a, b, base, **options):
    return inspector.diff(a, b, base=base, weights_only=True, **options)


def errors(result):
    return {each.check for each in result.findings if each.severity == "error"}


def test_survival_is_its_definition_across_formats(save):
    a, b = tuned(), tuned(times=lambda name: 0.3 + len(name) % 3)
    as_gguf = gguf.GGMLQuantizationType.F32
    along = {name: float(((b[name].double() - w) * (a[name].double() - w)).sum()) for name, w in BASE.items()}
    sizes = {name: float((a[name].double() - w).square().sum()) for name, w in BASE.items()}
    for kinds in (
        (torch.float32, as_gguf, torch.bfloat16),
        (as_gguf, as_gguf, torch.float32),
        (torch.float32, torch.float32, as_gguf),
    ):
        result = diff(*(save(each, kind) for each, kind in zip((a, b, BASE), kinds, strict=True)))
        assert result.survival == pytest.approx(sum(along.values()) / sum(sizes.values()), rel=1e-9)
        expected = sorted(along[name] / sizes[name] for name in BASE)
        assert sorted(pair.survival for pair in result.pairs) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    ("times", "carried", "codes"),
    [
        (1, "all", set()),
        (0, "none", {"fine-tune-lost"}),
        (0.5, "part", {"fine-tune-lost"}),
        (2, "twice", {"fine-tune-repeated"}),
    ],
)
def test_it_decides_under_noise_four_times_the_change(save, times, carried, codes):
    result = diff(save(tuned()), save(tuned(times=lambda name: times), Q4_0), save(BASE))
    assert {pair.verdict for pair in result.pairs} == {"rounded"}
    assert (result.fine_tune.carried, errors(result), result.passes) == (carried, codes, times == 1)
    assert [layer.carried for layer in result.fine_tune.layers] == [carried] * 3
    assert abs(result.survival - times) < result.fine_tune.margin < 0.1


@pytest.mark.parametrize("lost", [".layers.1.", "q_proj", UP])
def test_a_lost_layer_role_or_tensor_is_named(save, lost):
    result = diff(save(tuned()), save(tuned(times=lambda name: lost not in name), Q4_0), save(BASE))
    (finding,) = (each for each in result.findings if each.check == "fine-tune-lost")
    assert {finding.tensor, *finding.others} == {name for name in BASE if lost in name}
    assert result.fine_tune.carried == "uneven" and not result.passes


def test_what_cannot_be_told_exits_with_2(save, run):
    base, faint = save(BASE), tuned(0.0005)
    cases = {
        "drowned": (save(faint), save(faint, Q4_0), base),
        "no change": (base, base, base),
        # B - base and A - base then share the base's rounding error, and the base itself scores nearly 1.
        "a quantised base": (save(tuned()), save(BASE, gguf.GGMLQuantizationType.Q8_0), save(BASE, Q4_0)),
    }
    for label, (a, b, origin) in cases.items():
        outcome = run("diff", a, b, "--base", origin, "--weights-only", "--max-error", "0.2", "--json")
        assert (outcome.status, outcome.json["carried"]) == (2, "undecided"), label


def test_a_cast_of_the_base_is_no_fine_tune(save):
    base = {name: each + 1e-4 * randn(128, 128, seed=50) for name, each in BASE.items()}
    a = base | {UP: base[UP] + 0.002 * randn(128, 128, seed=51)}
    result = diff(save(a, torch.bfloat16), save(base, torch.bfloat16), save(base))
    assert result.fine_tune.carried == "none" and [pair.a for pair in result.pairs if pair.carried] == [UP]


def test_an_update_that_bf16_cannot_hold_is_told_from_a_wrong_merge(save):
    for size, severity in ((0.001, "warning"), (0.0001, "error")):
        result = diff(save(tuned(size)), save(tuned(size), torch.bfloat16), save(BASE, torch.bfloat16))
        assert [(each.check, each.severity) for each in result.findings] == [("fine-tune-rounded-away", severity)]
    without_one = save(tuned(0.001, lambda name: name != UP), torch.bfloat16)
    result = diff(save(tuned(0.001)), without_one, save(BASE, torch.bfloat16))
    assert [(each.tensor, each.others) for each in result.findings if each.check == "fine-tune-lost"] == [(UP, ())]


def test_the_margin_holds_for_heavy_tails_and_changes_that_follow_the_base():
    random = np.random.default_rng(0)
    for _ in range(60):
        base = random.standard_t(random.uniform(3, 30), (128, 128)) * np.exp(random.normal(0, 0.5, (128, 1)))
        shapes = (
            random.normal(size=(128, 2)) @ random.normal(size=(2, 128)),
            -base,
            base * random.normal(size=(128, 1)),
        )
        change = shapes[random.integers(3)]
        change = change * np.linalg.norm(base) / np.linalg.norm(change) * 10 ** random.uniform(-2.5, -1)
        times = random.integers(3)
        b = through_q4_0((base + times * change).astype(np.float32)).astype(float)
        found = estimate([Term(project(base.ravel(), (base + change).ravel(), b.ravel(), None, None))])
        assert abs(found.share - times) <= found.margin
        assert not found.is_fault if times == 1 else found.carried != "all"


def test_a_budget_is_kept_and_widens_the_margin(save):
    sides = save(tuned(0.05)), save(BASE, Q4_0), save(BASE)
    sampled, whole = diff(*sides, budget="300KB"), diff(*sides)
    assert sampled.bytes_read <= 300_000 and sampled.fine_tune.carried == "none"
    assert sampled.fine_tune.margin > 1.5 * whole.fine_tune.margin


def test_max_error_fails_what_is_rounded_and_tolerates_what_changed(save):
    base = save(BASE)
    strict = inspector.diff(base, save(BASE, Q4_0), weights_only=True, max_error=0.05)
    assert errors(strict) == {"max-error"} and not strict.passes
    one_changed = save(BASE | {UP: tuned()[UP]})
    for limit, passes in ((0.03, True), (0.01, False)):
        result = inspector.diff(base, one_changed, max_error=limit)
        assert result.passes == passes and [pair.a for pair in result.pairs if pair.tolerated] == [UP] * passes
        assert compare.tone(result) != "good" and str(limit) in result.verdict
    assert not inspector.diff(base, save(BASE | {UP: 1.02 * BASE[UP]}), max_error=0.5).passes
    for bad in (-1, float("nan"), "much"):
        with pytest.raises(inspector.errors.UsageError):
            inspector.diff(base, base, max_error=bad)


def test_every_report_has_the_layers(save, run):
    a, b, base = save(tuned()), save(tuned(times=lambda name: ".1." not in name), Q4_0), save(BASE)
    report = reports.of_diff(diff(a, b, base))
    assert all(b"model.layers.1" in report.content(suffix) for suffix in (".html", ".md", ".csv"))
    outcome = run("diff", a, b, "--base", base, "--weights-only", "--json")
    assert outcome.status == 1 and outcome.json["source"]["base"] == str(base)
    assert [layer["carried"] for layer in outcome.json["survival_by_layer"]] == ["all", "none", "all"]
