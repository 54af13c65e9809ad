"""A scan counts the codes under each scale, and comes to the statistics of the decoded values."""

import numpy as np
import pytest
import torch

import inspector
from inspector.quant import weight
from inspector.stats.counted import CountedValues
from tests.helpers import as_float64, assert_stats, model_files, randn, random_bits, write_all

FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
SCALES = {
    "ordinary": [0.5, 0.013, 7.0],
    "all equal": [0.25],
    "of either sign, and zero": [0.0, -0.0, -1.5, 1.5],
    "not finite": [1.0, torch.inf, torch.nan, 3e38],
    "tiny": [1e-44, 1e-38],
}


@pytest.mark.parametrize("chunk_values", [1 << 21, 20_000])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("case", SCALES)
def test_counted_pairs_give_the_statistics_of_the_real_values(tmp_path, monkeypatch, case, dtype, chunk_values):
    monkeypatch.setattr("inspector.operations.scan.profile._WORTH_COMPILING", 0)
    monkeypatch.setattr(weight, "_CHUNK_VALUES", chunk_values)
    counted, original = [], CountedValues.of
    monkeypatch.setattr(CountedValues, "of", lambda *given: counted.append(1) or original(*given))
    codes = (40 * randn(300, 200)).to(dtype) if case == "ordinary" else random_bits(dtype, (300, 200))
    scales = torch.tensor(SCALES[case] * 6)[:6].reshape(3, 2)
    write_all(tmp_path, model_files({"up.weight": codes, "up.weight_scale_inv": scales}, FP8))
    real = codes.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:300, :200]

    (scanned,) = inspector.scan(tmp_path).tensors

    values = as_float64(real)
    assert len(counted) == -(-real.numel() // chunk_values)
    assert_stats(scanned.stats, real)
    assert scanned.stats.unique == len(np.unique(values[np.isfinite(values)]))
    assert scanned.stats.nan_at == tuple(map(tuple, real.isnan().nonzero()[:8].tolist()))
