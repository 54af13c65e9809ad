"""Statistics for each row, column, head and expert, against NumPy in float64."""

import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import save

import inspector
from inspector.errors import LimitError, UsageError
from inspector.operations.channels import edges
from inspector.render import profiles, ticks
from tests.helpers import (
    TORCH_DTYPES,
    as_float64,
    model_files,
    randn,
    random_bits,
    tiny_llama,
    torch_bytes,
    write,
    write_all,
)

STACK = "layers.0.mlp.experts.up_proj"
K = "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture(params=["numpy", "compiled"])
def small_windows(request, monkeypatch):
    monkeypatch.setattr("inspector.checkpoint.stored.StoredValues._chunk_values", lambda _: 150)
    if request.param == "compiled":
        monkeypatch.setattr("inspector.operations.channels.reducer.EXACT_VALUES", 0)


def assert_channels(found, lines):
    """Each of `lines` holds the values of one channel."""
    assert len(found) == len(lines)
    for number, line in enumerate(lines):
        values = as_float64(line).ravel()
        finite = values[np.isfinite(values)]
        assert found.not_finite[number] == len(values) - len(finite)
        ours = [getattr(found, figure)[number] for figure in ("l2", "max_abs", "mean", "std")]
        if not len(finite):
            assert np.isnan(ours).all()
            continue
        unit = 2.0 ** (np.frexp(np.abs(finite).max())[1] - 1)
        scaled = finite / unit
        with warnings.catch_warnings(action="ignore"):
            expected = [np.linalg.norm(scaled) * unit / unit, np.abs(scaled).max(), scaled.mean(), scaled.std(ddof=1)]
        np.testing.assert_allclose(np.array(ours) / unit, expected, rtol=1e-10, atol=1e-15)


def test_every_dtype_and_hard_values(tmp_path, small_windows):
    tensors = {str(dtype): random_bits(dtype, (17, 20)) for dtype in TORCH_DTYPES}
    lost = randn(17, 20)
    lost[3], lost[:, 5], lost[9, 0] = torch.nan, torch.inf, -torch.inf
    tensors |= {"offset": 1000 + 0.001 * randn(17, 20), "lost": lost, "long rows": randn(3, 400).bfloat16()}
    tensors |= {"huge": randn(17, 20).double() * 1e300, "tiny": randn(17, 20).double() * 1e-300}
    tensors |= {"constant": torch.full((17, 20), 0.2, dtype=torch.float64)}
    model = inspector.open(write(tmp_path / "m.safetensors", tensors))
    for name, tensor in tensors.items():
        assert_channels(inspector.channels(model, name), as_float64(tensor))
        assert_channels(inspector.channels(model, name, "column"), as_float64(tensor).T)
    assert not inspector.channels(model, "constant", "column").std.any()
    assert [each.label for each in inspector.channels(model, "lost").outliers(2)] == ["row 3", "row 9"]


