import os
import subprocess
import sys

import gguf
import ml_dtypes
import numpy as np
import pytest

import inspector
from inspector.core import processor
from inspector.core.job import Job
from inspector.core.native import loop
from inspector.core.native.loop import Loop
from inspector.formats.gguf.blocks import COMPILED
from inspector.operations.diff.values import steps
from inspector.operations.diff.values.measure import measure
from inspector.operations.diff.values.sieve import Allowance, sift
from inspector.operations.diff.values.steps import Grain
from inspector.operations.warmup import compile_kernels
from inspector.stats import dealt
from tests.helpers import write_gguf

keeps_machine_code = pytest.mark.skipif(not loop.KEEPS_MACHINE_CODE, reason="Numba's own cache is used here")

COUNT = """
import sys, numpy as np
from inspector.core.native.loop import Loop
counts = np.zeros(1 << 16, np.uint32)
Loop("doubling", "double")(np.arange(3, dtype=np.uint32), counts)
print(counts[:3].tolist(), "numba" in sys.modules)
"""
DOUBLING = """
from inspector.core.native.compiler import kernel

@kernel
def double(values, out):
    for place in range(values.size):
        out[place] = {factor} * values[place]
"""


def python(script, **options):
    return subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, text=True, check=True, **options)


@keeps_machine_code
def test_machine_code_is_kept_and_made_anew_when_damaged_or_outdated(tmp_path):
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    env = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": paths}
    (tmp_path / "doubling.py").write_text(DOUBLING.format(factor=2))
    assert [python(COUNT, env=env).stdout for _ in range(2)] == ["[0, 2, 4] True\n", "[0, 2, 4] False\n"]
    (kept,) = tmp_path.rglob("*.o")
    kept.write_bytes(kept.read_bytes()[:-9])
    assert python(COUNT, env=env).stdout == "[0, 2, 4] True\n"
    (tmp_path / "doubling.py").write_text(DOUBLING.format(factor=3))
    assert python(COUNT, env=env).stdout == "[0, 3, 6] True\n"


@keeps_machine_code
def test_every_loop_runs_without_numba_once_compiled():
    compile_kernels()
    script = "import sys, inspector.operations.warmup as w; w.compile_kernels(); print('numba' in sys.modules)"
    assert python(script).stdout == "False\n"


@keeps_machine_code
def test_loops_compile_where_numba_is_switched_off_and_leave_it_so():
    script = """
import numba, numpy as np
from inspector.core.native.loop import Loop
out = np.empty((1, 32), np.float32)
Loop("inspector.formats.gguf.kernels", "q8_0")(np.array([[0, 0x40, *range(32)]], np.uint8), out)
print(out[0, :3].tolist(), numba.config.DISABLE_JIT)
"""
    # Without this, the loop would be found already compiled.
    script = "import inspector.core.native.machine_code as kept; kept._folders = tuple" + script
    assert python(script, env={**os.environ, "NUMBA_DISABLE_JIT": "1"}).stdout == "[0.0, 2.0, 4.0] 1\n"


def test_an_array_with_gaps_is_refused():
    with pytest.raises(ValueError, match="contiguous"):
        Loop("inspector.stats.kernels", "count_pairs")(np.zeros(4, np.uint64)[::2], np.zeros(1 << 16, np.uint32))


@pytest.mark.parametrize("type_id", COMPILED, ids=[name for name, _, _ in COMPILED.values()])
def test_a_compiled_decoder_gives_the_bits_of_the_gguf_library(type_id):
    kind, (name, values, size) = gguf.GGMLQuantizationType(type_id), COMPILED[type_id]
    assert (name, (values, size)) == (kind.name, gguf.GGML_QUANT_SIZES[kind])
    # Random bytes hold subnormal, infinite and NaN scales too.
    blocks = np.random.default_rng(type_id).integers(0, 256, (2048, size), np.uint8)
    blocks[:4] = np.array([[0], [0x7C], [0x80], [0xFF]])
    blocks[4:6] = np.resize([0x00, 0x7C], size), np.resize([0x00, 0x80], size)
    with np.errstate(all="ignore"):
        expected = gguf.quants.dequantize(blocks, kind)
    decoded = np.empty_like(expected)
    Loop("inspector.formats.gguf.kernels", name.lower())(blocks, decoded)
    assert np.array_equal(np.isnan(decoded), np.isnan(expected))
    assert np.array_equal(*(each.view(np.uint32)[~np.isnan(expected)] for each in (decoded, expected)))


