import numpy as np
import pytest
import torch
from safetensors.numpy import save, save_file

import inspector
from inspector.checkpoint import kept
from inspector.core import bytefile
from inspector.errors import UsageError
from inspector.stats import singular
from tests.helpers import randn


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_spectrum(result, matrix, count, tolerance):
    expected = np.linalg.svd(np.asarray(matrix, np.float64), compute_uv=False)
    assert result.singular_values == pytest.approx(expected[:count], rel=tolerance, abs=3e-7 * expected[0])
    assert result.stable_rank == pytest.approx(np.square(expected / expected[0]).sum(), rel=2 * tolerance)
    assert result.matrix == matrix.shape


@pytest.fixture
def stored(tmp_path):
    def store(values, name="w"):
        save_file({name: np.ascontiguousarray(values)}, tmp_path / "w.safetensors")
        return inspector.open(tmp_path / "w.safetensors")[name]

    return store


@pytest.fixture
def as_if_large(monkeypatch):
    """Small matrices take the path of large ones: many chunks, a copy on disk, and iteration."""
    monkeypatch.setattr(singular, "_EXACT_SIDE", 0)
    monkeypatch.setattr(singular, "_ALWAYS_EXACT_SIDE", 0)
    monkeypatch.setattr(singular, "_BAND_VALUES", 500)
    monkeypatch.setattr(kept, "_MOST_IN_MEMORY", 0)
    monkeypatch.setattr(bytefile.ByteFile, "link", bytefile.Link(2, 100_000))


@pytest.mark.parametrize(
    ("name", "shape", "part", "rows"),
    [
        ("w", (70, 30), "", 70),
        ("w", (30, 70), "", 30),
        ("w", (3, 30_000), "", 3),
        ("w", (1, 9), "", 1),
        ("w", (70, 30), "60:3:-2, 4:", 29),
        ("conv.weight", (12, 20, 3, 3), "", 12),
        ("conv.kernel", (3, 3, 20, 12), "", 180),
        ("pos_embed", (1, 50, 8), "", 50),
        ("experts.up_proj", (4, 20, 9), "2", 20),
    ],
)
def test_a_small_matrix_is_exact(stored, as_if_large, name, shape, part, rows):
    tensor = stored(gaussian(*shape), name)[part]
    result = inspector.spectrum(tensor, 16)
    assert not result.approximate
    assert_spectrum(result, tensor.numpy().reshape(rows, -1), 16, 1e-10)


def with_spectrum(values, rows=500, columns=300):
    left, right = (np.linalg.qr(gaussian(length, len(values)).astype(float))[0] for length in (rows, columns))
    return ((left * values) @ right.T).astype(np.float32)


LARGE = {
    "flat and wide": lambda: gaussian(300, 900),
    "flat and tall": lambda: gaussian(900, 300),
    "falling": lambda: with_spectrum(1 / np.arange(1, 301)),
    "one just above a plateau": lambda: with_spectrum(np.r_[1.03, np.linspace(1, 0.9, 299)]),
    "one just above an orthogonal matrix": lambda: with_spectrum(np.r_[1.012, np.ones(299)]),
    "one just above two plateaus": lambda: with_spectrum(np.r_[1.012, np.ones(250), np.full(49, 0.5)]),
    "one far above the rest": lambda: with_spectrum(np.r_[1e5, np.linspace(1, 0.1, 299)]),
    "rank three": lambda: with_spectrum([5, 2, 1]),
    "orthogonal": lambda: np.eye(300, dtype=np.float32),
    "one value": lambda: np.pad(np.ones((1, 1), np.float32), (0, 299)),
    "huge": lambda: gaussian(300, 300) * 1e30,
    "minute": lambda: gaussian(300, 300).astype(float) * 1e-200,
}


