import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import inspector
from inspector.core.dtypes import DTYPES
from inspector.operations import show
from inspector.stats.heatmap import Grid
from inspector.stats.peaks import line_peaks
from tests.helpers import (
    TORCH_DTYPES,
    as_float64,
    assert_same,
    assert_stats,
    randn,
    random_bits,
    raw_safetensors,
    write,
)

LARGE = 5_000_000
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture
def lazy(tmp_path):
    return lambda tensor: inspector.open(write(tmp_path / "model.safetensors", {"w": tensor}))["w"]


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (7, 9), (300, 70)], ids=str)
@pytest.mark.parametrize("dtype", TORCH_DTYPES, ids=str)
def test_every_dtype_matches_float64(lazy, dtype, shape):
    tensor = random_bits(dtype, shape)
    assert_same(lazy(tensor).torch(), tensor)
    stats, values = lazy(tensor).stats(), as_float64(tensor)
    assert_stats(stats, tensor)
    assert stats.unique == len(np.unique(values[np.isfinite(values)]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int8, torch.bool], ids=str)
def test_narrow_dtypes_stay_exact_when_large(lazy, dtype):
    tensor = random_bits(dtype, (LARGE + 3,))
    assert_stats(lazy(tensor).stats(), tensor)


HARD = {
    "tiny": lambda n: randn(n) * 1e-20,
    "subnormal": lambda n: randn(n) * 1e-40,
    "huge": lambda n: randn(n).clamp(-1, 1) * 3e38,
    "offset": lambda n: 1000 + 0.001 * randn(n),
    "constant": lambda n: torch.full((n,), 0.2),
    "sparse": lambda n: randn(n) * (randn(n, seed=1) > 0.3),
    "float64 range": lambda n: randn(n).double().clamp(-1, 1) * 1e304,
    "int32": lambda n: (randn(n) * 1e6).int(),
    "all NaN": lambda n: torch.full((n,), torch.nan),
}


@pytest.mark.parametrize("count", [1000, LARGE])
@pytest.mark.parametrize("case", HARD)
def test_hard_distributions(lazy, case, count):
    tensor = HARD[case](count)
    stats = lazy(tensor).stats()
    if case == "constant":
        assert (stats.std, stats.mean, stats.unique) == (0, tensor[0].item(), 1)
    elif case == "subnormal" and count == LARGE:
        assert stats.std == pytest.approx(as_float64(tensor).std(ddof=1), rel=1e-9, abs=0)
    else:
        assert_stats(stats, tensor, exact=count < LARGE)


@pytest.mark.parametrize("least_hashed", [1, 1 << 30])
@pytest.mark.parametrize("shape", [(), (7, 9), (300, 70), (500, 70)], ids=str)
def test_the_compiled_loops_of_a_large_scan_match_float64(tmp_path, monkeypatch, shape, least_hashed):
    monkeypatch.setattr("inspector.operations.scan.profile._WORTH_COMPILING", 0)
    monkeypatch.setattr("inspector.stats.exact._WORTH_HASHING", least_hashed)
    tensors = {str(dtype): random_bits(dtype, shape) for dtype in TORCH_DTYPES}
    for case, make in HARD.items():
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            tensors[f"{case} {dtype}"] = make(math.prod(shape)).reshape(shape).to(dtype)
    for scanned in inspector.scan(write(tmp_path / "model.safetensors", tensors)).tensors:
        values = as_float64(tensors[scanned.name])
        assert_stats(scanned.stats, tensors[scanned.name])
        assert scanned.stats.unique == len(np.unique(values[np.isfinite(values)]))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["BF16", "F32", "F8_E4M3", "F8_E8M0", "F4"])
@given(seed=st.integers(0, 99), row_axes=st.integers(0, 2), transposed=st.booleans())
def test_line_peaks(name, compiled, seed, row_axes, transposed):
    values = np.random.default_rng(seed).standard_normal((3, 5, 70))
    chunk = (np.abs(values) if name == "F8_E8M0" else values).astype(DTYPES[name].numpy)
    chunk = chunk.T if transposed else chunk
    sizes = np.abs(chunk.astype(np.float64))
    largest, index, columns = line_peaks(chunk, DTYPES[name], row_axes, compiled, with_columns=row_axes == 2)
    assert np.array_equal(columns, sizes.max(axis=1)) if row_axes == 2 else columns is None
    assert np.array_equal(largest, sizes.max(axis=tuple(range(row_axes, 3))))
    assert index == np.unravel_index(sizes.argmax(), sizes.shape)


def test_hashing_gives_up_on_words_that_all_collide():
    from inspector.stats.kernels import count_distinct

    words = (np.arange(1000) * pow(0x9E3779B1, -1, 1 << 32)).astype(np.uint32)
    assert count_distinct(words, np.zeros((1 << 16, 2), np.uint32), 0) == -1


