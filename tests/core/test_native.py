import os
import subprocess
import sys

import gguf
import numpy as np
import pytest

from inspector.core.native import loop
from inspector.core.native.loop import Loop
from inspector.formats.gguf.blocks import COMPILED
from inspector.operations.warmup import compile_kernels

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