@pytest.mark.parametrize("case", LARGE)
def test_a_large_matrix_is_within_a_percent(stored, as_if_large, case):
    matrix = LARGE[case]()
    result = inspector.spectrum(stored(matrix), 16)
    assert result.approximate
    assert_spectrum(result, matrix, 16, 0.01)


def test_the_largest_alone_is_as_exact_as_among_many(stored, as_if_large):
    matrix = with_spectrum(np.r_[1.013, np.ones(150), np.linspace(1, 0, 149)])
    one, many = (inspector.spectrum(stored(matrix), count) for count in (1, 16))
    assert_spectrum(one, matrix, 1, 0.01)
    assert one.singular_values == many.singular_values[:1]


def test_a_full_basis_starts_again_from_its_best(stored, as_if_large, monkeypatch):
    monkeypatch.setattr(singular, "_BASIS_COLUMNS", 0)
    assert_spectrum(inspector.spectrum(stored(matrix := gaussian(400, 500)), 8), matrix, 8, 0.01)


def test_transposed_storage(tmp_path, as_if_large):
    torch.save({"w": (matrix := randn(500, 300).bfloat16().T)}, tmp_path / "w.pt")
    assert_spectrum(inspector.spectrum(inspector.open(tmp_path / "w.pt")["w"], 4), matrix.double().numpy(), 4, 0.01)


def test_zeros_have_no_rank(stored):
    result = inspector.spectrum(stored(np.zeros((3, 5))))
    assert (result.singular_values, result.stable_rank, result.energy) == ((0, 0, 0), 0, None)


@pytest.mark.parametrize(
    ("name", "values", "count", "message"),
    [
        ("w", np.array([[1, np.inf], [np.nan, 0]]), 1, "2 NaN or Inf values"),
        ("w", np.zeros((0, 3)), 1, "no values"),
        ("w", np.ones(5), 1, "need a matrix"),
        ("w", np.ones((2, 2), np.complex64), 1, "complex"),
        ("w", np.ones((2, 2)), 0, "1 or more"),
        ("w", np.ones((200, 200)), 257, "at most 256"),
        ("experts.w", np.ones((4, 2, 2)), 1, "stacks 4 experts"),
    ],
)
def test_what_has_no_spectrum_is_refused(stored, as_if_large, name, values, count, message):
    with pytest.raises(UsageError, match=message):
        inspector.spectrum(stored(values, name), count)


def test_show_fetches_a_remote_tensor_once_for_everything(publish, hub, run, as_if_large):
    matrix = gaussian(400, 1024)
    repo = publish({"model.safetensors": save({"w": matrix})})
    found = run("show", repo, "w", "--spectrum", 5, "--quantisation-loss", "--json").json["spectrum"]
    assert found["approximate"] and found["stable_rank"] > 100
    assert found["singular_values"] == pytest.approx(np.linalg.svd(matrix, compute_uv=False)[:5], rel=0.01)
    assert sum(request.sent for request in hub.seen("cdn")) < 1.2 * matrix.nbytes
    assert "400 × 1,024 matrix, approximate" in run("show", repo, "w", "--spectrum", 5).out


@pytest.mark.parametrize("in_memory", [0, 1 << 20])
def test_a_copy_gives_any_window(stored, monkeypatch, in_memory):
    monkeypatch.setattr(kept, "_MOST_IN_MEMORY", in_memory)
    monkeypatch.setattr(bytefile.ByteFile, "link", bytefile.Link(2, 200, waits=True))
    values = gaussian(5, 30, 7)
    tensor = kept.kept(stored(values))
    assert np.array_equal(tensor.numpy(), values)
    before, random = tensor.job.bytes_read, np.random.default_rng(0)
    for _ in range(30):
        window = tuple(range(*sorted(random.choice(length + 1, 2, replace=False))) for length in values.shape)
        assert np.array_equal(tensor.values.read(window, tensor.job), values[np.ix_(*window)])
    assert tensor.job.bytes_read == before
    assert np.array_equal(tensor[1:3, ::2].numpy(), values[1:3, ::2])
