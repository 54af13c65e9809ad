"""Types whose step is as wide as a weight, and what calibration does to outliers. The `gguf` package decodes."""

import gguf
import numpy as np
import pytest
import torch

import inspector
from inspector.operations.diff.values.runs import Runs
from tests.helpers import write, write_gguf
from tests.operations.test_diff_values import DAMAGE, IMPORTANCE, blocks, codes, edited, heavy_tailed


@pytest.fixture
def against(tmp_path):
    def run(weight, stored, metadata=()):
        original = write(tmp_path / "a", {"w": torch.as_tensor(weight).contiguous()})
        return inspector.diff(original, write_gguf(tmp_path / "b", {"w": stored}, metadata=metadata), weights_only=True)

    return run


def place(result):
    (pair,) = result.pairs
    return pair.cause or pair.verdict, pair.region


def forced(weight, kind):
    if kind != "Q1_0":
        return blocks(weight, kind)
    runs = weight.float().numpy().reshape(len(weight), -1, 128)
    scales = np.abs(runs).mean(axis=2, keepdims=True).astype(np.float16).view(np.uint8)
    data = np.concatenate([scales, np.packbits(runs >= 0, axis=2, bitorder="little")], axis=2)
    return data.reshape(len(weight), -1), gguf.GGMLQuantizationType.Q1_0


@pytest.mark.parametrize("kind", ["TQ1_0", "TQ2_0", "Q1_0"])
def test_a_quantiser_without_choice_is_held_to_its_result(against, kind):
    weight = edited(heavy_tailed(), (41, 90), lambda _: -5.0)
    for sound in (weight, edited(weight, (7, 7), lambda _: 400.0)):
        assert against(sound, forced(sound.bfloat16(), kind)).findings == ()
    rows, columns = place(against(weight, forced(DAMAGE["columns zero"][0](weight), kind)))[1].split(", ")
    start, stop = map(int, columns.split(":"))
    assert (rows, 100 <= start < stop <= 112) == (":", True)
    for name in ("largest lost", "column negated"):
        spoil, _, region = DAMAGE[name]
        cause, found = place(against(weight, forced(spoil(weight), kind)))
        assert cause in ("zeroed", "damaged")
        if name == "column negated" and kind != "Q1_0":
            # A small weight is zero under either sign, so only some rows of the column can differ.
            sound, spoilt = (gguf.dequantize(*forced(each, kind)) for each in (weight, spoil(weight)))
            differing = np.flatnonzero((sound != spoilt).any(axis=1))
            assert found in (region, f"{differing[0]}:{differing[-1] + 1}, 9:10")
            continue
        # One bit leaves a lost weight's trace in the scale of its whole block.
        assert found == ("41:42, 0:128" if (kind, name) == ("Q1_0", "largest lost") else region)


@pytest.mark.parametrize("kind", ["TQ2_0", "Q1_0"])
def test_blocks_that_a_window_cuts_raise_no_alarm(against, monkeypatch, kind):
    monkeypatch.setattr("inspector.operations.diff.values.streaming._CHUNK_VALUES", 200)
    weight = heavy_tailed(42, 512)[38:]
    assert against(weight, forced(weight, kind)).findings == ()


def on_grid(kind, scales):
    """Random codes under the given bytes of scales, and the values that they stand for."""
    kind = gguf.GGMLQuantizationType[kind]
    data = np.random.default_rng(0).integers(0, 256, (128, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    for key, value in scales:
        data[:, key] = value
    return gguf.dequantize(data, kind), (data, kind)


def half(*values):
    return np.array(values, np.float16).view(np.uint8)


def test_signs_show_columns_too_small_for_a_step(against):
    weight, stored = on_grid("IQ2_S", [(np.s_[:2], half(0.01)), (np.s_[-8:], 0x88)])
    small = weight.copy()
    small[:, 9] = np.sign(weight[:, 9]) * np.abs(weight).min()
    assert place(against(small, stored)) == ("rounded", None)
    small[:, 9] *= -1
    assert place(against(small, stored)) == ("damaged", ":, 9:10")
    small[:, 9] = np.abs(small[:, 9])
    assert place(against(small, stored)) == ("rounded", None)
    weight[:, 100:112] = np.abs(weight[:, 100:112])
    assert place(against(weight, stored)) == ("damaged", ":, 100:112")


def test_a_block_that_widened_its_own_step_is_damaged(against):
    weight, stored = on_grid("Q2_K", [(np.s_[:16], 0x11), (np.s_[-4:], half(0.1, 0.15))])
    weight[5] /= 10
    cause, region = place(against(weight, stored, IMPORTANCE))
    assert (cause, region[:3]) == ("damaged", "5:6")


def test_an_importance_matrix_may_clip_an_outlier_to_its_neighbours(against):
    weight = edited(heavy_tailed(), (100, 3), lambda _: 20.0)
    clipped = blocks(edited(weight, (100, 3), lambda _: weight[100, 4:32].abs().max()), "Q5_1")
    assert codes(against(weight, clipped, IMPORTANCE)) == ["calibrated"]
    assert place(against(weight, clipped)) == ("damaged", "100:101, 3:4")
    assert place(against(weight, blocks(weight.clamp(max=6), "Q5_1"), IMPORTANCE)) == ("damaged", "100:101, 3:4")


def test_nvfp4_may_empty_a_block_that_is_below_its_least_scale(against):
    weight, (data, kind) = on_grid("NVFP4", [(np.s_[:4], 4)])
    data[3, 0] = 0
    for size, expected in ((0.0058, "rounded"), (0.04, "zeroed")):
        weight[3, :16] = size
        assert place(against(weight, (data, kind)))[0] == expected


def test_gptq_may_rewrite_the_end_of_an_outliers_row_but_keeps_the_outlier(tmp_path):
    weight = edited(heavy_tailed(400, 1024), (20, 1000), lambda _: 6.0)
    noise = 0.3 * torch.randn(32, generator=torch.Generator().manual_seed(0))

    def verdict(key, outlier):
        moved = edited(edited(weight, key, lambda run: run + noise), (20, 1000), lambda _: outlier)
        scale = moved.abs().amax(1, keepdim=True) / 127
        stored = {"l.weight": (moved / scale).round().to(torch.int8), "l.weight_scale": scale}
        return place(inspector.diff(write(tmp_path / "a", {"l.weight": weight}), write(tmp_path / "b", stored)))[0]

    assert verdict(np.s_[20, 992:], 6.0) == "rounded"
    assert verdict(np.s_[20, 992:], -1.0) == verdict(np.s_[20, 512:544], 6.0) == "damaged"


@pytest.mark.parametrize("axis", [1, 2])
def test_runs_are_counted_from_the_tensors_start(axis):
    window = range(2), range(5, 50, 2), range(30, 99)
    values = np.random.default_rng(0).random(tuple(map(len, window)))
    runs, numbers = Runs(window, axis, 16), np.array(window[axis]) // 16
    expected = np.stack([values.compress(numbers == each, axis).sum(axis) for each in numbers], axis).ravel()
    sums = runs.reduce(np.add, values)
    np.testing.assert_allclose(runs.spread(sums), expected)
    np.testing.assert_allclose(sums[runs.of(np.arange(values.size))], expected)
    np.testing.assert_array_equal(runs.sizes(), runs.reduce(np.add, np.ones_like(values)))