@pytest.mark.parametrize("seed", range(4))
def test_each_channel_is_its_own_slice_in_any_storage_order(tmp_path, small_windows, seed):
    random = np.random.default_rng(seed)
    tensors = {STACK: randn(4, 9, 11, seed=seed), "conv": randn(6, 5, 3, 4, seed=seed).bfloat16()}
    for name, tensor in tensors.items():
        order = random.permutation(tensor.ndim)
        tensors[name] = tensor.permute(*order).contiguous().permute(*np.argsort(order))
    model = inspector.open(write(tmp_path / "m.pt", torch_bytes(tensors)))
    key = tuple(slice(int(random.integers(2)), None) if seed % 2 else slice(None, None, -1 - seed // 2) for _ in "abc")
    stack, conv = (as_float64(tensor)[key] for tensor in tensors.values())
    for name, per, lines in (
        (STACK, "expert", stack),
        (STACK, "row", [row for expert in stack for row in expert]),
        (STACK, "column", [column for expert in stack for column in expert.T]),
        ("conv", "row", conv),
        ("conv", "column", conv.swapaxes(0, 1)),
    ):
        found = inspector.channels(model, model[name][key], per)
        assert_channels(found, lines)
        for each in found.outliers(2):
            assert np.array_equal(model[name][each.where].numpy(), lines[each.index])


def test_a_quantised_weight_is_measured_by_its_real_values(tmp_path):
    codes, scales = randn(8, 16).to(torch.float8_e4m3fn), 2.0 ** torch.arange(8.0)[:, None]
    path = write(tmp_path / "m.safetensors", {"a.weight": codes, "a.weight_scale": scales})
    assert_channels(inspector.channels(path, "a.weight", "column"), (codes.float() * scales).T)


def test_a_remote_result_is_read_once(publish, run):
    values = randn(500, 400)
    repo = publish({"model.safetensors": save({"w": values})})
    for is_first in (True, False):
        model = inspector.open(repo)
        assert_channels(inspector.channels(model, "w", "column"), values.T)
        assert (model.bytes_read >= values.nbytes) == is_first
    shown = run("show", repo, "w", "--per", "row", "--json").json
    assert shown["per"]["max_abs"] == values.abs().amax(dim=1).tolist()
    assert values.nbytes <= shown["bytes_read"] < 1.2 * values.nbytes


@pytest.fixture
def llama(tmp_path):
    tensors, config = tiny_llama()
    size = config["hidden_size"] // config["num_attention_heads"]
    tensors[K][size : 2 * size] *= 20
    write_all(tmp_path, model_files(tensors, config))
    return tmp_path, as_float64(tensors[K]).reshape(-1, size * config["hidden_size"]), size


def test_show_ranks_the_odd_head_and_its_json_has_every_one(llama, run):
    folder, heads, size = llama
    per = run("show", folder, K, "--per", "head", "--json").json["per"]
    expected = {
        "l2": np.linalg.norm(heads, axis=1),
        "max_abs": abs(heads).max(axis=1),
        "std": heads.std(axis=1, ddof=1),
    }
    for name, values in (expected | {"mean": heads.mean(axis=1)}).items():
        assert per[name] == pytest.approx(values.tolist(), rel=1e-10)
    assert per["heads"][1] == {"role": "K", "number": 1, "start": size, "stop": 2 * size}
    assert per["outliers"][0]["l2_ratio"] == pytest.approx(expected["l2"][1] / np.median(expected["l2"]))
    lines = run("show", folder, K, "--per", "head").out.partition("× median")[2].splitlines()
    assert lines[1].split()[:3] == ["K", "head", "1"]
    sliced = run("show", folder, K, "--per", "head", "--slice", f"{size}:", "--json").json["per"]
    assert (sliced["l2"], sliced["heads"]) == (pytest.approx(per["l2"][1:]), per["heads"][1:])


def test_json_has_null_for_what_has_no_finite_values(tmp_path, run):
    path = write(tmp_path / "m.safetensors", {"w": torch.tensor([[torch.nan, torch.inf], [3, torch.nan]])})
    per = run("show", path, "w", "--per", "row", "--json").json["per"]
    assert (per["l2"], per["std"], per["not_finite"]) == ([None, 3], [None, None], [2, 1])


def test_show_prints_few_values_unless_asked(tmp_path, run):
    path = write(tmp_path / "m.safetensors", {"w": torch.arange(1000, 2000)})

    def printed(*options):
        lines = run("show", path, "w", *options).out.splitlines()
        return [int(value) for line in lines if line.startswith("  [") for value in line.split()[1:]]

    assert printed() == [*range(1000, 1012), *range(1994, 2000)]
    assert printed("--values", "300") == [*range(1000, 1300), *range(1994, 2000)]
    assert printed("--values", "997") == list(range(1000, 2000))
    assert printed("--values", "0") == []
    assert printed("--slice", "100:150") == list(range(1100, 1150))
    document = run("show", path, "w", "--json", "--values", "3").json
    assert (document["first"], document["last"]) == (list(range(1000, 1100)), list(range(1990, 2000)))


@pytest.mark.parametrize(
    ("part", "per", "reason"),
    [
        ("1:", "head", "cuts through"),
        ("3", "head", "drops axis 0"),
        ("", "expert", "no stack"),
        ("0:0", "row", "no rows"),
    ],
)
def test_refusals(llama, part, per, reason):
    model = inspector.open(llama[0])
    with pytest.raises(UsageError, match=reason):
        inspector.channels(model, model[K][part], per)


def test_too_many_channels_are_refused_before_reading(tmp_path):
    model = inspector.open(write(tmp_path / "m.safetensors", {"w": torch.zeros(4_200_000, 1, dtype=torch.uint8)}))
    with pytest.raises(LimitError, match="Take a slice"):
        inspector.channels(model, "w")
    assert model.bytes_read < 1_000_000


@pytest.mark.parametrize("compiled", [False, True])
def test_a_scan_finds_the_worst_channel_and_those_that_recur(tmp_path, monkeypatch, compiled):
    monkeypatch.setattr("inspector.operations.scan.profile._WORTH_COMPILING", 0 if compiled else 1e12)
    monkeypatch.setattr("inspector.checkpoint.stored.StoredValues._chunk_values", lambda _: 3000)
    tensors = {f"layers.{n}.down.weight": randn(96, 80, seed=n).bfloat16() for n in range(8)} | {
        STACK: randn(3, 40, 50)
    }
    for layer, tensor in enumerate(list(tensors.values())[:8]):
        tensor[:, 17] *= 80 if layer in (1, 2, 4, 5, 7) else 1
        tensor[layer * 7] *= 6 if layer in (0, 3) else 1
    tensors[STACK][2, :, 9] *= 30
    model = inspector.open(write(tmp_path / "m.safetensors", tensors))
    result = inspector.scan(model)
    for each in result.tensors:
        sizes, worst = np.abs(as_float64(tensors[each.name])), each.worst_channel
        expected = max(sizes.max() / np.median(sizes.max(axis=axis)) for axis in (-1, -2))
        assert worst.ratio == pytest.approx(expected, rel=1e-12)
        assert np.abs(model[each.name][worst.where].numpy()).max() == sizes.max()
    labels = {each.name: each.worst_channel.label for each in result.tensors}
    assert (labels[STACK], labels["layers.1.down.weight"]) == ("column 9 of expert 2", "column 17")
    (recurring,) = result.recurring_channels
    assert (recurring.per, recurring.index, recurring.layers, recurring.among) == ("column", 17, (1, 2, 4, 5, 7), 8)
    assert all(each.worst_channel is None for each in inspector.scan(model, budget=40_000).tensors if each.coverage < 1)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("shape", [(24, 16, 3, 3), (24, 16, 1, 1), (4, 16, 200)])
def test_a_scan_finds_the_input_channel_of_a_convolution(tmp_path, monkeypatch, shape, compiled):
    monkeypatch.setattr("inspector.operations.scan.profile._WORTH_COMPILING", 0 if compiled else 1e12)
    monkeypatch.setattr("inspector.checkpoint.stored.StoredValues._chunk_values", lambda _: 150)
    values = randn(*shape)
    values[:, 5] *= 80
    values[:, 12:] = 0
    result = inspector.scan(write(tmp_path / "m.safetensors", {"conv.weight": values}))
    peaks, worst = (
        np.abs(as_float64(values)).swapaxes(0, 1).reshape(16, -1).max(axis=1),
        result.tensors[0].worst_channel,
    )
    assert (worst.label, worst.where) == ("column 5", ":, 5")
    assert worst.ratio == pytest.approx(peaks[5] / np.median(peaks[:12]), rel=1e-12)
    assert "zero-columns" not in {each.check for each in result.findings}


@pytest.mark.parametrize("name", ["block_sparse_moe.input_linear.weight", "mlp.switch_mlp.up_proj.weight"])
def test_the_experts_of_granite_and_mlx_are_no_convolution(tmp_path, name):
    values = randn(4, 32, 64)
    values[2, :, 7] *= 80
    model = inspector.open(write(tmp_path / "m.safetensors", {name: values}))
    assert inspector.scan(model).tensors[0].worst_channel.label == "column 7 of expert 2"
    assert inspector.quantisation_loss(model[name]).length == 64
    with pytest.raises(UsageError, match="stacks 4 experts"):
        inspector.spectrum(model[name])


def test_heavy_tails_alone_put_no_channel_in_the_same_place(tmp_path):
    random = np.random.default_rng(0)
    tensors = {f"layers.{n}.up.weight": torch.tensor(random.standard_t(2, (64, 64))) for n in range(60)}
    result = inspector.scan(write(tmp_path / "m.safetensors", tensors))
    assert sum(each.worst_channel.ratio > 3 for each in result.tensors) > 50
    assert result.recurring_channels == ()


def test_a_profile_keeps_an_outlier_and_its_bands_line_up_with_the_cells(tmp_path):
    values = randn(3, 67, 1000)
    values[:, :, 777] *= 50
    model = inspector.open(write(tmp_path / "m.safetensors", {STACK: values}))
    view = profiles.of(edges.of(model, model[STACK]), "l2")
    assert [(n, bar.where) for n, bar in enumerate(view.columns.bars) if bar.tone] == [(777 // 11, "0:3, 0:67, 777")]
    assert [band.start for band in view.bands] == pytest.approx([0, 100 / 3, 200 / 3], abs=1e-3)


@pytest.mark.parametrize(
    ("low", "high"), [(-0.37, 1.9), (999.996, 1000.004), (-1.7e308, 1.7e308), (1e-40, 3e-40), (0, 1)]
)
def test_ticks_lie_where_their_labels_say(low, high):
    found = ticks.between(low, high)
    assert len({tick.label for tick in found}) == len(found) >= 2
    for tick in found:
        assert (float(tick.label) / 2 - low / 2) / (high / 2 - low / 2) * 100 == pytest.approx(tick.at, abs=0.01)


def test_a_notebook_gets_a_view_and_a_frame(llama):
    folder, heads, _ = llama
    found = inspector.channels(folder, K, "head")
    assert found.to_pandas().set_index("label").l2["K head 1"] == pytest.approx(np.linalg.norm(heads[1]))
    assert "K head 1" in found._repr_html_()