@pytest.mark.parametrize("kind", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(5, 77), (3001, 3), (2048, 2), (1, 40)])
def test_the_comparing_loop_agrees_with_numpy_in_float64(shape, kind):
    rng = np.random.default_rng(shape[0])
    a = rng.standard_normal(shape).astype(kind)
    b = np.where(rng.random(shape) < 0.5, a, rng.standard_normal(shape)).astype(np.float32)
    b[-1, -1] = 0
    sums, rows = measure(a, b, tuple(map(range, shape)), (0.01, 0.1), compiled=True)
    x, y = a.astype(np.float64), b.astype(np.float64)
    step = y - x
    expected = [(x * x).sum(), (y * y).sum(), (x * y).sum(), step.sum(), (step * step).sum()]
    assert [sums.aa, sums.bb, sums.ab, sums.d, sums.dd] == pytest.approx(expected, rel=1e-12)
    assert (sums.changed, sums.beyond, sums.zeros) == ((step != 0).sum(), (abs(step) > 0.01 * abs(x) + 0.1).sum(), 1)
    assert (sums.max_abs, sums.max_at) == (abs(step).max(), np.unravel_index(abs(step).argmax(), shape))
    assert rows[-1] == shape[0] - 1


@pytest.mark.parametrize("kind", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("width", "run"), [(83, 1), (96, 32), (48, 16)])
def test_the_sifting_loop_picks_what_numpy_picks(kind, width, run):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((37, width)).astype(kind)
    y = (x + rng.standard_normal(x.shape) / 10).astype(np.float32)
    allowance = Allowance(rng.random(x.size // run, np.float32) / 4, run, np.float32(2**-8), np.float32(0.01))
    compiled, plain = (sift(x, y, allowance, way) for way in (True, False))
    assert 0 < len(plain.at) < x.size
    assert all(map(np.array_equal, compiled, plain))


@pytest.mark.parametrize("grain", [Grain(1 / 8), Grain(0.11, 256), Grain(0.16, 16, run=16, least=0.3)])
def test_the_loop_of_steps_gives_the_bits_of_numpy(grain, monkeypatch):
    rng = np.random.default_rng(1)
    values = (rng.standard_normal(2048) * rng.random(64).repeat(32) ** 4).astype(np.float32)
    values[[5, 700]] = np.nan, -np.inf
    found = []
    for compiled in (True, False):
        monkeypatch.setattr(steps, "are_loaded", lambda compiled=compiled: compiled)
        found.append(steps._run_steps(values, grain))
    assert np.array_equal(*found, equal_nan=True)


@pytest.mark.parametrize("kind", ["F32", "F16", "Q8_0"])
def test_statistics_do_not_depend_on_the_size_of_the_processors_cache(kind, tmp_path, monkeypatch):
    values = np.random.default_rng(2).standard_normal((4099, 1056), np.float32)
    values[7, :100] = 0
    stored = gguf.quantize(values, code := gguf.GGMLQuantizationType[kind])
    path = write_gguf(tmp_path / "w.gguf", {"w": (stored, code)})
    found = [inspector.open(path)["w"].survey().stats]
    for size in (128 << 10, 1 << 20):
        monkeypatch.setattr(processor, "piece_bytes", lambda size=size: size)
        found.append(inspector.open(path)["w"].stats())
    real = gguf.dequantize(stored, code).astype(np.float64)
    assert found[0] == found[1] == found[2]
    assert (found[1].min, found[1].max, found[1].zeros) == (real.min(), real.max(), (real == 0).sum())
    assert (found[1].mean, found[1].std) == pytest.approx((real.mean(), real.std(ddof=1)), rel=1e-11)


@pytest.mark.parametrize("kind", [np.float32, np.float16])
def test_a_large_tensor_with_nan_counts_once_towards_a_servers_limit(kind, tmp_path):
    values = np.ones((4099, 1056), kind)
    values[::700, 5] = np.nan
    path, job = write_gguf(tmp_path / "w.gguf", {"w": values}), Job()
    tensor = inspector.open(path)["w"].using(job)
    job.ceiling = values.nbytes
    stats = tensor.stats()
    assert stats.nan_at == tuple(map(tuple, np.argwhere(np.isnan(values))))
    assert (stats.nan, stats.mean, job.bytes_read) == (6, 1, values.nbytes)


@pytest.mark.parametrize("seed", range(8))
def test_dealing_gives_the_exact_figures_of_numpy(seed):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(20_001) * 10.0 ** (rng.integers(-44, 30, 20_001) if seed % 2 else seed - 3)
    values = (np.round(values / values.std() * 50) if seed % 4 == 2 else values).astype(np.float32)
    values[:40] = [0.0] * 20 + [-0.0 if seed < 6 else 0.0] * 20
    # Bounds that put an edge of the histogram on zero.
    values[40:42] = abs(values).max(), -abs(values).max()
    stats, real = dealt.describe(np.split(values, [7, 9000]), 0, 0), values.astype(np.float64)
    assert (stats.min, stats.max, stats.zeros) == (real.min(), real.max(), (real == 0).sum())
    assert stats.unique == len(np.unique(real))
    expected = np.percentile(real, [float(percent) for percent in stats.percentiles])
    assert list(stats.percentiles.values()) == pytest.approx(expected, rel=1e-9, abs=0)
    assert list(stats.histogram.counts) == np.histogram(real, stats.histogram.edges)[0].tolist()
    assert stats.std == pytest.approx(real.std(ddof=1), rel=1e-12)