def test_four_million_values_are_still_exact(lazy):
    tensor = randn(2048, 2048)
    stats = lazy(tensor).stats()
    assert_stats(stats, tensor)
    assert stats.unique == len(tensor.unique())


def test_approximate_histogram_resolves_a_narrow_distribution(lazy):
    tensor = HARD["offset"](LARGE)
    histogram = lazy(tensor).stats().histogram
    expected = np.histogram(as_float64(tensor), np.array(histogram.edges))[0]
    assert np.abs(np.array(histogram.counts) - expected).sum() < 0.05 * LARGE


def test_int64_extremes_stay_whole(lazy):
    stats = lazy(torch.tensor([-(2**63), 2**63 - 1, 2**63 - 2, 0])).stats()
    assert (stats.min, stats.max, stats.unique) == (-(2**63), 2**63 - 1, 4)


def test_signed_zeros_are_one_value(lazy):
    for count in (2, 20_000):
        stats = lazy(torch.tensor([0.0, -0.0]).repeat(count).half()).stats()
        assert (stats.unique, stats.zeros, stats.sparsity) == (1, 2 * count, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_non_finite_values_are_located_and_survive_pooling(lazy, dtype):
    tensor = randn(2500, 2000, dtype=dtype)
    tensor[2400, 7], tensor[3, 1999], tensor[1200, 0], tensor[50, 50] = torch.nan, torch.nan, -torch.inf, -500
    survey = lazy(tensor).survey()
    assert_stats(survey.stats, tensor, exact=dtype == torch.bfloat16)
    assert (survey.stats.nan_at, survey.stats.inf_at) == (((3, 1999), (2400, 7)), ((1200, 0),))
    cells = survey.heatmap.cells
    assert (np.isnan(cells).sum(), np.isneginf(cells).sum(), (cells == -500).sum()) == (2, 1, 1)
    assert lazy(tensor)[2000:, 5:9].stats().nan_at == ((2400, 7),)


def test_fp4_is_low_nibble_first(tmp_path):
    packed = random_bits(torch.uint8, (6, 5))
    path = write(tmp_path / "m.safetensors", {"w": packed.view(torch.float4_e2m1fn_x2)})
    expected = E2M1[np.stack([packed.numpy() & 15, packed.numpy() >> 4], -1).reshape(6, 10)]
    tensor = inspector.open(path)["w"]
    np.testing.assert_array_equal(tensor[1:5, 3:8].numpy(), expected[1:5, 3:8])
    assert_stats(tensor.stats(), expected)
    assert_same(tensor.torch(), load_file(path)["w"])


def test_fp6_is_a_little_endian_bit_stream(tmp_path):
    codes = [0b001000, 0b101000, 0b011111, 0b000001]
    data = sum(code << 6 * place for place, code in enumerate(codes)).to_bytes(3, "little")
    path = write(
        tmp_path / "m", raw_safetensors({"w": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}, data)
    )
    assert inspector.open(path)["w"].numpy().tolist() == [1, -1, 7.5, 0.125]


@given(st.lists(st.integers(1, 130), min_size=1, max_size=3), st.data())
def test_zooming_keeps_the_cell_in_view(shape, data):
    values = np.zeros(shape, np.float32)
    values[tuple(data.draw(st.integers(0, length - 1)) for length in shape)] = -7
    grid = Grid(tuple(shape))
    ((row, column),) = np.argwhere(grid.pooled(values, tuple(map(range, shape))) == -7)
    assert values[grid.zoom(range(row, row + 1), range(column, column + 1))].min() == -7


@pytest.mark.parametrize("seed", range(25))
def test_clicking_on_a_nan_always_ends_at_its_exact_cell(tmp_path, seed):
    random = np.random.default_rng(seed)
    shape = [(8, 310, 150), (3, 5, 211, 97), (2, 997, 3), (5, 7, 3001)][seed % 4]
    values = np.ones(shape, np.float32)
    # At either side of a boundary between leading indices.
    values[tuple(random.choice([0, length - 1]) for length in shape)] = np.nan
    values = np.roll(values, 1, axis=0)
    np.save(tmp_path / "t.npy", values)
    (tensor,) = inspector.open(tmp_path / "t.npy").values()
    for _ in range(6):
        heatmap = tensor.survey().heatmap
        (cell,) = np.argwhere(np.isnan(heatmap.cells)).tolist()
        tensor = show.zoomed(tensor, *(range(max(at - 3, 0), at + 4) for at in cell), tuple(cell))
    assert heatmap.grid.pool == (1, 1)
